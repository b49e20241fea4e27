import gc
import itertools
import os
import signal
import sys
import tempfile
from types import SimpleNamespace

import pytest

# Test processes run side by side, and engines that each take every core slow each other down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tiny models spend their time in XLA's code generator. Its passes over the graph still run.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the engines share one GPU
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

gc.set_threshold(20_000)  # or the collector takes a large share of the engines' imports

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["allowed_skips"]

_homes = itertools.count()
_FROZEN = SimpleNamespace(**vars(gc) | {"get_freeze_count": lambda: 1})


def pytest_configure(config):
    """XLA compiles each program once in a run. One that JAX loads still counts as a compilation.

    Workers inherit the folder. JAX compiles anew if it meets a file that is still being written.
    """
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="compiled-")
    config.add_cleanup(folder.cleanup)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def pytest_ignore_collect(collection_path, config):
    """`--uf-device` chooses the tests of one folder, none of which needs a download."""
    if config.getoption("--uf-device") and "devices" not in collection_path.parts[-2:]:
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """MXNet's threads read the environment, and can crash while pytest changes it between tests."""
    try:
        return (yield)
    finally:
        if nd := sys.modules.get("mxnet.ndarray"):
            nd.waitall()


@pytest.fixture(autouse=True)
def less_collecting(monkeypatch):
    """The engines keep millions of objects, which Python's collector would walk again and again.

    Even counting the frozen ones walks them all, so the library is told without a count.
    """
    gc.collect()
    gc.freeze()
    monkeypatch.setattr("unifreeze._tree._scan.gc", _FROZEN)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power. Those that start a process still make the real call there."""
    monkeypatch.setattr(os, "fsync", lambda handle: None)


@pytest.fixture(autouse=True)
def fast_kernels(monkeypatch, tmp_path_factory, request):
    """No test may depend on a timing. The last kernel wins, even in the shortest fit.

    Tests marked `real_choice` keep the library's own rule, and bring a clock of their own.
    """
    from unifreeze.backend._kernels import Seconds

    def untimed(file, names):
        return {name: Seconds(run=0.5**place, setup=0) for place, name in enumerate(names)}

    home = tmp_path_factory.getbasetemp() / f"home-{next(_homes)}"
    monkeypatch.setenv("UNIFREEZE_HOME", str(home))
    monkeypatch.delenv("UNIFREEZE_KERNELS", raising=False)
    monkeypatch.delenv("UNIFREEZE_FAST", raising=False)
    if not request.node.get_closest_marker("real_choice"):
        monkeypatch.setattr("unifreeze.backend._kernels._recall", untimed)
        monkeypatch.setattr("unifreeze._prefix._options._FEWEST_BATCHES", 1)
