"""Optax transformations and Linen calls that hold a block's policy in the user's own loop."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath
from optax import GradientTransformation, OptState, Params, Updates

from unifreeze import Block, EngineError, PolicyError
from unifreeze._dtypes import is_half
from unifreeze._errors import listing, warn
from unifreeze.backend import Feed, Item, Layer, Resolved
from unifreeze.backend._stepping import MASTER, moment_names
from unifreeze_jax._arrays import is_array
from unifreeze_jax._own_loop._masks import Finder, jax_snapshot, split
from unifreeze_jax._step._rules import change, corrections_at, state_names, stepped, widened
from unifreeze_jax._view._pins import pinning

T = TypeVar("T")


def masked(tx: GradientTransformation, block: Block) -> GradientTransformation:
    """An Optax transformation that runs `tx` on the trainable values and rows alone.

    Frozen values get no state, no decay and no share in a global norm, and tied ones get the
    sum of their gradients. The update of a frozen value is -0.0. Adding that keeps every bit,
    except that XLA flushes subnormal numbers to zero; `partition` avoids that too.

    Its update raises once a value or a row that it trains has been frozen, and warns once
    another has been unfrozen.
    """
    layer, items = jax_snapshot(block, training=True)
    return _masked(tx, layer, items, lambda: jax_snapshot(block)[1])


def pinned(apply: Callable[..., T], block: Block) -> Callable[..., T]:
    """Linen's `apply`, with each norm whose statistics are frozen using them and keeping them.

    Pin first and compile afterwards: a function that is already compiled ignores the pins.
    """
    if hasattr(apply, "lower"):
        raise EngineError(
            "This apply is compiled already. Use jax.jit(pinned(module.apply, block))."
        )
    jax_snapshot(block)  # refuses a wrong block now, and not at the first call

    @functools.wraps(apply)
    def pinned_apply(*args: object, **kwargs: object) -> T:
        statistics = (item for item in jax_snapshot(block)[1] if item.role == "statistic")
        held = [item for item in statistics if item.state != Resolved(True)]
        for item in held:
            if item.state.rows and len(item.value.shape or ()) > 1:
                raise EngineError(
                    f'"{item.path}" is frozen in some layers of a stack, which on Linen only a '
                    'Trainer can follow. Freeze or unfreeze uf.role("statistic") whole.'
                )
        with pinning({tuple(item.path.split(".")[:-1]): item.state.rows for item in held}):
            return apply(*args, **kwargs)

    return pinned_apply


def carry_state(old: OptState, new: OptState) -> OptState:
    """The fresh optimizer state `new`, with the moments that `old` has for the same values.

    The optimizers of `uf.optim` count steps for each value. Optax's own keep one count, which is
    carried too, so their first steps on a newly trainable value are several times too large.
    """
    held = dict(jax.tree.leaves_with_path(old))

    def pick(keys: KeyPath, fresh: jax.Array) -> jax.Array:
        return held[keys] if keys in held and np.shape(held[keys]) == np.shape(fresh) else fresh

    return jax.tree.map_with_path(pick, new)


def build_optimizer(feed: Feed) -> GradientTransformation:
    """An optimizer of `uf.optim` as an Optax transformation that holds the block's policy."""
    layer, members = feed.read()
    options = dict(members)
    items = list(options)
    find = Finder(layer, items)

    def labelled(tree: Params) -> list[tuple[str, Item, jax.Array]]:
        matches = ((find(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree))
        return [(_label(match.item), match.item, leaf) for match, leaf in matches if match]

    def init(params: Params) -> OptState:
        held = {}
        for label, item, leaf in labelled(params):
            fresh = {name: jnp.zeros_like(widened(leaf)) for name in moment_names(options[item])}
            if is_half(leaf.dtype):
                fresh[MASTER] = widened(leaf)
            held[label] = fresh | {"step": jnp.zeros((), jnp.int32)}
        return {"step": jnp.zeros((), jnp.int32), "values": held}

    def update(
        grads: Updates, state: OptState, params: Params | None = None
    ) -> tuple[Updates, OptState]:
        if params is None and any(options[item].weight_decay for _, item, _ in labelled(grads)):
            raise EngineError("Weight decay needs the values: tx.update(grads, state, params).")
        values = jax.tree.leaves(grads if params is None else params)
        steps = []
        held = {}
        for (label, item, grad), value in zip(labelled(grads), values, strict=True):
            own = options[item]
            old = state["values"][label]
            names = state_names(own, has_master=MASTER in old)
            count = old["step"] + 1
            corrections = corrections_at(own.betas, count)
            moments = tuple(old[name] for name in names)
            rate = own.rate(state["step"])
            if MASTER in old:  # the update is whatever takes the value to its rounded master
                value = old[MASTER].astype(grad.dtype) if params is None else value
                moved, moments = stepped(own, value, grad, moments, rate, corrections)
                step = widened(moved) - widened(value)
            else:
                step, moments = change(own, value, grad, moments, rate, corrections)
            steps.append(step.astype(grad.dtype))
            held[label] = dict(zip(names, moments, strict=True)) | {"step": count}
        new_state = {"step": state["step"] + 1, "values": held}
        return jax.tree.structure(grads).unflatten(steps), new_state

    def present() -> list[Item]:
        return [item for item, _ in feed.read()[1]]

    return _masked(GradientTransformation(init, update), layer, items, present)


def _label(item: Item) -> str:
    # With other rows it is another label, so that carry_state hands no row another's moments.
    rows = item.state.rows
    if rows is None:
        return item.path
    return f"{item.path}[{':,' * item.state.axis}{zlib.crc32(np.array(rows).tobytes()):x}]"


def _refuse_later_freeze(then: Sequence[Item], now: Sequence[Item]) -> None:
    trained = {item.path: item.state for item in then if item.trainable}
    for item in now:
        if item.path in trained and not _covers(item.state, trained[item.path]):
            raise PolicyError(
                f'"{item.path}", or some of its rows, was frozen after this optimizer was made, '
                "which would go on moving it. Make the optimizer again, and keep its moments with "
                "unifreeze_jax.carry_state."
            )


def _warn_of_later_release(then: Sequence[Item], now: Sequence[Item]) -> None:
    """It is no error, since a second optimizer may train what was released."""
    trained = {item.path: item.state for item in then if item.trainable}
    left_out = [
        item.path
        for item in now
        if item.trainable and not (item.path in trained and _covers(trained[item.path], item.state))
    ]
    if left_out:
        warn(
            f"This optimizer will not train what became trainable in {listing(left_out)} after it "
            "was made. Make the optimizer again, and keep its moments with "
            "unifreeze_jax.carry_state."
        )


def _covers(state: Resolved, other: Resolved) -> bool:
    """Whether all that is free in `other` is free in `state`."""
    if state.rows is None or other.rows is None:
        return state == Resolved(True)
    return state.axis == other.axis and set(other.rows) <= set(state.rows)


def _masked(
    tx: GradientTransformation, layer: Layer, items: Sequence[Item], now: Callable[[], list[Item]]
) -> GradientTransformation:
    """Runs `tx` on what trains among `items`. `now` gives the items as they are at each update."""
    find = Finder(layer, items)
    inner = optax.with_extra_args_support(tx)

    def init(params: Params) -> OptState:
        trainable = split(params, find)[0]
        if not jax.tree.leaves(trainable):
            raise EngineError(
                "This tree holds none of the block's trainable values. Pass block.native, its "
                "parameters, or the first result of partition(block)."
            )
        return inner.init(trainable)

    def update(
        grads: Updates, state: OptState, params: Params | None = None, **extra: object
    ) -> tuple[Updates, OptState]:
        present = now()
        _refuse_later_freeze(items, present)
        _warn_of_later_release(items, present)
        leaves, treedef = jax.tree.flatten(grads)
        trainable, slots = split(grads, find)
        sums: dict[int, jax.Array] = {}
        for leaf, slot in zip(leaves, slots, strict=True):
            if slot is not None:
                part = slot.take(leaf)
                sums[slot.index] = sums[slot.index] + part if slot.index in sums else part
        trainable = jax.tree.structure(trainable).unflatten(list(sums.values()))
        values = None if params is None else split(params, find)[0]
        steps, state = inner.update(trainable, state, values, **extra)
        parts = jax.tree.leaves(steps)
        updates = [
            _no_change(leaf) if slot is None else slot.put(_no_change(leaf), parts[slot.index])
            for leaf, slot in zip(leaves, slots, strict=True)
        ]
        return treedef.unflatten(updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _no_change(grad: jax.Array) -> jax.Array:
    if not is_array(grad) or grad.dtype == jax.dtypes.float0:  # the gradient of an integer
        return np.zeros(np.shape(grad), np.int8)
    return jnp.full_like(grad, -0.0)  # adding +0.0 would turn a frozen -0.0 into 0.0
