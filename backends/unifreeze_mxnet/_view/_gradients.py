"""Which of a parameter's arrays autograd follows."""

from typing import Any

_REQUEST = "_unifreeze_grad_req"
_REACHED = "_unifreeze_reached"


def set_trainable(parameter: Any, trainable: bool) -> None:
    if parameter.grad_req != "null":
        vars(parameter)[_REQUEST] = parameter.grad_req  # Gluon forgets "add" across "null"
    parameter.grad_req = vars(parameter).get(_REQUEST, "write") if trainable else "null"
    attach(parameter)


def has_trained(parameter: Any) -> bool:
    """Whether it has ever been seen to take gradients."""
    return _REQUEST in vars(parameter)


def set_reached(parameter: Any, reached: bool) -> None:
    """Makes the backward pass come as far as a frozen parameter, which no optimizer then sees.

    BatchNorm moves its statistics in that pass, so it must get there even if nothing there trains.
    """
    was_reached, vars(parameter)[_REACHED] = vars(parameter).get(_REACHED), reached
    if was_reached and not reached and parameter.grad_req == "null" and parameter._data:
        parameter._data = [array.detach() for array in parameter._data]
    attach(parameter)


def attach(parameter: Any) -> None:
    """A copy of a parameter has gradient arrays that autograd does not know."""
    if parameter._data is None or parameter._data[0].grad is not None:
        return
    if parameter.grad_req != "null":
        parameter._init_grad()
    elif vars(parameter).get(_REACHED):
        for array in parameter._data:
            array.attach_grad()
