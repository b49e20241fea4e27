"""What keeps frozen values and rows fixed in the user's own loop, though JAX has no flag."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import KeyPath

from unifreeze import EngineError, NothingToTrainError, PolicyError
from unifreeze.backend import Layer, Resolved
from unifreeze_jax._view._pins import by_rows
from unifreeze_jax._view._pytree._index import key_name
from unifreeze_jax._view._values import JaxValue
from unifreeze_jax._view._view import KEPT, modules_in, view_module

T = TypeVar("T")


@dataclass(frozen=True)
class _Held:
    """A value that is frozen in whole or in part, and its array before an update."""

    value: JaxValue
    state: Resolved
    array: jax.Array

    def only_free_rows(self, new: jax.Array, other: jax.Array) -> jax.Array:
        if self.state.rows is None:
            return other
        return by_rows(self.state.rows, new, other, self.value.stored_axis(self.state.axis))


def guard_nnx_optimizers() -> None:
    """From now on, `nnx.Optimizer.update` passes over what the model's notes say is frozen.

    A freeze changes those notes, which NNX compares, so `nnx.jit` then traces the update again.
    """
    nnx.Optimizer.update = _guarded(nnx.Optimizer.update)
    nnx.cached_partial = _guarded_binding(nnx.cached_partial)


def _guarded_binding(plain: Callable[..., Callable[..., T]]) -> Callable[..., Callable[..., T]]:
    """`cached_partial` binds a copy of the notes, so its steps must refuse to follow old ones."""

    @wraps(plain)
    def bind(step: Callable[..., T], /, *cached: object, **options: object) -> Callable[..., T]:
        bound = plain(step, *cached, **options)
        tables = [vars(module) for module in modules_in(cached)]
        checked = [table.get(KEPT) for table in tables]
        frozen = _frozen_states(cached)

        @wraps(bound)
        def call(*args: object, **kwargs: object) -> T:
            notes = [table.get(KEPT) for table in tables]
            given = *cached, *args, *kwargs.values()
            if notes != checked and any(isinstance(each, nnx.Optimizer) for each in given):
                if _frozen_states(cached) != frozen:
                    raise PolicyError(
                        "The policy has changed since nnx.cached_partial bound this step, which "
                        "would go on following the old one. Call nnx.cached_partial again."
                    )
                checked[:] = notes
            return bound(*args, **kwargs)

        return call

    return bind


def _frozen_states(arguments: Sequence[object]) -> list[tuple[str, Resolved]]:
    models = (view_module(each) for each in arguments if isinstance(each, nnx.Module))
    found = (pair for model in models for pair in _frozen_in(model, "", frozenset()))
    return [(path, held.state) for path, held in found]


def _guarded(plain: Callable[..., T]) -> Callable[..., T]:
    @wraps(plain)
    def update(optimizer: nnx.Optimizer[nnx.Module], *args: object, **kwargs: object) -> T:
        if len(args) != 2 or not isinstance(args[0], nnx.Module):
            return plain(optimizer, *args, **kwargs)
        model, grads = args
        held = dict(_frozen_in(view_module(model), "", frozenset()))
        if not held:
            return plain(optimizer, model, grads, **kwargs)
        result = plain(optimizer, model, _without_frozen(grads, held), **kwargs)
        for each in held.values():
            each.value.set(each.only_free_rows(each.value.get(), each.array))
        return result

    return update


def _frozen_in(
    layer: Layer, prefix: str, above: frozenset[Hashable]
) -> Iterator[tuple[str, _Held]]:
    for name, value in layer.values().items() if layer.notes.records else ():
        state = layer.noted_state(name, value)
        if not isinstance(value, JaxValue) or state == Resolved(True):
            continue
        if state.rows is not None and hasattr(value.get(), "batch_dim"):
            raise EngineError(
                f'"{prefix}{name}" has frozen rows, which cannot be found under vmap. Call the '
                "optimizer's update outside of vmap, or freeze the value whole."
            )
        yield prefix + name, _Held(value, state, value.get())
    for name, child in layer.children().items():
        if child.identity not in above:
            yield from _frozen_in(child, f"{prefix}{name}.", above | {layer.identity})


def _without_frozen(grads: T, held: Mapping[str, _Held]) -> T:
    """Zeros for what is frozen, so that clipping sees the trainable values and rows only."""

    def find(keys: KeyPath) -> _Held | None:
        names = [key_name(key) for key in keys]
        # A Variable adds one key below the value's own path.
        return held.get(".".join(names)) or held.get(".".join(names[:-1]))

    def masked(keys: KeyPath, grad: jax.Array) -> jax.Array:
        each = find(keys)
        return grad if each is None else each.only_free_rows(grad, jnp.zeros_like(grad))

    found = [find(keys) for keys, _ in jax.tree.leaves_with_path(grads)]
    if found and all(each and not each.state.free for each in found):
        raise NothingToTrainError(
            "Every value that this optimizer updates is frozen. Unfreeze some, or make a new "
            "optimizer with wrt=unifreeze_jax.nnx_filter(block)."
        )
    return jax.tree.map_with_path(masked, grads)
