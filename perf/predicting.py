"""The memory of `predict(batch_size=64)`, which must follow the batch and not the data."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from perf import workloads
from unifreeze.bench._timing import Footprint

EXAMPLES, BATCH_SIZE, TIMES = 640, 64, 10
NOISE = 1.10  # between two processes that do the same


def growth(engine: str, examples: int) -> int | None:
    """The peak bytes that MiniLM needs beyond its result, in a fresh process. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(_grow_here, engine, examples).result()


def _grow_here(engine: str, examples: int) -> int | None:
    with tempfile.TemporaryDirectory() as folder:
        workload = workloads.transformer(Path(folder))
        encoder = workload.build(engine)["base"]
    (first, _), (texts, _) = workload.data(BATCH_SIZE), workload.data(examples)
    encoder.predict(**first)  # compiles
    memory = Footprint()
    outputs = encoder.predict(**texts, batch_size=BATCH_SIZE)
    peak = memory.peak()
    return None if peak is None else peak - outputs.nbytes
