"""Optax transformations and Linen calls that hold a block's policy in the user's own loop."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifreeze import Block, EngineError, PolicyError
from unifreeze._dtypes import is_half
from unifreeze.backend import Feed, Item, Layer, Resolved
from unifreeze.backend._stepping import MASTER, moment_names
from unifreeze_jax._arrays import is_array
from unifreeze_jax._own_loop._masks import Finder, jax_snapshot, split
from unifreeze_jax._step._rules import change, corrections_at, stepped, widened
from unifreeze_jax._view._pins import pinning


def masked(tx: Any, block: Block) -> Any:
    """An Optax transformation that runs `tx` on the trainable values and rows alone.

    Frozen values get no state, no decay and no share in a global norm, and tied ones get the
    sum of their gradients. The update of a frozen value is -0.0. Adding that keeps every bit,
    except that XLA flushes subnormal numbers to zero; `partition` avoids that too.

    Its update raises once a value or a row that it trains has been frozen.
    """
    return _masked(tx, *jax_snapshot(block, training=True), lambda: jax_snapshot(block)[1])


def pinned(apply: Callable[..., Any], block: Block) -> Callable[..., Any]:
    """Linen's `apply`, with each norm whose statistics are frozen using them and keeping them.

    Pin first and compile afterwards: a function that is already compiled ignores the pins.
    """
    if hasattr(apply, "lower"):
        raise EngineError(
            "This apply is compiled already. Use jax.jit(pinned(module.apply, block))."
        )
    jax_snapshot(block)  # refuses a wrong block now, and not at the first call

    @functools.wraps(apply)
    def pinned_apply(*args: Any, **kwargs: Any) -> Any:
        statistics = (item for item in jax_snapshot(block)[1] if item.role == "statistic")
        held = (item for item in statistics if item.state != Resolved(True))
        with pinning({tuple(item.path.split(".")[:-1]): item.state.rows for item in held}):
            return apply(*args, **kwargs)

    return pinned_apply


def carry_state(old: Any, new: Any) -> Any:
    """The fresh optimizer state `new`, with the moments that `old` has for the same values.

    The optimizers of `uf.optim` count steps for each value. Optax's own keep one count, which is
    carried too, so their first steps on a newly trainable value are several times too large.
    """
    held = dict(jax.tree.leaves_with_path(old))

    def pick(keys: Any, fresh: Any) -> Any:
        return held[keys] if keys in held and np.shape(held[keys]) == np.shape(fresh) else fresh

    return jax.tree.map_with_path(pick, new)


def build_optimizer(feed: Feed) -> Any:
    layer, members = feed.read()
    items, options = [item for item, _ in members], dict(members)
    find = Finder(layer, items)

    def labelled(tree: Any) -> list[tuple[str, Item, Any]]:
        matches = ((find(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree))
        return [(_label(match.item), match.item, leaf) for match, leaf in matches if match]

    def init(params: Any) -> Any:
        held = {
            label: {name: jnp.zeros_like(widened(leaf)) for name in moment_names(options[item])}
            | ({MASTER: widened(leaf)} if is_half(leaf.dtype) else {})
            | {"step": jnp.zeros((), jnp.int32)}
            for label, item, leaf in labelled(params)
        }
        return {"step": jnp.zeros((), jnp.int32), "values": held}

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        if params is None and any(options[item].weight_decay for _, item, _ in labelled(grads)):
            raise EngineError("Weight decay needs the values: tx.update(grads, state, params).")
        values = jax.tree.leaves(grads if params is None else params)
        steps, held = [], {}
        for (label, item, grad), value in zip(labelled(grads), values, strict=True):
            own, old = options[item], state["values"][label]
            names = moment_names(own) + (MASTER,) * (MASTER in old)
            count = old["step"] + 1
            corrections = corrections_at(own.betas, count)
            moments = tuple(old[name] for name in names)
            numbers = own.rate(state["step"]), corrections
            if MASTER in old:  # the update is whatever takes the value to its rounded master
                value = old[MASTER].astype(grad.dtype) if params is None else value
                moved, moments = stepped(own, value, grad, moments, *numbers)
                step = widened(moved) - widened(value)
            else:
                step, moments = change(own, value, grad, moments, *numbers)
            steps.append(step.astype(grad.dtype))
            held[label] = dict(zip(names, moments, strict=True)) | {"step": count}
        return jax.tree.structure(grads).unflatten(steps), {
            "step": state["step"] + 1,
            "values": held,
        }

    def present() -> list[Item]:
        return [item for item, _ in feed.read()[1]]

    return _masked(optax.GradientTransformation(init, update), layer, items, present)


def _label(item: Item) -> str:
    # With other rows it is another label, so that carry_state hands no row another's moments.
    if (rows := item.state.rows) is None:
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


def _covers(state: Resolved, other: Resolved) -> bool:
    """Whether all that is free in `other` is free in `state`."""
    if state.rows is None or other.rows is None:
        return state == Resolved(True)
    return state.axis == other.axis and set(other.rows) <= set(state.rows)


def _masked(
    tx: Any, layer: Layer, items: Sequence[Item], present: Callable[[], Sequence[Item]]
) -> Any:
    """`items` are the values as they are now, and `present` gives them as they are later."""
    find, inner = Finder(layer, items), optax.with_extra_args_support(tx)

    def init(params: Any) -> Any:
        trainable = split(params, find)[0]
        if not jax.tree.leaves(trainable):
            raise EngineError(
                "This tree holds none of the block's trainable values. Pass block.native, its "
                "parameters, or the first result of partition(block)."
            )
        return inner.init(trainable)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        _refuse_later_freeze(items, present())
        leaves, treedef = jax.tree.flatten(grads)
        trainable, slots = split(grads, find)
        sums: dict[int, Any] = {}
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


def _no_change(grad: Any) -> Any:
    if not is_array(grad) or grad.dtype == jax.dtypes.float0:  # the gradient of an integer
        return np.zeros(np.shape(grad), np.int8)
    return jnp.full_like(grad, -0.0)  # adding +0.0 would turn a frozen -0.0 into 0.0
