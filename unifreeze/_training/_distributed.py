"""Keeping several processes in step: their shares, their starting values and their policy."""

import io
import struct
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._digests import array_digest
from unifreeze._errors import DataError, PolicyError, UnifreezeError
from unifreeze._tree._scan import Scope
from unifreeze.backend import Backend, Peers, Share
from unifreeze.data._batches import BatchIndices, arrays_in

# Every meeting is one message of this form, so that processes which expect different things
# still meet, and get an error instead of waiting for each other for ever.
_MESSAGE = struct.Struct("<BI4d")
_DOINGS = (
    "taking a step",
    "ending an epoch",
    "evaluating",
    "ending an evaluation",
    "saving",
    "resuming an epoch",
)
STEP, EPOCH_END, EVALUATION, EVALUATION_END, SAVE, RESUME = range(len(_DOINGS))


class ProcessGroup:
    """In a run of one process, `peers` is None and nothing is exchanged."""

    def __init__(self, backend: Backend, peers: Peers | None) -> None:
        self.peers = peers
        self._backend = backend
        self._equalised: dict[Hashable, Any] = {}

    def part(self, indices: BatchIndices, training: bool) -> BatchIndices:
        """This process's rows of a batch that all of them hold."""
        peers = self.peers
        if peers is None or indices.rows is None or (training and peers.shards_batches):
            return indices
        rows = indices.rows[peers.rank :: peers.size]
        # A process that is left without examples must still take part in every exchange.
        return (
            BatchIndices(indices.source, rows)
            if len(rows)
            else BatchIndices(indices.source, indices.rows[:1], True)
        )

    def all_gather(
        self, doing: int, numbers: Sequence[float] = (), policy: int = 0
    ) -> list[Sequence[float]]:
        """Every process's numbers, once all are doing the same thing under the same policy."""
        if self.peers is None:
            return [numbers]
        message = _MESSAGE.pack(doing, policy, *numbers, *[0] * (4 - len(numbers)))
        heard = [_MESSAGE.unpack(each) for each in self.peers.gather(message)]
        for rank, (other, other_policy, *_) in enumerate(heard):
            if other != heard[0][0]:
                raise DataError(
                    f"Process 0 is {_DOINGS[heard[0][0]]} while process {rank} is "
                    f"{_DOINGS[other]}. Make the same calls in every process, with the same "
                    "number of batches."
                )
            if other_policy != heard[0][1]:
                raise PolicyError(
                    f"Process {rank} has another policy or model than process 0. Make every "
                    "freeze, unfreeze and replace in all processes, before the same step."
                )
        return [each[2 : 2 + len(numbers)] for each in heard]

    def share(
        self, indices: BatchIndices, count: float, policy: int, anew: bool
    ) -> tuple[Share, bool, float]:
        """Agrees on a step, on whether any process must set up `anew`, and on its targets."""
        assert self.peers is not None
        size = 0 if indices.stand_in else indices.size
        shapes = zlib.crc32(repr([tuple(a.shape[1:]) for a in arrays_in(indices.source)]).encode())
        heard = self.all_gather(STEP, (size, size and count, shapes, anew), policy)
        sizes, targets, layouts, renewing = zip(*heard, strict=True)
        share = Share(
            sizes=tuple(map(int, sizes)),
            weight=targets[self.peers.rank] / (sum(targets) or 1),
            alike=len(set(layouts)) == 1,
            whole=self.peers.shards_batches and indices.rows is not None,
        )
        return share, any(renewing), sum(targets)

    def equalise(self, scope: Scope) -> None:
        """Gives all processes the first one's values, sending only new ones that differ."""
        assert self.peers is not None
        uses = [u for u in scope.entries.values() if u.value.shape is not None]
        fresh = [u.value for u in uses if (u.node.layer.identity, u.name) not in self._equalised]
        self._equalised = {(use.node.layer.identity, use.name): use for use in uses}
        if len({count for (count,) in self.all_gather(STEP, (len(fresh),))}) > 1:
            raise UnifreezeError("A layer was replaced in some processes only. Replace it in all.")
        if not fresh:
            return
        sums = np.frombuffer(b"".join(array_digest(value.read())[:8] for value in fresh), np.uint64)
        heard = np.array(
            [np.frombuffer(each, np.uint64) for each in self.peers.gather(sums.tobytes())]
        )
        for value, differs in zip(fresh, (heard != heard[0]).any(0), strict=True):
            if differs:
                own = value.read()
                first = self.peers.gather(own.tobytes())[0]
                value.write(np.frombuffer(first, own.dtype).reshape(own.shape))

    def gather(self, arrays: Sequence[NDArray[Any]]) -> list[list[NDArray[Any]]]:
        """Every process's arrays, which may differ in number and size."""
        if self.peers is None:
            return [list(arrays)]
        np.savez(file := io.BytesIO(), *arrays)
        lengths = [int(length) for (length,) in self.all_gather(EVALUATION_END, (file.tell(),))]
        heard = self.peers.gather(file.getvalue().ljust(max(lengths)))
        files = (np.load(io.BytesIO(each[:n])) for each, n in zip(heard, lengths, strict=True))
        return [[file[name] for name in file.files] for file in files]


def policy_digest(scope: Scope) -> int:
    items = scope.items()
    described = [(i.path, i.value.shape, i.state.free, i.state.rows, i.state.axis) for i in items]
    return zlib.crc32(repr(described).encode())
