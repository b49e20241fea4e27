"""The state and the role of a value as plain data, and the pure functions that decide them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

KINDS = ("linear", "conv", "norm", "embedding", "attention")  # of layers
ROLES = ("weight", "bias", "norm_weight", "norm_bias", "embedding", "statistic", "buffer", "other")

_SHIFTS = {"bias", "beta", "offset", "shift", "b", "in_proj_bias", "bias_k", "bias_v"}
_ROLE_OF_THE_REST = {"norm": "norm_weight", "embedding": "embedding"}


@dataclass(frozen=True)
class Resolved:
    """What a backend must put into effect for one value.

    `free` is true when some of the value may change: a learnable value gets gradients, a
    statistic adapts. `rows` lists the free rows in order, and is None unless rows differ.
    They lie along `axis`, and `later_rows` says whether rows that other code appends are free.
    """

    free: bool
    rows: tuple[int, ...] | None = None
    later_rows: bool = field(default=False, compare=False)
    axis: int = 0


@dataclass(frozen=True)
class Baseline:
    """What a value held when it was loaded. One without digests matches nothing."""

    digests: bytes = field(default=b"", repr=False)  # one for each row, or one in all
    source: str = ""  # the file or id that held it, and its name there
    name: str = ""


@dataclass(frozen=True)
class Record:
    """All that is known about one value."""

    initial: bool  # the engine's flag when the value was first seen
    loaded: bool = False
    lifted: str = ""  # what lifted the default for loaded values, if anything did
    choice: bool | None = None  # the last explicit choice that covered every row
    rows_on: frozenset[int] = frozenset()  # exceptions chosen since
    rows_off: frozenset[int] = frozenset()
    cause: str = ""  # the call or rule behind the last choice
    trained: bool = False  # a Trainer has stepped while it was free
    paused: bool = False  # frozen by `temporarily`, so optimizers keep its state
    # None where nothing took digests, as in a pickle of release 0.2. A delta then holds the value.
    baseline: Baseline | None = None
    axis: int = 0  # along which `rows_on` and `rows_off` count
    overridden: str = ""  # the explicit freeze that other code has since set a flag over
    undone: str = ""  # likewise, the explicit release
    # Some of what was loaded has been free, since LoRA came if the model has any. No file holds it.
    released: bool = False

    @property
    def base(self) -> bool:
        """Whether the rows that are no exception are free."""
        if self.choice is not None:
            return self.choice
        return self.initial and (not self.loaded or bool(self.lifted))


@dataclass(frozen=True)
class Notes:
    """What the core keeps on a layer. Immutable, hashable and picklable; opaque to backends."""

    records: Mapping[str, Record] = field(default_factory=dict, hash=False)
    loaded: bool = False  # the layer came from a load, and no child was replaced since
    kind: str | None = None  # a kind that the user taught
    spec: Any = field(default=None, hash=False)  # the uf.nn spec that built it, less its children
    origin: str = ""  # in JSON, what an export needs to know of the files that it was loaded from
    widens: bool = False  # it stores 16 bits and computes in float32

    @property
    def _plain(self) -> bool:
        """Whether they say no more than the engine's own flags, as after a plain `wrap`."""
        unchosen = {name: Record(record.initial) for name, record in self.records.items()}
        return self == Notes(unchosen)


_FREE = Resolved(True)
_FIXED = Resolved(False)
_DIGEST_SIZE = 8  # bytes of a baseline for each row
_OTHER_CODE = "other code, which set the engine's own flag"


def resolve(record: Record, shape: tuple[int, ...] | None) -> Resolved:
    """The state that a record asks for, on a value of this shape."""
    base = record.base
    exceptions = record.rows_off if base else record.rows_on
    if not exceptions or shape is None or len(shape) <= record.axis:
        return _FREE if base else _FIXED
    count = shape[record.axis]
    if base:
        rows = tuple(row for row in range(count) if row not in exceptions)
    else:
        rows = tuple(sorted(row for row in exceptions if row < count))
    if len(rows) in (0, count):
        return Resolved(bool(rows))
    return Resolved(True, rows, base, record.axis)


def frees_loaded_rows(record: Record, state: Resolved, shape: tuple[int, ...]) -> bool:
    """Whether a state lets something change that was loaded. Rows that were added since are not."""
    if not (record.loaded and state.free):
        return False
    if state.rows is None:
        return True
    if record.baseline and record.baseline.digests and len(shape) > 1 and not state.axis:
        return state.rows[0] < len(record.baseline.digests) // _DIGEST_SIZE
    # Nothing tells how many rows were loaded. New ones are the last.
    return state.rows[0] + len(state.rows) < shape[state.axis]


def choose(
    record: Record, free: bool, cause: str, rows: frozenset[int] | None = None, axis: int = 0
) -> Record:
    """The record after an explicit choice for the whole value, or for some of its rows."""
    record = replace(record, cause=cause, overridden="", undone="", axis=axis)
    if rows is None:
        return replace(record, choice=free, rows_on=frozenset(), rows_off=frozenset())
    if free:
        return replace(record, rows_on=record.rows_on | rows, rows_off=record.rows_off - rows)
    return replace(record, rows_on=record.rows_on - rows, rows_off=record.rows_off | rows)


def flagged(record: Record, flag: bool) -> Record:
    """The record after other code has set the engine's own flag."""
    overridden = record.overridden
    undone = record.undone
    if record.cause != _OTHER_CODE:
        if record.choice is False or record.rows_off:
            overridden = record.cause
        if record.choice is True or record.rows_on:
            undone = record.cause
    released = record.released or (flag and record.loaded)
    chosen = choose(record, flag, _OTHER_CODE)
    return replace(chosen, overridden=overridden, undone=undone, released=released)


def is_switched_on(record: Record) -> bool:
    """Whether a value is free because other code has set the engine's own flag."""
    return record.cause == _OTHER_CODE and record.base


def is_undone(record: Record) -> bool:
    """Whether other code has frozen a value that a call had released."""
    return bool(record.undone and not record.base)


def is_overridden(record: Record) -> bool:
    """Whether other code has released a value that a call had frozen."""
    return bool(record.overridden and record.base)


def lift(record: Record, cause: str) -> Record:
    """The record without the default that loaded values are frozen."""
    return replace(record, lifted=record.lifted or cause) if record.loaded else record


def mark_loaded(record: Record, lifted: str = "") -> Record:
    """The record of a value that now counts as pretrained. One in training goes on training."""
    if record.trained and not lifted:
        lifted = record.lifted if record.loaded else "a Trainer that had already trained it"
    return replace(record, loaded=True, lifted=lifted)


def rewind(earlier: Record, now: Record) -> Record:
    """An earlier state, with all that has happened to the value since."""
    return replace(earlier, trained=now.trained, released=now.released, baseline=now.baseline)


def along(axis: int) -> str:
    """The words that name an axis after "rows" in a message. The first axis needs none."""
    return f" along axis {axis}" if axis else ""


def explain(record: Record, state: Resolved, learnable: bool) -> str:
    """One sentence on why a value is in its state."""
    word = "Frozen"
    if state.free:
        word = "Trainable" if learnable else "Free to change"
    if state.rows is not None:
        return f"{word} in {len(state.rows)} of its rows{along(state.axis)} after {record.cause}."
    if is_overridden(record):
        return f"{word} by {record.cause} and so lifted {record.overridden}."
    if is_undone(record):
        return f"{word} by {record.cause} and so undid {record.undone}."
    if record.cause:
        return f"{word} by {record.cause}."
    if not record.initial:
        return f"{word} because the model had frozen it before it was wrapped."
    if not record.loaded:
        return f"{word} by default because it is new, not loaded."
    if record.lifted:
        return f"{word} because the default for loaded values was lifted by {record.lifted}."
    return f"{word} by default because it was loaded."


def role_of(nature: str, kind: str | None, name: str) -> str:
    """A value's role, from its layer's kind. The name only tells a shift from the other values."""
    if nature != "learnable":
        return nature
    if kind is None:
        return "other"
    if name in _SHIFTS:
        return "norm_bias" if kind == "norm" else "bias"
    return _ROLE_OF_THE_REST.get(kind, "weight")
