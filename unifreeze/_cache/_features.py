"""The features of a cut model, looked up by content. Only what one example decides is stored."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._store import Usage
from unifreeze._data import BatchIndices, size_of, take
from unifreeze._dtypes import numpy_type
from unifreeze.backend import Batch, Peers, Split, leaves_in, map_leaves
from unifreeze.backend.bundled import array_digest, digest_of, joined_digest

Features = Sequence[NDArray[Any]]
Layout = list[tuple[list[int], str]]  # the shape and type of each of an example's features

# Every size of batch is compared with this one, and shares its entries if the two agree.
_TRIAL_SIZE = 5
_MIXES = "the frozen prefix gives an example another output in another batch"
_NO_TRIAL = (
    "the model does not take other sizes of batch, so nothing shows that it keeps examples apart"
)


class FeatureCache:
    """The cache in front of one split.

    Args:
        ahead: The data set, if its examples may be read out of turn to fill up a batch.
        joint: The processes that compute each batch together, if there are any.
    """

    def __init__(
        self,
        split: Split,
        usage: Usage,
        to_numpy: Callable[[Any], Any],
        ahead: Batch | None,
        joint: Peers | None,
    ) -> None:
        self._split, self._usage, self._to_numpy, self._ahead = (
            split,
            usage,
            to_numpy,
            None if joint else ahead,
        )
        self._joint = joint
        self._unseen = np.ones(size_of(self._ahead) if self._ahead else 0, bool)
        self._name = os.urandom(16)
        self._verdicts: dict[bytes, tuple[bytes, Layout] | None] = {}
        self.refusal = ""

    def features(self, indices: BatchIndices) -> Sequence[Any]:
        """Of a batch that the split has just been made ready for."""
        batch, computed = indices.batch, None
        inputs = self._on_host(batch)
        exact = self._recipe(batch)
        if exact not in self._verdicts and self._in_any(not self._recall(exact)):
            computed = self._compute(batch)
            self._verdicts[exact] = self._judge(exact, inputs, computed)
        if (verdict := self._verdicts[exact]) is None:
            return computed or self._split.features(batch)
        (recipe, layout), examples = verdict, _examples(inputs)
        entries = self._usage.find(recipe, examples)
        missing = [place for place, entry in enumerate(entries) if entry is None]
        self._usage.count(len(entries) - len(missing), len(missing))
        if indices.rows is not None and self._ahead:
            self._unseen[indices.rows] = False
        if missing and not computed and len(missing) < len(entries) and self._unseen.any():
            self._fill_up(indices, missing, recipe, entries)
        elif self._in_any(bool(missing)):
            computed = computed or self._compute(batch)
            self._usage.keep(recipe, [examples[i] for i in missing], _packed(computed, missing))
            return computed
        return _unpacked(entries, layout)

    def _fill_up(
        self, indices: BatchIndices, missing: list[int], recipe: bytes, entries: list[Any]
    ) -> None:
        """A graph computes whole batches, so examples yet to come take the places of the hits."""
        assert indices.rows is not None and self._ahead
        others = np.flatnonzero(self._unseen)[: len(entries) - len(missing)]
        self._unseen[others] = False
        new = np.concatenate([indices.rows[missing], others])
        batch = take(self._ahead, np.resize(new, len(entries)))
        made = _packed(self._compute(batch), range(len(new)))
        self._usage.keep(recipe, _examples(self._on_host(batch))[: len(new)], made)
        for place, entry in zip(missing, made, strict=False):
            entries[place] = entry

    def _in_any(self, lacking: bool) -> bool:
        """Processes that share a folder may find different things, and must compute in step."""
        return b"\1" in self._joint.gather(bytes([lacking])) if self._joint else lacking

    def _recipe(self, batch: Batch) -> bytes:
        if (recipe := self._split.recipe(batch)) is not None:
            return recipe
        forms = (getattr(leaf, "shape", leaf) for leaf in leaves_in((batch.inputs, batch.named)))
        return joined_digest([self._name, *map(repr, forms)])

    def _recall(self, exact: bytes) -> bool:
        """A verdict is kept in the cache too, so that a later run computes nothing at all."""
        if (entry := self._usage.find(exact, [b"verdict"])[0]) is not None:
            recipe, layout = json.loads(entry)
            self._verdicts[exact] = bytes.fromhex(recipe), layout
        return entry is not None

    def _judge(
        self, exact: bytes, inputs: Batch, features: Features
    ) -> tuple[bytes, Layout] | None:
        """Computes two of the examples again, among others of other values and in other places."""
        size = size_of(inputs)
        if not all(_has_rows(array, size) for array in features):
            self.refusal = "an input that has no row for each example reaches past the prefix"
            return None
        trial = map_leaves(lambda leaf: _trial_of(leaf) if _has_rows(leaf, size) else leaf, inputs)
        try:
            served = self._split.serves(trial)
            again, recipe = (self._compute(trial), self._recipe(trial)) if served else ([], b"")
        except Exception:  # a model that fixes its batch's size fails in any way on another
            served = False
        self._split.serves(inputs)
        if not served or not _agree([a[[-1, 0]] for a in features], [a[1:3] for a in again]):
            self.refusal = _MIXES if served else _NO_TRIAL
            return None
        layout = [(list(array.shape[1:]), str(array.dtype)) for array in features]
        self._usage.keep(exact, [b"verdict"], [json.dumps([recipe.hex(), layout]).encode()])
        return recipe, layout

    def _compute(self, batch: Batch) -> list[NDArray[Any]]:
        return [self._to_numpy(array) for array in self._split.features(batch)]

    def _on_host(self, batch: Batch) -> Batch:
        def convert(leaf: Any) -> Any:
            return self._to_numpy(leaf) if hasattr(leaf, "shape") else leaf

        return map_leaves(convert, replace(batch, target=None))


def _has_rows(leaf: Any, size: int) -> bool:
    return getattr(leaf, "shape", ())[:1] == (size,)


def _trial_of(array: NDArray[Any]) -> NDArray[Any]:
    """The others get new extremes where they can. An index must stay valid, so it becomes 0."""
    trial = array[np.resize([0, -1], _TRIAL_SIZE)]
    if array.dtype.kind in "biu":
        trial[[0, 3]] = 0
    else:
        with np.errstate(all="ignore"):
            trial[0], trial[3] = 4 * abs(trial[0]) + 3, -4 * abs(trial[3]) - 3
    return trial


def _examples(inputs: Batch) -> list[bytes]:
    size, leaves = size_of(inputs), leaves_in((inputs.inputs, inputs.named))
    shared, columns = [], []
    for array in (leaf for leaf in leaves if hasattr(leaf, "shape")):
        if _has_rows(array, size):
            shared.append(f"{array.dtype}{array.shape[1:]}".encode())
            columns.append(map(digest_of, _rows(array)))
        else:
            shared.append(array_digest(array))
    common = joined_digest(shared)
    return [digest_of(b"".join((common, *row))) for row in zip(*columns, strict=True)]


def _rows(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(len(array), prod(array.shape[1:])).view(np.uint8)


def _packed(features: Features, places: Sequence[int]) -> list[bytes]:
    rows = list(map(_rows, features))
    return [b"".join(array[place].data for array in rows) for place in places]


def _unpacked(entries: Sequence[Any], layout: Layout) -> list[NDArray[Any]]:
    table = np.frombuffer(b"".join(entries), np.uint8).reshape(len(entries), -1)
    ends = accumulate(prod(shape) * numpy_type(dtype).itemsize for shape, dtype in layout)
    return [
        np.ascontiguousarray(columns).view(dtype).reshape(len(entries), *shape)
        for columns, (shape, dtype) in zip(np.hsplit(table, list(ends)[:-1]), layout, strict=True)
    ]


def _agree(left: Features, right: Features) -> bool:
    """Whether two computations of the same features differ by rounding at most."""
    if [(a.shape, a.dtype) for a in left] != [(b.shape, b.dtype) for b in right]:
        return False
    for a, b in zip(left, right, strict=True):
        tolerance = 0 if a.dtype.kind in "biu" else 2e-2 if a.dtype.itemsize == 2 else 2e-5
        a, b = a.astype(np.float64), b.astype(np.float64)
        # Masks hold infinities, or the largest numbers that there are.
        scale = np.abs(a[np.abs(a) < 1e8]).max(initial=0)
        if not np.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True):
            return False
    return True
