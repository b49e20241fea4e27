"""Cross-entropy, written once in `uf.ops`."""

from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from unifreeze import ops
from unifreeze._dtypes import is_half
from unifreeze._errors import DataError, UnifreezeError
from unifreeze.backend import Array, logits_of
from unifreeze.backend._arrays import Floats, Tensor

IGNORED = -100

A = TypeVar("A", bound=Array)


class CrossEntropy:
    """PyTorch's cross-entropy, by default over the last axis. Call it as `loss(outputs, y)`.

    Targets are class numbers, of which -100 is ignored, or probabilities in the output's shape.

    Args:
        weight: One number for each class, by which its examples count.
        label_smoothing: The share of each target that is spread evenly over all classes.
        axis: The output's axis of classes, such as 1 for (batch, classes, height, width). Class
            numbers have the output's shape without it.
    """

    _axis = -1  # for older pickles

    def __init__(
        self, weight: ArrayLike | None = None, label_smoothing: float = 0.0, *, axis: int = -1
    ) -> None:
        if isinstance(axis, bool) or not isinstance(axis, Integral) or not axis:
            raise UnifreezeError(
                f"axis takes a whole number such as 1, not {axis!r}. Axis 0 holds the examples."
            )
        self._axis = int(axis)
        if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
            raise UnifreezeError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}.")
        self._smoothing: float = float(label_smoothing)
        self._weight: Floats | None = _class_weights(weight)
        if self._smoothing and self._weight is not None and not self._weight.all():
            raise UnifreezeError(
                "With label_smoothing, a batch of classes whose weight is 0 has a loss and nothing "
                "to divide it by. To leave a class out, give its examples the label -100."
            )

    def __call__(self, outputs: object, y: Any) -> Any:
        logits: Tensor = logits_of(outputs)
        are_probabilities = tuple(y.shape) == tuple(logits.shape)
        if self._axis != -1:
            require_fit(self, tuple(logits.shape), tuple(y.shape))
            logits = self._classes_last(logits)
            y = self._classes_last(y) if are_probabilities else y
        classes = logits.shape[-1]
        if self._weight is not None and len(self._weight) != classes:
            raise DataError(
                f"CrossEntropy has {len(self._weight)} weights, and the model {classes} outputs. "
                "Give one weight for each class."
            )
        logs = ops.log_softmax(ops.reshape(widened(logits), (-1, classes)))
        weighted = logs if self._weight is None else ops.multiply(logs, self._weight)
        if are_probabilities:
            given = ops.reshape(y, (-1, classes))
            targets = given * (1 - self._smoothing) + self._smoothing / classes
            return -ops.mean(ops.sum(ops.multiply(weighted, targets), axis=-1))
        y = ops.reshape(self._aligned(y), (-1, 1))
        counted = ops.not_equal(y, IGNORED)
        y = ops.where(counted, y, 0)
        each = ops.take_along_axis(weighted, y) * (1 - self._smoothing)
        if self._smoothing:
            each = each + ops.mean(weighted, axis=-1, keepdims=True) * self._smoothing
        shares = ops.astype(counted, "float32")
        if self._weight is not None:
            shares = shares * ops.take_along_axis(self._weight[None], y)
        total = ops.sum(shares)
        return -ops.sum(ops.where(counted, each, 0)) / ops.where(ops.greater(total, 0), total, 1)

    def __repr__(self) -> str:
        weight = None if self._weight is None else self._weight.tolist()
        axis = "" if self._axis == -1 else f", axis={self._axis}"
        return f"CrossEntropy(weight={weight}, label_smoothing={self._smoothing}{axis})"

    def _classes_last(self, x: A) -> A:
        axes = list(range(len(x.shape)))
        axes.append(axes.pop(self._axis))
        return ops.permute_dims(x, axes)

    def _logits_shape(self, outputs: object) -> tuple[int, ...]:
        return tuple(logits_of(outputs).shape)

    def _aligned(self, y: A) -> A:
        """The class that each output should give."""
        return y

    def _count(self, y: Floats) -> float:
        """How many targets count, each by its class's weight. The loss is a mean over these."""
        if _are_probabilities(y, self._axis):
            return float(y.size // y.shape[self._axis])
        aligned = self._aligned(y)
        classes = aligned[aligned != IGNORED].astype(int)
        weight = self._weight
        return float(classes.size if weight is None else weight.take(classes, mode="clip").sum())


def widened(x: A) -> A:
    """A 16-bit array in float32, and any other as it is."""
    return ops.astype(x, "float32") if is_half(x.dtype) else x


def class_axis(loss: object) -> int:
    """The axis of the output on which a loss expects any classes."""
    return loss._axis if isinstance(loss, CrossEntropy) else -1


def require_fit(loss: object, shape: tuple[int, ...], given: tuple[int, ...]) -> None:
    """Raises unless a cross-entropy takes targets of the shape `given` for an output's `shape`."""
    axis = class_axis(loss)
    if axis != -1 and abs(axis) >= len(shape):
        raise DataError(f"An output of shape {shape} has no classes on axis {axis}. Name another.")
    wanted = without_axis(shape, axis)
    if given == wanted or (given == shape and type(loss) is CrossEntropy):
        return
    fix = (
        f"For one-hot targets, pass y.argmax({axis}), and for probabilities use "
        "loss=uf.losses.CrossEntropy()."
    )
    if fitting := [at for at in range(1, len(shape)) if without_axis(shape, at) == given]:
        fix = (
            f"For classes on axis {fitting[0]}, use loss=uf.losses.CrossEntropy(axis={fitting[0]})."
        )
    raise DataError(
        f"For an output of shape {shape}, cross_entropy needs class numbers of shape {wanted}, "
        f"not {given}. {fix}"
    )


def without_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis:][1:]


def _are_probabilities(y: Floats, axis: int) -> bool:
    floats = y.dtype.kind not in "biu" and y.ndim > abs(axis)
    return bool(floats and (y >= 0).all() and np.allclose(y.sum(axis), 1, atol=1e-2))


def _class_weights(weight: object) -> Floats | None:
    if weight is None:
        return None
    try:
        array = np.array(weight.tolist() if hasattr(weight, "tolist") else weight, "float32")
    except (TypeError, ValueError):
        array = np.empty(0, "float32")
    if array.ndim != 1 or not array.size or not (np.isfinite(array) & (array >= 0)).all():
        raise UnifreezeError(f"weight takes a number from 0 up for each class, not {weight!r:.60}.")
    return array
