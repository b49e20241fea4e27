"""Where to store a frozen prefix whose last layer widens, as a language model's output layer does.

SmolLM2's logits take 85 times the room of the hidden states that they are made from. So those are
stored, and the output layer runs again at every hit.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

from unifreeze.backend._boundary import downstream
from unifreeze.backend._cut import Cut, find_cut

N = TypeVar("N", bound=Hashable)

_WIDE = 2  # times its input; so wide a layer runs again if it is a small part of the prefix
_SMALL_PART = 1 / 4
_VERY_WIDE = 8  # so wide a layer runs again whatever it costs


@dataclass(frozen=True)
class Narrowing(Generic[N]):
    """The node to store in place of an end of the prefix, and the nodes that then run at a hit."""

    point: N
    tail: Collection[N]


@dataclass(frozen=True)
class Flow(Generic[N]):
    """The part of a graph that depends on the batch.

    Attributes:
        sources: Those inputs of a node that depend on the batch.
        size: The number of elements in a node's result.
        work: A node's multiplications, if it is a product, a convolution or attention. Else 0.
    """

    sources: Callable[[N], Sequence[N]]
    size: Callable[[N], int]
    work: Callable[[N], float]

    def narrowing(self, end: N) -> Narrowing[N] | None:
        """The input of the one product that an end comes from, if that is better to store."""
        tail = []
        products = []
        for node in self._back_from(end, past_products=False):
            tail.append(node)
            if self.work(node):
                products.append(node)
            if len(products) > 1 or not self.sources(node):
                return None
        (product,) = products
        point, *others = self.sources(product)
        widening = self.size(end) / max(self.size(point), 1)
        if others or widening < _WIDE:
            return None
        # With no work before the point, storing it would spare nothing.
        enough = 1 if widening >= _VERY_WIDE else self.work(product) * (1 / _SMALL_PART - 1)
        spared = accumulate(map(self.work, self._back_from(point, past_products=True)))
        return Narrowing(point, tail) if any(work >= enough for work in spared) else None

    def _back_from(self, end: N, past_products: bool) -> Iterator[N]:
        """A node and what it is computed from, the nearest first."""
        seen = {end}
        waiting = deque(seen)
        while waiting:
            node = waiting.popleft()
            yield node
            if past_products or not self.work(node):
                for source in self.sources(node):
                    if source not in seen:
                        seen.add(source)
                        waiting.append(source)


def find_narrow_cut(
    graph: Mapping[N, Sequence[N]],
    data: Collection[N],
    changing: Collection[N],
    outputs: Iterable[N],
    storable: Callable[[N], bool],
    size: Callable[[N], int],
    work: Callable[[N], float],
) -> Cut[N]:
    """Like `find_cut`, but before a last layer that widens. `size` and `work` are a `Flow`'s."""
    outputs = list(outputs)
    latest = find_cut(graph, data, changing, outputs, storable)
    of_data = downstream(graph, data)
    flow = Flow(lambda node: [each for each in graph[node] if each in of_data], size, work)
    narrowings = filter(None, map(flow.narrowing, latest.edge))
    wide = {node for narrowing in narrowings for node in narrowing.tail}
    if not wide:
        return latest
    return find_cut(graph, data, changing, outputs, lambda n: n not in wide and storable(n))
