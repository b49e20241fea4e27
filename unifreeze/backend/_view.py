"""The view: list, read and write a model's values, and apply a resolved state."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import EngineError
from unifreeze._state import Notes, Resolved, resolve

Nature = Literal["learnable", "statistic", "buffer"]

_transients: dict[
    int, dict[Hashable, Any]
] = {}  # by the id of a living layer, which may have no hash


@dataclass(frozen=True)
class Operation:
    """Where a value belongs when its model is a flat graph with no layer for each operator."""

    name: str
    kind: str | None
    slot: str  # such as "weight" or "bias"


class Value(ABC):
    """A live handle on one array of a layer. It reads the model on every access."""

    nature: Nature = "learnable"
    operation: Operation | None = None
    role: str | None = None  # where its layer's kind and its name would give a wrong one

    @property
    @abstractmethod
    def native(self) -> Any:
        """The engine's own object."""

    @property
    def identity(self) -> Hashable:
        """Equal for tied values, and for no others."""
        return id(self.native)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...] | None:
        """The shape of `read()`, or None while a lazy layer has none."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The name of the element type, such as "float32"."""

    @property
    def flag(self) -> bool | None:
        """Whether the engine lets the value change, or None if it keeps no such flag."""
        return None

    @property
    def persistent(self) -> bool:
        """Whether the engine's own checkpoints hold it."""
        return True

    @property
    def hollow(self) -> bool:
        """Whether it has a shape but no memory, as on torch's meta device."""
        return False

    @property
    def units(self) -> Mapping[str, int] | None:
        """The axes of `read()` that hold its layer's "out" and "in" units, where one axis does.

        With None, the core goes by the shapes, and refuses what they leave open.
        """
        return None

    def takes_rows(self, axis: int) -> bool:
        """Whether `apply`, `resize` and the steps can treat its rows along an axis apart."""
        return self.nature == "learnable" and axis == 0

    @abstractmethod
    def read(self) -> NDArray[Any]:
        """A copy of the value."""

    def contents(self) -> NDArray[Any]:
        """What an audit hashes: `read()`, or the bytes of a value that no one array holds."""
        return self.read()

    @abstractmethod
    def write(self, array: NDArray[np.generic]) -> None:
        """Copy in an array of the value's shape and dtype, keeping ties.

        A lazy value takes the array's shape.
        """

    @abstractmethod
    def apply(self, state: Resolved) -> None:
        """Put a state into effect. Called for each use of a tied value."""

    def resize(self, array: NDArray[np.generic]) -> None:
        """Like `write`, for an array with more rows. Called for each use of a tied value."""
        raise EngineError("This engine cannot add rows to a value. Replace the layer instead.")

    def widen(self) -> None:
        """Store a 16-bit value as float32 from now on. Only one of a layer that widens is asked."""
        raise NotImplementedError

    def stash(self) -> Callable[[], None]:
        """Remember a pending gradient. The result puts it back after a temporary freeze."""
        return lambda: None


class Layer(ABC):
    """A live handle on one node of a model's tree."""

    ordered = True  # children and values come in definition order
    sequential = False  # calling the layer calls its children one after another

    @property
    @abstractmethod
    def native(self) -> Any:
        """The engine's own object, as the user gave it."""

    @property
    def inner(self) -> Any:
        """`native` without the wrappers that paths leave out."""
        return self.native

    @property
    def identity(self) -> Hashable:
        """Equal for handles on the same layer, and for no others."""
        return id(self.inner)

    @property
    def layer_class(self) -> type:
        """What a selector that is a class is compared with."""
        return type(self.inner)

    @property
    def type_name(self) -> str:
        """What summaries and errors call the layer."""
        return self.layer_class.__name__

    @property
    def kind(self) -> str | None:
        """One of "linear", "conv", "norm", "embedding" and "attention", or None."""
        return None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs that its own code declares."""
        return ()

    @property
    def causal(self) -> bool:
        """Whether it is known to be a language model that predicts each next token."""
        return False

    @property
    def hooked(self) -> bool:
        """Whether other code sees or changes its calls, as a forward hook does."""
        return False

    @property
    @abstractmethod
    def notes(self) -> Notes:
        """What `keep` last stored, else `Notes()`."""

    @abstractmethod
    def keep(self, notes: Notes) -> None:
        """Store notes on the layer, so that copying or pickling the model takes them along."""

    @property
    def holder(self) -> object:
        """The engine's object whose lifetime is this layer's, and so that of `transient`."""
        return self.inner

    @property
    def transient(self) -> dict[Hashable, Any]:
        """A dict for what is known of the layer in this process. No copy or pickle takes it."""
        holder = self.holder
        if id(holder) not in _transients:
            _transients[id(holder)] = {}
            weakref.finalize(holder, _transients.pop, id(holder))
        return _transients[id(holder)]

    def noted_state(self, name: str, value: Value) -> Resolved:
        """The state of one of the layer's values by its notes, for a guard that has no Block."""
        record = self.notes.records.get(name)
        return Resolved(True) if record is None else resolve(record, value.shape)

    def undone_writes(self) -> Collection[str]:
        """The names of its frozen buffers that its own code was seen to write to, in vain."""
        return self.transient.get(("undone", self.identity), ())

    def note_undone_write(self, name: str) -> None:
        """Remember for `undone_writes` that a write to one of its frozen buffers was undone."""
        self.transient.setdefault(("undone", self.identity), set()).add(name)

    def needs_casts(self, model: Layer) -> bool:
        """Whether it runs in this model only through the casts that the library put around it."""
        return False

    def unwrap(self) -> None:
        """Take the notes and the guards off this one layer. The engine's flags stay."""
        self.keep(Notes())

    @abstractmethod
    def children(self) -> Mapping[str, Layer]:
        """The layers directly inside, by names that hold no dot."""

    def child(self, name: str) -> Layer | None:
        """One child. Override it where that is cheaper than listing them all."""
        return self.children().get(name)

    @abstractmethod
    def values(self) -> Mapping[str, Value]:
        """The layer's own values, by names that hold no dot."""

    def rest(self) -> Value | None:
        """As one value, what the engine's checkpoints hold of this layer beside its values."""
        return None

    def stacked_along(self, axis: int) -> bool | None:
        """Whether its own values hold several layers along an axis, as for `scan`.

        None if they do not tell.
        """
        return None

    def forebears(self) -> Mapping[str, Sequence[str]]:
        """For values that reparametrise one of this layer's, the names that it may have had.

        The keys are paths from this layer.
        """
        return {}

    def adapters(self) -> Mapping[str, tuple[int, float]]:
        """The rank and scale of other libraries' adapters here, by the path of the last factor."""
        return {}

    def replace(self, name: str, layer: Layer) -> None:
        """Swap a child for another layer, which takes this one's mode and device, not its type."""
        raise EngineError(f"{self.type_name} cannot take new layers. Change the model itself.")

    def set_native(self, native: Any) -> None:
        """Take a new version of an immutable model."""
        raise EngineError(
            f"{self.type_name} changes in place, so it needs no set_native(). Leave the call out."
        )

    def watch(self) -> Callable[[], bool]:
        """A quick test, run before each step, that other code has changed no flag or layer."""
        return lambda: False


# The core listens here for a layer that other code has just put in the place of an old one.
rebuild_listeners: list[Callable[[Layer, Layer], None]] = []


def rebuilt(old: Layer, new: Layer) -> None:
    """Tells the core that other code has put a new layer in the place of an old one."""
    for listener in rebuild_listeners:
        listener(old, new)
