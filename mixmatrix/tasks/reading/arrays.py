"""Arrays that `numpy.save` wrote, memory-mapped."""

import functools
from pathlib import Path

import numpy as np

from mixmatrix.errors import UsageError


def open_array(path: Path) -> np.ndarray:
    try:
        status = path.stat()
        array = _mapped(path, status.st_size, status.st_mtime_ns)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist") from None
    except OSError:
        raise
    except Exception as error:  # NumPy parses the header as Python, which raises many kinds
        raise UsageError(f"{path} is cut short, or is not an array of numbers from numpy.save ({error})") from error
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise UsageError(f"{path} holds no real numbers: it is {array.dtype} of the shape {list(array.shape)}")
    return array


@functools.lru_cache(128)  # each holds a file open
def _mapped(path: Path, size: int, modified: int) -> np.ndarray:
    return np.asarray(np.lib.format.open_memmap(path, mode="r"))
