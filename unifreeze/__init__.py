"""One way to say what trains and what stays fixed, on PyTorch, JAX and MXNet."""

import importlib as _importlib
import typing as _typing

from unifreeze import nn, ops
from unifreeze._cache._store import Cache
from unifreeze._engines import engines
from unifreeze._errors import (
    CheckpointError,
    DataError,
    EngineError,
    FreezeViolation,
    NothingToTrainError,
    PolicyError,
    SelectionError,
    UnifreezeError,
)
from unifreeze._pickles import alias_for_pickles as _alias_for_pickles
from unifreeze._policy._policy import Policy
from unifreeze._policy._schedule import Schedule
from unifreeze._policy._selectors import kind, last_blocks, role, select, through
from unifreeze.nn import _spec

# A stored spec may name a family's modules, which register themselves when they are imported.
_spec.REGISTRARS.append(lambda: _importlib.import_module(f"{__name__}._models._registry"))

# The module of each name that is imported on first use, so that a program pays only for its own.
_ON_FIRST_USE = {
    "Block": "_block",
    "Parameter": "_parameter",
    "Trainer": "_training._trainer",
    "audit": "_audit",
    "bench": "bench",
    "build": "_create",
    "data": "data",
    "fast": "_prefix._fast",
    "grad_norms": "_training._norms",
    "load": "_create",
    "losses": "losses",
    "optim": "optim",
    "recipes": "recipes",
    "search": "_search",
    "unwrap": "_create",
    "wrap": "_create",
}

if _typing.TYPE_CHECKING:
    from unifreeze import bench, data, losses, optim, recipes
    from unifreeze._audit import audit
    from unifreeze._block import Block
    from unifreeze._create import build, load, unwrap, wrap
    from unifreeze._parameter import Parameter
    from unifreeze._prefix._fast import fast
    from unifreeze._search import search
    from unifreeze._training._norms import grad_norms
    from unifreeze._training._trainer import Trainer
else:

    def __getattr__(name: str) -> object:
        home = _ON_FIRST_USE.get(name)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"{__name__}.{home}")
        return globals().setdefault(name, module if home == name else getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})


# Where releases had the modules that their pickles name, and where they are now.
_MOVED = {
    "_policy": "_policy._policy",
    "_selectors": "_policy._selectors",
    "_schedule": "_policy._schedule",
    "_place": "_tree._place",
    "hosted": "_training._external",
}
_alias_for_pickles(__name__, _MOVED, HostedRun="ExternalRun")

__all__ = [
    "Block",
    "Cache",
    "CheckpointError",
    "DataError",
    "EngineError",
    "FreezeViolation",
    "NothingToTrainError",
    "Parameter",
    "Policy",
    "PolicyError",
    "Schedule",
    "SelectionError",
    "Trainer",
    "UnifreezeError",
    "audit",
    "bench",
    "build",
    "data",
    "engines",
    "fast",
    "grad_norms",
    "kind",
    "last_blocks",
    "load",
    "losses",
    "nn",
    "ops",
    "optim",
    "recipes",
    "role",
    "search",
    "select",
    "through",
    "unwrap",
    "wrap",
]
