"""The named loss "causal_lm", and how it does without the logits of the whole vocabulary.

Asked to, a loaded language model gives its hidden states and its output matrix in their place. The
loss then sweeps over that matrix in parts, and works its gradients out on the way.

The request is a context variable, since a stepper hands a model nothing but the batch's arrays.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeGuard

from unifreeze import ops
from unifreeze.backend._arrays import Tensor
from unifreeze.backend._build import Child, matrix_of
from unifreeze.losses._cross_entropy import IGNORED, CrossEntropy, widened

_PART = 2**22  # logits
_MOST_PARTS = 32  # JAX compiles each


@dataclass(frozen=True)
class Wanted:
    """Which gradients a step needs. An evaluation needs none, but the likeliest tokens."""

    hidden: bool = False
    matrix: bool = False


_wanted: ContextVar[Wanted | None] = ContextVar("wanted", default=None)


@contextmanager
def in_parts(wanted: Wanted | None) -> Iterator[None]:
    """Asks a language model to leave its logits to the loss. With None, it computes them."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def unprojected(hidden: Tensor, head: Child) -> dict[str, Tensor] | None:
    """What a language model returns in place of `head(hidden)`, if it is asked to and can."""
    wanted = _wanted.get()
    if wanted is None:
        return None
    matrix = matrix_of(head)
    if matrix is None:
        return None
    output = {"hidden": hidden, "matrix": matrix}
    if wanted.hidden or wanted.matrix:
        return output
    normaliser, best = _sweep(_by_token(hidden), matrix, rows=False, best=True)
    # A stepper hands on nothing but the logits, so the likeliest tokens go by that name.
    shape = hidden.shape[:2]
    return output | {
        "normaliser": ops.reshape(normaliser, shape),
        "logits": ops.reshape(best, shape),
    }


class CausalLM(CrossEntropy):
    """Cross-entropy between each token's output and the next token's label."""

    def __call__(self, outputs: object, y: Tensor) -> Tensor:
        wanted = _wanted.get()
        if wanted is None or not _is_unprojected(outputs):
            return super().__call__(outputs, y)
        hidden, matrix = _by_token(outputs["hidden"]), outputs["matrix"]
        y = ops.reshape(self._aligned(y), (-1, 1))
        counted = ops.not_equal(y, IGNORED)
        shares = ops.astype(counted, "float32")
        shares = shares / ops.maximum(ops.sum(shares), 1)
        rows = ops.take(matrix, ops.reshape(ops.where(counted, y, 0), (-1,)), axis=0)
        picked = ops.sum(widened(hidden) * widened(rows), axis=-1, keepdims=True)
        fixed = ops.stop_gradient(hidden), ops.stop_gradient(matrix)
        if "normaliser" in outputs:
            normaliser = ops.reshape(outputs["normaliser"], (-1, 1))
        else:
            normaliser, mean_row = _sweep(*fixed, rows=wanted.hidden, best=False)
        loss = ops.sum(ops.where(counted, normaliser - picked, 0) * shares)
        if wanted.hidden:
            loss = _with_gradient(loss, hidden, mean_row * shares)
        if wanted.matrix:
            loss = _with_gradient(loss, matrix, _expected_states(*fixed, normaliser, shares))
        return loss

    def _logits_shape(self, outputs: object) -> tuple[int, ...]:
        if _is_unprojected(outputs):
            return *outputs["hidden"].shape[:-1], outputs["matrix"].shape[0]
        return super()._logits_shape(outputs)

    def _aligned(self, y: Any) -> Any:
        # The labels move, not the logits, which are thousands of times larger.
        return ops.concat([y[:, 1:], ops.full_like(y[:, :1], IGNORED)], axis=1)

    def __repr__(self) -> str:
        return "causal_lm"


def _sweep(hidden: Tensor, matrix: Tensor, *, rows: bool, best: bool) -> tuple[Tensor, Tensor]:
    """For each token, the log of its summed exponentials.

    The second result is, with `rows`, the matrix's mean row under the softmax, which is that log's
    gradient. With `best`, it is the place of the largest logit.
    """
    top: Any = None
    total: Any = 0
    found: Any = 0
    for start, part in _parts(hidden, matrix):
        logits = _logits(hidden, part)
        peak = ops.max(logits, axis=-1, keepdims=True)
        before = peak if top is None else top
        if best:
            place = ops.astype(ops.argmax(logits, axis=-1, keepdims=True), "float32") + start
            found = place if top is None else ops.where(ops.greater(peak, top), place, found)
        top = ops.maximum(before, peak)
        kept = ops.exp(before - top)
        exponentials = ops.exp(logits - top)
        total = total * kept + ops.sum(exponentials, axis=-1, keepdims=True)
        if rows:
            product = ops.matmul(ops.astype(exponentials, part.dtype), part)
            found = ops.stop_gradient(found * kept + widened(product))
        # MXNet keeps all that it has recorded, for as long as a result leads back to it.
        top, total = ops.stop_gradient(top), ops.stop_gradient(total)
        hidden = _after(total + found[:, :1] if rows or best else total, hidden)
        del logits, exponentials
    return top + ops.log(total), found / total if rows else found


def _expected_states(hidden: Tensor, matrix: Tensor, normaliser: Tensor, shares: Tensor) -> Tensor:
    """The normaliser's gradient by the matrix: for each word, the states by its probability."""
    weighted = widened(hidden) * shares
    found = []
    for _, part in _parts(hidden, matrix):
        probabilities = ops.permute_dims(ops.exp(_logits(hidden, part) - normaliser), (1, 0))
        found.append(ops.stop_gradient(ops.matmul(probabilities, weighted)))
        hidden = _after(found[-1][:1, :1], hidden)
        del probabilities
    return ops.concat(found)


def _parts(hidden: Tensor, matrix: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Where each part of the vocabulary starts, and its rows of the matrix."""
    words = matrix.shape[0]
    count = min(max(-(-hidden.shape[0] * words // _PART), 2), _MOST_PARTS)
    size = -(-words // count)
    for start in range(0, words, size):
        yield start, ops.astype(matrix[start : min(start + size, words)], hidden.dtype)


def _logits(hidden: Tensor, part: Tensor) -> Tensor:
    return widened(ops.matmul(hidden, ops.permute_dims(part, (1, 0))))


def _after(result: Tensor, x: Tensor) -> Tensor:
    """`x`, once the result is known. XLA would make all parts at once if none had to wait."""
    never = ops.logical_and(ops.greater(result, 1), ops.less(result, 0))
    return ops.stop_gradient(ops.where(never, 0, x))


def _with_gradient(loss: Tensor, x: Tensor, gradient: Tensor) -> Tensor:
    """The same number, whose gradient by `x` is larger by the one given."""
    term = ops.sum(widened(x) * ops.stop_gradient(gradient))
    return loss + (term - ops.stop_gradient(term))


def _by_token(hidden: Tensor) -> Tensor:
    return ops.reshape(hidden, (-1, hidden.shape[-1]))


def _is_unprojected(outputs: object) -> TypeGuard[Mapping[str, Tensor]]:
    return isinstance(outputs, Mapping) and "matrix" in outputs and _wanted.get() is not None
