"""A cut model's frozen prefix on texts, of which each is computed and cached at its own width.

This is right only for a model that is known to ignore padding. An example's features are kept for
its real tokens and for one masked position, which is repeated up to a batch's width. Zeros would
not do there, since a feature may be a mask that is added to scores, or a divisor.
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._session import CacheSession, agree
from unifreeze._digests import digest_of, joined_digest
from unifreeze._dtypes import numpy_type
from unifreeze.backend._cut import Split
from unifreeze.backend._observed import Phase
from unifreeze.backend._prefix import Rows
from unifreeze.backend._step import Peers
from unifreeze.backend._structure import Array, Batch
from unifreeze.backend._texts import Texts

Features = list[NDArray[np.generic]]
Shape = tuple[int | None, ...]  # of one example's feature, with None for an axis of tokens

_SHAPES = b"shapes"  # an entry beside the examples, by which a longer prefix reads them


class TextPrefix:
    """Gives the features of batches of texts, for a split that it moves from shape to shape.

    Args:
        split: Computes the features.
        texts: The data set.
        session: Keeps the features, or None.
        peers: The processes that compute each batch together, if there are any.
        half: Whether some of the prefix may compute in 16 bits.
        phase: Where the hits and misses are noted.
    """

    def __init__(
        self,
        split: Split,
        texts: Texts,
        session: CacheSession | None,
        peers: Peers | None,
        half: bool,
        phase: Phase,
    ) -> None:
        self._split, self._texts, self._session = split, texts, session
        self._peers, self._half, self._phase = peers, half, phase
        self._sample = sample_of(texts)
        self._shapes = self._find_token_axes()
        self._end = self._end_of_prefix()
        self._fitting: dict[tuple[int, int], bool] = {}  # by the size and the width of a batch
        self._unseen = np.ones(len(texts.lengths), bool)
        self._computed: dict[int, bytes] = {}  # by row, the entries made for the present batch

    def serves(self, batch: Batch, rows: Rows) -> bool:
        """Gets the split ready for the rest of the model. False if its cut differs by width."""
        if self._shapes is None:
            return False
        for width in np.unique(self._texts.widths[rows]).tolist():
            if not self._fits(self._texts.sizes[width], width):
                return False
        return self._fits(len(rows), self._rest_width(batch)) and self._ready_rest(batch, rows)

    def features(self, batch: Batch, rows: Rows, cached: bool) -> tuple[Features, bool]:
        """The features of a batch that it serves, and whether any of the prefix ran."""
        self._computed = {}
        if self._session and cached:
            entries = self._look_up(self._session, rows)
        else:
            self._compute(rows)
            entries = [self._computed[row] for row in rows.tolist()]
        self._ready_rest(batch, rows)
        lengths = self._texts.lengths[rows].tolist()
        features = _stacked(entries, lengths, self._shapes or (), _width_of(batch))
        return features, bool(self._computed)

    def _find_token_axes(self) -> list[Shape] | None:
        """The features' shapes, from the cuts at two widths. None if an axis is of another kind."""
        narrow, *others = sorted(self._texts.sizes)
        other = others[0] if others else narrow - 1
        second = self._shapes_at(self._texts.sizes.get(other, self._sample.size), other)
        first = self._shapes_at(self._sample.size, narrow)
        if first is None or second is None or list(map(len, first)) != list(map(len, second)):
            return None
        shapes = [
            tuple(a if a == b else None for a, b in zip(one, two, strict=True))
            for one, two in zip(first, second, strict=True)
        ]
        explains = _sized(shapes, narrow) == first and _sized(shapes, other) == second
        return shapes if explains else None

    def _shapes_at(self, size: int, width: int) -> list[tuple[int, ...]] | None:
        serves = self._split.serves(self._texts.inputs(np.zeros(size, np.intp), width))
        return self._split.feature_shapes() if serves else None

    def _end_of_prefix(self) -> object:
        boundary = self._split.boundary() if self._shapes is not None else None
        return boundary and (boundary.after, boundary.stop)

    def _fits(self, size: int, width: int) -> bool:
        """Whether the model is cut at the same place for such batches as for the sample."""
        if (size, width) not in self._fitting:
            alike = self._shapes_at(size, width) == _sized(self._shapes or (), width)
            self._fitting[size, width] = alike and self._end_of_prefix() == self._end
        return self._fitting[size, width]

    def _rest_width(self, batch: Batch) -> int:
        """Where no feature has tokens, one graph of the rest serves all widths."""
        has_tokens = any(None in shape for shape in self._shapes or ())
        return _width_of(batch if has_tokens else self._sample)

    def _ready_rest(self, batch: Batch, rows: Rows) -> bool:
        width = self._rest_width(batch)
        same = width == _width_of(batch)
        return self._split.serves(batch if same else self._texts.inputs(rows, width))

    def _look_up(self, session: CacheSession, rows: Rows) -> list[bytes]:
        self._split.serves(self._sample)
        graph_key = _graph_key(self._split.recipe(self._sample))
        self._unseen[rows] = False
        kind = self._phase.kind

        def compute(places: Sequence[int], is_check: bool = False) -> list[bytes]:
            wanted = rows[list(places)]
            if session.peek(graph_key, [_SHAPES]) == [None]:
                session.put(graph_key, [_SHAPES], [json.dumps(self._shapes).encode()], kind)
            if self._peers:
                self._compute_together(self._peers, rows, needed=True)
            elif (ahead := self._compute_with_company(wanted, is_check)).size:
                entries = [self._computed[row] for row in ahead]
                session.put(graph_key, self._keys(ahead), entries, kind)
            return [self._computed[row] for row in wanted]

        def confirm(hits: Mapping[int, bytes]) -> bool:
            widths = {place: self._texts.widths[rows[place]] for place in hits}
            narrowest = min(widths.values())
            places = [place for place in hits if widths[place] == narrowest]
            places = places[: self._texts.sizes[narrowest]]
            pairs = zip(places, compute(places, is_check=True), strict=True)
            return all(self._agree(hits[place], new, rows[place]) for place, new in pairs)

        found = session.get_or_compute(graph_key, self._keys(rows), compute, confirm, kind)
        if self._peers:
            self._compute_together(self._peers, rows, needed=False)
        hits = len(rows) - len(found.misses)
        session.count(hits, len(found.misses))
        self._phase.add_examples(hits, found.misses.values())
        return found.entries

    def _compute_together(self, peers: Peers, rows: Rows, needed: bool) -> None:
        """Computes the whole batch if any process needs to, since they may find other things."""
        if not self._computed and b"\1" in peers.gather(bytes([needed])):
            self._compute(rows)

    def _compute_with_company(self, rows: Rows, is_check: bool) -> Rows:
        """Computes some rows, and gives the examples yet to come that filled up their groups."""
        texts = self._texts
        company = []
        for width, count in zip(*np.unique(texts.widths[rows], return_counts=True), strict=True):
            spare = -count % texts.sizes[width]
            company.append(np.flatnonzero(self._unseen & (texts.widths == width))[:spare])
        ahead = np.concatenate(company)
        self._unseen[ahead] = False
        self._compute(np.concatenate([rows, ahead]), self._shorter(is_check))
        return ahead

    def _compute(self, rows: Rows, shorter: Mapping[Hashable, bytes] | None = None) -> None:
        split = self._split
        for group, inputs in self._texts.groups(rows):
            split.serves(inputs)
            arrays = self._by_shortcut(group, inputs, shorter) or split.features(inputs)
            features = [split.to_numpy(array) for array in arrays]
            header = json.dumps([str(array.dtype) for array in features]).encode() + b"\n"
            for place, row in enumerate(group.tolist()):
                own = [array[place, ...] for array in features]
                kept = _at(own, self._shapes or (), np.arange(self._texts.lengths[row]))
                self._computed[row] = b"".join([header, *(array.tobytes() for array in kept)])

    def _shorter(self, is_check: bool) -> dict[Hashable, bytes]:
        """The graph keys of shorter prefixes by name. A check takes those that passed their own."""
        session = self._session
        assert session is not None
        self._split.serves(self._sample)
        keys = {way.name: _graph_key(way.recipe) for way in self._split.shortcuts(session.ends)}
        return {n: key for n, key in keys.items() if not is_check or session.has_passed_check(key)}

    def _by_shortcut(
        self, group: Rows, inputs: Batch, shorter: Mapping[Hashable, bytes] | None
    ) -> Sequence[Array] | None:
        """A group's features from a shorter prefix's, if the cache has those for all of it."""
        if self._session is None or shorter is None:
            return None
        rows = np.resize(group, inputs.size)
        for way in self._split.shortcuts(self._session.ends):
            if way.name not in shorter:
                continue
            asked = self._session.peek(shorter[way.name], [_SHAPES, *self._keys(rows)])
            found = [entry for entry in asked if entry is not None]
            if len(found) == len(asked):
                lengths = self._texts.lengths[rows].tolist()
                known = _stacked(found[1:], lengths, json.loads(found[0]), _width_of(inputs))
                return way.features(inputs, known)
        return None

    def _keys(self, rows: Rows) -> list[bytes]:
        """A digest of each example's inputs, at the positions that its entry holds."""
        lengths = self._texts.lengths[rows].tolist()
        given = self._texts.inputs(rows, max(lengths)).named
        named = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
        common = joined_digest([f"{name}{x.dtype}{x.shape[2:]}" for name, x in named.items()])
        return [
            digest_of(b"".join([common, *(x[place, :length].tobytes() for x in named.values())]))
            for place, length in enumerate(lengths)
        ]

    def _agree(self, stored: bytes, computed: bytes, row: int) -> bool:
        length = self._texts.lengths[row]
        both = (_unpacked(entry, self._shapes or (), length) for entry in (stored, computed))
        pairs = zip(*both, strict=True)
        return all(agree(old, new, self._half) for old, new in pairs)


def sample_of(texts: Texts) -> Batch:
    """Inputs in the shape of the narrowest group. They are traced, and never computed."""
    width = min(texts.sizes)
    return texts.inputs(np.zeros(texts.sizes[width], np.intp), width)


def _graph_key(recipe: bytes) -> bytes:
    return joined_digest([recipe, "at any width"])


def _stacked(
    entries: Sequence[bytes], lengths: Sequence[int], shapes: Sequence[Shape], width: int
) -> Features:
    """The features of a batch of some width, from its examples' entries."""
    widened = (
        _at(_unpacked(entry, shapes, length), shapes, np.minimum(np.arange(width), length - 1))
        for entry, length in zip(entries, lengths, strict=True)
    )
    return [np.stack(feature) for feature in zip(*widened, strict=True)]


def _at(features: Features, shapes: Sequence[Shape], positions: NDArray[np.intp]) -> Features:
    """One example's features at some positions, along every axis of tokens."""
    taken = []
    for array, shape in zip(features, shapes, strict=True):
        for axis in (axis for axis, size in enumerate(shape) if size is None):
            array = array.take(positions, axis)
        taken.append(array)
    return taken


def _unpacked(entry: bytes, shapes: Sequence[Shape], length: int) -> Features:
    """An entry's arrays, whose types its first line names."""
    start = entry.index(b"\n") + 1
    types = json.loads(entry[:start])
    features = []
    for shape, name in zip(_sized(shapes, length), types, strict=True):
        array = np.frombuffer(entry, numpy_type(name), prod(shape), start)
        features.append(array.reshape(shape))
        start += array.nbytes
    return features


def _width_of(batch: Batch) -> int:
    return batch.named["attention_mask"].shape[1]


def _sized(shapes: Sequence[Shape], width: int) -> list[tuple[int, ...]]:
    return [tuple(width if size is None else size for size in shape) for shape in shapes]
