"""A file of weights as layers and values. Only its header is read, and no engine is needed.

A published native model is outlined by transformers, where that is installed.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._architectures import check_fit, model_in
from unifreeze._checkpoint._native import Request, outline_in
from unifreeze._checkpoint._sources import Files
from unifreeze._checkpoint._weights import Weights
from unifreeze._errors import CheckpointError, EngineError
from unifreeze._models._architecture import Architecture
from unifreeze._state import Record, mark_loaded
from unifreeze._tree._commit import commit
from unifreeze._tree._place import Place
from unifreeze._tree._scan import join
from unifreeze.backend import PROTOCOL_VERSION, Backend, Layer, Nature, Notes, Resolved, Value
from unifreeze.nn._containers import Container
from unifreeze.nn._spec import Leaf, Spec

_DEEPEST = 100
_KINDS = {"Linear": "linear", "Conv": "conv", "Norm": "norm", "Embedding": "embedding"}
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var", "num_batches_tracked")
_TABLE = re.compile(r"emb|\bw[tp]e\b", re.IGNORECASE)
_PUBLISHED = Record(initial=True, loaded=True)
_GUESSED = (
    "This file does not describe its layers, so roles are guessed from names and shapes, and "
    "floating-point buffers count as parameters. uf.wrap(model).summary() is exact."
)


class _NoEngine(Backend):
    name = "no engine"
    protocol = PROTOCOL_VERSION

    def view(self, native: object, forward: object = None) -> Layer | None:
        return None


class _Listed(Value):
    """A value that the header lists. It has no data."""

    shape: tuple[int, ...] = ()
    dtype = ""

    def __init__(self, shape: tuple[int, ...], dtype: str, path: str) -> None:
        self.shape = shape
        self.dtype = dtype
        self.path = path
        nature: Nature = "learnable" if "float" in dtype or "complex" in dtype else "buffer"
        self.nature = "statistic" if path.endswith(_STATISTICS) else nature

    @property
    def native(self) -> object:
        return self

    def read(self) -> NoReturn:
        raise EngineError("This view of a file has no data. Open the file with uf.load.")

    def write(self, array: NDArray[np.generic]) -> None:
        self.read()

    def apply(self, state: Resolved) -> None:
        """The record on the layer is all the state there is."""


class _Level(Layer):
    """A layer that stands for one level of the file's dotted names."""

    type_name = ""
    notes = Notes()

    def __init__(self, ordered: bool = True) -> None:
        self.ordered = ordered
        self.below: dict[str, _Level] = {}
        self.listed: dict[str, _Listed] = {}

    @property
    def native(self) -> object:
        return self

    def keep(self, notes: Notes) -> None:
        self.notes = notes

    def children(self) -> Mapping[str, Layer]:
        return self.below

    def values(self) -> Mapping[str, Value]:
        return self.listed

    def at(self, names: list[str]) -> _Level:
        level = self
        for name in names:
            level = level.below.setdefault(name, _Level(self.ordered))
        return level


def open_header(source: str, files: Files) -> tuple[Place, list[str]]:
    """The file's model in the state that it records, or as loaded, and what to say about it."""
    weights = Weights(files.weights)
    manifest = weights.manifest
    spec = None
    described = {name: (stored.shape, stored.dtype.name) for name, stored in weights.arrays.items()}
    if manifest is not None:
        described |= {path: (kept.shape, kept.dtype) for path, kept in manifest.kept.items()}
    try:
        model = model_in(Request(source), files, weights)
        if isinstance(model, Architecture):
            check_fit(source, model, {name: shape for name, (shape, _) in described.items()})
            spec = model.spec
        elif manifest is None:
            return _as_loaded(outline_in(model, files.config(), weights)), []
    except (CheckpointError, EngineError):
        if manifest is not None and manifest.spec is not None:
            raise

    root = _Level(ordered=manifest is not None or spec is not None)
    records = manifest.records if manifest else {}
    ties = manifest.ties if manifest else {}
    if spec is not None:
        assert isinstance(model, Architecture)
        described = _lay_out(root, spec, "")
        ties = model.ties
    values = {path: _Listed(*described[path], path) for path in described if path not in ties}
    kept: dict[_Level, dict[str, Record]] = {}
    for path in described if spec else [*(records or described), *ties]:
        *names, name = path.split(".")
        if len(names) > _DEEPEST:
            raise CheckpointError(f'"{source}" nests over {_DEEPEST} levels deep. Check the file.')
        level = root.at(names)
        home = ties.get(path, path)
        level.listed[name] = values[home]
        kept.setdefault(level, {})[name] = records.get(home, _PUBLISHED)
    for level, own in kept.items():
        level.keep(Notes(own, kind=level.notes.kind if spec else _guess(level)))
    root.type_name = root.type_name or "model"
    return Place(_NoEngine(), root, "", root), [] if spec else [_GUESSED]


def _as_loaded(outline: Place) -> Place:
    commit({entry: mark_loaded(entry.record) for entry in outline.scope().entries})
    return outline


def _lay_out(level: _Level, spec: Spec, path: str) -> dict[str, tuple[tuple[int, ...], str]]:
    """Makes the levels of a spec, and gives the shape and type of each of its values."""
    spec = spec._described()
    if isinstance(spec, Leaf):
        level.type_name = type(spec).__name__
        level.keep(Notes(kind=next((k for n, k in _KINDS.items() if n in level.type_name), None)))
        return {join(path, name): (slot.shape, slot.dtype) for name, slot in spec._slots().items()}
    assert isinstance(spec, Container)
    level.type_name = spec._wiring.label
    level.keep(Notes(kind=spec._wiring.kind))
    described: dict[str, tuple[tuple[int, ...], str]] = {}
    for name, part in spec._parts.items():
        described |= _lay_out(level.at([name]), part, join(path, name))
    return described


def _guess(level: _Level) -> str | None:
    """A layer's kind, from the names and shapes of its values. Marks a norm's statistics."""
    values = level.listed
    weight = next((values[name] for name in ("weight", "kernel") if name in values), None)
    if values.keys() & {"scale", "gamma"} or (weight and len(weight.shape) == 1):
        for name in values.keys() & {"mean", "var"}:
            values[name].nature = "statistic"
        return "norm"
    if weight is None:
        return "embedding" if "embedding" in values else None
    if len(weight.shape) > 2:
        return "conv"
    return "embedding" if len(values) == 1 and _TABLE.search(weight.path) else "linear"
