"""The seam between a training loop and the ways in which an engine skips its frozen prefix."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np
from numpy.typing import NDArray

from unifreeze._cache._session import CacheSession
from unifreeze.backend._kernels import Kernels
from unifreeze.backend._observed import Observed
from unifreeze.backend._structure import Batch
from unifreeze.backend._texts import Texts
from unifreeze.backend._view import Layer
from unifreeze.backend._work import Work

Scores = tuple[float, NDArray[np.generic] | None]  # the loss, and the logits if there are any
Rows = NDArray[np.intp]  # the places of a batch's examples in their data set


@dataclass(frozen=True)
class PrefixOptions:
    """What may be skipped for one data set, or for the batches of single steps.

    Attributes:
        cache: Where results are kept, or None.
        frozen_dropout: With False, the frozen prefix runs as at inference.
        kernels: Chooses among kernels.
        no_copies: Why no kernel may work on copies of the frozen values, or "".
        batches: How many an epoch has, where that is known.
        examples: How many an epoch has, where that is known.
        data: The whole data set, if it is in memory, so that reading it runs no user's code.
        own_loss: Whether the loss is the user's code.
        skip_padding: None skips masked positions where nobody can see them. True says that the
            caller ignores those of the outputs, and False never skips them.
        loss_alone: Whether training reads nothing of the output but its own `loss`.
        label_shift: For a loss that scores each position of the output against a label, and
            ignores -100: how many positions later that label lies. None if metrics get the output.
        texts: The whole data set, if it is `uf.data.Sequences`.
    """

    cache: CacheSession | None
    frozen_dropout: bool
    kernels: Kernels
    no_copies: str = ""
    batches: int | None = None
    examples: int | None = None
    data: Batch | None = None
    own_loss: bool = False
    skip_padding: bool | None = None
    loss_alone: bool = False
    label_shift: int | None = None
    texts: Texts | None = None

    def is_static(self, work: Work) -> bool:
        """Whether no code of the user's runs between steps, and so no frozen value can change."""
        own_rates = not work.groups or any(callable(group.lr) for group in work.groups)
        in_memory = self.data is not None or self.texts is not None
        return in_memory and not (own_rates or self.own_loss)


class PrefixRunner(ABC):
    """Takes a stepper's steps, and spares it the frozen work that is known.

    It calls the stepper, which never calls back. `rows` says where in `PrefixOptions.data` a
    batch's examples lie.
    """

    options: PrefixOptions
    observed: Observed  # what it has seen of the frozen prefix so far

    @abstractmethod
    def train(
        self, work: Work, batch: Batch, rows: Rows | None, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        """Like `Stepper.step`, on a stepper that is configured for `work`."""

    @abstractmethod
    def evaluate(self, work: Work | None, layer: Layer, batch: Batch, rows: Rows | None) -> Scores:
        """Like `Stepper.evaluate`. `work` is None if the stepper has not been configured yet."""

    @abstractmethod
    def recheck(self) -> None:
        """Looks whether frozen values have changed, as a callback may do even in a static fit."""

    @abstractmethod
    def notes(self) -> list[str]:
        """What it has done besides caching, and why anything was off, a sentence each."""


class LoopRunner(ABC):
    """Skips known frozen work in any code that calls a model, as `uf.fast` asks."""

    observed: Observed  # what it has seen of the frozen prefix so far

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Only the calls within this context are touched."""

    @abstractmethod
    def notes(self) -> list[str]:
        """What it has done besides caching, and why anything was off, a sentence each."""
