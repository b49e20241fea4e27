"""The values of a loaded model that are not read from its file: a new head's, and tied ones."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from unifreeze._edit._replace import seeded
from unifreeze._engines import builder_of
from unifreeze._tree._place import Place
from unifreeze.nn._spec import Slot

_HEAD_SPREAD = 0.02  # of a new head's weights, as in transformers


def drawn_for_head(path: str, slot: Slot) -> NDArray[np.generic]:
    if len(slot.shape) < 2:
        return np.zeros(slot.shape, slot.dtype)
    return seeded(0)(path, replace(slot, start="normal", scale=_HEAD_SPREAD))


def tie(place: Place, ties: Mapping[str, str]) -> None:
    """Makes each alias the same value as the one at its path."""
    uses = {use.path: use for use in place.scope().uses}
    for alias, path in ties.items():
        use, source = uses[alias], uses[path]
        builder_of(place.backend).tie(use.node.layer, use.name, source.node.layer, source.name)
