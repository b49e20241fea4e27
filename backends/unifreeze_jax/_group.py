"""A module that runs one of the core's wirings over its children."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from unifreeze import EngineError
from unifreeze.backend import Children, Ops, Wiring, input_names
from unifreeze_jax._layout import Built, ChannelsLast, channels_last, plain
from unifreeze_jax._pins import unpinned_class
from unifreeze_jax._tree_calls import declared_inputs
from unifreeze_jax._tree_model import TreeModel


class Group(Built):
    def __init__(self, wiring: Wiring, children: Mapping[str, Any]) -> None:
        self._wiring = wiring
        self._names = tuple(children)
        for name, child in children.items():
            if hasattr(self, name):
                raise EngineError(f'An NNX module has its own "{name}". Rename that layer.')
            setattr(self, name, nnx.data(child))

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return plain(self.flow(*inputs, **named))

    def flow(self, *inputs: Any, **named: Any) -> Any:
        return self._wiring.forward(_OPS, _Members(self), *inputs, **named)


class _Members(Children):
    def __init__(self, group: Group) -> None:
        self._group = group

    def names(self) -> tuple[str, ...]:
        return self._group._names

    def inputs(self, name: str) -> tuple[str, ...]:
        child = getattr(self._group, name)
        if isinstance(child, Group):
            return child._wiring.inputs(_Members(child))
        if isinstance(child, TreeModel):
            return declared_inputs(child)
        return input_names(unpinned_class(child).__call__)

    def call(self, name: str, /, *inputs: Any, **named: Any) -> Any:
        child = getattr(self._group, name)
        if isinstance(child, Group) or (isinstance(child, Built) and inputs):
            return child.flow(*inputs, **named)
        return child(*map(plain, inputs), **named)


class _JaxOps(Ops):
    def add(self, a: Any, b: Any, scale: float = 1.0) -> Any:
        if isinstance(a, ChannelsLast) or isinstance(b, ChannelsLast):
            return ChannelsLast(self.add(channels_last(a), channels_last(b), scale))
        return a + b if scale == 1 else a + scale * b

    def first_token(self, x: Any) -> Any:
        return plain(x)[:, 0]

    def mean_token(self, x: Any, mask: Any | None) -> Any:
        x = plain(x)
        if mask is None:
            return x.mean(1)
        weights = mask[..., None].astype(x.dtype)
        return (x * weights).sum(1) / jnp.maximum(weights.sum(1), 1)


_OPS = _JaxOps()
