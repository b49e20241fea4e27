"""Holding Ctrl-C back while a run changes its state, so that no change is left half done."""

# The module behind `signal`, whose own wrappers raise and catch two errors in every call. That
# would be a tenth of a small model's step.
import _signal as signal  # type: ignore[import-not-found]
import threading


class ForcedInterrupt(KeyboardInterrupt):
    """A second Ctrl-C, which did not wait. The work that it stopped may be half done."""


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

    def __exit__(self, error: object, *details: object) -> None:
        if not self._holding:
            return
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler != self._catch:  # a callback has installed its own
            signal.signal(signal.SIGINT, handler)
        if self._caught and error is None:
            raise KeyboardInterrupt

    def _catch(self, *details: object) -> None:
        if self._caught:
            raise ForcedInterrupt
        self._caught = True
