"""Where a frozen prefix ends and why, as data from which a `plan` is worded."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

N = TypeVar("N", bound=Hashable)


class Cause(Enum):
    """What can end a frozen prefix."""

    TRAINABLE = auto()  # a value that trains
    UNFROZEN = auto()  # a value that gets no gradient but was never frozen, as a teacher's
    CHANGING = auto()  # an argument of a step that is not known to stay the same
    MOVING_NORM = auto()  # a norm that takes its statistics from the batch
    DROPOUT = auto()
    RANDOM = auto()  # any other random draw
    FLAGGED = auto()  # a request for the gradient of an activation
    MIXING = auto()  # an operation that may carry something from one example to another
    UNKNOWN = auto()  # an operation for which there is no rule
    READ = auto()  # Python code that looks at the numbers
    WRITE = auto()  # a write to memory that other arrays share
    PADDING = auto()  # masked positions that the output shows; they cost work, and end nothing


@dataclass(frozen=True)
class Stop:
    """One reason why work lies outside the prefix.

    Attributes:
        name: The path of the value that is not frozen, or else the name of the operation.
        layer: The path of the layer in which that operation runs, if known.
    """

    cause: Cause
    name: str = ""
    layer: str = ""


@dataclass(frozen=True)
class Boundary:
    """The end of a frozen prefix.

    Attributes:
        share: The part of the forward pass's work that lies in the prefix, from 0 to 1.
        stop: What ended it, or None if it reaches the model's output.
        gains: For each cause, the further share that would join the prefix without it.
        after: The path of the last layer in the prefix, if known.
    """

    share: float
    stop: Stop | None
    gains: Mapping[Cause, float] = field(default_factory=dict)
    after: str = ""


def downstream(graph: Mapping[N, Sequence[N]], sources: Iterable[N]) -> set[N]:
    """The sources and all that depends on them. A graph maps nodes, in order, to their inputs."""
    reached = set(sources)
    for node, inputs in graph.items():
        if not reached.isdisjoint(inputs):
            reached.add(node)
    return reached


def boundary_of(
    graph: Mapping[N, Sequence[N]],
    data: Collection[N],
    stops: Mapping[N, Stop],
    work: Mapping[N, float],
    prefix: Collection[N],
) -> Boundary:
    """Describe a cut of a graph.

    Args:
        graph: Each node's inputs, in an order in which they can be computed.
        data: The nodes that hold the batch.
        stops: The nodes that cannot be in a prefix, each with its reason.
        work: The cost of the nodes that have one, such as their multiplications.
        prefix: The nodes that the cut put in the prefix.
    """
    of_data = downstream(graph, data)
    total = sum(work.get(node, 0) for node in of_data) or 1

    def share_without(cause: Cause | None) -> float:
        blocked = downstream(graph, (node for node in stops if stops[node].cause is not cause))
        return sum(work.get(node, 0) for node in of_data - blocked) / total

    share = sum(work.get(node, 0) for node in of_data.intersection(prefix)) / total
    causes = {stop.cause for stop in stops.values()}
    possible = share_without(None)
    gains = {cause: share_without(cause) - possible for cause in causes}
    return Boundary(share, _first_stop(graph, of_data, stops), gains)


def _first_stop(
    graph: Mapping[N, Sequence[N]], of_data: Collection[N], stops: Mapping[N, Stop]
) -> Stop | None:
    """The reason of the first node that depends both on the batch and on a stop."""
    inherited: dict[N, Stop] = {}
    for node, inputs in graph.items():
        earlier = (inherited[source] for source in inputs if source in inherited)
        stop = stops.get(node) or next(earlier, None)
        if stop is None:
            continue
        if node in of_data:
            return stop
        inherited[node] = stop
    return None
