"""The errors that a user's mistake raises, and warnings."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral
from types import FrameType


class UnifreezeError(Exception):
    """Base of every error for a user's mistake. The message names the cause and the fix."""


class SelectionError(UnifreezeError):
    """A selector, path or index matches nothing, or cannot be read."""


class PolicyError(UnifreezeError):
    """A policy, schedule, set of flags or optimizer option is invalid."""


class NothingToTrainError(UnifreezeError):
    """Training was asked for while every learnable value is frozen."""


class CheckpointError(UnifreezeError):
    """A model or a file of weights cannot be found, read, written or matched."""


class EngineError(UnifreezeError):
    """An engine is missing, or cannot do what was asked with this model."""


class DataError(UnifreezeError):
    """Inputs, targets or arrays do not fit."""


class FreezeViolation(UnifreezeError):
    """An audit saw a frozen value change, or a trainable one stand still."""


def warn(text: str) -> None:
    """Gives a warning that points at the user's line, however deep in the library it arises."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("unifreeze", "contextlib")):
        frame = frame.f_back
        level += 1
    warnings.warn(text, stacklevel=level)


def nearest(word: str, candidates: Iterable[str]) -> str:
    """A sentence that suggests the candidates closest to `word`, with a leading space."""
    close = difflib.get_close_matches(word, list(candidates), n=3, cutoff=0.3)
    return f" Nearest: {', '.join(close)}." if close else ""


def listing(names: Sequence[str], most: int = 6) -> str:
    """The first few names, and how many were left out."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require_whole(
    name: str, number: object, least: int, fault: type[UnifreezeError] = UnifreezeError
) -> None:
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < least:
        raise fault(f"{name} must be a whole number, {least} or more, not {number!r}.")
