"""Skipping frozen work while the user's code runs, as an eager engine can."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_digest

from unifreeze.backend._kernels import Kernels
from unifreeze.backend._observed import Miss, Observed
from unifreeze.backend._view import Layer

Features = Sequence[NDArray[Any]]

# 128 bits at the speed of memory, so that every step can look at all the frozen values.
digest_of = xxh3_128_digest


def joined_digest(parts: Sequence[Any]) -> bytes:
    """Of texts and buffers, each of which keeps its bounds."""
    total = xxh3_128()
    for part in parts:
        total.update(digest_of(part.encode() if isinstance(part, str) else part))
    return total.digest()


class Store(ABC):
    """A cache as one `fit` or one `with` uses it.

    A recipe is the digest of some operations and frozen values, and an example that of its inputs.
    """

    automatic: bool  # the user did not ask for it, so it should be left where it does not pay
    ends: set[Hashable]  # hints at where the stored recipes end, shared by all users of the cache

    @abstractmethod
    def find(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        """Each example's entry, or None."""

    @abstractmethod
    def peek(self, recipe: bytes, examples: Sequence[bytes]) -> list[bytes | None]:
        """Like `find`, for entries that help to compute others, and should give way to them."""

    @abstractmethod
    def keep(self, recipe: bytes, examples: Sequence[bytes], entries: Sequence[bytes]) -> None:
        """Stores as many as there is room for."""

    @abstractmethod
    def unchecked(self, recipe: bytes, batch: Sequence[bytes]) -> bool:
        """Whether some hits of this batch should be computed again, and handed to `check`."""

    @abstractmethod
    def check(self, recipe: bytes, stored: Features, computed: Features, half: bool) -> bool:
        """Whether hits equal what was computed again. If not, the recipe is cached no more.

        `half` says that some of the work was done in 16 bits.
        """

    @abstractmethod
    def why_missed(self, recipe: bytes, examples: Sequence[bytes]) -> list[Miss]:
        """The reason for each example that was not found."""

    @abstractmethod
    def count(self, hits: int, misses: int) -> None:
        """Notes how a batch's examples fared."""


@dataclass(frozen=True)
class Reuse:
    """What may be skipped."""

    store: Store | None
    frozen_dropout: bool
    kernels: Kernels
    no_copies: str = ""  # why no kernel may work on copies of the frozen values
    examples: int | None = None  # in an epoch, which must repay such copies
    sealed: bool = False  # between two calls, no code of the user's runs
    observed: Observed = field(default_factory=Observed)  # where it notes what it sees


class Skipper(ABC):
    """Skips known work in the calls of one model."""

    @abstractmethod
    def active(self) -> AbstractContextManager[Any]:
        """Only calls within it are touched."""

    @abstractmethod
    def recheck(self) -> None:
        """Comes where other code may have run, even though the calls are sealed."""

    @abstractmethod
    def notes(self) -> list[str]:
        """What it has seen and done, a sentence each."""


class SkippingStepper(ABC):
    @abstractmethod
    def skipper(self, reuse: Reuse) -> Skipper:
        """For this stepper's own steps and evaluations."""


class SkippingRunner(ABC):
    @abstractmethod
    def skipper(self, layer: Layer, reuse: Reuse) -> Skipper:
        """For any code that calls the model."""
