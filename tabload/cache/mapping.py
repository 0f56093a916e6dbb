"""Mapping a file without keeping its descriptor, which `mmap` cannot do before Python 3.13."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from tabload.region import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_SPAN = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = *_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.munmap.argtypes = _SPAN
_libc.madvise.argtypes = *_SPAN, ctypes.c_int
_FAILED = ctypes.c_void_p(-1).value


class MappedFile:
    """Read-only. It stays mapped until the last array over it is gone."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._span = address, size
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }
        # A daemon thread may still be reading at exit.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        if hasattr(mmap, "MADV_HUGEPAGE"):  # a shuffle misses the TLB on every row
            _libc.madvise(address, size, mmap.MADV_HUGEPAGE)

    def array(self) -> Bytes:
        return np.asarray(self)

    def forget(self) -> None:
        """Release the pages that have been read."""
        _libc.madvise(*self._span, mmap.MADV_DONTNEED)
