"""A unifreeze backend for a toy NumPy engine, in which a frozen array is a read-only one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze.backend import Backend, Layer, Notes, Resolved, Value


class Module:
    """The whole engine: named arrays and modules, in the order given."""

    def __init__(self, kind: str | None = None, /, **parts: Any) -> None:
        self.kind = kind
        self.parts = parts
        self.notes = Notes()

    def __getstate__(self) -> dict[str, Any]:
        # NumPy makes every copy writeable, so the flags travel beside the arrays.
        arrays = {name: a for name, a in self.parts.items() if isinstance(a, np.ndarray)}
        return vars(self) | {"flags": {name: a.flags.writeable for name, a in arrays.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, writeable in state.pop("flags").items():
            state["parts"][name].flags.writeable = writeable
        vars(self).update(state)


class ArrayValue(Value):
    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name
        if name.startswith("running_"):
            self.nature = "statistic"
        elif self.native.dtype.kind != "f":
            self.nature = "buffer"

    @property
    def native(self) -> Any:
        return self._module.parts[self._name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.native.shape

    @property
    def dtype(self) -> str:
        return self.native.dtype.name

    @property
    def flag(self) -> bool:
        return self.native.flags.writeable

    def read(self) -> NDArray[Any]:
        return self.native.copy()

    def write(self, array: NDArray[Any]) -> None:
        flags = self.native.flags
        writeable, flags.writeable = flags.writeable, True
        self.native[...] = array
        flags.writeable = writeable

    def apply(self, state: Resolved) -> None:
        self.native.flags.writeable = state.free


class ModuleLayer(Layer):
    def __init__(self, module: Module) -> None:
        self._module = module

    @property
    def native(self) -> Module:
        return self._module

    @property
    def kind(self) -> str | None:
        return self._module.kind

    @property
    def notes(self) -> Notes:
        return self._module.notes

    def keep(self, notes: Notes) -> None:
        self._module.notes = notes

    def children(self) -> Mapping[str, Layer]:
        parts = self._module.parts.items()
        return {name: ModuleLayer(part) for name, part in parts if isinstance(part, Module)}

    def values(self) -> Mapping[str, Value]:
        names = (name for name, part in self._module.parts.items() if not isinstance(part, Module))
        return {name: ArrayValue(self._module, name) for name in names}

    def replace(self, name: str, layer: Layer) -> None:
        self._module.parts[name] = layer.native


class NumpyBackend(Backend):
    name = "numpy"
    protocol = 1
    version = np.__version__

    def view(self, native: Any, forward: Any = None) -> Layer | None:
        return ModuleLayer(native) if isinstance(native, Module) else None


backend = NumpyBackend()
