"""A user's loss, which may read a number that changes, as an annealed weight does."""

import warnings
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import jax
import numpy as np

_PATIENCE = 3  # changes in calls in a row, after which their cost is pointed out


class OwnLoss:
    """A compiled step holds the loss as it was traced. This traces it alone, to see a change."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function
        self._forms: Any = None  # of the output and the target that it last got
        self._traced: Any = None
        self._version = self._in_a_row = 0

    def __call__(self, output: Any, target: Any) -> Any:
        leaves, tree = jax.tree.flatten((output, target))
        if self._forms is None and all(isinstance(leaf, jax.Array) for leaf in leaves):
            self._forms = tree.unflatten([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
            self._traced = self._trace()
        return self._function(output, target)

    def version(self) -> int:
        """Another number whenever the loss would compute something else."""
        if self._forms is None or (traced := self._trace()) == self._traced:
            self._in_a_row = 0
            return self._version
        self._traced, self._version, self._in_a_row = traced, self._version + 1, self._in_a_row + 1
        if self._in_a_row == _PATIENCE:
            warnings.warn(
                "The loss reads something that changes at every step, so JAX compiles every step "
                "anew. Change it less often, or pass it along with the targets.",
                stacklevel=2,
            )
        return self._version

    def _trace(self) -> list[Any]:
        # A new function each time, because JAX remembers the trace of an old one.
        return list(_parts(jax.make_jaxpr(lambda *pair: self._function(*pair))(*self._forms)))


def _parts(program: Any) -> Iterator[Any]:
    for constant in getattr(program, "consts", ()):
        keyed = jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(constant) if keyed else constant).tobytes()
    for equation in program.eqns:
        yield equation.primitive.name
        yield from (np.asarray(x.val).tobytes() for x in equation.invars if hasattr(x, "val"))
        for setting in equation.params.values():
            for each in setting if isinstance(setting, tuple) else (setting,):
                if hasattr(each, "eqns"):
                    yield from _parts(each)
                elif isinstance(each, Number | str):
                    yield each
