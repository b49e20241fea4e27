"""A backend's way from a user's `Block` to its layer and resolved state."""

from typing import Any

from unifreeze.backend._step import Item
from unifreeze.backend._view import Layer


def snapshot(block: Any, *, training: bool = False) -> tuple[Layer, list[Item]]:
    """A block's layer, and the present state of its values with paths relative to it.

    With `training`, raises `NothingToTrainError` if nothing trains.
    """
    scope = block._place.scope()
    if training:
        scope.require_trainable()
    return block._place.layer(), scope.items()
