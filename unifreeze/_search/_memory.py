"""The memory of a trial, counted. A process's size would follow the cache and the trials' order."""

from functools import partial

from unifreeze._engines import runner_of
from unifreeze._training._loop import train_epoch
from unifreeze._training._trainer import Trainer
from unifreeze.backend import CacheSession
from unifreeze.data._batches import Arrays, Stream

_BYTES_TO_TRAIN = 3 * 4  # for each element: its gradient and AdamW's two moments, in float32


def training_bytes(values: int, trainable: int, kept: int | None) -> int | None:
    return None if kept is None else values + _BYTES_TO_TRAIN * trainable + kept


def kept_for_backward(trainer: Trainer, data: Arrays | Stream) -> int | None:
    """The bytes that the engine is seen to keep in one more step, or None if it cannot tell."""
    state, caching = trainer._train_state, trainer._runners.caching
    if (meter := runner_of(state.place.backend).meter()) is None:
        return None
    processes = state.setup.peers.size if state.setup.peers else 1
    session = _Uncounted(caching.cache, False, True, processes) if caching.cache else None
    runner = trainer._runners.runner(session, caching.frozen_dropout, data)
    step = partial(train_epoch, state, runner, [next(data.batches(None))], None)
    return meter.profile(state.place.runnable().native, step).activation_bytes


class _Uncounted(CacheSession):
    """That step is no part of a trial."""

    def count(self, hits: int, misses: int) -> None:
        pass
