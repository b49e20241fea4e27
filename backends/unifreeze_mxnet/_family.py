"""Which Gluon blocks hold which. A hybridized ancestor keeps the graph that it first traced."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from mxnet import gluon

BRIDGE = "_unifreeze_bridge"  # marks a block that has another type than its model
# Gluon links only downwards, so every parent that a view has passed is noted here.
_parents: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary()


def note_parent(parent: Any, child: Any) -> None:
    if child not in _parents:
        _parents[child] = WeakSet()
    _parents[child].add(parent)


def retrace(block: Any) -> None:
    """Makes a block, and all that hold it, trace their graphs again."""
    stack, seen = [block], set()
    while stack:
        if (current := stack.pop()) not in seen:
            seen.add(current)
            if isinstance(current, gluon.HybridBlock):
                current._clear_cached_op()
            stack.extend(_parents.get(current, ()))


def blocks_in(block: Any) -> Iterator[Any]:
    yield block
    for child in block._children.values():
        yield from blocks_in(child)


def is_stock(block: Any) -> bool:
    """Whether it runs no code of the user's."""
    ours = type(block).__module__.startswith(("mxnet.", "unifreeze_mxnet."))
    return ours and not isinstance(block, gluon.nn.HybridLambda | gluon.nn.Lambda)


def reads_shapes(block: Any) -> bool:
    """Whether it was built from a `Module` whose code may."""
    return bool(getattr(vars(block).get("_wiring"), "shaped", False))


def eager_blocks(block: Any) -> Iterator[Any]:
    """Those whose code Gluon would run at every call."""
    compiles = getattr(block, "_compiles", None)  # a Group decides that for itself
    if not (getattr(block, "_active", False) and (compiles is None or compiles())):
        yield block
        for child in block._children.values():
            yield from eager_blocks(child)


def own_parameters(block: Any) -> dict[str, Any]:
    """By structural names, since prefixed ones (dense3_weight) change from run to run."""
    named = dict(block._reg_params)
    listed = set(map(id, named.values()))
    for name, parameter in block.params.items():  # these may never have been set as attributes
        if id(parameter) not in listed:
            named[name.removeprefix(block.params.prefix)] = parameter
    return named


def unbridged_parameters(block: Any) -> Iterator[Any]:
    """Without those of the blocks that cast their inputs themselves."""
    if BRIDGE not in vars(block):
        yield from own_parameters(block).values()
        for child in block._children.values():
            yield from unbridged_parameters(child)


def parameters_in(block: Any) -> list[Any]:
    return list({id(p): p for b in blocks_in(block) for p in own_parameters(b).values()}.values())
