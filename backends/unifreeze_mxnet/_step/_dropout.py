"""`frozen_dropout=False`: the frozen prefix runs as at inference, and layers that train do not.

A symbol does not know which block made it, so the trace marks the dropout that must stay on.
"""

from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import mxnet as mx
from mxnet import autograd, gluon

from unifreeze.backend import LowRank, leaves_in
from unifreeze_mxnet._family import blocks_in, is_stock, parameters_in
from unifreeze_mxnet._graph import Node, nodes_of, read_symbol, write_symbol

_STAYS_ON = "__unifreeze_trains__"  # operators ignore an attribute in double underscores


def switch_off_dropout(nodes: Sequence[Node], changing: Collection[Node]) -> int:
    """Switches off the unmarked dropout that nothing changing leads to, and counts it."""
    reached = set(changing)
    count = 0
    for node in nodes:
        stays_on = node.drops and _STAYS_ON in node.attrs
        if stays_on or any(wire.node in reached for wire in node.inputs):
            reached.add(node)
        elif node.drops and node not in reached:
            node.attrs["p"] = "0"
            count += 1
    return count


@contextmanager
def frozen_at_inference(
    model: gluon.Block, free: Set[str], frozen: Set[str], data: str
) -> Iterator[None]:
    """Makes the trace within the `with` tell the frozen prefix from the blocks that train.

    It marks the operators of blocks that train. Other code of the user's that asks for the mode,
    as stochastic depth does, is told "inference" while it lies in the frozen prefix.

    Args:
        model: The block that is traced.
        free: The names of the values that a step changes.
        frozen: The names of the others.
        data: How the names of the batch's variables begin.
    """
    blocks = set(blocks_in(model))
    training = _blocks_that_train(blocks, free, frozen)
    calls: list[tuple[gluon.Block, ExitStack]] = []

    def context_for(block: gluon.Block, args: tuple[object, ...]) -> AbstractContextManager[object]:
        if block in training:
            return _marking(block)
        if any(caller in training for caller, _ in calls):
            return nullcontext()
        symbols = (arg for arg in leaves_in(args) if isinstance(arg, mx.sym.Symbol))
        names = {name for symbol in symbols for name in symbol.list_inputs()}
        names |= {parameter.name for parameter in parameters_in(block)}
        if names.isdisjoint(free) and any(name.startswith(data) for name in names):
            return autograd.predict_mode()
        return nullcontext()

    def enter(block: gluon.Block, args: tuple[object, ...]) -> None:
        stack = ExitStack()
        stack.enter_context(context_for(block, args))
        calls.append((block, stack))

    def leave(*_: object) -> None:
        _, stack = calls.pop()
        stack.close()

    for parameter in parameters_in(model):
        parameter.var()  # which Gluon keeps, so it must not be made under the mark
    with ExitStack() as hooks:
        for block in blocks:
            if block in training or _is_users(block):
                hooks.enter_context(block.register_forward_pre_hook(enter))
                hooks.enter_context(block.register_forward_hook(leave))
        try:
            yield
        finally:
            while calls:  # a block that raises calls no hook
                leave()


def _is_users(block: gluon.Block) -> bool:
    """Whether a block runs code of the user's: its class's, or a `Module`'s."""
    return not is_stock(block) or getattr(vars(block).get("_wiring"), "custom", False)


def _blocks_that_train(
    blocks: Collection[gluon.Block], free: Set[str], frozen: Set[str]
) -> set[gluon.Block]:
    """The blocks that hold values of which none is frozen, and the dropout layers of LoRA."""
    found = set()
    for block in blocks:
        names = {parameter.name for parameter in parameters_in(block)}
        if names & free and not names & frozen:
            found.add(block)
        if isinstance(vars(block).get("_wiring"), LowRank) and "lora_dropout" in block._children:
            found.add(block._children["lora_dropout"])
    return found


@contextmanager
def _marking(block: gluon.Block) -> Iterator[None]:
    """Marks the operators of one call of a block."""
    with ExitStack() as stack:
        stack.enter_context(mx.AttrScope(**{_STAYS_ON: "1"}))
        for part in blocks_in(block):
            if isinstance(part, gluon.SymbolBlock):  # its operators were made long before
                inputs, symbol = part._cached_graph
                stack.callback(setattr, part, "_cached_graph", (inputs, symbol))
                part._cached_graph = inputs, _marked(symbol)
        yield


def _marked(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    outputs = read_symbol(symbol)
    for node in nodes_of(outputs):
        if node.drops:
            node.attrs[_STAYS_ON] = "1"
    return write_symbol(outputs)
