"""Where an operation takes its rate of dropout, so that it can be read and switched off."""

from typing import Any

import torch
from torch.nn import functional

from unifreeze_torch._prefix._op_table import DROPOUTS

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The place and the keyword of the rate, and of the switch that it has besides. A place is negative
# where a packed sequence would move it on by one.
_PLACES: dict[Any, tuple[Any, Any]] = {
    getattr(owner, name + ending): ((1, "p"), (2, switch))
    for owner, switch in ((functional, "training"), (torch, "train"))
    for name in DROPOUTS.split()
    for ending in ("", "_")
    if hasattr(owner, name + ending)
}
_PLACES[functional.scaled_dot_product_attention] = (4, "dropout_p"), None
_PLACES[functional.multi_head_attention_forward] = (10, "dropout_p"), (13, "training")
_PLACES |= dict.fromkeys(
    (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), ((-5, "dropout"), (-6, "train"))
)
CAN_DROP = frozenset(_PLACES)


def drops(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = (_read(args, kwargs, *place) for place in filter(None, _PLACES[func]))
    return all(given)


def without_dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Spelled as at inference, so that training and validation find the same entries."""
    rate, switch = _PLACES[func]
    (place, keyword), off = switch or rate, False if switch else 0.0
    if keyword in kwargs:
        return args, kwargs | {keyword: off}
    changed = list(args)
    changed[_place(args, place)] = off
    return tuple(changed), kwargs


def _read(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, keyword: str) -> Any:
    return args[_place(args, place)] if _place(args, place) < len(args) else kwargs.get(keyword)


def _place(args: tuple[Any, ...], place: int) -> int:
    if place >= 0:
        return place
    packed = len(args) > 3 and type(args[3]) is not bool
    return -place + 1 if packed else -place
