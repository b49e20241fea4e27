"""PyTorch's optimizer arithmetic on MXNet's kernels, for one array."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd
from numpy.typing import NDArray

from unifreeze.backend import Options

State = dict[str, Any]


def update(
    options: Options, lr: float, value: Any, grad: Any, state: State, scale: float = 1
) -> None:
    """Changes the value and the state in place. `scale` multiplies the gradient."""
    if grad.stype != "default":
        grad = grad.tostype("default")
    if options.algorithm == "sgd":
        _sgd(options, lr, value, grad, state, scale)
        return
    if not state:
        state.update(step=0, exp_avg=nd.zeros_like(value), exp_avg_sq=nd.zeros_like(value))
    state["step"] += 1
    beta1, beta2 = options.betas
    # These kernels correct no bias and add epsilon to the raw root. Scaling both mends that.
    root = (1 - beta2 ** state["step"]) ** 0.5
    shared = {"beta1": beta1, "beta2": beta2, "epsilon": options.eps * root, "out": value}
    shared["lr"] = lr * root / (1 - beta1 ** state["step"])
    arrays = value, grad, state["exp_avg"], state["exp_avg_sq"]
    if options.algorithm == "adam":
        nd.adam_update(*arrays, wd=options.weight_decay, rescale_grad=scale, **shared)
    else:
        factor = _constant(scale, value.context, "float32")  # whatever the value's type
        nd.contrib.adamw_update(*arrays, factor, eta=1.0, wd=lr * options.weight_decay, **shared)


def _sgd(options: Options, lr: float, value: Any, grad: Any, state: State, scale: float) -> None:
    shared = {"wd": options.weight_decay, "rescale_grad": scale}
    if not options.momentum:
        nd.sgd_update(value, grad, lr=lr, out=value, **shared)
        return
    if not state:
        state.update(velocity=nd.zeros_like(value), rate=1.0)
    # MXNet's velocity is PyTorch's buffer times minus the rate, so it must follow the rate.
    # At a rate of zero it would be lost, so a copy of the value takes that step at a rate of one.
    rate, value = (lr, value) if lr else (1.0, value.copy())
    if rate != state["rate"]:
        state["velocity"] *= rate / state["rate"]
        state["rate"] = rate
    if options.nesterov and options.weight_decay:
        # In place, that kernel decays the velocity by the value that it has just updated.
        grad, shared = scale * grad + options.weight_decay * value, {}
    kernel = nd.nag_mom_update if options.nesterov else nd.sgd_mom_update
    kernel(value, grad, state["velocity"], lr=rate, momentum=options.momentum, out=value, **shared)


def momentum_buffer(state: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """PyTorch's buffer for SGD's state on the host."""
    return np.asarray(state["velocity"] / -float(state["rate"]))


def to_host(state: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    return {n: v.asnumpy() if isinstance(v, nd.NDArray) else np.array(v) for n, v in state.items()}


def to_device(state: Mapping[str, Any], context: Any) -> State:
    """The state with its arrays on a device, from NumPy or from another one."""

    def moved(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            return nd.array(part, context, part.dtype) if part.ndim else part.item()
        return part.as_in_context(context) if isinstance(part, nd.NDArray) else part

    return {name: moved(part) for name, part in state.items()}


@cache
def _constant(number: float, context: mx.Context, dtype: Any) -> Any:
    return nd.full((1,), number, context, dtype)
