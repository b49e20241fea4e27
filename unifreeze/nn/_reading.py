"""Specs from JSON data. Only the classes listed here can be made, so no file runs code."""

from collections.abc import Mapping
from typing import Any

from unifreeze import nn
from unifreeze._errors import CheckpointError, UnifreezeError, nearest
from unifreeze._models import _bert
from unifreeze._models._resnet import ResNet, Shortcut
from unifreeze.backend import LowRank, Wiring
from unifreeze.nn._containers import Chain, Container, Pooling, Skip
from unifreeze.nn._spec import Leaf, Spec

_MAX_DEPTH = 64
_LEAVES = {name: cls for name in nn.__all__ if issubclass(cls := getattr(nn, name), Leaf)}
_WIRINGS: dict[str, type[Wiring]] = {
    w.label: w for w in (Chain, Skip, Pooling, LowRank, ResNet, Shortcut, *_bert.WIRINGS)
}


def read_spec(data: Any, depth: int = 0) -> Spec:
    if depth > _MAX_DEPTH:
        raise CheckpointError(f"The spec nests deeper than the limit of {_MAX_DEPTH} levels.")
    if not isinstance(data, Mapping) or not isinstance(name := data.get("type"), str):
        raise CheckpointError('A spec must be an object with a "type", as spec.to_dict() writes.')
    if name not in _LEAVES and name not in _WIRINGS:
        raise CheckpointError(
            f'The spec holds an unknown layer "{name}".{nearest(name, [*_LEAVES, *_WIRINGS])} '
            "If a newer unifreeze wrote it, upgrade."
        )
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items() if k != "type"}
    try:
        if name in _LEAVES:
            return _LEAVES[name](**arguments)
        parts = {key: read_spec(part, depth + 1) for key, part in arguments.pop("layers", ())}
        return Container(_WIRINGS[name](**arguments), parts)
    except CheckpointError:
        raise
    except (TypeError, ValueError, AttributeError, UnifreezeError) as error:
        raise CheckpointError(f"The spec holds an invalid {name}: {error}") from None
