"""One training step as a pure function, for one model under one policy, and its compiled form."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.stages import Wrapped
from optax import OptState

from unifreeze import EngineError
from unifreeze.backend import Batch, Setup, Work
from unifreeze.backend._meter import compiling
from unifreeze.backend._refusals import require_trained
from unifreeze.backend._stepping import Check, Parts, TargetChecks, loss_of, running_mean
from unifreeze_jax._arrays import Packed, host_view
from unifreeze_jax._random import LOSS, drawing_from
from unifreeze_jax._step._gradients import Gradients
from unifreeze_jax._step._losses import OwnLoss, means_of, named_loss
from unifreeze_jax._step._precision import lowered
from unifreeze_jax._step._rows import put_rows, shorten_lookups, take_rows
from unifreeze_jax._step._rules import widened
from unifreeze_jax._step._scans import with_divided_scans
from unifreeze_jax._step._spans import Pieces, free_span
from unifreeze_jax._step._update import Arrays, Objective, Rule
from unifreeze_jax._view._tracing import Adapt, Ran
from unifreeze_jax._view._values import jax_value

# Computes a model's output from all its arrays, a batch, a seed and a hook for the model's copy.
Forward = Callable[[Arrays, Batch, jax.Array | None, Adapt | None], Ran]

# While a benchmark has put one here, it gets each jitted function and its arguments, and calls it.
Observer = Callable[..., object]
observers: list[Observer] = []


class Program:
    """A jitted step or scorer. It learns its output's shape while traced, and checks targets."""

    _check_output: Check  # of the call that is running

    def __init__(self, setup: Setup, make: Callable[[Check], Wrapped]) -> None:
        self._setup = setup
        self._checks = TargetChecks()
        self._make = partial(make, lambda shape: self._check_output(shape))
        self._renew(loss_version=0)

    def __call__(self, packed: Packed, target: object, *args: object) -> Any:
        """Runs it. `target` is this process's own, and `packed` may be the joined batch of all."""
        loss = self._setup.loss
        version = loss.version() if isinstance(loss, OwnLoss) else 0
        if version != self._loss_version:
            self._renew(version)
        sizes = packed.sizes()
        self._check_output = self._checks.begin(sizes, partial(self._check, target))
        function = partial(observers[-1], self._function) if observers else self._function
        with nullcontext() if sizes in self._compiled else compiling("Compiling"):
            result = function(*args, packed)  # returns once it is compiled and queued
        self._compiled.add(sizes)
        return result

    def _renew(self, loss_version: int) -> None:
        self._function = self._make()
        self._loss_version = loss_version
        self._compiled: set[Hashable] = set()

    def _check(self, target: object, shape: tuple[int, ...]) -> None:
        array = host_view(target)
        self._setup.check((*array.shape[:1], *shape[1:]) if self._setup.peers else shape, array)


@jax.tree_util.register_dataclass
@dataclass
class Accumulation:
    """A step's part in an update that is made from several batches."""

    means: dict[int, jax.Array]  # the gradients so far, by the place of their unit
    share: jax.Array  # the weight of this batch
    final: bool = field(metadata={"static": True})


class Stepped(NamedTuple):
    """What a compiled step gives."""

    trainable: Arrays
    state: OptState
    moving: Arrays  # None for each that the model did not write to, which so stays the same array
    loss: jax.Array
    parts: Parts
    grads: Gradients
    means: dict[int, jax.Array]  # the accumulated gradients that await their update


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
        self.spans = {places[item]: span for item in work.items if (span := free_span(item))}
        among = {place: index for index, place in enumerate(self.trainable)}
        self.units = [
            (among[places[u.item]], u.rows, jax_value(u.item.value).stored_axis(u.axis))
            for u in work.units
        ]

    def signature(self) -> Hashable:
        return tuple(self.trainable), tuple(self.moving), tuple(self.units)

    def tensors(self, trainable: Arrays) -> Arrays:
        """What the optimizer updates: whole arrays, and side tables of rows."""
        return [
            take_rows(trainable[i], r, axis) if r else trainable[i] for i, r, axis in self.units
        ]

    def joined(self, trainable: Arrays, tensors: Arrays) -> Arrays:
        arrays = list(trainable)
        for (i, rows, axis), tensor in zip(self.units, tensors, strict=True):
            arrays[i] = put_rows(arrays[i], rows, axis, tensor) if rows else tensor
        return arrays

    def side_tables(self, tensors: Arrays) -> dict[int, tuple[list[int], Arrays]]:
        """For each value that trains by rows of its first axis, those and their tables."""
        tables: dict[int, tuple[list[int], Arrays]] = {}
        for (i, rows, axis), tensor in zip(self.units, tensors, strict=True):
            if rows and not axis:
                all_rows, sides = tables.setdefault(i, ([], []))
                all_rows.extend(rows)
                sides.append(tensor)
        return tables

    def in_pieces(self, arrays: Arrays, trainable: Arrays, tensors: Arrays) -> list[Pieces]:
        """Those of a step's arrays that train in a span of rows. No other piece has a gradient."""
        found = {}
        for i, place in enumerate(self.trainable):
            if free := self.spans.get(place):
                spans = free.dividing(trainable[i].shape[free.axis])
                pieces = {span: span.of(trainable[i]).astype(arrays[place].dtype) for span in spans}
                found[i] = Pieces(arrays[place], free, pieces)
        for (i, rows, axis), tensor in zip(self.units, tensors, strict=True):
            if rows and i in found:
                free, pieces = found[i].free, found[i].pieces
                piece = tensor.astype(pieces[free].dtype)
                if piece.shape != pieces[free].shape:
                    piece = put_rows(pieces[free], [row - free.start for row in rows], axis, piece)
                pieces[free] = piece
        return list(found.values())

    def cast(self, arrays: Arrays, precision: str) -> Arrays:
        """The arrays as a step computes with them. Statistics and buffers are never rounded."""
        if precision == "float32":
            return arrays
        return [
            lowered(array) if place in self._weights else array
            for place, array in enumerate(arrays)
        ]

    def merged(self, *parts: Arrays) -> Arrays:
        """The trainable, moving and frozen arrays in the model's order."""
        arrays: Arrays = [None] * self.count
        for places, part in zip((self.trainable, self.moving, self.frozen), parts, strict=True):
            for place, array in zip(places, part, strict=True):
                arrays[place] = array
        return arrays


def make_step(setup: Setup, layout: Layout, forward: Forward, rule: Rule, check: Check) -> Wrapped:
    """The jitted step. It differentiates by the trainable arrays, and returns no frozen one."""

    def step(
        trainable: Arrays,
        state: OptState,
        spare: Arrays,
        moving: Arrays,
        frozen: Arrays,
        numbers: jax.Array | None,
        seed: jax.Array,
        accumulation: Accumulation | None,
        packed: Packed,
    ) -> Stepped:
        batch = packed.unpack()
        used: list[bool] = []

        def objective(tensors: Arrays) -> tuple[jax.Array, tuple[Parts, Arrays]]:
            tensors = _noting_use(used)(tensors)
            arrays = layout.merged(layout.joined(trainable, tensors), moving, frozen)
            arrays = layout.cast(arrays, setup.precision)

            def adapt(model: nnx.Module) -> None:
                for i, (rows, sides) in layout.side_tables(tensors).items():
                    shorten_lookups(model, arrays[layout.trainable[i]], trainable[i], rows, sides)

            in_pieces = layout.in_pieces(arrays, trainable, tensors)
            output, after = with_divided_scans(
                partial(forward, arrays, batch, seed, adapt), in_pieces
            )
            pairs = zip(moving, (after[place] for place in layout.moving), strict=True)
            moved = [None if new is old else new.astype(old.dtype) for old, new in pairs]
            with drawing_from(seed, LOSS):
                loss, parts = loss_of(setup, output, batch.target, check, named_loss, jnp.mean)
            return loss, (means_of(parts), moved)

        def loss_at(tensors: Arrays) -> jax.Array:
            if accumulation:
                raise EngineError("A line search needs whole batches. Leave accumulate= out.")
            return objective(tensors)[0]

        tensors = layout.tensors(trainable)
        point = rule.gradient_point(tensors, state)
        (loss, (parts, moved)), grads = jax.value_and_grad(objective, has_aux=True)(point)
        require_trained(any(used))
        state = rule.note(state, loss, accumulation.share if accumulation else None)
        grads = [grad if is_used else None for grad, is_used in zip(grads, used, strict=True)]
        means = {at: widened(grad) for at, grad in enumerate(grads) if grad is not None}
        if accumulation:
            means = running_mean(accumulation.means, means, accumulation.share)
            places = enumerate(tensors)
            grads = [means[i].astype(t.dtype) if i in means else None for i, t in places]
        if accumulation is None or accumulation.final:
            wide = [means.get(at) for at in range(len(grads))]
            means = {}
            clipped = _clipped(wide, setup.clip_norm)
            tensors, state = rule.apply(tensors, clipped, state, numbers, Objective(loss_at, wide))
        found = Gradients.of(grads, tensors)
        return Stepped(layout.joined(trainable, tensors), state, moved, loss, parts, found, means)

    # `spare` is never read. It only gives the gradients their memory.
    return jax.jit(step, donate_argnums=(0, 1, 2), keep_unused=True)


def _noting_use(used: list[bool]) -> Callable[[Arrays], Arrays]:
    """An identity that notes which arrays the loss uses. Like torch, we do not decay the others."""

    @jax.custom_vjp
    def identity(tensors: Arrays) -> Arrays:
        return tensors

    def backward(_: None, grads: Arrays) -> tuple[Arrays]:
        used[:] = [not isinstance(grad, jax.custom_derivatives.SymbolicZero) for grad in grads]
        return ([grad if is_used else None for grad, is_used in zip(grads, used, strict=True)],)

    identity.defvjp(lambda ts: ([t.value for t in ts], None), backward, symbolic_zeros=True)
    return identity


def _clipped(grads: Arrays, limit: float | None) -> Arrays:
    if limit is None:
        return grads
    squares = (jnp.square(jnp.abs(g).astype(jnp.float32)).sum() for g in grads if g is not None)
    scale = jnp.minimum(limit / (jnp.sqrt(sum(squares)) + 1e-6), 1.0)
    return [None if grad is None else (grad * scale).astype(grad.dtype) for grad in grads]
