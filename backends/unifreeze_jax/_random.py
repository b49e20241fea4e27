"""The keys of `uf.ops.normal` and `uniform`, which take none from their callers."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from flax.nnx.tracers import TraceState
from jax.experimental import io_callback

from unifreeze import EngineError
from unifreeze.backend import Wiring
from unifreeze.backend._global_draws import refusing_draws_of

# Layers with streams of their own fold small numbers into the same keys.
MODEL, LOSS = 2**31, 2**31 + 1
HOST_SEED = "unifreeze_host_seed"  # the scope by which a `plan` tells that callback from others

Site = tuple[int, int]  # a draw's place in traced code: its stream, and its number there


@dataclass
class _Host:
    """Gives the seeds outside a training step. Each site counts alone, as XLA picks the order."""

    seed: int
    calls: Counter[Site] = field(default_factory=Counter)


_host = _Host(0)  # no context variable, since XLA calls back from threads of its own


@dataclass
class _Stream:
    seed: jax.Array | int | None  # or a key. None at inference.
    part: int
    count: int = 0
    trace: TraceState = field(default_factory=TraceState)


_stream: ContextVar[_Stream | None] = ContextVar("stream", default=None)


@contextmanager
def drawing_from(seed: jax.Array | int | None, part: int) -> Iterator[None]:
    """Within the `with`, draws follow a seed or a key, in the stream of the model or the loss."""
    token = _stream.set(_Stream(seed, part))
    try:
        yield
    finally:
        _stream.reset(token)


@contextmanager
def host_seeded(seed: int) -> Iterator[None]:
    """Within the `with`, which must await its results, the host's seeds follow from this one."""
    global _host
    before, _host = _host, _Host(seed)
    try:
        yield
    finally:
        _host = before


def drawing_from_given(key: jax.Array | None) -> AbstractContextManager[None]:
    """For a layer that is passed a key, as in Equinox. That of our `predict` never changes."""
    stream = _stream.get()
    at_inference = stream is not None and stream.seed is None
    return nullcontext() if key is None or at_inference else drawing_from(key, MODEL)


def next_key(like: jax.Array) -> jax.Array:
    """The key for one draw. Outside a training step the host gives it, anew at each run."""
    stream = _stream.get() or _Stream(None, MODEL)
    stream.count += 1
    if stream.seed is None:
        ask = partial(_host_seed, (stream.part, stream.count))
        # With an operand, even an empty one, each example under `vmap` gets a call of its own.
        operand = jax.lax.stop_gradient(like)[..., None][..., :0]
        with jax.named_scope(HOST_SEED):
            seed = io_callback(ask, jax.ShapeDtypeStruct((), "uint32"), operand)
        return jax.random.key(seed)
    if not stream.trace.is_valid():
        raise EngineError(
            "uf.ops.normal and uniform cannot draw inside a vmap, scan or jit of your own, where "
            "the numbers would repeat. Draw outside it, or pass a key in and use jax.random."
        )
    return jax.random.fold_in(jax.random.fold_in(_as_key(stream.seed), stream.part), stream.count)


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


def _host_seed(site: Site, operand: object) -> np.uint32:
    _host.calls[site] += 1
    return np.random.SeedSequence([_host.seed, *site, _host.calls[site]]).generate_state(1)[0]
