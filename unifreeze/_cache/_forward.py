"""How batches reach the stepper: directly, or through a frozen prefix that is folded or cached."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._store import LIMIT_VARIABLE, Store, agree, bytes_for, checksum, memory_limit
from unifreeze._data import Arrays, BatchIndices, Stream, arrays_in
from unifreeze._tree._place import Place
from unifreeze.backend import Purpose, Request, Setup, Split, Stepper, Work
from unifreeze.backend.bundled import compiling

Scores = tuple[float, NDArray[Any] | None]  # the loss, and the logits if there are any

# Every fit cuts the model anew, which fewer steps on faster kernels cannot repay. It goes by the
# length of an epoch, not of the fit, so that a resumed run takes the same kernels.
_FEWEST_BATCHES = 8


class CachedForward:
    """One data set within one call. `watched` says that callbacks may write between epochs."""

    def __init__(
        self,
        place: Place,
        stepper: Stepper,
        data: Arrays | Stream,
        setup: Setup,
        cache: str,
        epochs: int,
        training: bool,
        watched: bool,
    ) -> None:
        self._place, self._stepper, self._peers, self.data = place, stepper, setup.peers, data
        self.notes: list[str] = []
        self._watched = watched
        self._refusal = ""
        if cache == "off":
            self._refusal = 'cache="off"'
        elif not isinstance(data, Arrays):
            self._refusal = "the data is an iterable, whose batches may differ from epoch to epoch"
        elif epochs < 2:
            self._refusal = "one epoch reads each example once"
        purpose: Purpose = "inference" if cache == "inference" else "train"
        needed = not self._refusal or (training and cache == "inference")
        short = (data.count() or _FEWEST_BATCHES) < _FEWEST_BATCHES
        self._plain = setup.kernels.off or short * "so short an epoch would not repay a cut"
        kernels = None if self._plain else setup.kernels
        self._request = Request(purpose if training else "evaluate", epochs, needed, kernels)
        self._work: Work | None = None
        self._split: Split | None = None
        self._store: Store | None = None
        self._served: dict[int, bool] = {}
        self._seen: Any = None

    def train(
        self, indices: BatchIndices, work: Work, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        features = self._features(indices, work)
        if features is None or self._split is None:
            return self._stepper.step(indices.batch, rates, seed)
        return self._split.step(features, indices.target, rates, seed)

    def evaluate(self, indices: BatchIndices, work: Work | None) -> Scores:
        features = self._features(indices, work) if work and self._request.needed else None
        if features is None or self._split is None:
            return self._stepper.evaluate(self._place.runnable(), indices.batch)
        return self._split.evaluate(features, indices.target)

    def recheck(self) -> None:
        """Drops what was computed from a value, setting or example that has changed since."""
        split = self._split
        if split is not None and not (split.current() and self._seen == self._fingerprint()):
            self._work = self._split = self._store = None

    def _features(self, indices: BatchIndices, work: Work) -> Sequence[Any] | None:
        if self._work is not work:
            return self._begin(indices, work)
        split, store, rows = self._split, self._store, indices.rows
        if split is None or not self._serves(split, indices):
            return None
        if store is None or rows is None:
            return split.features(indices.batch)
        if not store.holds(rows):
            wanted = store.wanted(rows)
            store.put(
                wanted, self._on_host(split.features(BatchIndices(indices.source, wanted).batch))
            )
        return store.get(rows)

    def _serves(self, split: Split, indices: BatchIndices) -> bool:
        if indices.rows is None or indices.size not in self._served:
            with compiling("Cutting the model"):
                self._served[indices.size] = split.serves(indices.batch)
        return self._served[indices.size]

    def _begin(self, indices: BatchIndices, work: Work) -> Sequence[Any] | None:
        """Cuts the model for the present policy, and gives the first batch's features."""
        self._work = work
        earlier, self._split, self._store, self._served = self._store, None, None, {}
        split: Split | str = "every value trains"
        if isinstance(self.data, Stream) and self._peers and self._peers.shards_batches:
            split = "each process has batches of its own, which the engine must join"
        elif not all(item.state.free for item in work.items):
            split = self._cut(indices)
        if isinstance(split, str):
            self.notes[:] = [f"The whole model runs at every step: {split}."]
            self.notes += [f"The cache is off: {self._refusal}."] if self._refusal else []
            return None
        self._split, self._served = split, {indices.size: True}
        seen, self._seen = self._seen, self._fingerprint() if self._watched else None
        features = split.features(indices.batch)
        self.notes[:] = split.notes
        if self._request.purpose == "inference":
            self.notes.append("The frozen prefix runs as at inference, without dropout.")
        if refusal := self._refusal or self._open(split, indices, self._on_host(features)):
            self.notes.append(f"The cache is off: {refusal}.")
        elif earlier and seen and seen == self._seen and self._continues(earlier, indices):
            self._store = earlier
        return features

    def _cut(self, indices: BatchIndices) -> Split | str:
        if self._plain and not self._request.needed:
            return self._plain
        data, batches = self.data, self.data.count()
        examples = data.size if isinstance(data, Arrays) else batches and batches * indices.size
        request = replace(self._request, examples=examples)
        with compiling("Cutting the model"):
            return self._stepper.split(indices.batch, request)

    def _open(self, split: Split, indices: BatchIndices, features: list[NDArray[Any]]) -> str:
        """Starts a cache with the first batch, or says why there can be none."""
        rows = indices.rows
        assert rows is not None and isinstance(self.data, Arrays)
        size, limit = bytes_for(self.data.size, features), memory_limit()
        if size > limit:
            return (
                f"it would take {size / 1e6:,.1f} MB, and the limit is {limit / 1e6:,.1f} MB "
                f"(set {LIMIT_VARIABLE} to change it)"
            )
        # Reversed, and with one example in another's place, which changes any batch statistic.
        order = np.arange(len(rows))[::-1].copy()
        order[-1] = order[0]
        again = split.features(BatchIndices(indices.source, rows[order]).batch)
        if not agree([array[order] for array in features], self._on_host(again)):
            return "the frozen prefix gives an example another output in another batch"
        self._store = Store(self.data.size, features)
        self._store.put(rows, features)
        self.notes.append(
            f"The frozen prefix is computed once an example, and cached ({size / 1e3:,.0f} kB)."
        )
        return ""

    def _continues(self, earlier: Store, indices: BatchIndices) -> bool:
        """Whether a cache from before a change of policy holds what the new prefix gives."""
        rows = indices.rows
        assert rows is not None and self._store is not None
        return earlier.holds(rows) and agree(earlier.get(rows), self._store.get(rows))

    def _fingerprint(self) -> Any:
        """Of the frozen values, and of the inputs that are held in memory."""
        assert self._work is not None
        frozen = [i for i in self._work.items if not i.state.free and i.value.shape is not None]
        held = []
        if isinstance(self.data, Arrays) and not self._refusal:
            held = [a for a in arrays_in(replace(self.data.whole, target=None)) if hasattr(a, "T")]
        values = checksum(item.value.read() for item in frozen)
        return [item.path for item in frozen], values, checksum(self._on_host(held))

    def _on_host(self, arrays: Sequence[Any]) -> list[NDArray[Any]]:
        return [self._place.backend.to_numpy(array) for array in arrays]
