"""One way to say what trains and what stays fixed, on PyTorch, JAX and MXNet."""

from unifreeze import bench, nn, optim, recipes
from unifreeze._audit import audit
from unifreeze._block import Block
from unifreeze._build import build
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
from unifreeze._load import load
from unifreeze._parameter import Parameter
from unifreeze._policy import Policy
from unifreeze._schedule import Schedule
from unifreeze._selectors import kind, role, select, through
from unifreeze._training._norms import grad_norms
from unifreeze._training._trainer import Trainer
from unifreeze._wrap import wrap

__all__ = [
    "Block",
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
    "engines",
    "grad_norms",
    "kind",
    "load",
    "nn",
    "optim",
    "recipes",
    "role",
    "select",
    "through",
    "wrap",
]
