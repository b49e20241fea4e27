"""Cutting a model's graph into its frozen prefix and the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, SupportsFloat, TypeVar

import numpy as np
from numpy.typing import NDArray

from unifreeze.backend._boundary import Boundary, downstream
from unifreeze.backend._prefix import Scores
from unifreeze.backend._structure import Array, Batch

N = TypeVar("N", bound=Hashable)

# "train" keeps dropout active, "inference" switches it off in the prefix, "evaluate" everywhere.
Purpose = Literal["train", "inference", "evaluate"]


@dataclass(frozen=True)
class Cut(Generic[N]):
    """A graph's nodes by side, in order. One that both need, and the edge lacks, is in both."""

    prefix: list[N]
    edge: list[N]
    rest: list[N]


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
    wanted = set(outputs)
    edge, rest = [], []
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


@dataclass(frozen=True)
class NoCut:
    """Why a model is not cut, in words that can follow "The whole model runs at every step:".

    `has_prefix` is False where nothing is lost by that, since no frozen work comes first.
    """

    reason: str
    has_prefix: bool = True


NO_PREFIX = NoCut(
    "its first operation trains, is random or may mix examples, so no prefix is frozen",
    has_prefix=False,
)


@dataclass(frozen=True)
class Shortcut:
    """A way to a prefix's features from those of a shorter prefix, which the cache may hold.

    Attributes:
        name: Tells the shorter prefix from others, and is the same for all shapes of batch.
        recipe: That of the shorter prefix.
        features: Gives the longer prefix's features from a batch and the shorter one's.
    """

    name: Hashable
    recipe: bytes
    features: Callable[[Batch, Sequence[Array]], Sequence[Array]]


class Prefix(ABC):
    """A frozen prefix, as the cache sees it."""

    @abstractmethod
    def recipe(self, batch: Batch) -> bytes:
        """A digest of the prefix for such batches: its operations, constants and frozen values.

        Entries of the cache are found by it, so batches of other sizes share entries if it leaves
        out the size.
        """

    @abstractmethod
    def features(self, batch: Batch) -> Sequence[Array]:
        """The arrays at the edge, each with a row for each example that no other one affects."""

    def to_numpy(self, array: object) -> NDArray[np.generic]:
        """A feature or an input as a NumPy array."""
        return np.asarray(array)

    def shortcuts(self, ends: set[Hashable]) -> Sequence[Shortcut]:
        """The ways from shorter prefixes, the best first.

        Args:
            ends: Hints at where the prefixes in a cache end. This one adds its own.
        """
        return ()


class Split(Prefix):
    """A model cut after its frozen prefix, for one `fit`. It may hold copies of frozen values."""

    notes: Sequence[str] = ()  # the fast paths in the prefix, a sentence each

    @abstractmethod
    def serves(self, batch: Batch) -> bool:
        """Gets ready for this batch. False if the whole model must run on it."""

    def boundary(self) -> Boundary | None:
        """Where the prefix ends for the batch that `serves` has just accepted, for `plan`."""
        return None

    def feature_shapes(self) -> list[tuple[int, ...]] | None:
        """The shapes of one example's features, for the batch that `serves` has just accepted.

        Without them, texts are computed at their batch's width.
        """
        return None

    @abstractmethod
    def current(self) -> bool:
        """False if other code has changed a setting or a frozen value that the cut relies on."""

    @abstractmethod
    def step(
        self, features: Sequence[Array], target: object, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        """Like `Stepper.step`, from features as native or NumPy arrays."""

    @abstractmethod
    def evaluate(self, features: Sequence[Array], target: object) -> Scores:
        """Like `Stepper.evaluate`, on a split that was made for it."""
