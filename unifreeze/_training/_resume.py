"""`Trainer.save` and `restore`: one checkpoint that also holds the optimizer and the position."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._formats._stored import CorruptFile, UnsupportedFile
from unifreeze._checkpoint._key_matching import match_keys
from unifreeze._checkpoint._loading import restore_state, write_values
from unifreeze._checkpoint._manifest import (
    TRAINING_PREFIX,
    read_axis,
    read_rows,
    require_version,
    typed,
)
from unifreeze._checkpoint._saving import Snapshot, take_snapshot, write_snapshot
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._errors import CheckpointError
from unifreeze._state import Baseline
from unifreeze._training._interrupts import uninterrupted
from unifreeze._training._optimizer_state import Saved
from unifreeze._training._position import Mean, Position
from unifreeze._training._stopping import Best, Copy
from unifreeze._training._train_state import TrainState
from unifreeze._tree._scan import Entry

FILE = "trainer.safetensors"  # one file, so that one rename replaces all of it
_VERSION = 4
_BEST = "best"  # in the place of a unit's number


def save_trainer(train_state: TrainState, folder: str | os.PathLike[str], delta: bool) -> None:
    write_snapshot(snapshot_trainer(train_state, delta=delta), Path(folder) / FILE)


def snapshot_trainer(
    train_state: TrainState, extra: Mapping[str, object] | None = None, delta: bool = False
) -> Snapshot:
    """Reads all that a checkpoint of the run holds, and writes nothing."""
    snapshot = take_snapshot(train_state.place, delta=delta)
    arrays = snapshot.arrays
    units: list[dict[str, object]] = []
    for saved in train_state.optimizer_state.export():
        # A layer that was replaced since the last step has left its state behind.
        if not saved.path or saved.path in snapshot.manifest.records:
            arrays |= {_key(len(units), name): array for name, array in saved.state.items()}
            where = {"path": saved.path, "rows": saved.rows, "axis": saved.axis}
            units.append(where | {"state": list(saved.state)})
    section = {
        "version": _VERSION,
        "optimizer": _optimizer_name(train_state),
        "seed": int(train_state.seed),
        **asdict(train_state.position),
        "stopping": train_state.stop_requested,
        "unlogged": train_state.unlogged,
        "history": train_state.history,
        "best": _write_best(train_state.best, arrays) if train_state.best else None,
        "cohorts": units,
        "kernels": dict(train_state.setup.kernels.chosen),
    }
    manifest = replace(
        snapshot.manifest, extra={**snapshot.manifest.extra, **(extra or {}), "trainer": section}
    )
    return replace(snapshot, manifest=manifest)


def restore_trainer(train_state: TrainState, folder: str | os.PathLike[str]) -> None:
    path = Path(folder).expanduser()
    path = path if path.is_file() else path / FILE
    if not path.is_file():
        raise CheckpointError(f'"{folder}" holds no {FILE}. Name a folder that Trainer.save wrote.')
    weights = Weights(path)
    scope = train_state.place.scope(stored=True)
    manifest = weights.manifest
    with faults_of(path):
        if manifest is None or "trainer" not in manifest.extra:
            raise UnsupportedFile("holds weights but no run", "Open it with block.load_weights.")
        section = manifest.extra["trainer"]
        require_version(section, _VERSION, "trainer")
        ours = _optimizer_name(train_state)
        if section["optimizer"] != ours:
            raise UnsupportedFile(
                f"holds the state of {section['optimizer']!s:.40}, and this trainer has {ours}",
                "Make the trainer with that optimizer, or take only the values: load_weights.",
            )
        seed = typed(section["seed"], int)
        position = _read_position(section)
        if min(seed, position.step, position.epoch, position.batch, position.staged + 1) < 0:
            raise CorruptFile("has metadata with a negative position")
        units = [_read_unit(weights, *each) for each in enumerate(section["cohorts"])]
        # Versions 1 and 2 have none of these.
        history = [_read_row(epoch) for epoch in section.get("history", ())]
        if position.closing and not history:
            raise CorruptFile("has metadata that lacks the last epoch's metrics")
        stopping = typed(section.get("stopping", False), bool)
        unlogged = [_read_row(row, "step") for row in section.get("unlogged", ())]
        best = _read_best(section["best"], weights) if section.get("best") else None
        chosen = typed(section.get("kernels", {}), dict)  # version 1 has none
        kernels = {task: typed(name, str) for task, name in chosen.items()}
    keys = match_keys(scope, weights)
    keys.require_whole(weights, scope)
    paths = {name: scope.relative(scope.entries[entry].path) for entry, name in keys.names.items()}
    units = [replace(saved, path=paths[saved.path]) if saved.path else saved for saved in units]
    with uninterrupted():
        restore_state(scope, manifest, write_values(weights, keys, _same_base), keys.renamed)
        train_state.optimizer_state.adopt(units, train_state.place.scope())
        train_state.work = None
        train_state.replay.note_restore()
        train_state.seed = seed
        train_state.setup.kernels.chosen = kernels
        train_state.position = position
        train_state.history = history
        train_state.best = best
        train_state.unlogged = unlogged
        train_state.stop_requested = stopping


def _read_position(section: Mapping[str, Any]) -> Position:
    """The saved position. What an earlier version lacks is as at the start of an epoch."""
    fields = asdict(Position()) | dict(section)
    return Position(
        step=typed(section["step"], int),
        epoch=typed(section["epoch"], int),
        staged=typed(section["staged"], int),
        pending=typed(fields["pending"], int),
        weight=typed(fields["weight"], float),
        update_loss=_read_mean(fields["update_loss"]),
        update_parts={name: _read_mean(mean) for name, mean in fields["update_parts"].items()},
        data=typed(fields["data"], str),
        batch=typed(section["batch"], int),
        marks=[typed(mark, str) for mark in fields["marks"]],
        trained=typed(fields["trained"], bool),
        epoch_loss=_read_mean(fields["epoch_loss"]),
        epoch_parts={name: _read_mean(mean) for name, mean in fields["epoch_parts"].items()},
        closing=typed(fields["closing"], bool),
        uncalled=[typed(name, str) for name in fields["uncalled"]],
    )


def _read_mean(fields: Mapping[str, object]) -> Mean:
    total, weight = (typed(fields[name], float) for name in ("total", "weight"))
    return Mean(total, weight, typed(fields["count"], int))


def _same_base(entry: Entry, name: str, old: NDArray[np.generic] | None, new: object) -> Baseline:
    """Keeps a value's baseline, so that a later delta is over what the model was made from."""
    if old is None or entry.record.baseline is None:
        return Baseline()
    return entry.record.baseline


def _read_unit(weights: Weights, index: int, fields: Mapping[str, Any]) -> Saved:
    path = typed(fields["path"], str)
    rows = None if fields["rows"] is None else read_rows(fields["rows"])
    assert weights.manifest is not None
    if path and path not in weights.manifest.records:
        raise CorruptFile(f'holds optimizer state for "{path}", but not that value')
    state = {name: weights.read(_key(index, name)) for name in fields["state"]}
    return Saved(path, rows, state, read_axis(fields))


def _read_row(figures: Mapping[str, object], *counts: str) -> dict[str, float]:
    whole = {name: typed(figures[name], int) for name in (*counts, "epoch")}
    return whole | {name: typed(x, float) for name, x in figures.items() if name not in whole}


def _write_best(best: Best, arrays: dict[str, NDArray[np.generic]]) -> dict[str, object]:
    """Adds the best epoch's copies to `arrays`, and gives the rest as JSON data."""
    arrays |= {_key(_BEST, path): copy.array for path, copy in best.copies.items()}
    copies = {path: {"rows": copy.rows, "axis": copy.axis} for path, copy in best.copies.items()}
    return vars(best) | {"copies": copies}


def _read_best(fields: Mapping[str, Any], weights: Weights) -> Best:
    copies = {}
    for path, where in fields["copies"].items():
        rows = None if where["rows"] is None else read_rows(where["rows"])
        copies[path] = Copy(weights.read(_key(_BEST, path)), rows, read_axis(where))
    epoch, waited = (typed(fields[name], int) for name in ("epoch", "waited"))
    return Best(typed(fields["watched"], str), typed(fields["score"], float), epoch, waited, copies)


def _key(index: int | str, name: str) -> str:
    return f"{TRAINING_PREFIX}{index}/{name}"


def _optimizer_name(train_state: TrainState) -> str:
    if train_state.optimizer is None:
        return f"a native {train_state.place.backend.name} optimizer"
    return train_state.optimizer._default.algorithm
