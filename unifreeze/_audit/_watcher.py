"""Following every value of a model by its digests, from one change of policy to the next."""

import hashlib
import heapq
import math
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import gt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import SelectionError
from unifreeze._state import Record, Resolved, is_overridden, is_undone
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, Use
from unifreeze.backend import Value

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
            rows = np.isin(np.arange(array.shape[state.axis]), state.rows)
            fixed, free = (_digest(array.compress(part, state.axis)) for part in (~rows, rows))
        return cls(state, array.shape, fixed, free)

    def again(self, array: NDArray[Any]) -> "Mark":
        """The same parts of a later array. Rows that were appended belong to neither."""
        if array.ndim != len(self.shape):
            return Mark(self.state, array.shape, self.fixed and b"", self.free and b"")
        return Mark.of(array[tuple(map(slice, self.shape))] if self.shape else array, self.state)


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
    overridden: bool = False
    native: Any = None  # by which it is known again under another name
    usurped: bool = False  # other code has put another value at its path since the mark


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

    def before_commit(self, changes: Mapping[Entry, Record], arrived: bool) -> None:
        strangers = any(_key(entry.uses[0]) not in self._tracks for entry in changes)
        if strangers or any(_has_data(track.use.value) for track in self._lazy):
            self._scan(new={_key(use) for entry in changes for use in entry.uses if arrived})
        turns = [
            (track, use, state, entry.record.paused and not record.paused)
            for entry, record in changes.items()
            for use in entry.uses
            if (track := self._tracks.get(_key(use))) and track.mark and not track.gone
            if (state := entry.resolve(record)) != track.mark.state
            or use.value.shape != track.mark.shape
            or is_overridden(entry.record)
        ]
        if turns or strangers:
            self._ask_witnesses()
            for track, use, state, resumed in turns:
                track.use, track.resumed = use, resumed
                self._mark(track, self._settle(track), state)
            self._pick_witnesses()

    def finish(self) -> tuple[list[str], list[str], list[str]]:
        """The paths that moved, those that are stuck, and those that were overridden."""
        self._ask_witnesses()
        tracks = self._scan(marking=False)
        for track in tracks:
            record = track.use.entry.record
            track.overridden |= is_overridden(record) or is_undone(record)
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
        overridden = [track.path for track in tracks if track.overridden]
        return [*dict.fromkeys(moved)], [*dict.fromkeys(stuck)], [*dict.fromkeys(overridden)]

    def _scan(self, marking: bool = True, new: Collection[Hashable] = ()) -> list[Track]:
        """Starts to follow new values, and takes a last look at those that have left.

        Only those in `new` are free of what their path has held.
        """
        present: dict[Hashable, Track] = {}
        with suppress(SelectionError):  # the audited block itself was replaced
            scope = self._place.scope()
            keys = {_key(use) for use in scope.uses}
            left = [t for key, t in self._tracks.items() if key not in keys and not t.gone]
            by_path = {track.path: track for track in left}
            by_native: dict[Hashable, Track] = {id(track.native): track for track in left}
            for entry, use in scope.entries.items():
                path, value = scope.relative(use.path), use.value
                known = (self._tracks.get(_key(other)) for other in (use, *entry.uses))
                if not (track := next(filter(None, known), None)) and _key(use) not in new:
                    track = _taken_over(by_native.get(value.identity) or by_path.get(path), use)
                if track is None or self._tracks.pop(_key(track.use), None) is None:
                    track = Track(use, "")
                track.use, track.path, track.gone = use, path, False
                track.native = value.native if value.identity == id(value.native) else None
                present[_key(use)] = track
                if marking and track.mark is None and _has_data(value):
                    self._mark(track, value._contents(), entry.state)
        for track in self._tracks.values():
            if not track.gone and track.mark is not None:
                if _exists(track.use):
                    self._settle(track)
                else:
                    track.moved |= track.mark.fixed is not None and _was_dropped(track.use)
            track.gone = True
        self._tracks |= present
        self._lazy = [track for track in present.values() if track.mark is None]
        return list(present.values())

    def _mark(self, track: Track, array: NDArray[Any], state: Resolved) -> None:
        track.mark, track.since, track.usurped = Mark.of(array, state), self._spells, False
        self._any_trainable |= _trains(track, state)

    def _settle(self, track: Track) -> NDArray[Any]:
        """Judges what happened since the mark, and gives the value as it is now."""
        mark, array = track.mark, track.use.value._contents()
        assert mark is not None
        now = mark.again(array)
        record = track.use.entry.record
        lifted = not mark.state.free and track.use.entry.resolve(record).free and not track.usurped
        track.overridden |= is_overridden(record) and (lifted or now.free != mark.free)
        if lifted:  # by other code, through the engine's own flag, at a time that is unknown
            track.changed |= now.fixed != mark.fixed
            self._any_trainable |= track.use.entry.learnable
        else:
            track.moved |= now.fixed != mark.fixed and track.use.value.persistent
            track.changed |= now.free != mark.free
        track.due |= _trains(track, mark.state) and self._spells > track.since
        return array

    def _ask_witnesses(self) -> None:
        self._spells += any(
            _exists(use) and _digest(use.value._contents()) != seen for use, seen in self._witnesses
        )

    def _pick_witnesses(self) -> None:
        sizes = {
            track.use: math.prod(track.mark.shape)
            for track in self._tracks.values()
            if track.mark and not track.gone and _trains(track, track.mark.state)
        }
        picked = heapq.nsmallest(_WITNESSES, sizes, key=sizes.__getitem__)
        self._witnesses = [(use, _digest(use.value._contents())) for use in picked if _exists(use)]


def _key(use: Use) -> Hashable:
    """Not the value's identity, which a load can change, nor its path, which outlives a layer."""
    return use.node.layer.identity, use.name


def _taken_over(track: Track | None, use: Use) -> Track | None:
    """The track of a value that has left, if this one could hold all of that."""
    old, new = track and track.mark and track.mark.shape, use.value.shape
    if not isinstance(old, tuple) or new is None or len(old) != len(new) or any(map(gt, old, new)):
        return None
    assert track is not None
    track.usurped = not use.entry.known
    return track


def _was_dropped(use: Use) -> bool:
    """Whether a value that its layer no longer has is gone, rather than reparametrised."""
    return all(use.name not in names for names in use.node.layer.forebears().values())


def _has_data(value: Value) -> bool:
    """A lazy value has none yet, and one that is offloaded to disk has none here."""
    return value.shape is not None and not value.hollow


def _exists(use: Use) -> bool:
    return use.name in use.node.layer.values()


def _trains(track: Track, state: Resolved) -> bool:
    return state.free and track.use.entry.learnable


def _digest(array: NDArray[Any]) -> bytes:
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
