"""Functions of torch that are wrapped for a while, where it offers no hook."""

import threading
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()


class Patch:
    """`wrap(original)` stands in for an attribute as long as any thread is within the `with`."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._users = 0
        self._wrapper: Any = None

    def __enter__(self) -> None:
        with _lock:
            self._users += 1
            if self._wrapper is None:
                self._own = vars(self._owner).get(self._name)  # None if it is inherited
                self._wrapper = self._wrap(getattr(self._owner, self._name))
                setattr(self._owner, self._name, self._wrapper)

    def __exit__(self, *error: object) -> None:
        with _lock:
            self._users -= 1
            # If other code has wrapped the wrapper meanwhile, it stays, and does nothing.
            if not self._users and vars(self._owner).get(self._name) is self._wrapper:
                self._wrapper = None
                if self._own is None:
                    delattr(self._owner, self._name)
                else:
                    setattr(self._owner, self._name, self._own)
