"""One training step as a pure function, for one model under one policy."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze import EngineError
from unifreeze.backend import Batch, Setup, Work
from unifreeze.backend._refusals import require_trained
from unifreeze.backend._stepping import Check, loss_of, piled
from unifreeze_jax._arrays import Packed
from unifreeze_jax._step._gradients import Gradients
from unifreeze_jax._step._losses import named_loss
from unifreeze_jax._step._precision import lowered
from unifreeze_jax._step._rows import put_rows, shorten_lookups, stored_axis, take_rows
from unifreeze_jax._step._rules import widened
from unifreeze_jax._step._update import Arrays, Objective, Rule

# (all arrays, batch, seed, a hook for the model's copy) -> (output, all arrays afterwards)
Forward = Callable[[list[Any], Batch, Any, Any], tuple[Any, list[Any]]]


class Layout:
    """Where each array of a step sits. It holds numbers only, so traces keep no model alive."""

    def __init__(self, work: Work) -> None:
        places = {item: index for index, item in enumerate(work.items)}
        self.count = len(places)
        self.trainable = [places[item] for item in work.items if item.trainable]
        self.moving = [
            places[item] for item in work.items if item.state.free and not item.trainable
        ]
        self.frozen = [places[item] for item in work.items if not item.state.free]
        self._weights = {places[item] for item in work.items if item.value.nature == "learnable"}
        among = {place: index for index, place in enumerate(self.trainable)}
        self.units = [
            (among[places[unit.item]], unit.rows, stored_axis(unit.item.value, unit.axis))
            for unit in work.units
        ]

    def signature(self) -> Any:
        return tuple(self.trainable), tuple(self.moving), tuple(self.units)

    def tensors(self, trainable: Sequence[Any]) -> list[Any]:
        """What the optimizer updates: whole arrays, and side tables of rows."""
        return [
            take_rows(trainable[i], r, axis) if r else trainable[i] for i, r, axis in self.units
        ]

    def joined(self, trainable: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        arrays = list(trainable)
        for (i, rows, axis), tensor in zip(self.units, tensors, strict=True):
            arrays[i] = put_rows(arrays[i], rows, axis, tensor) if rows else tensor
        return arrays

    def side_tables(self, tensors: Sequence[Any]) -> dict[int, tuple[list[int], list[Any]]]:
        """For each value that trains by rows of its first axis, those and their tables."""
        tables: dict[int, tuple[list[int], list[Any]]] = {}
        for (i, rows, axis), tensor in zip(self.units, tensors, strict=True):
            if rows and not axis:
                tables.setdefault(i, ([], []))[0].extend(rows)
                tables[i][1].append(tensor)
        return tables

    def cast(self, arrays: list[Any], precision: str) -> list[Any]:
        """The arrays as a step computes with them. Statistics and buffers are never rounded."""
        if precision == "float32":
            return arrays
        return [
            lowered(array) if place in self._weights else array
            for place, array in enumerate(arrays)
        ]

    def merged(self, *parts: Sequence[Any]) -> list[Any]:
        """The trainable, moving and frozen arrays in the model's order."""
        arrays: list[Any] = [None] * self.count
        for places, part in zip((self.trainable, self.moving, self.frozen), parts, strict=True):
            for place, array in zip(places, part, strict=True):
                arrays[place] = array
        return arrays


def make_step(setup: Setup, layout: Layout, forward: Forward, rule: Rule, check: Check) -> Any:
    """Differentiates by the trainable arrays alone. Frozen ones go in, and never come out."""

    def step(
        trainable: Any,
        state: Any,
        spare: Any,
        moving: Any,
        frozen: Any,
        numbers: Any,
        seed: Any,
        pile: Any,
        packed: Packed,
    ) -> Any:
        batch = packed.unpack()
        used: list[bool] = []

        def objective(tensors: list[Any]) -> Any:
            tensors = _noting_use(used)(tensors)
            arrays = layout.merged(layout.joined(trainable, tensors), moving, frozen)
            arrays = layout.cast(arrays, setup.precision)

            def adapt(model: Any) -> None:
                for i, (rows, sides) in layout.side_tables(tensors).items():
                    shorten_lookups(model, arrays[layout.trainable[i]], trainable[i], rows, sides)

            output, after = forward(arrays, batch, seed, adapt)
            moved = [
                after[p].astype(old.dtype) for p, old in zip(layout.moving, moving, strict=True)
            ]
            return loss_of(setup, output, batch.target, check, named_loss, jnp.mean), moved

        def loss_at(tensors: Arrays) -> jax.Array:
            if pile:
                raise EngineError("A line search needs whole batches. Leave accumulate= out.")
            return objective(tensors)[0]

        tensors = layout.tensors(trainable)
        point = rule.gradient_point(tensors, state)
        (loss, moved), grads = jax.value_and_grad(objective, has_aux=True)(point)
        require_trained(any(used))
        state = rule.note(state, loss, pile["share"] if pile else None)
        grads = [grad if is_used else None for grad, is_used in zip(grads, used, strict=True)]
        means = {at: widened(grad) for at, grad in enumerate(grads) if grad is not None}
        if pile:
            means, places = piled(pile["means"], means, pile["share"]), enumerate(tensors)
            grads = [means[i].astype(t.dtype) if i in means else None for i, t in places]
        if not pile or "final" in pile:
            wide, means = [means.get(at) for at in range(len(grads))], {}
            clipped = _clipped(wide, setup.clip_norm)
            tensors, state = rule.apply(tensors, clipped, state, numbers, Objective(loss_at, wide))
        found = Gradients.of(grads, tensors)
        return layout.joined(trainable, tensors), state, moved, loss, found, means

    # `spare` is never read. It only gives the gradients their memory.
    return jax.jit(step, donate_argnums=(0, 1, 2), keep_unused=True)


def _noting_use(used: list[bool]) -> Any:
    """An identity that notes which arrays the loss uses. Like torch, we do not decay the others."""

    @jax.custom_vjp
    def identity(tensors: Any) -> Any:
        return tensors

    def backward(_: Any, grads: Any) -> Any:
        used[:] = [not isinstance(grad, jax.custom_derivatives.SymbolicZero) for grad in grads]
        return ([grad if is_used else None for grad, is_used in zip(grads, used, strict=True)],)

    identity.defvjp(lambda ts: ([t.value for t in ts], None), backward, symbolic_zeros=True)
    return identity


def _clipped(grads: list[Any], limit: float | None) -> list[Any]:
    if limit is None:
        return grads
    squares = (jnp.square(jnp.abs(g).astype(jnp.float32)).sum() for g in grads if g is not None)
    scale = jnp.minimum(limit / (jnp.sqrt(sum(squares)) + 1e-6), 1.0)
    return [None if grad is None else (grad * scale).astype(grad.dtype) for grad in grads]
