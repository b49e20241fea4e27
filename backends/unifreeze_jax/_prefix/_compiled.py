"""Compiling a part of a jaxpr when it is first needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
from jax.stages import Compiled

from unifreeze.backend import Array
from unifreeze.backend._meter import compiling


@dataclass
class CompiledPart:
    """A function that is compiled at its first call, which a run on a full cache may never make."""

    function: Callable[..., list[jax.Array]]
    donated: Sequence[int] = ()
    _compiled: Compiled | None = None

    def __call__(self, *arrays: Array | Sequence[Array]) -> list[jax.Array]:
        if self._compiled is None:
            with compiling("Compiling"):
                jitted = jax.jit(self.function, donate_argnums=self.donated)
                self._compiled = jitted.lower(*arrays).compile()
        return list(self._compiled(*arrays))
