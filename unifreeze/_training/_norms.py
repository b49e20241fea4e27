"""Gradient norms by name, over trainable values only."""

import math
from collections.abc import Iterable

from unifreeze._block import Block
from unifreeze._engines import runner_of
from unifreeze._errors import UnifreezeError


def grad_norms(
    block: Block, grads: object = None, *, prefix: str = "grad", norm_type: float = 2
) -> dict[str, float]:
    """The gradient norm of each trainable value, and their total, in your own loop.

    Call it after the backward pass. On JAX, pass the gradients. Values without a gradient are
    left out. The keys are like "grad/layer4/0/conv1/weight" and "grad/total".
    """
    order = check_norm_type(norm_type)
    place = block._place
    items = [item for item in place.scope().items() if item.trainable]
    norms = runner_of(place.backend).grad_norms(place.layer(), items, grads, order)
    return named_norms(norms.items(), prefix, order)


def check_norm_type(norm_type: object) -> float:
    order = math.inf if norm_type == "inf" else norm_type
    if not isinstance(order, int | float) or not order > 0:
        raise UnifreezeError(f"norm_type must be above 0, or inf, not {norm_type!r}.")
    return float(order)


def named_norms(norms: Iterable[tuple[str, float]], prefix: str, order: float) -> dict[str, float]:
    """The norms under their keys for a log, with their total. A path may come in parts."""
    lead = f"{prefix}/" if prefix else ""
    parts: dict[str, list[float]] = {}
    for path, norm in norms:
        parts.setdefault(lead + path.replace(".", "/"), []).append(norm)
    parts[lead + "total"] = [norm for some in parts.values() for norm in some]
    return {name: _joined(some, order) for name, some in parts.items()}


def _joined(norms: list[float], order: float) -> float:
    """The norm of a vector, from the norms of its parts."""
    if any(map(math.isnan, norms)):
        return math.nan
    largest = max(norms, default=0.0)
    if order == math.inf or largest in (0.0, math.inf):
        return largest
    return largest * sum((norm / largest) ** order for norm in norms) ** (1 / order)
