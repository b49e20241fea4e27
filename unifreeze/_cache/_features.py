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

from unifreeze._cache._session import Usage
from unifreeze._data import BatchIndices, size_of, take
from unifreeze._dtypes import numpy_type
from unifreeze.backend import Batch, Peers, Split, leaves_in, map_leaves
from unifreeze.backend.bundled import Features, Phase, array_digest, digest_of, joined_digest

Layout = list[tuple[list[int], str]]  # the shape and type of each of an example's features

_LAYOUT = b"layout"  # an entry beside the examples, with which a later run computes nothing at all


class FeatureCache:
    """The cache in front of one split.

    Args:
        ahead: The data set, if its examples may be read out of turn to fill up a batch.
        joint: The processes that compute each batch together, if there are any.
        half: Whether some of the prefix may compute in 16 bits.
        phase: Where the hits and misses are noted.
    """

    def __init__(
        self,
        split: Split,
        usage: Usage,
        to_numpy: Callable[[Any], Any],
        ahead: Batch | None,
        joint: Peers | None,
        half: bool,
        phase: Phase,
    ) -> None:
        self._split, self._usage, self._to_numpy = split, usage, to_numpy
        self._ahead = None if joint else ahead
        self._joint, self._half, self._phase = joint, half, phase
        self._unseen = np.ones(size_of(self._ahead) if self._ahead else 0, bool)
        self._name = os.urandom(16)
        self._layouts: dict[bytes, Layout] = {}
        self.refusal = ""
        self.computed = 0  # how many times the prefix has run

    def features(self, indices: BatchIndices) -> Sequence[Any]:
        """The features of a batch that the split has just been made ready for."""
        batch = indices.batch
        recipe, examples = self._recipe(batch), _examples(self._on_host(batch))
        layout = self._layout(recipe)
        entries = self._usage.find(recipe, examples) if layout else [None] * len(examples)
        found = [place for place, entry in enumerate(entries) if entry is not None]
        missing = [place for place, entry in enumerate(entries) if entry is None]
        self._usage.count(len(found), len(missing))
        reasons = self._usage.why_missed(recipe, [examples[place] for place in missing])
        self._phase.add_examples(len(found), reasons)
        if indices.rows is not None and self._ahead:
            self._unseen[indices.rows] = False
        unchecked = self._usage.unchecked(recipe, examples) and bool(found)
        if not self._in_any(bool(missing) or unchecked):
            return _unpacked(entries, layout)
        if found and not unchecked and self._unseen.any():
            self._fill_up(indices, missing, recipe, entries)
            return _unpacked(entries, layout)
        computed = self._compute(batch)
        if not all(_has_rows(array, len(examples)) for array in computed):
            self.refusal = "an input that has no row for each example reaches past the prefix"
            return computed
        if unchecked:
            stored = _unpacked([entries[place] for place in found], layout)
            self._usage.check(recipe, stored, [array[found] for array in computed], self._half)
        if not layout:
            self._keep_layout(recipe, computed)
        self._usage.keep(recipe, [examples[place] for place in missing], _packed(computed, missing))
        return computed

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

    def _layout(self, recipe: bytes) -> Layout:
        """How the entries of a recipe are laid out. Empty if none was ever computed."""
        if recipe not in self._layouts and (entry := self._usage.peek(recipe, [_LAYOUT])[0]):
            self._layouts[recipe] = json.loads(entry)
        return self._layouts.get(recipe, [])

    def _keep_layout(self, recipe: bytes, features: Features) -> None:
        self._layouts[recipe] = [(list(array.shape[1:]), str(array.dtype)) for array in features]
        self._usage.keep(recipe, [_LAYOUT], [json.dumps(self._layouts[recipe]).encode()])

    def _compute(self, batch: Batch) -> list[NDArray[Any]]:
        self.computed += 1
        return [self._to_numpy(array) for array in self._split.features(batch)]

    def _on_host(self, batch: Batch) -> Batch:
        def convert(leaf: Any) -> Any:
            return self._to_numpy(leaf) if hasattr(leaf, "shape") else leaf

        return map_leaves(convert, replace(batch, target=None))


def _has_rows(leaf: Any, size: int) -> bool:
    return getattr(leaf, "shape", ())[:1] == (size,)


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
