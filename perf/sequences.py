"""`uf.data.Sequences` on MiniLM: the work that JAX is handed, and the cost of one long text."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import unifreeze as uf
from perf import workloads
from perf.contenders import FIT_LR, Contender, Fits, Group
from unifreeze.bench._timing import Footprint

SHORT_TEXTS, LONG_TOKENS = 1000, 512
COUNTED_TEXTS, EPOCHS = 1000, 10  # which leaves a smaller last batch
FROZEN_BAR, TRAINABLE_BAR, MOST_COMPILATIONS = 1.6, 3.4, 16
_HIDDEN = 384  # MiniLM's


def texts(count: int, long: bool = False, vocabulary: int = 30000) -> uf.data.Sequences:
    """Random ids with Banking77's lengths. With `long`, one more has 512 tokens."""
    rng = np.random.default_rng(0)
    lengths = [*workloads.text_lengths(rng, count), LONG_TOKENS]
    ids = [rng.integers(1, vocabulary, length) for length in lengths]
    labels = rng.integers(0, workloads.CLASSES, count + 1)
    every = uf.data.Sequences(input_ids=ids, labels=labels)
    return every if long else every[:count]


class Predictions(Contender):
    def __init__(self, block: uf.Block, data: uf.data.Sequences) -> None:
        self.losses = []
        self._block, self._data = block, data

    def sample(self, repeats: int) -> float:
        return self._timed(lambda: self._block.predict(self._data), repeats)


def long_text(engine: str, folder: Path) -> Group:
    """A side is "with" or "without" the long text, in a "fit" on an empty cache or in "predict"."""
    workload = workloads.transformer(folder)

    def make(who: str, what: str) -> Contender:
        block = workload.build(engine).apply_policy(workload.policy("head"))
        data = texts(SHORT_TEXTS, long=who == "with")
        if what == "predict":
            return Predictions(block, data)
        return Fits(uf.Trainer(block, optimizer=uf.optim.AdamW(FIT_LR)), data, 32, epochs=2)

    setting = f"MiniLM, {SHORT_TEXTS:,} short texts and one of {LONG_TOKENS} tokens"
    return Group(setting, make, 40, warm_runs=1, units=1)


def peak(engine: str, who: str, what: str) -> int | None:
    """The peak bytes of one side of `long_text`, its model included, in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(_peak_here, engine, who, what).result()


def _peak_here(engine: str, who: str, what: str) -> int | None:
    uf.build(uf.nn.Linear(1, 1), engine=engine)  # the engine's own start is no part of it
    with tempfile.TemporaryDirectory() as folder:
        group = long_text(engine, Path(folder))
        memory = Footprint()
        side = group.make(who, what)
    memory.forget_peak()  # of loading
    side.sample(1)
    return memory.peak()


class Counted(NamedTuple):
    """The work of a run over that of its real tokens, and how often XLA compiled the model."""

    frozen: float
    trainable: float
    compilations: int

    @property
    def passes(self) -> bool:
        within = self.frozen <= FROZEN_BAR and self.trainable <= TRAINABLE_BAR
        return within and self.compilations <= MOST_COMPILATIONS


def count_fit(block: uf.Block, data: uf.data.Sequences, epochs: int) -> Counted:
    """On JAX. The frozen prefix is held to one pass over the texts, and the rest to `epochs`."""
    with watching() as seen:
        uf.Trainer(block, frozen_dropout=False).fit(data, epochs=epochs, progress=False)
    real = _real_work(data)
    return Counted(_work(seen.frozen) / real, _work(seen.trainable) / real / epochs, seen.compiled)


def count_predict(block: uf.Block, data: uf.data.Sequences) -> Counted:
    """On JAX."""
    with watching() as seen:
        block.predict(data)
    return Counted(_work(seen.frozen) / _real_work(data), 0.0, seen.compiled)


def counted_runs(folder: Path) -> Iterator[tuple[str, Counted]]:
    """MiniLM in `predict`, under a new head, and with its top two layers training."""
    workload, data = workloads.transformer(folder), texts(COUNTED_TEXTS)
    head = workload.policy("head")
    yield "predict", count_predict(workload.build("jax"), data)
    yield "head", count_fit(workload.build("jax").apply_policy(head), data, EPOCHS)
    top = head.unfreeze(*workload.stages[-2:])
    yield "top two layers", count_fit(workload.build("jax").apply_policy(top), data, EPOCHS)


_Shape = tuple[int, int]  # examples and tokens


@dataclass
class Seen:
    frozen: list[_Shape] = field(default_factory=list)
    trainable: list[_Shape] = field(default_factory=list)
    compiled: int = 0


@contextmanager
def watching() -> Iterator[Seen]:
    """Notes the shapes that JAX's programs are called with, and their compilations."""
    from unifreeze_jax._backend import JaxRunner
    from unifreeze_jax._bench._counts import _compiled
    from unifreeze_jax._prefix._split import JaxSplit
    from unifreeze_jax._step._stepper import JaxStepper

    seen, compiled = Seen(), _compiled()

    def watch(owner: type, name: str, shapes: list[_Shape], at: int) -> Any:
        method: Callable[..., object] = getattr(owner, name)

        def watched(*args: Any) -> object:
            arrays = (*args[at].inputs, *args[at].named.values())
            # Of a cut model's features, those by token are the hidden states.
            by_token = [a.shape[:2] for a in arrays if a.ndim == (2 if args[at].named else 3)]
            shapes.extend(by_token[:1])
            before = len(compiled)
            result = method(*args)
            seen.compiled += len(compiled) - before
            return result

        return mock.patch.object(owner, name, watched)

    with (
        watch(JaxRunner, "predict", seen.frozen, 2),
        watch(JaxSplit, "features", seen.frozen, 1),
        watch(JaxStepper, "train", seen.trainable, 2),
    ):
        yield seen


def _work(shapes: Sequence[_Shape]) -> int:
    """The multiplications of one of MiniLM's layers: its linear maps, and its attention."""
    return sum(size * width * (12 * _HIDDEN + 2 * width) * _HIDDEN for size, width in shapes)


def _real_work(data: uf.data.Sequences) -> int:
    return _work([(1, len(data[row]["input_ids"])) for row in range(len(data))])
