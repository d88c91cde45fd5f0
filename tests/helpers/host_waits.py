"""Count the places at which a GPU's host would have to wait, while the work runs on the CPU.

A tensor counts as the device's if it was marked so, was computed from one that was, or was made for a `torch.device`.
"""

import contextlib
import traceback
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS_OR_SIZES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_ctc_loss"}
READS_OR_SIZES |= {"_unique2", "unique_dim", "unique_consecutive"}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class HostWaits:
    def __init__(self):
        self.on_device = weakref.WeakSet()
        self.places = Counter()  # by the innermost line of mixmatrix
        self.counts = True

    def mark(self, *values):
        with torch._C.DisableTorchFunction():
            self.on_device.update(tensor.untyped_storage() for tensor in tensors_in(values))

    def any_on_device(self, *values):
        with torch._C.DisableTorchFunction():
            return any(tensor.untyped_storage() in self.on_device for tensor in tensors_in(values))

    def note(self, what):
        if self.counts:
            stack = traceback.extract_stack()[:-2]
            own = [frame for frame in stack if "/mixmatrix/" in frame.filename and "/tests/" not in frame.filename]
            frame = (own or stack)[-1]
            self.places[f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno} {what}"] += 1

    @contextlib.contextmanager
    def watching(self):
        with _Copies(self), _Operations(self):
            yield self


class _Operations(TorchDispatchMode):
    """Sees the operations that read a value, or whose result's shape depends on values."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.waits.any_on_device(args, kwargs):
            self.waits.mark(result)
            name = func.overloadpacket.__name__
            by_mask = name in ("index", "index_put", "index_put_") and any(
                index.dtype == torch.bool for index in tensors_in(args[1])
            )
            repeats = name == "repeat_interleave" and (kwargs or {}).get("output_size") is None
            if name in READS_OR_SIZES or by_mask or repeats:
                self.waits.note(name)
        return result


class _Copies(TorchFunctionMode):
    """Sees the copies between the host and the device, which on a CPU never reach the dispatcher."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits, kwargs, name = self.waits, kwargs or {}, getattr(func, "__name__", "")
        if name == "one_hot":  # only on a CPU does it read the classes, to check them
            counts, waits.counts = waits.counts, False
            result = func(*args, **kwargs)
            waits.counts = counts
            return result

        result = func(*args, **kwargs)
        from_device = waits.any_on_device(args[:1])
        to_device = any(isinstance(value, torch.device) for value in (*args, kwargs.get("device")))
        to_host = name == "cpu" or (name == "to" and any(isinstance(arg, str) and arg == "cpu" for arg in args))
        blocks = not kwargs.get("non_blocking")
        if from_device and name == "tolist":
            waits.note(name)
        elif from_device and to_host:
            if blocks:
                waits.note("copy to the host")
            with torch._C._DisableTorchDispatch():
                result = result.clone()
        elif from_device and name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            of_host = [index for index in tensors_in(indices) if index.ndim and not waits.any_on_device(index)]
            if of_host or any(isinstance(index, list) for index in indices):
                waits.note("index from the host")
            elif name == "__setitem__" and tensors_in(indices) and not isinstance(args[2], Tensor):
                waits.note("value from the host")
        elif (from_device and name == "new_tensor") or (to_device and not from_device):
            if name in ("to", "tensor", "as_tensor", "new_tensor"):
                if blocks:
                    waits.note("copy to the device")
                result = result.clone()
            waits.mark(result)
        return result
