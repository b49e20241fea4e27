"""Refusing draws from generators on the host, which a graph keeps as constants.

The generators' states do not tell which thread has drawn. So while a graph is recorded, the
functions of NumPy's and Python's global ones are replaced by ones that raise in the recording
thread, and work as ever in all others. States are compared too, if there is no other thread.
"""

import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from unifreeze._errors import EngineError

_NAMESPACES = vars(np.random), vars(random)
_GENERATORS = [namespace["uniform"].__self__ for namespace in _NAMESPACES]
_NO_DRAWS = "seed", "get_state", "set_state", "getstate", "setstate"
_DEFAULT_RNG = np.random.default_rng
_STATE_READERS: dict[type, Callable[[Any], object]] = {
    np.random.Generator: lambda generator: generator.bit_generator.state,
    np.random.RandomState: lambda generator: generator.get_state(legacy=False),
    random.Random: random.Random.getstate,
}

Watched = dict[str, Callable[[], object]]  # what reads each generator's state, by its name in words

_recording: ContextVar[str] = ContextVar("recording", default="")  # whose code, in words


@contextmanager
def refusing_global_draws(
    code: object, title: str, settings: Mapping[str, object] | None = None
) -> Iterator[None]:
    """Raises if this thread draws numbers within the `with` that another call would not repeat.

    Args:
        code: The function or callable object that runs. Its file may have imported such functions.
        title: What the error calls it.
        settings: The attributes of its `Module`, which may hold generators.
    """
    function = code if hasattr(code, "__globals__") else getattr(code, "func", type(code).__call__)
    names = getattr(function, "__globals__", {})
    replaced = [
        (namespace, name, member)
        for namespace in (*_NAMESPACES, names)
        for name, member in list(namespace.items())
        if _draws(member)
    ]
    for namespace, name, member in replaced:
        namespace[name] = _guarded(member)
    watched = _generators_near({**names, **(settings or {})})
    before = _states_if_alone(watched)
    token = _recording.set(title)
    try:
        yield
    finally:
        _recording.reset(token)
        for namespace, name, member in replaced:
            namespace[name] = member
    # Code such as SciPy's reaches a generator by no name that was replaced.
    for source, state in _states_if_alone(watched).items():
        if before.get(source, state) != state:
            raise _refusal(title, source)


def refusing_draws_of(wiring: Any) -> AbstractContextManager[None]:
    """`refusing_global_draws` for a wiring, if that runs a user's `Module`."""
    if not (wiring.custom and hasattr(wiring, "module")):
        return nullcontext()
    return refusing_global_draws(wiring.module.forward, f"{wiring.label}.forward", wiring.settings)


def _draws(member: Any) -> bool:
    if member is _DEFAULT_RNG:
        return True
    if type(member) not in (MethodType, BuiltinMethodType):
        return False
    return any(member.__self__ is each for each in _GENERATORS) and member.__name__ not in _NO_DRAWS


def _guarded(draw: Any) -> Callable[..., object]:
    @wraps(draw)
    def guarded(*args: object, **options: object) -> object:
        title = _recording.get()
        if title and draw is _DEFAULT_RNG:
            if all(seed is None for seed in (*args, *options.values())):
                raise _refusal(title, "an np.random.default_rng() without a seed")
        elif title:
            home = "np.random" if draw.__self__ is _GENERATORS[0] else "random"
            raise _refusal(title, f"{home}.{draw.__name__}")
        return draw(*args, **options)

    return guarded


def _generators_near(held: Mapping[str, object]) -> Watched:
    """The global generators, and those among some objects, which outlive a call."""
    watched: Watched = {
        "NumPy's global generator": partial(np.random.get_state, legacy=False),
        "Python's global generator": random.getstate,
    }
    if read_torch := getattr(sys.modules.get("torch"), "get_rng_state", None):
        watched["torch's global generator"] = lambda: read_torch().numpy()
    for name, member in held.items():
        if read := _STATE_READERS.get(type(member)):
            watched[f'the generator "{name}"'] = partial(read, member)
    return watched


def _states_if_alone(watched: Watched) -> dict[str, bytes]:
    """The generators' states, or none if another thread could change them."""
    if threading.active_count() > 1:
        return {}
    return {source: pickle.dumps(read()) for source, read in watched.items()}


def _refusal(title: str, source: str) -> EngineError:
    return EngineError(
        f"{title} draws from {source}. This engine records that code as a graph, in which the "
        "numbers would be constants. Draw with uf.ops.normal(like) or uf.ops.uniform(like), "
        "where `like` is one of the arrays that the code is given."
    )
