"""`audit`: a check on any training code that frozen values stay and trainable ones move."""

import hashlib
import heapq
import logging
import math
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._errors import FreezeViolation, PolicyError, SelectionError, listing
from unifreeze._state import Record, Resolved
from unifreeze._tree._commit import observing
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, Use

logger = logging.getLogger("unifreeze")

_FINDINGS = {
    "moved": (
        "Changed while frozen: {}. Look for code that writes to them, such as a hand-written "
        "update, a load or a cast, or unfreeze what should change."
    ),
    "stuck": (
        "Trainable, but never changed: {}. Check that the loss uses them and that the optimizer "
        "holds them: uf.optim.AdamW(...).build(block) follows changes of policy."
    ),
}


@dataclass
class AuditReport:
    """What an audit found, filled in when it ends. Paths are relative to the audited block."""

    moved: list[str] = field(default_factory=list)
    """The values, rows and statistics that changed while they were frozen."""

    stuck: list[str] = field(default_factory=list)
    """The trainable values that never changed."""


def audit(
    block: Block, *, fail_on: str | Iterable[str] = ("moved",)
) -> AbstractContextManager[AuditReport]:
    """Watch the training code inside a `with`, and report on `moved` and `stuck` values.

    Values are hashed on entry, on exit and when their state changes, so steps cost nothing extra.
    On exit it raises `FreezeViolation` for the lists that `fail_on` names, and warns if something
    was trainable and nothing at all changed. An exception of the body passes through unchanged.
    """
    if not isinstance(block, Block):
        raise PolicyError(
            f"audit takes a Block, not a {type(block).__name__}. Call uf.audit(uf.wrap(model))."
        )
    several = isinstance(fail_on, Iterable) and not isinstance(fail_on, str)
    names = list(fail_on) if several else [fail_on]
    if unknown := [name for name in names if name not in list(_FINDINGS)]:
        raise PolicyError(
            f'fail_on takes "moved", "stuck" or both, not {unknown[0]!r}. '
            "To only report, pass fail_on=()."
        )
    return _audit(block, [name for name in _FINDINGS if name in names])


@contextmanager
def _audit(block: Block, fail_on: list[str]) -> Iterator[AuditReport]:
    watcher, report = Watcher(block._place), AuditReport()
    try:
        with observing(watcher.before_commit):
            yield report
    except Exception:
        with suppress(Exception):  # the failure may have left the model unreadable
            report.moved, report.stuck = watcher.finish()
        raise
    report.moved, report.stuck = watcher.finish()
    if watcher.unchecked:
        logger.warning(
            "The audit could not check %s, which had no data when it began. "
            "Run a model with lazy layers once before you audit it.",
            listing(watcher.unchecked),
        )
    found = [
        _FINDINGS[name].format(listing(paths))
        for name in fail_on
        if (paths := getattr(report, name))
    ]
    if found:
        raise FreezeViolation("\n".join(found))
    if watcher.idle:
        warnings.warn(
            "Nothing changed during the audit, though some values were trainable. Check that the "
            "loop trains this model and not a copy. After training an immutable JAX model, call "
            "block.set_native(tree) inside the audit.",
            stacklevel=3,
        )


_WITNESSES = 8


@dataclass(frozen=True)
class Mark:
    """A value at one moment: digests of the part that must stay and the part that may change."""

    state: Resolved
    shape: tuple[int, ...]
    fixed: bytes | None
    free: bytes | None

    @classmethod
    def of(cls, array: NDArray[Any], state: Resolved) -> "Mark":
        if state.rows is None:
            fixed, free = (None, _digest(array)) if state.free else (_digest(array), None)
        else:
            rows = np.isin(np.arange(len(array)), state.rows)
            fixed, free = _digest(array[~rows]), _digest(array[rows])
        return cls(state, array.shape, fixed, free)

    def again(self, array: NDArray[Any]) -> "Mark":
        """The same parts of a later array. Rows that were appended belong to neither."""
        if array.ndim != len(self.shape):
            return Mark(self.state, array.shape, self.fixed and b"", self.free and b"")
        return Mark.of(array[: self.shape[0]] if self.shape else array, self.state)


@dataclass(eq=False)
class Track:
    """What has happened to one value of one layer."""

    use: Use  # keeps the layer alive, so that no other takes its identity
    path: str
    mark: Mark | None = None  # None until a lazy layer has data
    since: int = 0  # the watcher's count of spells when the mark was made
    moved: bool = False
    changed: bool = False
    due: bool = False  # it was trainable while training went on
    resumed: bool = False  # the end of `temporarily` set its present state
    gone: bool = False


class Watcher:
    def __init__(self, place: Place) -> None:
        self.unchecked: list[str] = []
        self.idle = False
        self._place = place
        self._tracks: dict[Hashable, Track] = {}
        self._lazy: list[Track] = []
        self._any_trainable = False
        # A value that is frozen before training reaches it is not stuck. A few small trainable
        # values tell whether a spell between two changes of policy saw training.
        self._spells = 0
        self._witnesses: list[tuple[Use, bytes | None]] = []
        self._scan()
        self._pick_witnesses()

    def before_commit(self, changes: Mapping[Entry, Record]) -> None:
        strangers = any(_key(entry.uses[0]) not in self._tracks for entry in changes)
        if strangers or any(track.use.value.shape is not None for track in self._lazy):
            self._scan()
        turns = [
            (track, use, state, entry.record.paused and not record.paused)
            for entry, record in changes.items()
            for use in entry.uses
            if (track := self._tracks.get(_key(use))) and track.mark and not track.gone
            if (state := entry.resolve(record)) != track.mark.state
            or use.value.shape != track.mark.shape
        ]
        if turns or strangers:
            self._ask_witnesses()
            for track, use, state, resumed in turns:
                track.use, track.resumed = use, resumed
                self._mark(track, self._settle(track), state)
            self._pick_witnesses()

    def finish(self) -> tuple[list[str], list[str]]:
        """The paths that moved, and those that are stuck."""
        self._ask_witnesses()
        tracks = self._scan(marking=False)
        for track in tracks:
            if track.mark is not None:
                self._settle(track)
                track.due |= _trains(track, track.use.entry.state) and not track.resumed
            elif track.use.value.shape is not None and not track.use.entry.state.free:
                self.unchecked.append(track.path)
        tracks += [track for track in self._tracks.values() if track.gone]
        self.idle = self._any_trainable and not any(t.changed or t.moved for t in tracks)
        # What a lazy layer did after it got its data is unknown.
        self.idle &= not any(t.mark is None and t.use.value.shape is not None for t in tracks)
        moved = [track.path for track in tracks if track.moved]
        stuck = [track.path for track in tracks if track.due and not track.changed]
        return list(dict.fromkeys(moved)), list(dict.fromkeys(stuck))

    def _scan(self, marking: bool = True) -> list[Track]:
        """Starts to follow new values, and takes a last look at those that have left."""
        present: dict[Hashable, Track] = {}
        with suppress(SelectionError):  # the audited block itself was replaced
            scope = self._place.scope()
            for entry, use in scope.entries.items():
                known = (self._tracks.get(_key(other)) for other in (use, *entry.uses))
                track = next(filter(None, known), None) or Track(use, "")
                self._tracks.pop(_key(track.use), None)
                track.use, track.path, track.gone = use, scope.relative(use.path), False
                present[_key(use)] = track
                if marking and track.mark is None and use.value.shape is not None:
                    self._mark(track, use.value.read(), entry.state)
        for track in self._tracks.values():
            if not track.gone and track.mark is not None and _exists(track.use):
                self._settle(track)
            track.gone = True
        self._tracks |= present
        self._lazy = [track for track in present.values() if track.mark is None]
        return list(present.values())

    def _mark(self, track: Track, array: NDArray[Any], state: Resolved) -> None:
        track.mark, track.since = Mark.of(array, state), self._spells
        self._any_trainable |= _trains(track, state)

    def _settle(self, track: Track) -> NDArray[Any]:
        """Judges what happened since the mark, and gives the value as it is now."""
        mark, array = track.mark, track.use.value.read()
        assert mark is not None
        now = mark.again(array)
        if not mark.state.free and track.use.entry.state.free:
            # Other code released it through the engine's own flag, at a time that is unknown.
            track.changed |= now.fixed != mark.fixed
            self._any_trainable |= track.use.entry.learnable
        else:
            track.moved |= now.fixed != mark.fixed
            track.changed |= now.free != mark.free
        track.due |= _trains(track, mark.state) and self._spells > track.since
        return array

    def _ask_witnesses(self) -> None:
        self._spells += any(
            _exists(use) and _digest(use.value.read()) != seen for use, seen in self._witnesses
        )

    def _pick_witnesses(self) -> None:
        sizes = {
            track.use: math.prod(track.mark.shape)
            for track in self._tracks.values()
            if track.mark and not track.gone and _trains(track, track.mark.state)
        }
        picked = heapq.nsmallest(_WITNESSES, sizes, key=sizes.__getitem__)
        self._witnesses = [(use, _digest(use.value.read())) for use in picked if _exists(use)]


def _key(use: Use) -> Hashable:
    """Not the value's identity, which a load can change, nor its path, which outlives a layer."""
    return use.node.layer.identity, use.name


def _exists(use: Use) -> bool:
    return use.name in use.node.layer.values()


def _trains(track: Track, state: Resolved) -> bool:
    return state.free and track.use.entry.learnable


def _digest(array: NDArray[Any]) -> bytes:
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
