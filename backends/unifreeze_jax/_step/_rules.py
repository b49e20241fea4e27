"""PyTorch's optimizer arithmetic for one array.

Optax keeps one step count for a whole tree, so a value unfrozen late would take steps several
times too large. Here each array brings its own count.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from unifreeze.backend import Options


def corrections_at(betas: Any, count: Any) -> tuple[Any, Any]:
    """The factors that unbias the first moment and the second's root; for one count or many.

    As factors they fuse into each update, where a division would be a kernel of its own.
    """
    logs = np.log(np.maximum(betas, 1e-30)).astype(np.float32).T
    # In single precision, 1 - beta ** count would lose most of its digits.
    first, second = (-jnp.expm1(count * log) for log in logs)
    return 1 / first, 1 / jnp.sqrt(second)


def change(
    options: Options, value: Any, grad: Any, moments: tuple[Any, ...], lr: Any, corrections: Any
) -> tuple[Any, tuple[Any, ...]]:
    """What to add to the value, and its new moments."""
    wide = jnp.promote_types(grad.dtype, jnp.float32)
    stored, grad, decay = grad.dtype, grad.astype(wide), options.weight_decay
    if decay and options.algorithm != "adamw":
        grad = grad + decay * value
    if options.algorithm == "sgd":
        if not options.momentum:
            return -lr * grad, ()
        buffer = options.momentum * moments[0].astype(wide) + grad
        direction = grad + options.momentum * buffer if options.nesterov else buffer
        return -lr * direction, (buffer.astype(stored),)
    (beta1, beta2), (first, second) = options.betas, (m.astype(wide) for m in moments)
    first = beta1 * first + (1 - beta1) * grad
    second = beta2 * second + (1 - beta2) * grad * grad
    spread = jnp.sqrt(second) * corrections[1] + options.eps
    step = -(lr * corrections[0]) * first / spread
    if decay and options.algorithm == "adamw":
        step = step - (lr * decay) * value
    return step, (first.astype(stored), second.astype(stored))
