"""Each engine and group runs in a fresh process of its own, one after another."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from perf import cases
from perf.groups import group_named
from perf.measuring import measure
from unifreeze._engines import backend_named
from unifreeze.bench._result import Result, Row, describe_machine, read_result

_STDERR = 2  # standard output is kept for the tables
_AVX2 = dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")
_AVX2 |= {"ATEN_CPU_CAPABILITY": "avx2"}


@dataclass(frozen=True)
class Order:
    """What one process is to measure."""

    names: Sequence[str]
    timing: bool = True
    seconds: float | None = None  # of sampling; by default, the group's own
    fault: str | None = None
    device: str | None = None


def run_apart(order: Order, threads: int) -> Result | None:
    """None if the process failed, whose traceback is then on standard error."""
    settings = {
        "OMP_NUM_THREADS": str(threads),
        "KERAS_BACKEND": cases.select(order.names)[0].engine,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    if cases.select(order.names)[0].group.endswith(cases.CAP):
        settings |= _AVX2 | {
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2"
        }
    with tempfile.TemporaryDirectory() as folder:
        settings["UNIFREEZE_HOME"] = (
            folder  # so that every run times its kernels, and says how long
        )
        command = [sys.executable, "-m", __name__, json.dumps(asdict(order)), folder]
        root, environment = Path(__file__).parents[1], os.environ | settings
        done = subprocess.run(command, cwd=root, env=environment, stdout=_STDERR, check=False)
        return None if done.returncode else read_result(Path(folder, "result.json"))


def middle(results: Sequence[Result]) -> Result:
    """Of several processes' rows for each case, the one with the median ratio, or with a fault.

    A process can be slow as a whole, by where its threads and arrays landed, and its own bounds
    do not show that.
    """

    def pick(*rows: Row) -> Row:
        ordered = sorted(rows, key=lambda row: row.ratio.median if row.ratio else 0)
        return next((row for row in rows if row.faults), ordered[len(ordered) // 2])

    return replace(results[0], rows=tuple(map(pick, *(result.rows for result in results))))


def _run_here(order: Order, folder: Path) -> None:
    chosen = cases.select(order.names)
    engine = chosen[0].engine
    versions = {engine: backend_named(engine).version}
    for peer in {case.reference.partition("/")[0] for case in chosen} & {"keras", "peft"}:
        versions[peer] = importlib.import_module(peer).__version__
    if order.device:
        from perf import on_device  # which imports torch

        group = on_device.group(order.device)
    else:
        group = group_named(chosen[0].group, engine, folder, order.fault)
    seconds = group.seconds if order.seconds is None else order.seconds
    rows = measure(chosen, group, seconds if order.timing else None)
    Result(tuple(rows), describe_machine(versions)).save(folder / "result.json")


if __name__ == "__main__":
    _run_here(Order(**json.loads(sys.argv[1])), Path(sys.argv[2]))
