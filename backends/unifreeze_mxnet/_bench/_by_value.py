"""Which value each of a step's operators belongs to, and which backward work is needless."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.base import MXNetError

from unifreeze.backend import ByValue, Item
from unifreeze.backend._meter import Origin, Tally, value_among
from unifreeze_mxnet._graph import Node, nodes_of, read_symbol

_MARKED = "var"  # how autograd's names for the arrays that get gradients begin


class ValueTracker(Tally):
    """Is told of each operator and each backward pass.

    An array takes no weak reference. So it is known by its id, until `forget` is told of it.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        super().__init__(items)
        natives = {item.path: item.value.native for item in items}
        values = {path: p for path, p in natives.items() if isinstance(p, gluon.Parameter)}
        self._by_name = {p.name: Origin(0, path, is_value=True) for path, p in values.items()}
        self._origins = {
            id(array): Origin(0, path, is_value=True)
            for path, parameter in values.items()
            for array in parameter._data or ()
        }
        self._sizes: dict[int, int] = {}  # of the living arrays that the steps have made
        self._new: set[int] = set()  # those of this step
        # By autograd's name of a product: its value's path, its FLOPs and the places of its inputs.
        self._products: dict[str, tuple[str, int, list[int]]] = {}
        self._crossings: list[tuple[str, int, frozenset[str]]] = []  # with the arrays behind them
        self._unread: set[str] = set()  # names of inputs and activations that get gradients

    def note(self, inputs: Sequence[nd.NDArray], outputs: Sequence[nd.NDArray], flops: int) -> None:
        operands = [self._origins.get(id(array)) for array in inputs]
        made = [array for array in outputs if id(array) in self._new]
        origin = self.count_forward(operands, flops, max(map(_nbytes, made), default=0))
        self._origins |= dict.fromkeys(map(id, made), origin)
        if flops and (path := value_among(operands)) and autograd.is_recording():
            places = [at for at, each in enumerate(operands) if not (each and each.is_value)]
            self._products[_name_of(outputs[0])] = self.in_product(path), flops, places

    def note_new(self, array: nd.NDArray) -> None:
        self._new.add(id(array))
        self._sizes[id(array)] = _nbytes(array)

    def note_view(self, array: nd.NDArray, view: nd.NDArray) -> None:
        if id(array) in self._origins:
            self._origins[id(view)] = self._origins[id(array)]

    def forget(self, array: nd.NDArray) -> None:
        self._origins.pop(id(array), None)
        self._new.discard(id(array))
        self._sizes.pop(id(array), None)

    def alive(self) -> Counter[str]:
        """The bytes of the arrays that the steps have made and not freed, by their origins."""
        found: Counter[str] = Counter()
        for key, size in list(self._sizes.items()):
            found[self._origins[key].path if key in self._origins else ""] += size
        return found

    def note_variables(self, variables: Mapping[str, nd.NDArray]) -> None:
        """Knows values by their names in a graph, to which a Trainer gives handles of its own."""
        for name in variables.keys() & self._by_name.keys():
            self._origins[id(variables[name])] = self._by_name[name]

    def note_marked(self, array: nd.NDArray) -> None:
        """Notes an array that gets a gradient. Unless it is a value, the step must read that."""
        if not value_among([self._origins.get(id(array))]):
            self._unread.add(_name_of(array))

    def note_read(self, array: nd.NDArray) -> None:
        """Notes that the step has asked for an array's gradient."""
        if self._unread:
            self._unread.discard(_name_of(array))

    def note_backward(self, heads: Iterable[nd.NDArray]) -> None:
        """Notes the products that a backward pass from these arrays goes through."""
        symbols = [autograd.get_symbol(head) for head in heads if _name_of(head)]
        behind: dict[Node, frozenset[str]] = {}
        crossings = {}
        for node in nodes_of(wire for symbol in symbols for wire in read_symbol(symbol)):
            sources = [behind[wire.node] for wire in node.inputs]
            own = [node.name] if node.op == "null" and node.name.startswith(_MARKED) else []
            behind[node] = frozenset(own).union(*sources)
            if node.name in self._products:
                path, flops, places = self._products[node.name]
                if any(sources[place] for place in places):
                    crossings[node.name] = path, flops, behind[node]
        self._crossings += crossings.values()

    def next_step(self) -> None:
        """Begins the counts anew."""
        self.counts = ByValue()
        self._crossings = []
        self._new = set()

    def finish(self) -> None:
        """Counts the step's backward passes."""
        for path, flops, marked in self._crossings:
            self.counts.backward_work[path] += flops
            if marked <= self._unread:
                self.counts.needless_work[path] += flops


def _name_of(array: nd.NDArray) -> str:
    """An array's name in autograd's graph, or "" if it is in none."""
    try:
        return autograd.get_symbol(array).name or ""
    except MXNetError:
        return ""


def _nbytes(array: nd.NDArray) -> int:
    return prod(array.shape or ()) * np.dtype(array.dtype).itemsize
