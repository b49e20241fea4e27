"""What all specs have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import CheckpointError, UnifreezeError, nearest

_MAX_DEPTH = 64
_MAKERS: dict[str, Callable[..., Spec]] = {}
REGISTRARS: list[Callable[[], object]] = []  # call `register` for the specs of higher floors


class Spec:
    """An engine-free description of a layer. `uf.build` makes the real one."""

    def to_dict(self) -> dict[str, Any]:
        """The spec as JSON data. It holds no values, not even pretrained ones."""
        raise NotImplementedError

    def __call__(self, *inputs: object, **named: object) -> Any:
        """Within a `Module`'s `forward`, an attribute that is a spec stands for its layer."""
        raise UnifreezeError(
            f"This {type(self).__name__} is a spec, which computes nothing. Make it an attribute "
            "of the Module that calls it, or call uf.build(spec, engine=...) on it."
        )

    def _described(self) -> Spec:
        """The leaf or the container that is built from it."""
        return self

    @staticmethod
    def from_dict(data: Mapping[str, object]) -> Spec:
        """The spec that `to_dict` described."""
        for registrar in REGISTRARS:
            registrar()
        return _read(data, 0)


def register(name: str, make: Callable[..., Spec]) -> None:
    """Lets a file name one of the library's own specs. It can name no other, so it runs no code."""
    _MAKERS[name] = make


def _read(data: object, depth: int) -> Spec:
    if depth > _MAX_DEPTH:
        raise CheckpointError(f"The spec nests deeper than the limit of {_MAX_DEPTH} levels.")
    if not isinstance(data, Mapping) or not isinstance(data.get("type"), str):
        raise CheckpointError('A spec must be an object with a "type", as spec.to_dict() writes.')
    name = data["type"]
    if name not in _MAKERS:
        raise CheckpointError(
            f'The spec holds an unknown layer "{name}".{nearest(name, _MAKERS)} '
            "If a newer unifreeze wrote it, upgrade."
        )
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items() if k != "type"}
    try:
        if "layers" in arguments:
            arguments["layers"] = {key: _read(part, depth + 1) for key, part in arguments["layers"]}
        return _MAKERS[name](**arguments)
    except CheckpointError:
        raise
    except (TypeError, ValueError, AttributeError, UnifreezeError) as error:
        raise CheckpointError(f"The spec holds an invalid {name}: {error}") from None


@dataclass(frozen=True)
class Slot:
    """One value of a leaf: its shape, and how PyTorch would initialise it."""

    shape: tuple[int, ...]
    start: Literal["uniform", "normal", "constant"] = "constant"
    scale: float = 0.0
    dtype: str = "float32"
    zero_row: int | None = None
    given: NDArray[np.generic] | None = dataclasses.field(default=None, compare=False)

    def draw(self, rng: np.random.Generator) -> NDArray[np.generic]:
        if self.given is not None:
            return self.given.copy()
        if self.start == "constant":
            return np.full(self.shape, self.scale, self.dtype)
        if self.start == "uniform":
            return rng.uniform(-self.scale, self.scale, self.shape).astype(self.dtype)
        array = rng.standard_normal(self.shape, dtype=np.float32)
        array *= self.scale or 1
        if self.zero_row is not None:
            array[self.zero_row] = 0
        return array


@dataclass(frozen=True)
class Leaf(Spec):
    """A spec without children."""

    _kind: ClassVar[str | None] = None  # where an engine's own class would not tell

    def to_dict(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **arguments_of(self)}

    def _slots(self) -> dict[str, Slot]:
        """Its values, in PyTorch's order."""
        return {}

    def _pretrained(self) -> dict[str, NDArray[np.generic]]:
        return {}

    def _resized(self, shapes: Mapping[str, tuple[int, ...]]) -> Leaf:
        """The spec for values that may have grown rows."""
        return self

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            value = getattr(self, name)
            raise UnifreezeError(f"{type(self).__name__}: {name} must be {wanted}, not {value!r}.")

    def _whole(self, *names: str, least: int = 1) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(_is_whole(value, least), name, f"a whole number, {least} or more")
            object.__setattr__(self, name, int(value))

    def _sizes(self, name: str, count: int | None = 2, least: int = 1) -> None:
        """Checks an argument that is one size or `count` of them, and stores it as a tuple."""
        value = getattr(self, name)
        sizes = tuple(value) if isinstance(value, tuple | list) else (value,) * (count or 1)
        fits = len(sizes) == (count or max(len(sizes), 1))
        several = {1: "", 2: ", or a pair of them", None: ", or a tuple of them"}[count]
        wanted = f"a whole number, {least} or more{several}"
        self._require(fits and all(_is_whole(size, least) for size in sizes), name, wanted)
        object.__setattr__(self, name, tuple(int(size) for size in sizes))

    def _fraction(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            number = isinstance(value, int | float | np.floating)
            self._require(number and 0 <= value <= 1, name, "a number from 0 to 1")
            object.__setattr__(self, name, float(value))


def arguments_of(instance: Any) -> dict[str, object]:
    """A dataclass's arguments as JSON data."""
    given = {f.name: getattr(instance, f.name) for f in dataclasses.fields(instance) if f.init}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}


def _is_whole(value: object, least: int) -> bool:
    return (
        isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= least
    )
