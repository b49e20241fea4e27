"""Binary cross-entropy with a weight for each label, written once in `uf.ops`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unifreeze import ops
from unifreeze.backend import logits_of
from unifreeze.losses._cross_entropy import widened


class WeightedBinary:
    """PyTorch's `BCEWithLogitsLoss(pos_weight=weight)`: a label's 1s count `weight` times."""

    def __init__(self, weight: ArrayLike) -> None:
        self.weight = np.asarray(weight, np.float32)

    def __call__(self, outputs: object, y: Any) -> Any:
        logits = widened(logits_of(outputs))
        # Unlike a formula with abs and maximum, this has the right gradient at 0 on every engine.
        logs = ops.log_softmax(ops.stack([logits, ops.zeros_like(logits)], axis=-1))
        shares = ops.stack([ops.multiply(y, self.weight), 1 - y], axis=-1)
        return -ops.mean(ops.sum(logs * shares, axis=-1))

    def __repr__(self) -> str:
        return f"WeightedBinary(weight={self.weight.tolist()})"
