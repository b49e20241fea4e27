"""Which optimizer state lives on, starts fresh or is given up when the policy changes."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unifreeze._tree._scan import Entry, Scope, Use
from unifreeze.backend import Item, Layer, Options, Stepper, Unit, Work

State = dict[str, NDArray[np.generic]]


@dataclass(frozen=True)
class UnitRows:
    """A value, or rows of one, that began to train together and so share a step count."""

    key: str
    rows: tuple[int, ...] | None
    active: bool = True
    axis: int = 0


@dataclass(frozen=True)
class _Tracked:
    use: Use  # also keeps the layer alive, so that no other takes its identity
    path: str
    shape: tuple[int, ...] | None
    parts: list[UnitRows]


@dataclass(frozen=True)
class Saved:
    """One unit's optimizer state, by the path of its value. The path "" holds shared state."""

    path: str
    rows: tuple[int, ...] | None
    state: State
    axis: int = 0


class OptimizerState:
    """Divides what trains into units. The stepper keeps each unit's state by its key."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._tracked: dict[Hashable, _Tracked] = {}
        self._keys = map(str, itertools.count())
        self._pending: dict[str, State] = {}  # states to hand over once the stepper has the units

    def follow(self, layer: Layer, scope: Scope, options: Mapping[Entry, Options]) -> Work:
        """Configure the stepper for the present policy."""
        items = scope.items()
        groups: dict[Options, int] = {}
        tracked: dict[Hashable, _Tracked] = {}
        units: list[Unit] = []
        for (entry, use), item in zip(scope.entries.items(), items, strict=True):
            if not entry.learnable or not (item.trainable or item.paused):
                continue
            parts = self._regroup(self._tracked.get(use.key), item)
            tracked[use.key] = _Tracked(use, item.path, item.value.shape, parts)
            for part in parts:
                if part.active:
                    group = groups.setdefault(options[entry], len(groups)) if options else 0
                    units.append(Unit(part.key, item, part.rows, group, part.axis))
        paused = (p.key for value in tracked.values() for p in value.parts if not p.active)
        work = Work(layer, items, units, list(groups), frozenset(paused))
        self._stepper.configure(work)
        self._tracked = tracked
        for key in ["", *work.paused, *(unit.key for unit in units)]:
            if state := self._pending.get(key):
                self._stepper.write_state(key, state)
        self._pending = {}
        return work

    def export(self) -> list[Saved]:
        """All optimizer state, for a checkpoint."""
        held = [(v.path, part) for v in self._tracked.values() for part in v.parts]
        held.append(("", UnitRows("", None)))
        saved = (Saved(path, p.rows, self._read(p.key), p.axis) for path, p in held)
        return [entry for entry in saved if entry.state or entry.path]

    def adopt(self, saved: Sequence[Saved], scope: Scope) -> None:
        """Take what `export` gave in place of all present state. It reaches the next step."""
        uses = {scope.relative(use.path): use for use in scope.uses}
        # Shared state covers every unit, and would seem to restart if their keys were new.
        shared = self._tracked.values() if any(not entry.path for entry in saved) else ()
        known = {(value.path, p.rows): p.key for value in shared for p in value.parts}
        self._tracked = {}
        self._pending = {}
        for entry in saved:
            if not entry.path:
                self._pending[""] = entry.state
                continue
            key = known.get((entry.path, entry.rows)) or next(self._keys)
            self._pending[key] = entry.state
            use = uses[entry.path]
            fresh = _Tracked(use, entry.path, use.value.shape, [])
            part = UnitRows(key, entry.rows, axis=entry.axis)
            self._tracked.setdefault(use.key, fresh).parts.append(part)

    def _read(self, key: str) -> State:
        return self._pending[key] if key in self._pending else self._stepper.read_state(key)

    def _regroup(self, value: _Tracked | None, item: Item) -> list[UnitRows]:
        """A value's units under a new policy. Rows that go on training keep their state."""
        shape = item.value.shape or ()
        rows = item.state.rows
        fresh = [UnitRows(next(self._keys), rows, True, item.state.axis)] if item.trainable else []
        if value is None or not value.parts:
            return fresh
        old_shape = shape if value.shape is None else value.shape  # a lazy layer has run since
        if len(old_shape) != len(shape):
            return fresh
        axes = {axis for axis, size in enumerate(shape) if size != old_shape[axis]}
        axes |= {part.axis for part in (*value.parts, *fresh) if part.rows}
        if not axes:
            return [UnitRows(value.parts[0].key, None, item.trainable)]
        if len(axes) > 1:  # no rows are common to both, so none has a step count to keep
            return fresh
        (axis,) = axes
        count = shape[axis]

        def unit(key: str, subset: tuple[int, ...], active: bool) -> UnitRows:
            whole = len(subset) == count
            return UnitRows(key, None if whole else subset, active, 0 if whole else axis)

        wanted = set(rows or range(count)) if item.trainable else set()
        parts = []
        for part in value.parts:
            held = part.rows or tuple(range(old_shape[axis]))
            staying = tuple(row for row in held if row in wanted)
            resting = tuple(r for r in held if item.paused and r not in wanted and r < count)
            for subset, active in ((staying, True), (resting, False)):
                if subset:
                    key = part.key if subset == held else self._split(part.key, held, subset, axis)
                    parts.append(unit(key, subset, active))
            wanted.difference_update(held)
        if wanted:
            parts.append(unit(fresh[0].key, tuple(sorted(wanted)), active=True))
        return parts

    def _split(self, key: str, held: tuple[int, ...], subset: tuple[int, ...], axis: int) -> str:
        """A new key that takes over the state of some of a unit's rows."""
        positions = np.searchsorted(held, subset)
        new_key = next(self._keys)
        self._pending[new_key] = {
            name: array.take(positions, axis) if array.shape[axis:][:1] == (len(held),) else array
            for name, array in self._read(key).items()
        }
        return new_key
