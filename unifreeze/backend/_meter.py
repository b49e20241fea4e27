"""Metering: what a step was seen to cost. Only benchmarks need it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unifreeze.backend._view import Value


@dataclass(frozen=True)
class Cost:
    """What the engine did in one step, observed and never derived from the policy."""

    work: int
    unit: str  # what `work` counts, such as "backward FLOPs"
    gradient_bytes: int
    compilations: int


class Meter(ABC):
    """Watches an engine at work."""

    @abstractmethod
    def observe(self, native: Any, step: Callable[[], Any]) -> Cost:
        """Run one step that trains this native model, and say what it cost."""

    @abstractmethod
    def wait(self, values: Sequence[Value]) -> None:
        """Return once every update of these values that was asked for is done."""
