"""`audit`: a check on any training code that frozen values stay and trainable ones move."""

import heapq
import logging
import math
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from operator import gt

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block, require_block
from unifreeze._digests import array_digest
from unifreeze._errors import FreezeViolation, PolicyError, SelectionError, listing
from unifreeze._state import Record, Resolved, is_overridden, is_switched_on, is_undone
from unifreeze._tree._commit import observing
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, Use
from unifreeze.backend import Value

logger = logging.getLogger("unifreeze")

_WITNESSES = 8  # how many small trainable values are hashed to tell whether training went on
_FINDINGS = {
    "moved": (
        "Changed while frozen: {}. Look for code that writes to them, such as a hand-written "
        "update, a load, a cast or a new layer in their place. Unfreeze what should change, and "
        "swap layers with block.replace."
    ),
    "stuck": (
        "Trainable, but never changed: {}. Check that the loss uses them and that the optimizer "
        "holds them. uf.optim.AdamW(...).build(block) follows changes of policy, but on JAX "
        "build it again after each."
    ),
    "overridden": (
        "Frozen and then released by other code, or released by a call and frozen by other "
        "code: {}. That code, such as PEFT's, set the engine's own flag. Call freeze or unfreeze "
        "on them after it has run. To release a value during an audit, use unfreeze."
    ),
}


@dataclass
class AuditReport:
    """What an audit found, filled in when it ends. Paths are relative to the audited block."""

    moved: list[str] = field(default_factory=list)
    """The values, rows and statistics that changed while they were frozen."""

    stuck: list[str] = field(default_factory=list)
    """The trainable values that never changed."""

    overridden: list[str] = field(default_factory=list)
    """The values whose explicit freeze or release other code has undone, and any other frozen
    values that it released during the audit."""


def audit(
    block: Block, *, fail_on: str | Iterable[str] = ("moved", "overridden")
) -> AbstractContextManager[AuditReport]:
    """Watch the training code in a `with`, and report `moved`, `stuck` and `overridden` values.

    Values are hashed on entry, on exit and when their state changes, so steps cost nothing extra.
    On exit it warns if something was trainable and nothing at all changed. An exception of the
    body passes through unchanged.

    Args:
        block: The model to watch.
        fail_on: The findings for which it raises `FreezeViolation` on exit.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> with uf.audit(net.freeze(), fail_on=()) as report:
        ...     net["head.bias"].assign(np.ones(2))
        >>> report.moved
        ['head.bias']
    """
    require_block(block, "audit", PolicyError)
    several = isinstance(fail_on, Iterable) and not isinstance(fail_on, str)
    names = list(fail_on) if several else [fail_on]
    if unknown := [name for name in names if name not in list(_FINDINGS)]:
        raise PolicyError(
            f'fail_on takes any of "moved", "stuck" and "overridden", not {unknown[0]!r}. '
            "To only report, pass fail_on=()."
        )
    return _audit(block, [name for name in _FINDINGS if name in names])


@contextmanager
def _audit(block: Block, fail_on: list[str]) -> Iterator[AuditReport]:
    watcher = Watcher(block._place)
    report = AuditReport()
    try:
        with observing(watcher.before_commit):
            yield report
    except Exception:
        with suppress(Exception):  # the failure may have left the model unreadable
            watcher.finish(report)
        raise
    watcher.finish(report)
    if watcher.unchecked:
        logger.warning(
            "The audit could not check %s, which had no data or did not exist when it began. "
            "Load its weights, run its lazy layers and change its layers before you audit a model.",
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


@dataclass(frozen=True)
class Mark:
    """A value at one moment: digests of the part that must stay and the part that may change."""

    state: Resolved
    shape: tuple[int, ...]
    fixed: bytes | None
    free: bytes | None

    @classmethod
    def of(cls, array: NDArray[np.generic], state: Resolved) -> "Mark":
        if state.rows is None:
            if state.free:
                return cls(state, array.shape, fixed=None, free=array_digest(array))
            return cls(state, array.shape, fixed=array_digest(array), free=None)
        rows = np.isin(np.arange(array.shape[state.axis]), state.rows)
        fixed = array_digest(array.compress(~rows, state.axis))
        free = array_digest(array.compress(rows, state.axis))
        return cls(state, array.shape, fixed, free)

    def again(self, array: NDArray[np.generic]) -> "Mark":
        """The same parts of a later array. Rows that were appended belong to neither."""
        if array.ndim != len(self.shape):  # each part gets a digest that matches nothing
            fixed = None if self.fixed is None else b""
            free = None if self.free is None else b""
            return Mark(self.state, array.shape, fixed, free)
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
    native: object = None  # by which it is known again under another name
    usurped: bool = False  # other code has put another value at its path since the mark


class Watcher:
    """Follows every value of a model by its digests, from one change of policy to the next.

    Of a quantised weight such as torchao's, the digest covers the integers and the scales.
    """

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
        """Judges the values whose state is about to change, and marks them for the new one."""
        any_unknown = any(entry.uses[0].key not in self._tracks for entry in changes)
        if any_unknown or any(_has_data(track.use.value) for track in self._lazy):
            new = {use.key for entry in changes for use in entry.uses} if arrived else set()
            self._scan(new=new)
        turns = [
            (use, record)
            for entry, record in changes.items()
            for use in entry.uses
            if self._needs_new_mark(use, record)
        ]
        if turns or any_unknown:
            self._ask_witnesses()
            for use, record in turns:
                track = self._tracks[use.key]
                track.use = use
                track.resumed = use.entry.record.paused and not record.paused
                self._mark(track, self._judge(track), use.entry.resolve(record))
            self._pick_witnesses()

    def _needs_new_mark(self, use: Use, record: Record) -> bool:
        track = self._tracks.get(use.key)
        if track is None or track.mark is None or track.gone:
            return False
        return (
            use.entry.resolve(record) != track.mark.state
            or use.value.shape != track.mark.shape
            or is_overridden(use.entry.record)
        )

    def finish(self, report: AuditReport) -> None:
        """Takes a last look at all values, and writes the findings into the report."""
        self._ask_witnesses()
        tracks = self._scan(marking=False)
        for track in tracks:
            record = track.use.entry.record
            track.overridden |= is_overridden(record) or is_undone(record)
            if track.mark is not None:
                self._judge(track)
                track.due |= _trains(track, track.use.entry.state) and not track.resumed
            elif track.use.value.shape is not None and not track.use.entry.state.free:
                self.unchecked.append(track.path)
        tracks += [track for track in self._tracks.values() if track.gone]
        self.idle = self._any_trainable and not any(t.changed or t.moved for t in tracks)
        # What a lazy layer did after it got its data is unknown.
        self.idle &= not any(t.mark is None and t.use.value.shape is not None for t in tracks)
        report.moved = _paths(track for track in tracks if track.moved)
        report.stuck = _paths(track for track in tracks if track.due and not track.changed)
        report.overridden = _paths(track for track in tracks if track.overridden)

    def _scan(self, marking: bool = True, new: Collection[Hashable] = ()) -> list[Track]:
        """Starts to follow new values, and takes a last look at those that have left.

        A value takes over the track of one that has left its path, unless its key is in `new`.
        """
        present: dict[Hashable, Track] = {}
        with suppress(SelectionError):  # the audited block itself was replaced
            scope = self._place.scope()
            keys = {use.key for use in scope.uses}
            left = [t for key, t in self._tracks.items() if key not in keys and not t.gone]
            by_path = {track.path: track for track in left}
            by_native: dict[Hashable, Track] = {id(track.native): track for track in left}
            for entry, use in scope.entries.items():
                path = scope.relative(use.path)
                value = use.value
                known = (self._tracks.get(other.key) for other in (use, *entry.uses))
                track = next(filter(None, known), None)
                if track is None and use.key not in new:
                    track = _taken_over(by_native.get(value.identity) or by_path.get(path), use)
                if track is None or self._tracks.pop(track.use.key, None) is None:
                    track = Track(use, path)
                track.use = use
                track.path = path
                track.gone = False
                track.native = value.native if value.identity == id(value.native) else None
                present[use.key] = track
                if marking and track.mark is None and _has_data(value):
                    self._mark(track, value.contents(), entry.state)
        for track in self._tracks.values():
            if not track.gone and track.mark is not None:
                if _exists(track.use):
                    self._judge(track)
                else:
                    track.moved |= track.mark.fixed is not None and _was_dropped(track.use)
            track.gone = True
        self._tracks |= present
        self._lazy = [track for track in present.values() if track.mark is None]
        return list(present.values())

    def _mark(self, track: Track, array: NDArray[np.generic], state: Resolved) -> None:
        track.mark = Mark.of(array, state)
        track.since = self._spells
        track.usurped = False
        self._any_trainable |= _trains(track, state)

    def _judge(self, track: Track) -> NDArray[np.generic]:
        """Judges what happened since the mark, and gives the value as it is now."""
        mark = track.mark
        array = track.use.value.contents()
        assert mark is not None
        now = mark.again(array)
        record = track.use.entry.record
        lifted = not mark.state.free and track.use.entry.resolve(record).free and not track.usurped
        track.overridden |= lifted and is_switched_on(record)
        track.overridden |= is_overridden(record) and now.free != mark.free
        if lifted:  # by other code, through the engine's own flag, at a time that is unknown
            track.changed |= now.fixed != mark.fixed
            self._any_trainable |= track.use.entry.learnable
        else:
            track.moved |= now.fixed != mark.fixed and track.use.value.persistent
            track.changed |= now.free != mark.free
        track.due |= _trains(track, mark.state) and self._spells > track.since
        return array

    def _ask_witnesses(self) -> None:
        """Counts a spell of training if any witness has changed."""
        present = ((use, seen) for use, seen in self._witnesses if _exists(use))
        if any(array_digest(use.value.contents()) != seen for use, seen in present):
            self._spells += 1

    def _pick_witnesses(self) -> None:
        sizes = {
            track.use: math.prod(track.mark.shape)
            for track in self._tracks.values()
            if track.mark and not track.gone and _trains(track, track.mark.state)
        }
        picked = heapq.nsmallest(_WITNESSES, sizes, key=sizes.__getitem__)
        self._witnesses = [
            (use, array_digest(use.value.contents())) for use in picked if _exists(use)
        ]


def _paths(tracks: Iterable[Track]) -> list[str]:
    return list(dict.fromkeys(track.path for track in tracks))


def _taken_over(track: Track | None, use: Use) -> Track | None:
    """The track of a value that has left, if this one could hold all of that."""
    shape = use.value.shape
    if track is None or track.mark is None or shape is None:
        return None
    if len(track.mark.shape) != len(shape) or any(map(gt, track.mark.shape, shape)):
        return None
    track.usurped = not use.entry.known
    return track


def _was_dropped(use: Use) -> bool:
    """Whether a value that its layer no longer has is gone, rather than reparametrised."""
    return all(use.name not in names for names in use.node.layer.forebears().values())


def _has_data(value: Value) -> bool:
    """Whether it can be read: it is not lazy, and not offloaded to disk."""
    return value.shape is not None and not value.hollow


def _exists(use: Use) -> bool:
    return use.name in use.node.layer.values()


def _trains(track: Track, state: Resolved) -> bool:
    return state.free and track.use.entry.learnable
