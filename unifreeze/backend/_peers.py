"""Several processes that train one model, on the engine's own distributed runtime."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


class Peers(ABC):
    """The processes of one run, as one of them sees them."""

    rank: int
    size: int
    # The stepper takes each batch of an array data set whole, and shards it itself.
    shards_batches = False

    @abstractmethod
    def gather(self, message: bytes) -> list[bytes]:
        """Every process's message, by rank. All must call it, with messages of one length."""


@dataclass(frozen=True)
class Share:
    """This process's part in the next step."""

    sizes: tuple[int, ...]  # the examples of each process. One with 0 has only a stand-in.
    weight: float  # the share of its loss in the loss of the joined batch
    alike: bool  # whether all batches have the same shapes, but for their sizes
    whole: bool  # whether every process was given the joined batch
