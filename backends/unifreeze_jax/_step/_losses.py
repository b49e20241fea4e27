"""The named losses, and a user's own, which may read a changing number such as an annealed one."""

import warnings
from collections.abc import Callable, Iterator
from numbers import Number

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr

from unifreeze.backend._global_draws import refusing_global_draws
from unifreeze.backend._stepping import Parts
from unifreeze_jax._random import LOSS, drawing_from

_PATIENCE = 3  # changes in calls in a row, after which their cost is pointed out


class OwnLoss:
    """A user's loss, traced alone before each step to see whether the compiled one is stale."""

    def __init__(self, function: Callable[[object, object], jax.Array]) -> None:
        self._function = function
        self._forms: tuple[object, ...] = ()  # of the output and the target that it last got
        self._traced: list[object] = []
        self._version = 0
        self._in_a_row = 0

    def __call__(self, output: object, target: object) -> jax.Array:
        leaves, tree = jax.tree.flatten((output, target))
        with refusing_global_draws(self._function, "The loss"):
            loss = self._function(output, target)
        if not self._forms and all(isinstance(leaf, jax.Array) for leaf in leaves):
            self._forms = tree.unflatten([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
            self._traced = self._trace()
        return loss

    def version(self) -> int:
        """A number that changes whenever the loss would compute something else."""
        traced = self._trace() if self._forms else []
        if traced == self._traced:
            self._in_a_row = 0
            return self._version
        self._traced = traced
        self._version += 1
        self._in_a_row += 1
        if self._in_a_row == _PATIENCE:
            warnings.warn(
                "The loss reads something that changes at every step, so JAX compiles every step "
                "anew. Change it less often, or pass it along with the targets.",
                stacklevel=2,
            )
        return self._version

    def _trace(self) -> list[object]:
        # A new function each time, because JAX remembers the trace of an old one.
        def loss(*pair: object) -> object:
            with drawing_from(0, LOSS):
                return self._function(*pair)

        return list(_parts(jax.make_jaxpr(loss)(*self._forms)))


def _parts(program: Jaxpr | ClosedJaxpr) -> Iterator[object]:
    """The constants, primitives and settings of a jaxpr, in a form that can be compared."""
    for constant in getattr(program, "consts", ()):
        keyed = jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(constant) if keyed else constant).tobytes()
    given = getattr(program, "jaxpr", program).outvars  # a part of the loss may be a plain number
    yield from (np.asarray(x.val).tobytes() for x in given if hasattr(x, "val"))
    for equation in program.eqns:
        yield equation.primitive.name
        yield from (np.asarray(x.val).tobytes() for x in equation.invars if hasattr(x, "val"))
        for setting in equation.params.values():
            for each in setting if isinstance(setting, tuple) else (setting,):
                if hasattr(each, "eqns"):
                    yield from _parts(each)
                elif isinstance(each, Number | str):
                    yield each


def means_of(parts: Parts) -> dict[str, jax.Array]:
    return {name: jnp.asarray(part, jnp.float32).mean() for name, part in parts.items()}


def named_loss(name: str, logits: jax.Array, target: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    if name == "cross_entropy":
        classes = target.astype(jnp.int32)
        counted = classes != -100
        places = jnp.where(counted, classes, 0)[..., None]
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), places, axis=-1)[..., 0]
        return -jnp.where(counted, picked, 0).sum() / jnp.maximum(counted.sum(), 1)
    target = target.reshape(logits.shape).astype(logits.dtype)
    if name == "mse":
        return jnp.square(logits - target).mean()
    return optax.sigmoid_binary_cross_entropy(logits, target).mean()
