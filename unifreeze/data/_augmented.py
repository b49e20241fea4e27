"""Data whose examples may differ from one read to the next, as a `Trainer` needs to know it."""

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from unifreeze._digests import array_digest, joined_digest
from unifreeze.backend import Array, leaves_in


class DataSet(Protocol):
    """Examples by number. Each is an array, or a tuple or dict of fields."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Any: ...


class Augmentation(Enum):
    """How many versions an example has."""

    NONE = auto()
    FRESH = auto()  # every read may give another version of an example
    VIEWS = auto()  # there are a few fixed versions


class MayAugment:
    """The base of an array-like whose rows may differ from one read to the next."""

    augmentation = Augmentation.NONE

    def begin_epoch(self, epoch: int) -> None:
        """With views, turns to the one that all rows have in this epoch, which counts from 1.

        An engine that runs graphs computes a whole batch for one miss. Views that were picked at
        random would leave a miss in most batches for many epochs.
        """


def augmenting(arrays: Iterable[Array]) -> list[MayAugment]:
    """Those of some arrays that do augment."""
    able = (array for array in arrays if isinstance(array, MayAugment))
    return [array for array in able if array.augmentation is not Augmentation.NONE]


def example_digest(example: object) -> bytes:
    """A digest of an example's numbers. What NumPy cannot read as numbers is left out."""
    digests = []
    for leaf in leaves_in(example):
        with suppress(TypeError, ValueError, RuntimeError):
            array = leaf.asnumpy() if hasattr(leaf, "asnumpy") else np.asarray(leaf)
            if array.dtype.kind in "biufc":
                digests.append(array_digest(array))
    return joined_digest(digests)
