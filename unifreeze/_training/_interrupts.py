"""Ctrl-C between steps, not within one, which would leave some values updated and others not."""

import signal
import threading
from typing import Any


class uninterrupted:
    """Holds a first Ctrl-C back until the body ends. A second one gets through."""

    def __enter__(self) -> None:
        self._caught = False
        # A handler of the user's, or of an enclosing use, is left to do its job.
        self._holding = (
            signal.getsignal(signal.SIGINT) is signal.default_int_handler
            and threading.get_ident() == threading.main_thread().ident
        )
        if self._holding:
            signal.signal(signal.SIGINT, self._catch)

    def __exit__(self, error: Any, *details: Any) -> None:
        if self._holding:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if self._caught and error is None:
                raise KeyboardInterrupt

    def _catch(self, *details: Any) -> None:
        if self._caught:
            raise KeyboardInterrupt
        self._caught = True
