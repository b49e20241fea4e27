"""Switching a parameter's gradient on and off, and noting which of its rows train."""

from dataclasses import dataclass

from mxnet import gluon

from unifreeze.backend import Resolved

_REQUEST = "_unifreeze_grad_req"
_REACHED = "_unifreeze_reached"
_ROWS = "_unifreeze_rows"


@dataclass(frozen=True)
class FreeRows:
    """The trainable rows of a parameter. It lies on that, where any Gluon trainer finds it."""

    rows: tuple[int, ...]
    axis: int


def note_rows(parameter: gluon.Parameter, state: Resolved) -> None:
    vars(parameter).pop(_ROWS, None)
    if state.rows is not None:
        vars(parameter)[_ROWS] = FreeRows(state.rows, state.axis)


def free_rows(parameter: gluon.Parameter) -> FreeRows | None:
    return vars(parameter).get(_ROWS)


def set_trainable(parameter: gluon.Parameter, trainable: bool) -> None:
    if trainable and parameter.grad_req == "null":
        parameter.grad_req = vars(parameter).get(_REQUEST, "write")
    elif not trainable and parameter.grad_req != "null":
        vars(parameter)[_REQUEST] = parameter.grad_req  # Gluon forgets "add" across "null"
        parameter.grad_req = "null"
    attach(parameter)


def has_trained(parameter: gluon.Parameter) -> bool:
    """Whether a parameter took gradients before it was frozen."""
    return _REQUEST in vars(parameter)


def set_reached(parameter: gluon.Parameter, reached: bool) -> None:
    """Makes the backward pass come as far as a frozen parameter, which no optimizer then sees.

    BatchNorm moves its statistics in that pass, so it must get there even if nothing there trains.
    """
    was_reached = vars(parameter).get(_REACHED)
    vars(parameter)[_REACHED] = reached
    if was_reached and not reached and parameter.grad_req == "null" and parameter._data:
        parameter._data = [array.detach() for array in parameter._data]
    attach(parameter)


def attach(parameter: gluon.Parameter) -> None:
    """Makes a parameter's gradient arrays known to autograd, as those of a copy are not."""
    if parameter._data is None or parameter._data[0].grad is not None:
        return
    if parameter.grad_req != "null":
        parameter._init_grad()
    elif vars(parameter).get(_REACHED):
        for array in parameter._data:
            array.attach_grad()
