"""Wrapping a method of one object of another library, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def shadowed(owner: object, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Within the `with`, the method calls `wrapper(plain, ...)`. One that is absent stays so."""
    if not hasattr(owner, name):
        yield
        return
    own = vars(owner).get(name)
    vars(owner)[name] = partial(wrapper, getattr(owner, name))
    try:
        yield
    finally:
        if own is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = own
