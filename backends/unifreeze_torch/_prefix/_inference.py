"""`frozen_dropout=False`: the frozen prefix runs as at inference.

A layer in which nothing trains is put in inference mode while it runs on inputs that depend on
nothing trainable. That covers stochastic depth and other noise. Elsewhere a dropout of such an
input is switched off, unless it belongs to a new layer or an adapter.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.nn import functional

from unifreeze_torch._prefix._graph import Arguments
from unifreeze_torch._prefix._model_info import ModelInfo
from unifreeze_torch._prefix._op_table import DROPOUTS, Func

Run = Callable[..., object]  # `run(module, *args, **kwargs)` is the plain call of a layer
# An argument's position and keyword. The position is negative where a packed sequence would move
# it on by one.
_Place = tuple[int, str]

# Where an operation takes its rate of dropout, and the switch that it may have besides.
_PLACES: dict[Func, tuple[_Place, _Place | None]] = {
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


def drops(func: Func, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether this call of one of `CAN_DROP` has its dropout on."""
    given = (_read(args, kwargs, *place) for place in filter(None, _PLACES[func]))
    return all(given)


def without_dropout(func: Func, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    """The arguments as at inference, so that training and validation find the same entries."""
    rate, switch = _PLACES[func]
    place, keyword = switch or rate
    off = False if switch else 0.0
    if keyword in kwargs:
        return args, kwargs | {keyword: off}
    changed = list(args)
    changed[_place(args, place)] = off
    return tuple(changed), kwargs


def _read(args: tuple[object, ...], kwargs: dict[str, object], place: int, keyword: str) -> object:
    return args[_place(args, place)] if _place(args, place) < len(args) else kwargs.get(keyword)


def _place(args: tuple[object, ...], place: int) -> int:
    if place >= 0:
        return place
    packed = len(args) > 3 and type(args[3]) is not bool
    return -place + 1 if packed else -place


class Inference:
    """Switches dropout off in the frozen prefix, for one call of a model.

    `in_prefix` tells by the arguments of a layer or an operation whether it belongs to the prefix.
    """

    def __init__(self, info: ModelInfo, in_prefix: Callable[[Arguments], bool]) -> None:
        self._info = info
        self._in_prefix = in_prefix
        self._answers: list[bool] = []
        self._switched: list[nn.Module] = []
        self._in_new_layer = False  # of the innermost running layer that holds values

    @property
    def used(self) -> bool:
        return any(self._answers)

    @property
    def switched(self) -> bool:
        return bool(self._switched)

    def call(self, module: nn.Module, run: Run, arguments: Arguments) -> object:
        """Calls a layer, in inference mode if it belongs to the frozen prefix."""
        args, kwargs = arguments
        before = self._in_new_layer
        new = self._info.is_new(module)
        self._in_new_layer = before if new is None else new
        try:
            layers = self._info.frozen_layers(module) if module.training else []
            if not (layers and self._ask(arguments)):
                return run(module, *args, **kwargs)
            with self._switching(layers):
                return run(module, *args, **kwargs)
        finally:
            self._in_new_layer = before

    def arguments(
        self, func: Func, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        if func in CAN_DROP and drops(func, args, kwargs) and self._ask((args, kwargs)):
            return without_dropout(func, args, kwargs)
        return args, kwargs

    def replay(self) -> Callable[[], AbstractContextManager["Inference"]]:
        """For a checkpointed segment that begins here: a context in which it decides alike."""
        info, answers = self._info, self._answers  # and not `self`, which holds the whole call
        start = len(answers)
        switched = list(self._switched)

        @contextmanager
        def again() -> Iterator[Inference]:
            second = _Replay(info, iter(answers[start:]))
            with second._switching(switched):
                yield second

        return again

    def _ask(self, arguments: Arguments) -> bool:
        self._answers.append(not self._in_new_layer and self._in_prefix(arguments))
        return self._answers[-1]

    @contextmanager
    def _switching(self, layers: list[nn.Module]) -> Iterator[None]:
        before = self._switched
        training = [layer for layer in layers if layer.training]
        self._switched = before + training
        for layer in training:
            vars(layer)["training"] = False
        try:
            yield
        finally:
            self._switched = before
            for layer in training:
                vars(layer)["training"] = True


class _Replay(Inference):
    """A segment's second run, which is given each answer of its first."""

    def __init__(self, info: ModelInfo, answers: Iterator[bool]) -> None:
        super().__init__(info, lambda arguments: next(answers))

    def _ask(self, arguments: Arguments) -> bool:
        self._answers.append(self._in_prefix(arguments))
        return self._answers[-1]
