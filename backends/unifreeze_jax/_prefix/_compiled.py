"""Compiling a part of a jaxpr when it is first needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.stages import Compiled, Wrapped

from unifreeze.backend import Array
from unifreeze.backend._meter import compiling
from unifreeze_jax._step._program import observers


def call_observed(jitted: Wrapped, compiled: Compiled, *args: object) -> Any:
    """Calls the compiled form of a jitted function, in sight of any benchmark."""
    return observers[-1](jitted, *args, compiled=compiled) if observers else compiled(*args)


@dataclass
class CompiledPart:
    """A function that is compiled at its first call, which a run on a full cache may never make."""

    function: Callable[..., list[jax.Array]]
    donated: Sequence[int] = ()
    _compiled: tuple[Wrapped, Compiled] | None = None

    def __call__(self, *arrays: Array | Sequence[Array]) -> list[jax.Array]:
        if self._compiled is None:
            with compiling("Compiling"):
                jitted = jax.jit(self.function, donate_argnums=self.donated)
                self._compiled = jitted, jitted.lower(*arrays).compile()
        return list(call_observed(*self._compiled, *arrays))
