"""Keeping several processes in step: their shares, their starting values and their policy."""

import io
import struct
import zlib
from collections.abc import Hashable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from unifreeze._digests import array_digest
from unifreeze._errors import DataError, PolicyError, UnifreezeError
from unifreeze._tree._scan import Scope, Use
from unifreeze.backend import Backend, Peers, Share
from unifreeze.data._batches import BatchIndices, arrays_in

# Every all-gather is one message of this form, so that processes which expect different things
# get an error instead of waiting for each other for ever.
_MESSAGE = struct.Struct("<BI4d")


class Doing(Enum):
    """What a process is doing when it calls `all_gather`, in the words of an error."""

    STEP = "taking a step"
    EPOCH_END = "ending an epoch"
    EVALUATION = "evaluating"
    EVALUATION_END = "ending an evaluation"
    SAVE = "saving"
    RESUME = "resuming an epoch"


_DOINGS = list(Doing)  # a message holds the place in this list


class ProcessGroup:
    """The processes of a run. With only one, `peers` is None and nothing is exchanged."""

    def __init__(self, backend: Backend, peers: Peers | None) -> None:
        self.peers = peers
        self._backend = backend
        self._equalised: dict[Hashable, Use] = {}

    def part(self, indices: BatchIndices, training: bool) -> BatchIndices:
        """This process's rows of a batch that all of them hold."""
        peers = self.peers
        if peers is None or indices.rows is None or (training and peers.shards_batches):
            return indices
        rows = indices.rows[peers.rank :: peers.size]
        if len(rows):
            return BatchIndices(indices.source, rows)
        # A process that is left without examples must still take part in every exchange.
        return BatchIndices(indices.source, indices.rows[:1], stand_in=True)

    def all_gather(
        self, doing: Doing, numbers: Sequence[float] = (), policy: int = 0
    ) -> list[Sequence[float]]:
        """Every process's numbers, once all are doing the same thing under the same policy."""
        if self.peers is None:
            return [numbers]
        message = _MESSAGE.pack(_DOINGS.index(doing), policy, *numbers, *[0] * (4 - len(numbers)))
        heard = [_MESSAGE.unpack(each) for each in self.peers.gather(message)]
        first_doing, first_policy, *_ = heard[0]
        for rank, (other_doing, other_policy, *_) in enumerate(heard):
            if other_doing != first_doing:
                raise DataError(
                    f"Process 0 is {_DOINGS[first_doing].value} while process {rank} is "
                    f"{_DOINGS[other_doing].value}. Make the same calls in every process, with "
                    "the same number of batches."
                )
            if other_policy != first_policy:
                raise PolicyError(
                    f"Process {rank} has another policy or model than process 0. Make every "
                    "freeze, unfreeze and replace in all processes, before the same step."
                )
        return [each[2 : 2 + len(numbers)] for each in heard]

    def all_sum(self, doing: Doing, numbers: Sequence[float]) -> list[float]:
        """Each of some numbers, summed over the processes."""
        return [sum(each) for each in zip(*self.all_gather(doing, numbers), strict=True)]

    def share(
        self, indices: BatchIndices, count: float, policy: int, anew: bool
    ) -> tuple[Share, bool, float]:
        """Agrees on the next step with the other processes.

        Gives this one's share, whether any must set up `anew`, and the targets of all.
        """
        assert self.peers is not None
        size = 0 if indices.stand_in else indices.size
        shapes = zlib.crc32(repr([tuple(a.shape[1:]) for a in arrays_in(indices.source)]).encode())
        heard = self.all_gather(Doing.STEP, (size, count if size else 0, shapes, anew), policy)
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
        fresh = [u.value for u in uses if u.key not in self._equalised]
        self._equalised = {use.key: use for use in uses}
        if len({count for (count,) in self.all_gather(Doing.STEP, (len(fresh),))}) > 1:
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

    def gather(self, arrays: Sequence[NDArray[np.generic]]) -> list[list[NDArray[np.generic]]]:
        """Every process's arrays, which may differ in number and size."""
        if self.peers is None:
            return [list(arrays)]
        file = io.BytesIO()
        np.savez(file, *arrays)
        told = self.all_gather(Doing.EVALUATION_END, (file.tell(),))
        lengths = [int(length) for (length,) in told]
        heard = self.peers.gather(file.getvalue().ljust(max(lengths)))
        archives = (np.load(io.BytesIO(each[:n])) for each, n in zip(heard, lengths, strict=True))
        return [[archive[name] for name in archive.files] for archive in archives]


def policy_digest(scope: Scope) -> int:
    """A checksum of the values' paths, shapes and states, for processes to compare."""
    items = scope.items()
    described = [(i.path, i.value.shape, i.state.free, i.state.rows, i.state.axis) for i in items]
    return zlib.crc32(repr(described).encode())
