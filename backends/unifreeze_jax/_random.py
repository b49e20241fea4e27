"""The keys of `uf.ops.normal` and `uniform`, which take none from their callers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax
import numpy as np
from flax.nnx.tracers import TraceState
from jax.experimental import io_callback

from unifreeze import EngineError
from unifreeze.backend import Wiring
from unifreeze.backend._global_draws import refusing_draws_of

# Layers with streams of their own fold small numbers into the same keys.
MODEL, LOSS = 2**31, 2**31 + 1

_unseeded = np.random.default_rng(0)


@dataclass
class _Stream:
    key: Callable[[], jax.Array]  # a function, so that code without draws traces nothing more
    count: int = 0
    trace: TraceState = field(default_factory=TraceState)


_stream: ContextVar[_Stream | None] = ContextVar("stream", default=None)


@contextmanager
def drawing_from(seed: jax.Array | int | None, part: int) -> Iterator[None]:
    """Within the `with`, draws follow a seed or a key, in the stream of the model or the loss."""
    stream = None if seed is None else _Stream(lambda: jax.random.fold_in(_as_key(seed), part))
    token = _stream.set(stream or _stream.get())
    try:
        yield
    finally:
        _stream.reset(token)


def next_key(like: jax.Array) -> jax.Array:
    """The key for one draw. Outside a training step the host gives it, anew at each run."""
    stream = _stream.get()
    if stream is None:
        # With an operand, each example under `vmap` gets a call of its own.
        operand = jax.lax.stop_gradient(like).ravel()[:1]
        return jax.random.key(io_callback(_host_seed, jax.ShapeDtypeStruct((), "uint32"), operand))
    if not stream.trace.is_valid():
        raise EngineError(
            "uf.ops.normal and uniform cannot draw inside a vmap, scan or jit of your own, where "
            "the numbers would repeat. Draw outside it, or pass a key in and use jax.random."
        )
    stream.count += 1
    return jax.random.fold_in(stream.key(), stream.count)


def watching_draws(wiring: Wiring) -> AbstractContextManager[None]:
    """Refuses a `Module`'s draws from the global generators, if JAX is recording what runs."""
    # Under a bare `grad` the code runs at each call, and a constant is no tracer.
    if wiring.custom and isinstance(jax.lax.iota("int32", 1), jax.core.Tracer):
        return refusing_draws_of(wiring)
    return nullcontext()


def _as_key(seed: jax.Array | int) -> jax.Array:
    array = jax.numpy.asarray(seed)
    is_key = array.ndim or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array if is_key else jax.random.key(array)


def _host_seed(operand: object) -> np.uint32:
    return np.uint32(_unseeded.integers(2**32))
