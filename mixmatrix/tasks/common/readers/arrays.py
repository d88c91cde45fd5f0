"""Open the arrays that `numpy.save` wrote. A large one stays on disk, as a memory map."""

import functools
import threading
from pathlib import Path

import numpy as np

from mixmatrix.errors import UsageError
from mixmatrix.tasks.common.readers.cache import file_stamp

# NumPy parses a file's header with `ast`, which in Python 3.11 can fail if two threads use it at once.
_ONE_HEADER_AT_A_TIME = threading.Lock()
_SMALL_FILE = 2**18  # bytes; opening such a file takes longer than reading all of it


def open_array(path: Path) -> np.ndarray:
    """Return a read-only array of real numbers. A file that holds anything else raises `UsageError`."""
    try:
        read = _in_memory if path.stat().st_size <= _SMALL_FILE else _memory_map
        array = read(path, file_stamp([path]))
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist") from None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # NumPy parses the header as Python, which raises many kinds
        raise UsageError(f"{path} is cut short, or is not an array of numbers from numpy.save ({error})") from error
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise UsageError(f"{path} holds no real numbers: it is {array.dtype} of the shape {list(array.shape)}")
    return array


def map_npy_file(path: Path) -> np.memmap:
    """Map a file of `numpy.save` for reading. Several threads may call this at once."""
    with _ONE_HEADER_AT_A_TIME:
        return np.lib.format.open_memmap(path, mode="r")


@functools.lru_cache(128)  # each map holds a file open
def _memory_map(path: Path, stamp: str) -> np.ndarray:
    """`stamp` is there for the cache, so that a file which has changed is mapped again."""
    return np.asarray(map_npy_file(path))


@functools.lru_cache(1024)  # 256 MB at most
def _in_memory(path: Path, stamp: str) -> np.ndarray:
    array = np.array(map_npy_file(path))
    array.flags.writeable = False
    return array
