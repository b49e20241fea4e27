"""PyTorch's optimizer arithmetic for one array.

Optax keeps one step count for a whole tree, so a value unfrozen late would take steps several
times too large. Here each array brings its own count.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from unifreeze._dtypes import is_half
from unifreeze.backend import Options
from unifreeze.backend._stepping import MASTER, moment_names

Moments = tuple[Array, ...]
Corrections = tuple[Array, Array]


def widened(array: Array) -> Array:
    return array.astype(jnp.float32) if is_half(array.dtype) else array


def state_names(options: Options, has_master: bool) -> tuple[str, ...]:
    return (*moment_names(options), MASTER) if has_master else moment_names(options)


def master_of(value: Array, master: Array) -> Array:
    """A 16-bit value's float32 copy, with what other code has written. It may begin as zeros."""
    # By their bits, because XLA may leave out a rounding that is only undone again.
    bits = [lax.bitcast_convert_type(x.astype(value.dtype), "int16") for x in (master, value)]
    return jnp.where(bits[0] == bits[1], master, widened(value))


def stepped(
    options: Options, value: Array, grad: Array, state: Moments, lr: Array, factors: Corrections
) -> tuple[Array, Moments]:
    """The new value and its new state, for the names that `state_names` gives."""
    if not is_half(value.dtype):
        step, state = change(options, value, grad, state, lr, factors)
        return (value + step).astype(value.dtype), state
    master = master_of(value, state[-1])
    master, moments = stepped(options, master, widened(grad), state[:-1], lr, factors)
    return master.astype(value.dtype), (*moments, master)


def corrections_at(betas: ArrayLike, count: Array) -> Corrections:
    """The factors that unbias the first moment and the second's root; for one count or many.

    As factors they fuse into each update, where a division would be a kernel of its own.
    """
    logs = np.log(np.maximum(betas, 1e-30)).astype(np.float32).T
    # In single precision, 1 - beta ** count would lose most of its digits.
    first, second = (-jnp.expm1(count * log) for log in logs)
    return 1 / first, 1 / jnp.sqrt(second)


def change(
    options: Options, value: Array, grad: Array, moments: Moments, lr: Array, factors: Corrections
) -> tuple[Array, Moments]:
    """What to add to the value, and its new moments."""
    wide = jnp.promote_types(grad.dtype, jnp.float32)
    stored = grad.dtype
    grad = grad.astype(wide)
    decay = options.weight_decay
    if decay and options.algorithm != "adamw":
        grad = grad + decay * value
    if options.algorithm == "sgd":
        if not options.momentum:
            return -lr * grad, ()
        buffer = options.momentum * moments[0].astype(wide) + grad
        direction = grad + options.momentum * buffer if options.nesterov else buffer
        return -lr * direction, (buffer.astype(stored),)
    beta1, beta2 = options.betas
    first, second = (m.astype(wide) for m in moments)
    first = beta1 * first + (1 - beta1) * grad
    second = beta2 * second + (1 - beta2) * grad * grad
    spread = jnp.sqrt(second) * factors[1] + options.eps
    step = -(lr * factors[0]) * first / spread
    if decay and options.algorithm == "adamw":
        step = step - (lr * decay) * value
    return step, (first.astype(stored), second.astype(stored))
