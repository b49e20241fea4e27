"""`Views`: a few fixed versions of each example of a data set that augments at random."""

import copy
import os
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, SupportsIndex

import numpy as np
from xxhash import xxh32_intdigest

from unifreeze._engines import probe, registered
from unifreeze._errors import DataError, require_whole, warn
from unifreeze.backend import Backend, GlobalGenerator
from unifreeze.data._augmented import DataSet, example_digest

_OWN_GENERATOR = (
    "Two reads of one view differ, so Views cannot fix this data set's examples, and they will not "
    "be cached. It must draw from a global generator: random, np.random or the engine's. If it "
    "keeps one of its own, seed that from random.getrandbits(32) in __getitem__."
)

# Threads share the global generators, so they read in turn. A fork must not copy a held lock.
_reading = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release
    )


class Views:
    """A data set that gives one of `n` fixed versions of each example, so that they can be cached.

    Each read picks a view at random. It then seeds the global generators of Python, NumPy and the
    engines for that example and view, reads `dataset`, and puts the generators back. A seed that
    made a loop over `dataset` repeatable does the same for a loop over its views. A `Trainer`
    that is given it without a loader takes the views in turn, one for each epoch. Its
    evaluation, and `predict`, always take the first.

    Args:
        dataset: Has a length, and augments an example at random whenever it is indexed.
        n: How many versions each example has.
        seed: Decides what the versions are.

    Example:
        >>> class Noisy:
        ...     def __len__(self):
        ...         return 10
        ...
        ...     def __getitem__(self, row):
        ...         return row + np.random.normal()
        >>> views = uf.data.Views(Noisy(), 4)
        >>> len({views[0] for _ in range(100)})
        4
    """

    def __init__(self, dataset: DataSet, n: int, seed: int = 0) -> None:
        _require_data_set(dataset)
        require_whole("n", n, 1)
        require_whole("seed", seed, 0)
        self.dataset = dataset
        self.n = int(n)
        self.seed = int(seed)
        self._chooser: str | None = None  # the name of the generator that picks the views
        self._view: int | None = None  # the one that every read gives
        _generators()  # so that forked workers need not each import the backends

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: SupportsIndex) -> Any:
        number = range(len(self))[row]
        generators = _generators()
        with _reading:
            if self._chooser not in generators:
                self._chooser = self._generator_in_use(generators)
            # A counter of reads would not do, since a loader's workers begin anew in each epoch.
            view = generators[self._chooser].draw() if self._view is None else self._view
            with self._seeded(generators, number, view % self.n):
                return self.dataset[number]

    def __repr__(self) -> str:
        return f"Views({self.dataset!r}, {self.n}, seed={self.seed})"

    def _at(self, view: int) -> "Views":
        """A copy that gives one view of every example. The numbers go round."""
        fixed = copy.copy(self)
        fixed._view = view
        return fixed

    @contextmanager
    def _seeded(
        self, generators: Mapping[str, GlobalGenerator], row: int, view: int
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for name, generator in generators.items():
                # Each has a seed of its own, since NumPy's and torch's would give the same bits.
                seed = xxh32_intdigest(f"{name} {self.seed} {row} {view}".encode())
                stack.enter_context(generator.seeded(seed))
            yield

    def _generator_in_use(self, generators: Mapping[str, GlobalGenerator]) -> str:
        """The name of a generator that the data set draws from, and that its user thus seeds.

        It reads the first example twice, and warns if seeding does not fix it.
        """
        with self._seeded(generators, 0, 0):
            untouched = {name: generator.draw() for name, generator in generators.items()}
        with self._seeded(generators, 0, 0):
            first = example_digest(self.dataset[0])
            used = [name for name in generators if generators[name].draw() != untouched[name]]
        with self._seeded(generators, 0, 0):
            again = example_digest(self.dataset[0])
        if first != again:
            warn(_OWN_GENERATOR)
        return used[0] if used else "random"


class _PythonGenerator(GlobalGenerator):
    def draw(self) -> int:
        return random.getrandbits(31)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


class _NumpyGenerator(GlobalGenerator):
    def draw(self) -> int:
        return int(np.random.randint(2**31 - 1))

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        state = np.random.get_state(legacy=False)
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(state)


def _generators() -> dict[str, GlobalGenerator]:
    """The global generators by name: Python's, NumPy's, and those of the imported engines."""
    found: dict[str, GlobalGenerator] = {"random": _PythonGenerator(), "numpy": _NumpyGenerator()}
    for name in registered():
        backend = probe(name) if name in sys.modules else None
        if isinstance(backend, Backend) and backend.generator:
            found[name] = backend.generator
    return found


def _require_data_set(dataset: object) -> None:
    cls = type(dataset)
    is_indexed = hasattr(cls, "__len__") and hasattr(cls, "__getitem__")
    is_fixed = isinstance(dataset, str | list | tuple | dict | np.ndarray)
    if is_fixed or not is_indexed:
        raise DataError(
            f"Views takes a data set that augments when it is indexed, not a {cls.__name__}. Pass "
            "an object with __len__ and __getitem__, and make any loader from the Views."
        )
