"""PyTorch's optimizer arithmetic on MXNet's kernels, for one array."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd
from numpy.typing import NDArray

from unifreeze.backend import Options
from unifreeze.backend._stepping import MASTER, MOMENTS, STEP

State = dict[str, Any]  # by slot: arrays, the count of steps and SGD's last rate
MOST_TOGETHER = 50  # the kernel's limit


def widened(array: nd.NDArray) -> nd.NDArray:
    return array.astype("float32") if array.dtype == np.float16 else array


@contextmanager
def mastered(value: nd.NDArray, state: State) -> Iterator[nd.NDArray]:
    """Gives the float32 master of a 16-bit value to update, and then rounds it into the value."""
    master = widened(value)
    if MASTER in state:  # where other code has written to the value since, the value wins
        kept = state.pop(MASTER)
        master = nd.where(kept.astype("float16") == value, kept, master)
    state.update({n: widened(part) for n, part in state.items() if isinstance(part, nd.NDArray)})
    yield master
    state[MASTER] = master
    nd.cast(master, "float16", out=value)


def update(
    options: Options, lr: float, value: nd.NDArray, grad: nd.NDArray, state: State, scale: float = 1
) -> None:
    """Changes the value and the state in place. `scale` multiplies the gradient."""
    if grad.stype != "default":
        grad = grad.tostype("default")
    if value.dtype == np.float16:
        with mastered(value, state) as master:
            update(options, lr, master, widened(grad), state, scale)
        return
    if options.algorithm == "sgd":
        _sgd(options, lr, value, grad, state, scale)
        return
    _count(value, state)
    shared = _adam_settings(options, lr, state[STEP])
    arrays = value, grad, *(state[name] for name in MOMENTS)
    if options.algorithm == "adam":
        nd.adam_update(*arrays, wd=options.weight_decay, rescale_grad=scale, out=value, **shared)
    else:
        factor = _constant(scale, value.context)
        decay = lr * options.weight_decay
        nd.contrib.adamw_update(*arrays, factor, eta=1.0, wd=decay, out=value, **shared)


def update_together(
    options: Options, lr: float, members: Sequence[tuple[nd.NDArray, nd.NDArray, State]]
) -> None:
    """AdamW on up to `MOST_TOGETHER` small float32 arrays with one step count, in one call."""
    values, grads, states = map(list, zip(*members, strict=True))
    for value, state in zip(values, states, strict=True):
        _count(value, state)
    shared = _adam_settings(options, lr, states[0][STEP])
    rates = {"lrs": shared.pop("lr"), "wds": lr * options.weight_decay, "etas": 1.0}
    each = {name: (rate,) * len(values) for name, rate in rates.items()}
    moments = ([state[name] for state in states] for name in MOMENTS)
    one = _constant(1, values[0].context)
    nd.contrib.multi_adamw_update(values, grads, *moments, one, out=values, **shared, **each)


def _count(value: nd.NDArray, state: State) -> None:
    """Counts a step of Adam, and makes its moments at the first."""
    if not state:
        state.update({STEP: 0} | {name: nd.zeros_like(value) for name in MOMENTS})
    state[STEP] += 1


def _adam_settings(options: Options, lr: float, step: int) -> dict[str, float]:
    """The arguments with which MXNet's kernels take PyTorch's step."""
    beta1, beta2 = options.betas
    # The kernels correct no bias and add epsilon to the raw root. Scaling both mends that.
    root = (1 - beta2**step) ** 0.5
    rate = lr * root / (1 - beta1**step)
    return {"beta1": beta1, "beta2": beta2, "epsilon": options.eps * root, "lr": rate}


def _sgd(
    options: Options, lr: float, value: nd.NDArray, grad: nd.NDArray, state: State, scale: float
) -> None:
    shared = {"wd": options.weight_decay, "rescale_grad": scale}
    if not options.momentum:
        nd.sgd_update(value, grad, lr=lr, out=value, **shared)
        return
    if not state:
        state.update(velocity=nd.zeros_like(value), rate=1.0)
    # MXNet's velocity is PyTorch's buffer times minus the rate, so it must follow the rate.
    rate = lr
    if not lr:  # the velocity would be lost, so a copy of the value takes the step at a rate of one
        rate = 1.0
        value = value.copy()
    if rate != state["rate"]:
        state["velocity"] *= rate / state["rate"]
        state["rate"] = rate
    if options.nesterov and options.weight_decay:
        # In place, that kernel decays the velocity by the value that it has just updated.
        grad = scale * grad + options.weight_decay * value
        shared = {}
    kernel = nd.nag_mom_update if options.nesterov else nd.sgd_mom_update
    kernel(value, grad, state["velocity"], lr=rate, momentum=options.momentum, out=value, **shared)


def momentum_buffer(state: State) -> NDArray[np.generic]:
    """PyTorch's buffer for SGD's state on the host."""
    return np.asarray(state["velocity"] / -float(state["rate"]))


def to_host(state: State) -> dict[str, NDArray[np.generic]]:
    return {n: v.asnumpy() if isinstance(v, nd.NDArray) else np.array(v) for n, v in state.items()}


def to_device(state: State, context: mx.Context) -> State:
    """The state with its arrays on a device, from NumPy or from another one."""

    def moved(part: object) -> object:
        if isinstance(part, np.ndarray):
            return nd.array(part, context, part.dtype) if part.ndim else part.item()
        return part.as_in_context(context) if isinstance(part, nd.NDArray) else part

    return {name: moved(part) for name, part in state.items()}


@cache
def _constant(number: float, context: mx.Context) -> nd.NDArray:
    return nd.full((1,), number, context, "float32")  # whatever the value's type
