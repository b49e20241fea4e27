"""The named loss "causal_lm", and how it does without the logits of the whole vocabulary.

Called with `project=False`, a loaded language model gives its hidden states and its output matrix.
The loss takes the tokens that have a label, sweeps over the matrix in parts, and works its
gradients out on the way.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unifreeze import ops
from unifreeze.backend._arrays import Tensor
from unifreeze.backend._stepping import ProjectingLoss
from unifreeze.losses._cross_entropy import IGNORED, CrossEntropy, widened
from unifreeze.ops._dispatch import offers, run

_PART = 2**22  # logits
_MOST_PARTS = 32  # JAX compiles each
_SHARES = 1 / 8, 1 / 4, 1 / 2, 1  # of a batch's tokens, where each size is compiled


class CausalLM(CrossEntropy):
    """Cross-entropy between each token's output and the next token's label."""

    def _aligned(self, y: Any) -> Any:
        if y.shape[1] == 1:  # MXNet has no empty slice
            return ops.full_like(y, IGNORED)
        # The labels move, not the logits, which are thousands of times larger.
        return ops.concat([y[:, 1:], ops.full_like(y[:, :1], IGNORED)], axis=1)

    def __repr__(self) -> str:
        return "causal_lm"


class _Selection(NamedTuple):
    """A batch's labels, and the tokens that get logits, counted through the whole batch."""

    labels: Tensor
    tokens: NDArray[np.intp]


class ChunkedCausalLM(CausalLM, ProjectingLoss):
    """The same loss for a loaded language model. It also takes logits, if the model gives those.

    Attributes:
        trains_hidden: Whether a value before the output layer needs a gradient.
        trains_matrix: Whether the output matrix does.
    """

    trains_hidden = True
    trains_matrix = True

    def __call__(self, outputs: object, y: Tensor | _Selection) -> Tensor:
        if not isinstance(outputs, Mapping):
            return super().__call__(outputs, _labels(y))
        matrix = outputs["matrix"]
        hidden, y = self._selected(outputs["hidden"], y)
        fixed = ops.stop_gradient(hidden), ops.stop_gradient(matrix)
        normaliser, mean_row = _sweep(*fixed, rows=self.trains_hidden, best=False)
        loss, shares = _mean_loss(hidden, matrix, y, normaliser)
        if self.trains_hidden:
            loss = _with_gradient(loss, hidden, mean_row * shares)
        if self.trains_matrix:
            loss = _with_gradient(loss, matrix, _expected_states(*fixed, normaliser, shares))
        return loss

    def score(self, outputs: object, y: Tensor | _Selection) -> tuple[Tensor, object]:
        if not isinstance(outputs, Mapping):
            return self(outputs, y), outputs
        matrix = outputs["matrix"]
        hidden, y = self._selected(outputs["hidden"], y)
        normaliser, likeliest = _sweep(hidden, matrix, rows=False, best=True)
        loss, _ = _mean_loss(hidden, matrix, y, normaliser)
        hits = ops.equal(likeliest, ops.astype(y, "float32"))
        return loss, ops.reshape(ops.astype(hits, "float32"), (-1,))

    def select(self, y: Tensor, on_host: object, few_sizes: bool) -> Tensor | _Selection:
        if not isinstance(on_host, np.ndarray) or on_host.ndim != 2:
            return y
        ignored = (self._aligned(on_host.astype("float32")) == IGNORED).ravel()
        count = max(int((~ignored).sum()), 1)
        if few_sizes:
            sizes = (int(share * ignored.size) for share in _SHARES)
            count = min((size for size in sizes if size >= count), default=count)
        if count == ignored.size:
            return y
        # The labelled tokens come first, and ignored ones fill the count up.
        return _Selection(y, np.argsort(ignored, kind="stable")[:count])

    def _selected(self, hidden: Tensor, y: Tensor | _Selection) -> tuple[Tensor, Tensor]:
        """The hidden state and the next label of each token that gets logits, as rows."""
        hidden = ops.reshape(hidden, (-1, hidden.shape[-1]))
        following = ops.reshape(self._aligned(_labels(y)), (-1, 1))
        if not isinstance(y, _Selection):
            return hidden, following
        return ops.take(hidden, y.tokens, axis=0), ops.take(following, y.tokens, axis=0)

    def _logits_shape(self, outputs: object) -> tuple[int, ...]:
        if isinstance(outputs, Mapping):
            return *outputs["hidden"].shape[:-1], outputs["matrix"].shape[0]
        return super()._logits_shape(outputs)


def _labels(y: Tensor | _Selection) -> Tensor:
    return y.labels if isinstance(y, _Selection) else y


def _mean_loss(
    hidden: Tensor, matrix: Tensor, y: Tensor, normaliser: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, given each token's log of its summed exponentials, and each token's share in it."""
    counted = ops.not_equal(y, IGNORED)
    shares = ops.astype(counted, "float32")
    shares = shares / ops.maximum(ops.sum(shares), 1)
    rows = ops.take(matrix, ops.reshape(ops.where(counted, y, 0), (-1,)), axis=0)
    picked = ops.sum(widened(hidden) * widened(rows), axis=-1, keepdims=True)
    return ops.sum(ops.where(counted, normaliser - picked, 0) * shares), shares


def _sweep(hidden: Tensor, matrix: Tensor, *, rows: bool, best: bool) -> tuple[Tensor, Tensor]:
    """For each token, the log of its summed exponentials.

    The second result is, with `rows`, the matrix's mean row under the softmax, which is that log's
    gradient. With `best`, it is the place of the largest logit.
    """
    top: Any = None
    total: Any = 0
    found: Any = 0
    latest = hidden
    for start, part in _parts(hidden, matrix):
        part = _after(latest, part)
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
        latest = total + found[:, :1] if rows or best else total
        del logits, exponentials
    return top + ops.log(total), found / total if rows else found


def _expected_states(hidden: Tensor, matrix: Tensor, normaliser: Tensor, shares: Tensor) -> Tensor:
    """The normaliser's gradient by the matrix: for each word, the states by its probability."""
    weighted = widened(hidden) * shares
    found: list[Tensor] = []
    for _, part in _parts(hidden, matrix):
        part = _after(found[-1] if found else normaliser, part)
        probabilities = ops.permute_dims(ops.exp(_logits(hidden, part) - normaliser), (1, 0))
        found.append(ops.stop_gradient(ops.matmul(probabilities, weighted)))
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
    return run("after", (result, x)) if offers(x, "after") else x


def _with_gradient(loss: Tensor, x: Tensor, gradient: Tensor) -> Tensor:
    """The same number, whose gradient by `x` is larger by the one given."""
    term = ops.sum(widened(x) * ops.stop_gradient(gradient))
    return loss + (term - ops.stop_gradient(term))
