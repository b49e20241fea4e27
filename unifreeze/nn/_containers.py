"""Specs that connect other layers, with the wirings that say how."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

from unifreeze._errors import DataError, UnifreezeError, nearest
from unifreeze.backend import Children, LowRank, Ops, Wiring, main_output
from unifreeze.nn._spec import Spec, arguments_of, register
from unifreeze.nn._weight import Weight

_NEVER_MAIN = "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"


class Container(Spec):
    """Named parts and their wiring. A part is a spec, a Block or a native layer."""

    _weights: Mapping[str, Weight] = MappingProxyType({})

    def __init__(
        self, wiring: Wiring, parts: Mapping[str, Any], weights: Mapping[str, Weight] | None = None
    ) -> None:
        for name in (*parts, *(weights or ())):
            if not name or "." in name or name.startswith("_"):
                raise UnifreezeError(
                    f'A layer cannot be named "{name}". Use no dot and no leading underscore.'
                )
        self._wiring = wiring
        self._parts = {n: p._described() if isinstance(p, Spec) else p for n, p in parts.items()}
        first: dict[int, str] = {}
        for name, part in parts.items():
            if first.setdefault(id(part), name) != name and _holds_weights(self._parts[name]):
                raise UnifreezeError(
                    f'"{first[id(part)]}" and "{name}" are one Module, whose Weights would be tied '
                    "while its layers are not. Make a Module for each."
                )
        if weights:
            self._weights = dict(weights)

    def to_dict(self) -> dict[str, Any]:
        if self._wiring.custom:
            raise UnifreezeError(
                f"{self._wiring.label} is a Module, whose code JSON cannot hold. Build the model, "
                "call block.save(path), and open that with load_weights."
            )
        for name, part in self._parts.items():
            if not isinstance(part, Spec):
                raise UnifreezeError(
                    f'"{name}" is a live {type(part).__name__}, which JSON cannot hold. '
                    "Build the model and call block.save(path)."
                )
        # A list, because JSON tools may reorder the keys of an object.
        layers = [[name, part.to_dict()] for name, part in self._parts.items()]
        data = {"type": self._wiring.label, **_settings_of(self._wiring), "layers": layers}
        shapes = [[name, list(weight.shape)] for name, weight in self._weights.items()]
        return data | {"weights": shapes} if shapes else data

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Container)
            and self._wiring == other._wiring
            and self._compared() == other._compared()
            and list(self._parts.items()) == list(other._parts.items())
        )

    def _compared(self) -> dict[str, Any]:
        ours = not self._wiring.custom  # whose values come from a file
        return {name: weight.shape if ours else weight for name, weight in self._weights.items()}

    def __hash__(self) -> int:
        return hash((self._wiring, *self._parts))

    def __repr__(self) -> str:
        fields = {**_settings_of(self._wiring), **self._weights, **self._parts}
        return f"{self._wiring.label}({', '.join(f'{k}={v!r}' for k, v in fields.items())})"


def _holds_weights(part: Any) -> bool:
    if not isinstance(part, Container):
        return False
    learns = any(not weight.constant for weight in part._weights.values())
    return learns or any(map(_holds_weights, part._parts.values()))


def _settings_of(wiring: Any) -> dict[str, Any]:
    return arguments_of(wiring) if is_dataclass(wiring) else dict(wiring.settings)


def register_wirings(*wirings: type[Wiring]) -> None:
    def make(wiring: Any, /, layers: Any = (), **arguments: Any) -> Container:
        return Container(wiring(**arguments), dict(layers))

    for wiring in wirings:
        register(wiring.label, partial(make, wiring))


class Sequential(Container):
    """Layers run one after another, named by position or by keyword.

    A layer may be an existing Block, which is shared, not copied. Named inputs such as
    `attention_mask` go to every child that declares them.
    """

    def __init__(self, /, *layers: Any, **named: Any) -> None:
        if layers and named:
            raise UnifreezeError("Sequential takes its layers all by position or all by name.")
        super().__init__(Chain(), named or {str(i): layer for i, layer in enumerate(layers)})


class Residual(Container):
    """`x + layer(x)`."""

    def __init__(self, layer: Any) -> None:
        super().__init__(Skip(), {"layer": layer})


class Pool(Container):
    """One vector for each sequence: its "first" token, or the "mean" under `attention_mask`."""

    def __init__(self, mode: str = "mean") -> None:
        super().__init__(Pooling(mode), {})


@dataclass(frozen=True)
class Chain(Wiring):
    label = "Sequential"
    sequential = True

    def inputs(self, children: Children) -> tuple[str, ...]:
        """All of the first child's, and all but the main one of each other."""
        each = (children.inputs(name)[bool(at) :] for at, name in enumerate(children.names()))
        return tuple(dict.fromkeys(name for names in each for name in names)) or ("input",)

    def forward(self, ops: Ops, children: Children, /, *inputs: Any, **named: Any) -> Any:
        names = children.names()
        wanted = [children.inputs(name) if named or len(inputs) > 1 else () for name in names]
        if named and not (inputs and wanted and all(n in wanted[0][1:] for n in named)):
            inputs = _checked(self.inputs(children), inputs, named)
        if len(inputs) > 1:  # later children want a mask that came by position, too
            for place in range(1, min(len(inputs), len(wanted[0]))):
                named[wanted[0][place]] = inputs[place]
        for index, name in enumerate(names):
            if index:
                inputs = (main_output(inputs[0]),)
            given = {n: named[n] for n in wanted[index][len(inputs) :] if n in named}
            inputs = (children.call(name, *inputs, **given),)
        return inputs[0]


def _checked(
    declared: tuple[str, ...], inputs: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    unknown = [name for name in named if name not in declared]
    if not inputs and unknown and declared[0] not in named and _stands_for(unknown[0], declared[0]):
        inputs = (named.pop(unknown.pop(0)),)
    if unknown:
        raise DataError(
            f'No layer takes an input named "{unknown[0]}".{nearest(unknown[0], declared)} '
            "Rename it or leave it out."
        )
    return inputs


def _stands_for(given: str, declared: str) -> bool:
    """Engines name a plain layer's one input differently, so a name of no other meaning serves."""
    return declared not in ("input_ids", "pixel_values") and given not in _NEVER_MAIN


@dataclass(frozen=True)
class Skip(Wiring):
    label = "Residual"

    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input", *children.inputs("layer")[1:])

    def forward(self, ops: Ops, children: Children, /, input: Any, **named: Any) -> Any:
        return ops.add(input, main_output(children.call("layer", input, **named)))


@dataclass(frozen=True)
class Pooling(Wiring):
    mode: str
    label = "Pool"

    def __post_init__(self) -> None:
        if self.mode not in ("mean", "first"):
            raise UnifreezeError(f'Pool takes "mean" or "first", not {self.mode!r}.')

    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input", "attention_mask")

    def forward(
        self, ops: Ops, children: Children, /, input: Any, attention_mask: Any = None
    ) -> Any:
        if self.mode == "first":
            return ops.first_token(input)
        return ops.mean_token(input, attention_mask)


register_wirings(Chain, Skip, Pooling, LowRank)
