"""Refusing draws from NumPy's and Python's global generators, which a graph keeps as constants.

The generators' states do not tell which thread has drawn. So while a graph is recorded, their
functions are replaced by ones that raise in the recording thread, and work as ever in all others.
"""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from unifreeze._errors import EngineError

_NAMESPACES = vars(np.random), vars(random)
_GENERATORS = [namespace["uniform"].__self__ for namespace in _NAMESPACES]
_NO_DRAWS = "seed", "get_state", "set_state", "getstate", "setstate"

_recording: ContextVar[str] = ContextVar("recording", default="")  # whose code, in words


@contextmanager
def refusing_global_draws(code: object, title: str) -> Iterator[None]:
    """Raises if this thread draws from a global generator within the `with`.

    Args:
        code: The function or callable object that runs. Its file may have imported such functions.
        title: What the error calls it.
    """
    function = code if hasattr(code, "__globals__") else getattr(code, "func", type(code).__call__)
    replaced = [
        (namespace, name, member)
        for namespace in (*_NAMESPACES, getattr(function, "__globals__", {}))
        for name, member in list(namespace.items())
        if _draws(member)
    ]
    for namespace, name, member in replaced:
        namespace[name] = _guarded(member)
    before = _states_if_alone()
    token = _recording.set(title)
    try:
        yield
    finally:
        _recording.reset(token)
        for namespace, name, member in replaced:
            namespace[name] = member
    # Code such as SciPy's reaches a generator by no name that was replaced.
    if before and _states_if_alone() not in (before, None):
        raise _refusal(title, "NumPy's or Python's global generator")


def refusing_draws_of(wiring: Any) -> AbstractContextManager[None]:
    """`refusing_global_draws` for a wiring, if that runs a user's `Module`."""
    if not (wiring.custom and hasattr(wiring, "module")):
        return nullcontext()
    return refusing_global_draws(wiring.module.forward, f"{wiring.label}.forward")


def _draws(member: Any) -> bool:
    if type(member) not in (MethodType, BuiltinMethodType):
        return False
    return any(member.__self__ is each for each in _GENERATORS) and member.__name__ not in _NO_DRAWS


def _guarded(draw: Any) -> Callable[..., object]:
    @wraps(draw)
    def guarded(*args: object, **options: object) -> object:
        if title := _recording.get():
            home = "np.random" if draw.__self__ is _GENERATORS[0] else "random"
            raise _refusal(title, f"{home}.{draw.__name__}")
        return draw(*args, **options)

    return guarded


def _states_if_alone() -> bytes | None:
    """The states of both generators, or None if another thread could change them."""
    if threading.active_count() > 1:
        return None
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))


def _refusal(title: str, source: str) -> EngineError:
    return EngineError(
        f"{title} draws from {source}. This engine records that code as a graph, in which the "
        "numbers would be constants. Draw with uf.ops.normal(like) or uf.ops.uniform(like), "
        "where `like` is one of the arrays that the code is given."
    )
