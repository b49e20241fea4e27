"""Fitting a linear layer to fixed features: logistic regression, and ridge regression."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError, UnifreezeError
from unifreeze.losses._binary import WeightedBinary
from unifreeze.losses._cross_entropy import IGNORED, CrossEntropy

Floats = NDArray[np.floating[Any]]
Numbers = NDArray[np.number[Any]]

# On the squared weights of standardised features, against the sum of the examples' losses. So the
# more examples there are, the less it counts.
_PENALTY = 3.0
_BIAS_PENALTY = 1e-2  # it only keeps the bias finite for a class that has no example
_RIDGE_PENALTIES = np.logspace(-2, 5, 15)
# The share of the mean variance that is added to each feature's. One that hardly varies would get
# a huge weight, which does harm once it does vary.
_VARIANCE_FLOOR = 0.1
_MOST_ITERATIONS = 500


@dataclass(frozen=True)
class Linear:
    """The values of a linear layer. The weight has the shape (outputs, inputs)."""

    weight: Floats
    bias: Floats | None

    def __call__(self, features: Floats) -> Floats:
        products = features @ self.weight.T
        return products if self.bias is None else products + self.bias

    def keeping(self, rows: NDArray[np.bool_] | bool) -> "Linear":
        """The same layer with zeros for all outputs but these."""
        weight = np.where(np.reshape(rows, (-1, 1)), self.weight, 0)
        return Linear(weight, None if self.bias is None else np.where(rows, self.bias, 0))


@dataclass(frozen=True)
class Objective:
    """What a fit minimises. `weight` is that of each class, or of each label's positive cases."""

    name: Literal["cross_entropy", "binary_cross_entropy", "mse"]
    weight: Floats | None = field(default=None, compare=False)
    smoothing: float = 0.0

    @staticmethod
    def of(loss: object) -> "Objective":
        if type(loss) is CrossEntropy:
            return Objective("cross_entropy", loss._weight, loss._smoothing)
        if isinstance(loss, WeightedBinary):
            return Objective("binary_cross_entropy", loss.weight)
        for name in ("cross_entropy", "binary_cross_entropy", "mse"):
            if loss == name:
                return Objective(name)
        raise UnifreezeError(
            'linear_probe takes the loss "cross_entropy", "binary_cross_entropy", "mse" or a '
            f"uf.losses.CrossEntropy, not {loss!r:.60}. For another, use a Trainer."
        )


def fit_linear(features: Floats, y: Numbers, loss: Objective, prior: Linear) -> Linear:
    """The layer that fits the targets best, under a penalty on its distance from `prior`.

    The fit sees standardised features, and the result takes them as they are.
    """
    targets = _dense_targets(y, loss, len(prior.weight))
    if loss.name == "cross_entropy" and not (counted := targets.any(axis=1)).all():
        features, targets = features[counted], targets[counted]
    if not len(targets):
        raise DataError(f"Every label is {IGNORED}, so there is nothing to fit. Label some.")
    if not (np.isfinite(features).all() and np.isfinite(targets).all()):
        raise DataError("The features or the targets hold NaN or infinity. Check the data.")
    has_bias = prior.bias is not None
    centre = features.mean(axis=0, dtype=np.float64) * has_bias
    variance = features.var(axis=0, dtype=np.float64)
    floor = _VARIANCE_FLOOR * variance.mean() + 1e-8 * np.mean(np.square(features))
    scale = np.sqrt(variance + (floor or 1))
    standard = (features - centre.astype(np.float32)) / scale.astype(np.float32)
    if loss.name == "mse":
        weight, bias = _ridge(standard, targets - prior(features), has_bias)
    else:
        weight, bias = _logistic(standard, targets, prior(features), loss, has_bias)
    weight = weight / scale
    bias = bias - weight @ centre
    return Linear(prior.weight + weight, None if prior.bias is None else prior.bias + bias)


def is_misleading(outputs: Floats, y: Numbers, loss: Objective, kept: NDArray[np.bool_]) -> bool:
    """Whether a layer's `kept` outputs fit their targets worse than a constant does."""
    targets = _dense_targets(y, loss, len(kept))[:, kept]
    outputs = outputs[:, kept]
    if loss.name == "mse":  # a fit corrects any offset at no cost
        return not (targets - outputs).var() <= targets.var()

    def total(logits: Floats) -> float:
        if loss.name == "cross_entropy":
            return float(np.sum(targets * (np.logaddexp.reduce(logits, axis=1)[:, None] - logits)))
        return float(np.sum(np.logaddexp(0, logits) - targets * logits))

    return not total(outputs) <= total(np.zeros_like(outputs))


def _dense_targets(y: Numbers, loss: Objective, outputs: int) -> Floats:
    """A target for each example and output. An example that is ignored has only zeros."""
    if loss.weight is not None and len(loss.weight) != outputs:
        raise DataError(
            f"The loss has {len(loss.weight)} weights, and the model {outputs} outputs. "
            "Give one weight for each class."
        )
    if loss.name == "cross_entropy" and y.ndim == 1:
        if len(odd := y[~np.isin(y, [*range(outputs), IGNORED])]):
            raise DataError(
                f"The last layer has {outputs} outputs, and a label is {odd[0]}. Number the "
                "classes from 0, and give the layer an output for each."
            )
        y = y[:, None] == np.arange(outputs)
    targets = y.astype(np.float64).reshape(len(y), -1)
    if targets.shape[1] != outputs:
        raise DataError(
            f"The last layer has {outputs} outputs, and the targets have the shape {y.shape}. "
            "Give each example a target for each output."
        )
    if loss.name != "mse" and ((targets < 0) | (targets > 1)).any():
        raise DataError(f'"{loss.name}" takes targets from 0 to 1. For others, pass loss="mse".')
    return targets * (1 - loss.smoothing) + targets.mean(axis=1, keepdims=True) * loss.smoothing


def _ridge(features: Floats, targets: Floats, has_bias: bool) -> tuple[Floats, Floats]:
    """Ridge regression, whose penalty is the one with the least leave-one-out error."""
    from sklearn.linear_model import RidgeCV  # slow to import

    if len(features) < 2:
        raise DataError("A regression needs two examples or more.")
    model = RidgeCV(_RIDGE_PENALTIES, fit_intercept=has_bias)
    model.fit(features.astype(np.float64), targets)
    return model.coef_.reshape(targets.shape[1], -1), np.asarray(model.intercept_)


def _logistic(
    features: Floats, targets: Floats, offsets: Floats, loss: Objective, has_bias: bool
) -> tuple[Floats, Floats]:
    """The weight and the bias of a logistic regression, whose logits add to `offsets`."""
    from scipy.optimize import minimize  # slow to import

    # Along its principal axes, each scaled by its curvature, the problem takes far fewer steps.
    spread, axes = np.linalg.eigh((features.T @ features).astype(np.float64))
    curvature = 0.1 / targets.shape[1]
    axes /= np.sqrt(curvature * spread.clip(0) + _PENALTY)
    bias_unit = has_bias / np.sqrt(curvature * len(features) + _BIAS_PENALTY)
    turned = features @ axes.astype(np.float32)
    inputs = np.column_stack([turned, np.full(len(turned), bias_unit, np.float32)])
    penalties = np.append(_PENALTY * np.square(axes).sum(axis=0), _BIAS_PENALTY * bias_unit**2)
    positive = (targets if loss.weight is None else targets * loss.weight).astype(np.float32)
    if loss.name == "cross_entropy":
        positive *= len(positive) / (positive.sum() or 1)  # weights leave the penalty's share as is
        totals = positive.sum(axis=1, keepdims=True)
    else:
        totals = positive + (1 - targets).astype(np.float32)
    offsets = offsets.astype(np.float32)

    def loss_and_gradient(flat: Floats) -> tuple[float, Floats]:
        values = flat.reshape(targets.shape[1], -1)
        logits = inputs @ values.T.astype(np.float32) + offsets
        if loss.name == "cross_entropy":
            logits -= logits.max(axis=1, keepdims=True)
            normalisers = np.log(np.exp(logits).sum(axis=1, keepdims=True))
        else:
            normalisers = np.logaddexp(0, logits)
        total = np.sum(totals * normalisers, dtype=np.float64)
        total -= np.sum(positive * logits, dtype=np.float64)
        # Probabilities near zero would be denormal numbers, with which products are very slow.
        errors = totals * np.exp((logits - normalisers).clip(-30)) - positive
        pull = penalties * values
        return total + np.sum(pull * values) / 2, (errors.T @ inputs + pull).ravel()

    start = np.zeros(targets.shape[1] * inputs.shape[1])
    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-6}
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    values = found.x.reshape(targets.shape[1], -1)
    return values[:, :-1] @ axes.T, values[:, -1] * bias_unit
