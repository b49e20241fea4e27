"""Cutting a model's graph into its frozen prefix and the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, SupportsFloat, TypeVar

from numpy.typing import NDArray

N = TypeVar("N", bound=Hashable)

# "train" keeps dropout active, "inference" switches it off in the prefix, "evaluate" everywhere.
Purpose = Literal["train", "inference", "evaluate"]


@dataclass(frozen=True)
class Cut(Generic[N]):
    """Nodes in the graph's order. What both sides need and the edge does not hold is in both."""

    prefix: list[N]
    edge: list[N]
    rest: list[N]


def downstream(graph: Mapping[N, Sequence[N]], sources: Iterable[N]) -> set[N]:
    """The sources and all that depends on them. A graph maps nodes, in order, to their inputs."""
    reached = set(sources)
    for node, inputs in graph.items():
        if not reached.isdisjoint(inputs):
            reached.add(node)
    return reached


def find_cut(
    graph: Mapping[N, Sequence[N]],
    data: Collection[N],
    changing: Collection[N],
    outputs: Iterable[N],
    storable: Callable[[N], bool],
) -> Cut[N]:
    """Cut a graph as late as possible.

    Args:
        graph: Each node's inputs, in an order in which they can be computed.
        data: The nodes that hold the batch.
        changing: The trainable values, moving statistics and random operations.
        outputs: The nodes whose results or effects are wanted.
        storable: Whether a node's result has one row for each example.
    """
    fixed = downstream(graph, data) - downstream(graph, changing)
    wanted, edge, rest = set(outputs), [], []
    for node in reversed(list(graph)):
        if node not in wanted:
            continue
        if node in fixed and (node in data or storable(node)):
            edge.append(node)
        else:
            rest.append(node)
            wanted.update(graph[node])
    wanted = set(edge)
    for node in reversed(list(graph)):
        if node in wanted:
            wanted.update(graph[node])
    return Cut([node for node in graph if node in wanted], edge[::-1], rest[::-1])


class Split(ABC):
    """A model cut after its frozen prefix. It may hold copies of frozen values."""

    notes: Sequence[str] = ()  # the fast paths in the prefix, in words
    faster = False  # whether running both halves beats the stepper's own step, even with no cache

    @abstractmethod
    def features(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> list[Any]:
        """The arrays at the edge, each with one row for each example."""

    @abstractmethod
    def step(
        self, features: Sequence[Any], target: Any, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        """Like `Stepper.step`, from features as native or NumPy arrays."""

    @abstractmethod
    def evaluate(self, features: Sequence[Any], target: Any) -> tuple[float, NDArray[Any] | None]:
        """Like `Stepper.evaluate`, on a split that was made for it."""
