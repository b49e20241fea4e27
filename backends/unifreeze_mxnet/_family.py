"""Walking a tree of Gluon blocks: down to its parameters, and up to the blocks that hold it."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary, WeakSet

from mxnet import gluon

BRIDGE = "_unifreeze_bridge"  # marks a block that has another type than its model
_STOCK = "mxnet.", "unifreeze_mxnet."  # how the modules of Gluon's classes and ours begin
# Gluon links only downwards, so every parent that a view has passed is noted here.
_parents: WeakKeyDictionary[gluon.Block, WeakSet[gluon.Block]] = WeakKeyDictionary()


def note_parent(parent: gluon.Block, child: gluon.Block) -> None:
    if child not in _parents:
        _parents[child] = WeakSet()
    _parents[child].add(parent)


def retrace(block: gluon.Block) -> None:
    """Makes a block and its ancestors trace again, since a hybridized one keeps its first graph."""
    stack = [block]
    seen = set()
    while stack:
        current = stack.pop()
        if current not in seen:
            seen.add(current)
            if isinstance(current, gluon.HybridBlock):
                current._clear_cached_op()
            stack.extend(_parents.get(current, ()))


def blocks_in(block: gluon.Block) -> Iterator[gluon.Block]:
    yield block
    for child in block._children.values():
        yield from blocks_in(child)


def is_stock(block: gluon.Block) -> bool:
    """Whether a block's class is Gluon's or ours, and runs no code of the user's."""
    ours = type(block).__module__.startswith(_STOCK)
    return ours and not isinstance(block, gluon.nn.HybridLambda | gluon.nn.Lambda)


def reads_shapes(block: gluon.Block) -> bool:
    """Whether a block was built from a `Module`, whose code may read its inputs' shapes."""
    return bool(getattr(vars(block).get("_wiring"), "shaped", False))


def group_compiles(group: gluon.Block) -> bool:
    """Whether one of our groups runs as a graph, which it does unless a block in it cannot."""
    return all(
        isinstance(block, gluon.HybridBlock)
        and not reads_shapes(block)
        and (block._active or type(block).__module__.startswith(_STOCK))
        for block in blocks_in(group)
    )


def eager_blocks(block: gluon.Block) -> Iterator[gluon.Block]:
    """The blocks whose code Gluon runs at every call, since no compiled graph covers them."""
    is_group = "_wiring" in vars(block)
    if not getattr(block, "_active", False) or (is_group and not group_compiles(block)):
        yield block
        for child in block._children.values():
            yield from eager_blocks(child)


def own_parameters(block: gluon.Block) -> dict[str, gluon.Parameter]:
    """A block's own parameters by attribute. Gluon's names (dense3_weight) vary from run to run."""
    named = dict(block._reg_params)
    listed = set(map(id, named.values()))
    for name, parameter in block.params.items():  # these may never have been set as attributes
        if id(parameter) not in listed:
            named[name.removeprefix(block.params.prefix)] = parameter
    return named


def unbridged_parameters(block: gluon.Block) -> Iterator[gluon.Parameter]:
    """The parameters of a model, but for those of blocks that cast their inputs themselves."""
    if BRIDGE not in vars(block):
        yield from own_parameters(block).values()
        for child in block._children.values():
            yield from unbridged_parameters(child)


def parameters_in(block: gluon.Block) -> list[gluon.Parameter]:
    """The parameters of a block and of all blocks in it. A shared one is listed once."""
    return list({id(p): p for b in blocks_in(block) for p in own_parameters(b).values()}.values())
