"""Map a file into memory without keeping it open, which Python's `mmap` cannot do before 3.13."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_LARGEST_COPY = 1 << 14  # Linux gives a process 65,530 maps, so small files take none

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Map:
    """Owns a map, which ends with the last array that views it."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map one more file; see vm.max_map_count")
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}


def map_file(path: Path) -> NDArray[np.uint8]:
    """Return a file's bytes, read-only. They stay valid if the file is deleted or replaced."""
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= _LARGEST_COPY:
            return np.frombuffer(file.read(), np.uint8)
        return np.asarray(_Map(file.fileno(), size))
