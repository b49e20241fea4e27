"""What this machine is, as far as that decides which kernels are fast and what a cache may take."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

# The variables that cap the instruction set or the threads of the engines' libraries.
_SETTINGS = re.compile(r"_MAX_CPU_ISA$|^ATEN_CPU|^MKL_(ENABLE|CBWR|NUM)|^OMP_NUM|^XLA_FLAGS$")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


@cache
def _processor() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    return {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in lines)}


def cpu_name() -> str:
    return _processor().get("model name") or platform.processor() or platform.machine()


def cpu_flags() -> list[str]:
    """The extensions of an x86 processor, where the system tells them."""
    return _processor().get("flags", "").split()


@cache
def fingerprint() -> str:
    """A text that is equal on machines between which a timing carries over."""
    from importlib.metadata import version  # slow to import

    # Virtual machines whose processors have one name differ in their flags.
    features = [_processor().get(key) for key in ("model", "flags", "CPU part", "Features")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = sorted(item for item in os.environ.items() if _SETTINGS.search(item[0]))
    return repr((cpu_name(), features, cores, settings, version("unifreeze")))


def home() -> Path:
    """The folder for what is remembered about this machine: timings, and checks of its engines."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    given = os.environ.get("UNIFREEZE_HOME") or caches / "unifreeze"
    return Path(os.path.expanduser(given))  # noqa: PTH111, as Path's raises without a home


def memory_size() -> int:
    """The bytes of memory of this machine, or of the container or job that this process is in."""
    size = 8 << 30  # where the system does not tell
    with suppress(AttributeError, ValueError, OSError):
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 of control groups names no controller. Each group above may set a limit too.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for above in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            with suppress(ValueError, OSError):
                size = min(size, int((_GROUPS / controllers / above / name).read_text()))
    return size
