"""What the named losses ask of their targets, and the accuracy that goes with each."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError, UnifreezeError, nearest, warn
from unifreeze._models._published import LanguageModel
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Scope
from unifreeze.backend import Batch
from unifreeze.backend._step import Loss
from unifreeze.data._batches import no_labels_by_token, reads_labels
from unifreeze.losses._causal import CausalLM, ChunkedCausalLM
from unifreeze.losses._cross_entropy import (
    IGNORED,
    CrossEntropy,
    class_axis,
    require_fit,
    without_axis,
)
from unifreeze.nn._module import module_of

_NAMES = ("cross_entropy", "binary_cross_entropy", "mse", "causal_lm", "model")


def read_loss(loss: Loss, place: Place | None = None) -> Loss:
    """Checks the user's argument, and turns "causal_lm" into its function for this model."""
    if isinstance(loss, type) or not (callable(loss) or loss in _NAMES):
        raise UnifreezeError(
            f"There is no loss {loss!r}.{nearest(str(loss), _NAMES)} "
            f"Choose from {', '.join(_NAMES)}, or pass a function (outputs, y)."
        )
    if not (isinstance(loss, str) and loss == "causal_lm"):
        return loss
    is_ours = place is not None and module_of(place.layer()) is LanguageModel
    return ChunkedCausalLM() if is_ours else CausalLM()


def follow_policy(loss: Loss, scope: Scope) -> None:
    """Tells a loss that works its gradients out itself which of them a step needs."""
    if isinstance(loss, ChunkedCausalLM):
        head = set(scope.node.children["lm_head"].all_uses())
        trained = {use for use in scope.uses if use.entry.learnable and use.entry.state.free}
        loss.trains_hidden = bool(trained - head)
        loss.trains_matrix = bool(trained & head)


def without_logits(loss: Loss, batch: Batch) -> Batch:
    """The batch with the argument that makes a model leave its logits to the loss, if it can."""
    if not isinstance(loss, ChunkedCausalLM):
        return batch
    return replace(batch, named={**batch.named, "project": False})


def takes_classes(loss: Loss) -> bool:
    return isinstance(loss, CrossEntropy) or loss == "cross_entropy"


def check_target(loss: Loss, shape: tuple[int, ...], y: object) -> None:
    """Raises unless a target fits the loss and an output of this shape.

    Some engines would broadcast a wrong shape or clamp a wrong class without a word.
    """
    given = tuple(getattr(y, "shape", ()))
    soft = type(loss) is CrossEntropy and given == shape
    if isinstance(loss, CausalLM) and len(shape) != 3:
        raise DataError(f"causal_lm needs logits of (batch, tokens, vocabulary), not {shape}.")
    if isinstance(loss, CausalLM) and given != shape[:-1]:
        raise no_labels_by_token(given)
    if not takes_classes(loss):
        if given != shape and (*given, 1) != shape and given != (*shape, 1):
            raise DataError(
                f'The loss "{loss}" needs targets in the shape of the output, {shape}, '
                f"not {given}. Reshape them, or change the model's last layer."
            )
    else:
        require_fit(loss, shape, given)
    if isinstance(y, np.ndarray):  # reading a device's array would stall it
        has_classes = takes_classes(loss) and not soft
        _check_numbers(loss, shape[class_axis(loss)] if has_classes else None, y)


def check_whole_set(loss: Loss, shape: tuple[int, ...], y: NDArray[np.generic]) -> None:
    """Checks all targets of a data set against the output of one batch, of any length."""
    if takes_classes(loss):
        axis = class_axis(loss) % len(shape)
        others = without_axis(y.shape, axis) if y.ndim == len(shape) else y.shape[: len(shape) - 1]
        check_target(loss, (*others[:axis], shape[axis], *others[axis:]), y)
    else:
        _check_numbers(loss, None, y)


def _check_numbers(loss: Loss, classes: int | None, y: NDArray[Any]) -> None:
    """Raises for a target that is out of range. Without `classes`, targets are not classes."""
    is_float = y.dtype.kind not in "biu"
    if is_float and not np.isfinite(y).all():
        at = int(np.flatnonzero(~np.isfinite(y).reshape(len(y), -1).all(1))[0]) if y.ndim else 0
        raise DataError(f"Target {at} is infinite or NaN. Leave that example out, or mend it.")
    if classes is not None:
        if is_float and not (y == y.round()).all():
            raise DataError("cross_entropy needs whole class numbers. Number the classes from 0.")
        wrong = y[((y < 0) & (y != IGNORED)) | (y >= classes)]
        if wrong.size:
            raise DataError(
                f"The class {int(wrong[0])} is outside the model's {classes} outputs. "
                "Number the classes from 0, or replace the head with a wider one. "
                f"A target that should not count, such as a void pixel, takes the label {IGNORED}."
            )
    elif loss != "mse":
        wrong = y[(y < 0) | (y > 1)]
        if wrong.size:
            raise DataError(
                f"{'cross_entropy' if takes_classes(loss) else loss} needs targets from 0 to 1, "
                f"not {wrong[0]}. Number two classes as 0 and 1."
            )


def count_targets(loss: Loss, y: NDArray[Any] | None, examples: int, causal: bool) -> float:
    """How many targets the loss is a mean over. For a user's function, that is the examples."""
    if y is None or not y.ndim or not (reads_labels(loss) or loss == "model"):
        return examples
    if isinstance(loss, CrossEntropy):
        return loss._count(y)
    if loss == "model" and causal and y.ndim == 2:  # it shifts them itself
        y = y[:, 1:]
    return y.size if loss in ("mse", "binary_cross_entropy") else int((y != IGNORED).sum())


def check_not_copying(ids: NDArray[np.generic], y: NDArray[np.generic], causal: bool) -> None:
    """Objects to labels that are the input, which would teach a model to repeat it."""
    counted = y != IGNORED
    if not counted.any() or (y[counted] != ids[counted]).any():
        return
    said = (
        "The labels are the input_ids, so cross_entropy would teach the model to copy each token. "
        'To predict the next one, pass loss="causal_lm".'
    )
    if causal:
        raise DataError(said)
    warn(said)


def count_hits(
    loss: Loss, logits: NDArray[Any] | None, y: NDArray[Any] | None
) -> tuple[int, int] | None:
    """How many targets were hit and how many count, or None where accuracy means nothing."""
    if logits is None or y is None or loss == "mse":
        return None
    if isinstance(loss, ChunkedCausalLM) and logits.ndim == 1:  # no logits, but its own hits
        return int(logits.sum()), int(loss._count(y))
    if isinstance(loss, CrossEntropy):
        y = y.argmax(loss._axis) if y.shape == logits.shape else loss._aligned(y)
        logits = np.moveaxis(logits, loss._axis, -1)
    if loss == "binary_cross_entropy":
        return int(((logits.ravel() > 0) == (y.ravel() > 0.5)).sum()), y.size
    # A language model shifts its labels itself, so only one class an example can be scored.
    classes = y.dtype.kind in "iu" and logits.shape[-1:] > (1,) and (loss != "model" or y.ndim == 1)
    if y.shape != logits.shape[:-1] or not (classes or takes_classes(loss)):
        return None
    return int((logits.argmax(-1) == y).sum()), int((y != IGNORED).sum())
