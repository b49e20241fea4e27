"""The features of a cut model, looked up by content. Only what one example decides is stored."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._cost_model import CostModel
from unifreeze._cache._session import CacheSession, Found, agree
from unifreeze._digests import array_digest, digest_of, joined_digest
from unifreeze._dtypes import numpy_type
from unifreeze._errors import EngineError
from unifreeze.backend._cut import Prefix
from unifreeze.backend._observed import Phase
from unifreeze.backend._prefix import Rows
from unifreeze.backend._step import Peers
from unifreeze.backend._structure import Array, Batch, leaves_in, map_leaves

Features = list[NDArray[np.generic]]
Layout = list[tuple[list[int], str]]  # the shape and type of each of an example's features

_LAYOUT = b"layout"  # an entry beside the examples, with which a later run computes nothing at all


class GraphCache:
    """The cache in front of one split.

    Args:
        split: Computes the features.
        session: Keeps them.
        data: The data set, if its examples may be read out of turn to fill up a batch.
        peers: The processes that compute each batch together, if there are any.
        half: Whether some of the prefix may compute in 16 bits.
        phase: Where the hits and misses are noted.
    """

    def __init__(
        self,
        split: Prefix,
        session: CacheSession,
        data: Batch | None,
        peers: Peers | None,
        half: bool,
        phase: Phase,
    ) -> None:
        self._split, self._session, self._peers = split, session, peers
        self._half, self._phase = half, phase
        self._data = None if peers else data
        self._unseen = np.ones(self._data.size if self._data else 0, bool)
        self._layouts: dict[bytes, Layout] = {}
        # Processes that compute together must not decide apart, each by its own clock.
        self._costs = CostModel(judges=session.judges and peers is None)
        self._computed: Features | None = None  # of the present batch
        self._compute_seconds: float | None = None  # for the present batch; None if none was needed

    def features(self, batch: Batch, rows: Rows | None) -> tuple[Sequence[Array], bool]:
        """The features of the batch that the split is ready for, and whether the prefix ran."""
        if not self._costs.wants(lambda first: _example_keys(self._on_host(batch), first)):
            self._phase.caching = self._costs.decision
            return self._split.features(batch), True
        # Before the clock starts, since a batch on a device may wait for the last step to end.
        on_host = self._on_host(batch)
        start = time.perf_counter()
        self._computed = self._compute_seconds = None
        if self._data and rows is not None:
            self._unseen[rows] = False
        graph_key = self._split.recipe(batch)
        layout = self._layout(graph_key, batch)
        found = self._session.get_or_compute(
            graph_key,
            _example_keys(on_host),
            lambda missing: self._entries(graph_key, batch, rows, missing),
            lambda hits: self._confirm(batch, layout, hits),
            self._phase.kind,
        )
        if self._computed is None and self._any_peer_computes(False):
            self._computed = self._compute(batch)
        features = _unpacked(found.entries, layout) if self._computed is None else self._computed
        self._record(batch.size, found, time.perf_counter() - start)
        return features, self._compute_seconds is not None

    def _record(self, size: int, found: Found, seconds: float) -> None:
        hits = size - len(found.misses)
        self._session.count(hits, len(found.misses))
        self._phase.add_examples(hits, found.misses.values())
        computing = self._compute_seconds or 0.0
        self._costs.record(seconds - computing, computing, size, len(found.misses))
        self._phase.caching = self._costs.decision

    def _layout(self, graph_key: bytes, batch: Batch) -> Layout:
        """How the entries of a graph are laid out. If no run has stored that, it is computed."""
        if graph_key not in self._layouts:
            (entry,) = self._session.peek(graph_key, [_LAYOUT])
            if entry is None:
                forms = [(array.shape[1:], str(array.dtype)) for array in self._whole(batch)]
                entry = json.dumps(forms).encode()
                self._session.put(graph_key, [_LAYOUT], [entry], self._phase.kind)
            self._layouts[graph_key] = json.loads(entry)
        return self._layouts[graph_key]

    def _confirm(self, batch: Batch, layout: Layout, hits: Mapping[int, bytes]) -> bool:
        """Whether some hits equal what is computed for them in this batch."""
        whole = self._whole(batch, is_check=True)
        pairs = zip(_unpacked(list(hits.values()), layout), whole, strict=True)
        return all(agree(stored, computed[list(hits)], self._half) for stored, computed in pairs)

    def _entries(
        self, graph_key: bytes, batch: Batch, rows: Rows | None, missing: Sequence[int]
    ) -> list[bytes]:
        """Computes the entries at some places of a batch.

        A graph computes whole batches, so examples yet to come take the places of the hits.
        """
        spare = batch.size - len(missing)
        if self._computed is not None or rows is None or not (spare and self._unseen.any()):
            return _packed(self._whole(batch), missing)
        assert self._data is not None
        ahead = np.flatnonzero(self._unseen)[:spare]
        self._unseen[ahead] = False
        wanted = np.concatenate([rows[list(missing)], ahead])
        filled = _take(self._data, np.resize(wanted, batch.size))
        entries = _packed(self._compute(filled), range(len(wanted)))
        keys = _example_keys(filled)[: len(wanted)]
        early = slice(len(missing), None)
        self._session.put(graph_key, keys[early], entries[early], self._phase.kind)
        return entries[: len(missing)]

    def _whole(self, batch: Batch, is_check: bool = False) -> Features:
        """The computed features of the present batch."""
        if self._computed is None:
            self._any_peer_computes(True)
            self._computed = self._compute(batch, is_check)
        return self._computed

    def _any_peer_computes(self, this_one: bool) -> bool:
        """Asked once for each batch, since processes that share a folder may find other things."""
        return self._peers is not None and b"\1" in self._peers.gather(bytes([this_one]))

    def _compute(self, batch: Batch, is_check: bool = False) -> Features:
        start = time.perf_counter()
        arrays = self._by_shortcut(batch, is_check) or self._split.features(batch)
        features = [self._split.to_numpy(array) for array in arrays]
        self._compute_seconds = time.perf_counter() - start
        if not all(_has_rows(array, batch.size) for array in features):
            raise EngineError("A split's features must each have one row for each example.")
        return features

    def _by_shortcut(self, batch: Batch, is_check: bool) -> Sequence[Array] | None:
        """The features from a shorter prefix's, if the cache has those for the whole batch.

        A check relies only on entries that have passed their own.
        """
        if self._peers:  # they must all run the same program, and may find other entries
            return None
        for shortcut in self._split.shortcuts(self._session.ends):
            if is_check and not self._session.has_passed_check(shortcut.recipe):
                continue
            keys = [_LAYOUT, *_example_keys(self._on_host(batch))]
            found = [each for each in self._session.peek(shortcut.recipe, keys) if each is not None]
            if len(found) == len(keys):
                return shortcut.features(batch, _unpacked(found[1:], json.loads(found[0])))
        return None

    def _on_host(self, batch: Batch) -> Batch:
        def convert(leaf: object) -> object:
            return self._split.to_numpy(leaf) if hasattr(leaf, "shape") else leaf

        inputs, named = map_leaves(convert, (batch.inputs, batch.named))
        return Batch(inputs, named, batch.target)


def _has_rows(leaf: object, size: int) -> bool:
    return getattr(leaf, "shape", ())[:1] == (size,)


def _take(data: Batch, rows: Rows) -> Batch:
    """The inputs at some rows of a data set of NumPy arrays, in the machine's byte order."""

    def pick(leaf: object) -> object:
        if not (isinstance(leaf, np.ndarray) and leaf.ndim):
            return leaf
        return leaf[rows].astype(leaf.dtype.newbyteorder("="), copy=False)

    return map_leaves(pick, replace(data, target=None))


def _example_keys(inputs: Batch, first: int | None = None) -> list[bytes]:
    """A digest of all the inputs that each example sees, for so many first examples or for all."""
    size = inputs.size
    shared, columns = [], []
    for array in leaves_in((inputs.inputs, inputs.named)):
        if _has_rows(array, size):
            shared.append(f"{array.dtype}{array.shape[1:]}".encode())
            columns.append(map(digest_of, _rows(array[:first])))
        elif hasattr(array, "shape"):
            shared.append(array_digest(array))
    common = joined_digest(shared)
    return [digest_of(b"".join((common, *row))) for row in zip(*columns, strict=True)]


def _rows(array: NDArray[np.generic]) -> NDArray[np.uint8]:
    """The bytes of an array, as one row for each example."""
    return np.ascontiguousarray(array).reshape(len(array), prod(array.shape[1:])).view(np.uint8)


def _packed(features: Features, places: Sequence[int]) -> list[bytes]:
    """One entry for each of some examples, which holds its row of every feature."""
    rows = list(map(_rows, features))
    return [b"".join(array[place].data for array in rows) for place in places]


def _unpacked(entries: Sequence[bytes], layout: Layout) -> Features:
    """The inverse of `_packed`."""
    table = np.frombuffer(b"".join(entries), np.uint8).reshape(len(entries), -1)
    ends = accumulate(prod(shape) * numpy_type(dtype).itemsize for shape, dtype in layout)
    return [
        np.ascontiguousarray(columns).view(dtype).reshape(len(entries), *shape)
        for columns, (shape, dtype) in zip(np.hsplit(table, list(ends)[:-1]), layout, strict=True)
    ]
