"""PyTorch's optimizer arithmetic on MXNet's kernels, for one array."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd
from numpy.typing import NDArray

from unifreeze.backend import Options
from unifreeze.backend._stepping import MASTER, MOMENTS, STEP

State = dict[str, Any]
MOST_TOGETHER = 50  # the kernel's limit


def widened(array: Any) -> Any:
    return array.astype("float32") if array.dtype == np.float16 else array


@contextmanager
def mastered(value: Any, state: State) -> Iterator[Any]:
    """A 16-bit value's copy to update, with all that other code has written since."""
    master, wide = state.pop(MASTER, None), widened(value)
    master = wide if master is None else nd.where(master.astype("float16") == value, master, wide)
    state.update({n: widened(part) for n, part in state.items() if isinstance(part, nd.NDArray)})
    yield master
    state[MASTER] = master
    nd.cast(master, "float16", out=value)


def update(
    options: Options, lr: float, value: Any, grad: Any, state: State, scale: float = 1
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
    shared = _adam_step(options, lr, value, state)
    arrays = value, grad, *(state[name] for name in MOMENTS)
    if options.algorithm == "adam":
        nd.adam_update(*arrays, wd=options.weight_decay, rescale_grad=scale, out=value, **shared)
    else:
        factor, decay = _constant(scale, value.context), lr * options.weight_decay
        nd.contrib.adamw_update(*arrays, factor, eta=1.0, wd=decay, out=value, **shared)


def update_together(options: Options, lr: float, members: Sequence[tuple[Any, Any, State]]) -> None:
    """AdamW on up to `MOST_TOGETHER` small float32 arrays with one step count, in one call."""
    values, grads, states = map(list, zip(*members, strict=True))
    shared = _adam_step(options, lr, values[0], states[0])
    for value, state in zip(values[1:], states[1:], strict=True):
        _count(value, state)
    count, moments = len(values), ([s[name] for s in states] for name in MOMENTS)
    rates = {"lrs": shared.pop("lr"), "wds": lr * options.weight_decay, "etas": 1.0}
    shared |= {name: (rate,) * count for name, rate in rates.items()}
    nd.contrib.multi_adamw_update(
        values, grads, *moments, _constant(1, values[0].context), out=values, **shared
    )


def _count(value: Any, state: State) -> None:
    if not state:
        state.update({STEP: 0} | {name: nd.zeros_like(value) for name in MOMENTS})
    state[STEP] += 1


def _adam_step(options: Options, lr: float, value: Any, state: State) -> dict[str, Any]:
    """The kernels correct no bias and add epsilon to the raw root. Scaling both mends that."""
    _count(value, state)
    beta1, beta2 = options.betas
    root = (1 - beta2 ** state[STEP]) ** 0.5
    rate = lr * root / (1 - beta1 ** state[STEP])
    return {"beta1": beta1, "beta2": beta2, "epsilon": options.eps * root, "lr": rate}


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
def _constant(number: float, context: mx.Context) -> Any:
    return nd.full((1,), number, context, "float32")  # whatever the value's type
