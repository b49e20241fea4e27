"""Following one metric: stopping when it no longer improves, and keeping its best values."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import UnifreezeError, nearest, require_whole
from unifreeze._tree._scan import Scope

_MODES = {"loss": "min", "val_loss": "min", "val_accuracy": "max"}


@dataclass(frozen=True)
class Copy:
    """A value at the best epoch, or with `rows` only those along an axis."""

    array: NDArray[np.generic]
    rows: tuple[int, ...] | None = None
    axis: int = 0

    def within(self, now: NDArray[np.generic]) -> NDArray[np.generic]:
        """The whole value as it was. Rows are written into `now`, its present array."""
        if self.rows is None:
            return self.array
        np.moveaxis(now, self.axis, 0)[list(self.rows)] = np.moveaxis(self.array, self.axis, 0)
        return now


@dataclass
class Best:
    """The best epoch so far, over all calls of `fit` that follow one metric on one data set."""

    watched: str  # the metric, its mode, and the fingerprint of its data
    score: float = math.nan  # the lower the better
    epoch: int = 0
    waited: int = 0  # epochs since
    copies: dict[str, Copy] = field(default_factory=dict)

    def note(self, score: float, epoch: int, scope: Scope | None) -> None:
        """Takes an epoch's score. With a scope, the values of a new best epoch are copied."""
        self.waited += 1
        if score < self.score or (math.isnan(self.score) and not math.isnan(score)):
            self.score, self.epoch = score, epoch
            self.waited = 0
            self.copies = {}
            if scope is not None:
                self._copy(scope)

    def is_of(self, val_loss: float, history: Sequence[Mapping[str, float]]) -> bool:
        """Whether a model with this loss is as the last `fit` left it, and not edited since."""
        ends = [*history[-1:], *(epoch for epoch in history if epoch["epoch"] == self.epoch)]
        return any(
            math.isclose(val_loss, end.get("val_loss", math.nan), rel_tol=1e-4) for end in ends
        )

    def cover(self, scope: Scope) -> None:
        """Copies what a new policy releases, before a step changes it from the best epoch's."""
        if self.copies:
            self._copy(scope)

    def misfit(self, scope: Scope) -> str | None:
        """The path of a value that has gone or changed its shape since it was copied, if any."""
        shapes = {scope.relative(use.path): use.value.shape for use in scope.entries.values()}
        for path, copy in self.copies.items():
            if path not in shapes or not (copy.rows or copy.array.shape == shapes[path]):
                return path
        return None

    def restore(self, scope: Scope) -> None:
        if path := self.misfit(scope):
            raise UnifreezeError(
                f'keep_best cannot go back to epoch {self.epoch}, since "{path}" has been replaced '
                "or resized. The model has the last epoch's values. Change layers between two "
                "calls of fit, not within one."
            )
        uses = {scope.relative(use.path): use for use in scope.entries.values()}
        for path, copy in self.copies.items():
            value = uses[path].value
            value.write(copy.within(value.read()).astype(value.dtype, copy=False))

    def _copy(self, scope: Scope) -> None:
        for item in scope.items():
            state = item.state
            held = self.copies.get(item.path)
            if not state.free or item.value.shape is None or (held and held.rows is None):
                continue
            if held is None:
                array = item.value.read()
                rows = array.take(state.rows, state.axis) if state.rows else array
                self.copies[item.path] = Copy(rows, state.rows, state.axis)
            elif (held.rows, held.axis) != (state.rows, state.axis):
                self.copies[item.path] = Copy(held.within(item.value.read()))


def require_metric(monitor: object, known: Collection[str]) -> None:
    if not isinstance(monitor, str) or monitor not in known:
        lacks = str(monitor).startswith("val_") and "val_loss" not in known
        fix = ' Pass validation=, or monitor="loss".' if lacks else nearest(str(monitor), known)
        raise UnifreezeError(f"This fit has no metric {monitor!r} to monitor.{fix}")


@dataclass(frozen=True)
class Watch:
    """Which metric a `fit` follows, to stop early or to keep the best values."""

    monitor: str
    sign: int  # 1 if lower is better, else -1
    patience: int | None
    keeps: bool

    @staticmethod
    def of(
        monitor: str,
        mode: str | None,
        patience: int | None,
        keep_best: bool,
        known: Collection[str],
    ) -> "Watch | None":
        """Checks the user's arguments. Gives None if nothing is to be followed."""
        if patience is None and not keep_best:
            return None
        if patience is not None:
            require_whole("patience", patience, 0)
        require_metric(monitor, known)
        mode = mode or _MODES.get(monitor)
        if mode not in ("min", "max"):
            raise UnifreezeError(f'Say which way "{monitor}" improves: mode="min" or mode="max".')
        return Watch(monitor, 1 if mode == "min" else -1, patience, bool(keep_best))

    def tracker(self, earlier: Best | None, data: str, closing: bool) -> Best:
        """The `Best` of an earlier `fit` if that followed the same, or else a new one.

        `closing` says that the earlier `fit` was cut off before it could stop by itself.
        """
        watched = f"{self.monitor} {self.sign} {self.keeps} {data}"
        best = earlier if earlier and earlier.watched == watched else Best(watched)
        if self.has_run_out(best) and not closing:  # it has stopped once, and is asked to go on
            best.waited = 0
        return best

    def score(self, metrics: Mapping[str, float]) -> float:
        if self.monitor not in metrics:
            raise UnifreezeError(
                f'These targets give no "{self.monitor}". Monitor one of: {", ".join(metrics)}.'
            )
        return self.sign * metrics[self.monitor]

    def has_run_out(self, best: Best) -> bool:
        return self.patience is not None and best.waited >= max(self.patience, 1)
