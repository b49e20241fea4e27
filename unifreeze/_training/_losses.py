"""What the named losses ask of their targets, and the accuracy that goes with each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError, UnifreezeError, nearest

IGNORED = -100
_NAMES = ("cross_entropy", "binary_cross_entropy", "mse", "model")


def check_loss(loss: Any) -> None:
    if isinstance(loss, type) or not (callable(loss) or loss in _NAMES):
        raise UnifreezeError(
            f"There is no loss {loss!r}.{nearest(str(loss), _NAMES)} "
            f"Choose from {', '.join(_NAMES)}, or pass a function (outputs, y)."
        )


def check_target(loss: Any, shape: tuple[int, ...], y: Any) -> None:
    """Some engines would broadcast a wrong shape or clamp a wrong class without a word."""
    given = tuple(getattr(y, "shape", ()))
    if loss != "cross_entropy":
        if given != shape and (*given, 1) != shape and given != (*shape, 1):
            raise DataError(
                f'The loss "{loss}" needs targets in the shape of the output, {shape}, '
                f"not {given}. Reshape them, or change the model's last layer."
            )
        return
    if given != shape[:-1]:
        raise DataError(
            f"For an output of shape {shape}, cross_entropy needs class numbers of shape "
            f"{shape[:-1]}, not {given}. For one-hot targets, pass y.argmax(-1)."
        )
    if not isinstance(y, np.ndarray):  # reading a device's array would stall it
        return
    if y.dtype.kind not in "biu" and not (y.dtype.kind == "f" and (y == y.round()).all()):
        raise DataError("cross_entropy needs whole class numbers. Number the classes from 0.")
    if (wrong := y[((y < 0) & (y != IGNORED)) | (y >= shape[-1])]).size:
        raise DataError(
            f"The class {int(wrong[0])} is outside the model's {shape[-1]} outputs. "
            "Number the classes from 0, or replace the head with a wider one."
        )


def score(loss: Any, logits: NDArray[Any] | None, y: NDArray[Any] | None) -> tuple[int, int] | None:
    """How many targets were hit and how many count, or None where accuracy means nothing."""
    if logits is None or y is None or loss == "mse":
        return None
    if loss == "binary_cross_entropy":
        return int(((logits.ravel() > 0) == (y.ravel() > 0.5)).sum()), y.size
    # A language model shifts its labels itself, so only one class an example can be scored.
    classes = y.dtype.kind in "iu" and logits.shape[-1:] > (1,) and (loss != "model" or y.ndim == 1)
    if y.shape != logits.shape[:-1] or not (classes or loss == "cross_entropy"):
        return None
    return int((logits.argmax(-1) == y).sum()), int((y != IGNORED).sum())
