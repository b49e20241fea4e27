"""`frozen_dropout=False`: the frozen prefix runs as at inference.

A layer in which nothing trains is put in inference mode while it runs on inputs that depend on
nothing trainable. That covers stochastic depth and other noise. Elsewhere a dropout of such an
input is switched off, unless it belongs to a new layer or an adapter.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from unifreeze_torch._prefix._dropout import CAN_DROP, Arguments, drops, without_dropout
from unifreeze_torch._prefix._model_info import Survey


class Inference:
    """For one call. `in_prefix` judges the arguments of a layer or an operation."""

    def __init__(self, survey: Survey, in_prefix: Callable[[Any], bool]) -> None:
        self._survey, self._in_prefix = survey, in_prefix
        self._answers: list[bool] = []
        self._switched: list[nn.Module] = []
        self._in_new_layer = False  # of the innermost running layer that holds values

    @property
    def used(self) -> bool:
        return any(self._answers)

    @property
    def switched(self) -> bool:
        return bool(self._switched)

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before, new = self._in_new_layer, self._survey.is_new(module)
        self._in_new_layer = before if new is None else new
        try:
            layers = self._survey.frozen_layers(module) if module.training else []
            if not (layers and self._ask((args, kwargs))):
                return run(module, *args, **kwargs)
            with self._switching(layers):
                return run(module, *args, **kwargs)
        finally:
            self._in_new_layer = before

    def arguments(self, func: Any, args: Any, kwargs: Any) -> Arguments:
        if func in CAN_DROP and drops(func, args, kwargs) and self._ask((args, kwargs)):
            return without_dropout(func, args, kwargs)
        return args, kwargs

    def replay(self) -> Callable[[], Any]:
        """For a checkpointed segment that begins here: a context in which it decides alike."""
        survey, answers, start = self._survey, self._answers, len(self._answers)
        switched = list(self._switched)

        @contextmanager
        def again() -> Iterator[Inference]:
            second = _Replay(survey, iter(answers[start:]))
            with second._switching(switched):
                yield second

        return again

    def _ask(self, arguments: Any) -> bool:
        self._answers.append(not self._in_new_layer and self._in_prefix(arguments))
        return self._answers[-1]

    @contextmanager
    def _switching(self, layers: list[nn.Module]) -> Iterator[None]:
        before, training = self._switched, [layer for layer in layers if layer.training]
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

    def __init__(self, survey: Survey, answers: Iterator[bool]) -> None:
        super().__init__(survey, lambda arguments: next(answers))

    def _ask(self, arguments: Any) -> bool:
        self._answers.append(self._in_prefix(arguments))
        return self._answers[-1]
