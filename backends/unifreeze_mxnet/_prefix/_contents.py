"""Noticing a write to an array, which in MXNet has no version."""

import ctypes

import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray

from unifreeze._digests import digest_of, joined_digest


class Contents:
    """What an array holds now, as a `digest` of its type, its shape and every byte."""

    def __init__(self, array: NDArray) -> None:
        # These are asked once, since each is a call into MXNet and `unchanged` runs at every step.
        dtype = np.dtype(array.dtype)
        self._array = array
        self._size = array.size * dtype.itemsize
        self._on_host = array.context.device_type != "gpu" and array.stype == "default"
        self._bytes_digest = self._read()
        self.digest = joined_digest([f"{dtype}{array.shape}", self._bytes_digest])

    def unchanged(self) -> bool:
        """Whether the array still holds what it held."""
        return self._read() == self._bytes_digest

    def _read(self) -> bytes:
        """The digest of the array's bytes. On the CPU they are read where they lie."""
        if not (self._on_host and self._size):
            return digest_of(self._array.asnumpy().tobytes())
        address = ctypes.c_void_p()
        self._array.wait_to_read()
        check_call(_LIB.MXNDArrayGetData(self._array.handle, ctypes.byref(address)))
        return digest_of((ctypes.c_ubyte * self._size).from_address(address.value or 0))
