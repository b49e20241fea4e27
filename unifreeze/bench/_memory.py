"""The host memory that one side takes at its peak, where the system tells (Linux)."""

import ctypes
import gc
from pathlib import Path


class Footprint:
    """How far this process grows from now on, leaving out mapped files such as libraries."""

    def __init__(self) -> None:
        self._works = self.forget_peak()
        self._before = _status("RssAnon") if self._works else 0

    def forget_peak(self) -> bool:
        """Start the peak again from what is in use, say once compilation is over."""
        gc.collect()
        try:
            # Freed memory that the allocator kept would be reused without showing as growth.
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            _status("RssAnon")
        except (OSError, KeyError):
            return False
        return True

    def peak(self) -> int | None:
        if not self._works:
            return None
        return max(_status("VmHWM") - _status("RssFile") - _status("RssShmem") - self._before, 0)


def _status(field: str) -> int:
    lines = (line.partition(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int({name: rest for name, _, rest in lines}[field].split()[0]) * 1024
