"""Groups for layer-wise decay of the learning rate."""

from collections.abc import Iterable
from typing import Any

from unifreeze._errors import PolicyError
from unifreeze._policy._selectors import select
from unifreeze.optim._optimizers import Rate, scaled_rate


def layer_decay(selectors: Iterable[Any], lr: Rate, factor: float) -> dict[Any, dict[str, Any]]:
    """Groups in which the last selector gets `lr`, and each one before it `factor` times the next.

    >>> layer_decay(["layer3", "layer4", "fc"], lr=0.1, factor=0.5)
    {'layer3': {'lr': 0.025}, 'layer4': {'lr': 0.05}, 'fc': {'lr': 0.1}}
    """
    if isinstance(selectors, str) or not isinstance(selectors, Iterable):
        raise PolicyError('layer_decay takes a list from the input up, as in ["layer4", "fc"].')
    if not factor > 0:
        raise PolicyError(f"factor must be above 0, such as 0.8, not {factor!r}.")
    keys = [key if isinstance(key, str) else select(key) for key in selectors]
    return {
        key: {"lr": scaled_rate(lr, factor ** (len(keys) - i))} for i, key in enumerate(keys, 1)
    }
