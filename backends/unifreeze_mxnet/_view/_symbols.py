"""Freezing within a `SymbolBlock`, which has operators where other blocks have layers."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from mxnet import gluon

from unifreeze.backend import Operation
from unifreeze_mxnet._family import retrace
from unifreeze_mxnet._graph import nodes_of, read_symbol, write_symbol
from unifreeze_mxnet._view._biases import fix_biases
from unifreeze_mxnet._view._kinds import BATCH_NORMS, OPERATORS, units_of

_ATTRIBUTE = "_unifreeze_symbol"
# A block holds its state only once its graph is changed, so a plain wrap leaves nothing on it.
_unchanged: WeakKeyDictionary[gluon.SymbolBlock, "SymbolState"] = WeakKeyDictionary()


class SymbolState:
    """What a block's graph says about its values, and the changes that the policy made to it."""

    def __init__(self, block: gluon.SymbolBlock) -> None:
        self._original = symbol = block._cached_graph[1]
        # grad_req cannot tell statistics apart: setting it over the block makes them "trainable".
        self.statistics = set(symbol.list_auxiliary_states())
        self.operations: dict[str, Operation] = {}
        self.pinned: dict[str, bool] = {}  # by operation
        self.units: dict[str, Mapping[str, int] | None] = {}
        self.shifts: dict[str, str] = {}  # the name of each batch norm's beta, by operation
        self._dense: list[tuple[str, str]] = []  # the weight and bias of each FullyConnected
        self._mended: list[tuple[str, str]] = []  # those whose bias is added apart
        for node in nodes_of(read_symbol(symbol)):
            kind, slots = OPERATORS.get(node.op, (None, ()))
            names = [wire.node.name for wire in node.inputs[1:]]
            for name, slot in zip(names, slots, strict=False):
                # Operator names may repeat; the names of values do not.
                self.operations.setdefault(name, Operation(names[-1], kind, slot))
            if names:
                self.units.setdefault(names[0], units_of(node.op, node.attrs))
            if node.op in BATCH_NORMS:
                self.pinned[names[-1]] = node.flag("use_global_stats")
                self.shifts[names[-1]] = names[1]
            elif node.op == "FullyConnected" and len(names) == 2:
                self._dense.append((names[0], names[1]))

    @staticmethod
    def of(block: gluon.SymbolBlock) -> "SymbolState":
        if _ATTRIBUTE in vars(block):
            return vars(block)[_ATTRIBUTE]
        if block not in _unchanged:
            _unchanged[block] = SymbolState(block)
        return _unchanged[block]

    def pin(self, block: gluon.SymbolBlock, operation: str, pinned: bool) -> None:
        if self.pinned.get(operation, pinned) != pinned:
            self.pinned[operation] = pinned
            self._rewrite(block)

    def fix_biases(self, block: gluon.SymbolBlock) -> None:
        trains = {name: parameter.grad_req != "null" for name, parameter in block.params.items()}
        needed = [(w, b) for w, b in self._dense if trains.get(b) and not trains.get(w)]
        if needed != self._mended:
            self._mended = needed
            self._rewrite(block)

    def _rewrite(self, block: gluon.SymbolBlock) -> None:
        """Gives the block its original graph with the present pins and separate biases."""
        vars(block)[_ATTRIBUTE] = self
        _unchanged.pop(block, None)
        outputs = read_symbol(self._original)
        nodes = nodes_of(outputs)
        for node in nodes:
            if node.op in BATCH_NORMS:
                node.attrs["use_global_stats"] = str(self.pinned[node.inputs[-1].node.name])
        fix_biases(nodes, {bias for _, bias in self._mended})
        block._cached_graph = (block._cached_graph[0], write_symbol(outputs))
        retrace(block)
