"""Specs that connect other layers, with the wirings that say how."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

from unifreeze import ops as uf_ops
from unifreeze._errors import DataError, UnifreezeError, nearest
from unifreeze.backend import Children, LowRank, Ops, Wiring, main_output
from unifreeze.nn._spec import Spec, arguments_of, register
from unifreeze.nn._weight import Weight
from unifreeze.ops._reductions import masked_mean

_NEVER_MAIN = "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"


class Container(Spec):
    """Named parts and their wiring. A part is a spec, a Block or a native layer."""

    _weights: Mapping[str, Weight] = MappingProxyType({})

    def __init__(
        self,
        wiring: Wiring,
        parts: Mapping[str, object],
        weights: Mapping[str, Weight] | None = None,
    ) -> None:
        for name in (*parts, *(weights or ())):
            if not name or "." in name or name.startswith("_"):
                raise UnifreezeError(
                    f'A layer cannot be named "{name}". Use no dot and no leading underscore.'
                )
        self._wiring = wiring
        self._parts: dict[str, Any] = {
            name: part._described() if isinstance(part, Spec) else part
            for name, part in parts.items()
        }
        first: dict[int, str] = {}
        for name, part in parts.items():
            if first.setdefault(id(part), name) != name and _holds_weights(self._parts[name]):
                raise UnifreezeError(
                    f'"{first[id(part)]}" and "{name}" are one Module, whose Weights would be tied '
                    "while its layers are not. Make a Module for each."
                )
        if weights:
            self._weights = dict(weights)

    def to_dict(self) -> dict[str, object]:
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

    def _compared(self) -> dict[str, object]:
        ours = not self._wiring.custom  # our modules' values come from a file, so only shapes count
        return {name: weight.shape if ours else weight for name, weight in self._weights.items()}

    def __hash__(self) -> int:
        return hash((self._wiring, *self._parts))

    def __repr__(self) -> str:
        fields = {**_settings_of(self._wiring), **self._weights, **self._parts}
        return f"{self._wiring.label}({', '.join(f'{k}={v!r}' for k, v in fields.items())})"


def _holds_weights(part: object) -> bool:
    if not isinstance(part, Container):
        return False
    learns = any(not weight.constant for weight in part._weights.values())
    return learns or any(map(_holds_weights, part._parts.values()))


def _settings_of(wiring: Any) -> dict[str, object]:
    return arguments_of(wiring) if is_dataclass(wiring) else dict(wiring.settings)


def register_wirings(*wirings: type[Wiring]) -> None:
    """Lets a file name containers with these wirings."""

    def make(
        wiring: type[Wiring], /, layers: Iterable[tuple[str, Spec]] = (), **arguments: object
    ) -> Container:
        return Container(wiring(**arguments), dict(layers))

    for wiring in wirings:
        register(wiring.label, partial(make, wiring))


class Sequential(Container):
    """Layers run one after another, named by position or by keyword.

    A layer may be an existing Block, which is shared, not copied. Named inputs such as
    `attention_mask` go to every child that declares them. Any others go to the first child, if
    that is a native layer with `**kwargs`.
    """

    def __init__(self, /, *layers: object, **named: object) -> None:
        if layers and named:
            raise UnifreezeError("Sequential takes its layers all by position or all by name.")
        super().__init__(Chain(), named or {str(i): layer for i, layer in enumerate(layers)})


class Residual(Container):
    """`x + layer(x)`. Given a tuple, as some native layers return, it changes the first item."""

    def __init__(self, layer: object) -> None:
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
        declared: list[str] = []
        for at, name in enumerate(children.names()):
            own = children.inputs(name)
            declared += own if at == 0 else own[1:]
        return tuple(dict.fromkeys(declared)) or ("input",)

    def takes_any(self, children: Children) -> bool:
        return any(map(children.takes_any, children.names()[:1]))

    def forward(self, ops: Ops, children: Children, /, *inputs: object, **named: object) -> object:
        names = children.names()
        wanted = [children.inputs(name) if named or len(inputs) > 1 else () for name in names]
        others: dict[str, object] = {}
        if named:
            first_takes_all = inputs and wanted and all(name in wanted[0][1:] for name in named)
            if not first_takes_all:
                declared = self.inputs(children)
                inputs = _positional_inputs(declared, inputs, named)
                others = {name: x for name, x in named.items() if name not in declared}
                if others and not self.takes_any(children):
                    name = next(iter(others))
                    raise DataError(
                        f'No layer takes an input named "{name}".{nearest(name, declared)} '
                        + advice_on_unknown(name)
                    )
        if len(inputs) > 1:  # later children want a mask that came by position, too
            for place in range(1, min(len(inputs), len(wanted[0]))):
                named[wanted[0][place]] = inputs[place]
        for index, name in enumerate(names):
            if index:
                inputs = (main_output(inputs[0]),)
                others = {}
            given = {n: named[n] for n in wanted[index][len(inputs) :] if n in named}
            inputs = (children.call(name, *inputs, **given, **others),)
        return inputs[0]


def _positional_inputs(
    declared: tuple[str, ...], inputs: tuple[object, ...], named: dict[str, object]
) -> tuple[object, ...]:
    """Takes a main input of another name out of `named`."""
    unknown = [name for name in named if name not in declared]
    if not inputs and unknown and declared[0] not in named and _stands_for(unknown[0], declared[0]):
        return (named.pop(unknown[0]),)
    return inputs


def advice_on_unknown(name: str) -> str:
    """What to do about an input that a model does not take."""
    if name != "attention_mask":
        return "Rename it or leave it out."
    return (
        "uf.data.Sequences always passes one, so the model must take it: put uf.nn.Pool before a "
        "classifier's head, or write a forward(self, input_ids, attention_mask). Leave it out of "
        "other data."
    )


def _stands_for(given: str, declared: str) -> bool:
    """Whether the name `given` may mean the main input, which each engine names differently."""
    return declared not in ("input_ids", "pixel_values") and given not in _NEVER_MAIN


@dataclass(frozen=True)
class Skip(Wiring):
    label = "Residual"

    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input", *children.inputs("layer")[1:])

    def takes_any(self, children: Children) -> bool:
        return children.takes_any("layer")

    def forward(self, ops: Ops, children: Children, /, input: object, **named: object) -> object:
        if type(input) is tuple:
            return (self.forward(ops, children, input[0], **named), *input[1:])
        output = main_output(children.call("layer", input, **named))
        if ops.plain:
            return input + output
        return ops.lower(ops.lift(input) + ops.lift(output))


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
        self, ops: Ops, children: Children, /, input: object, attention_mask: object = None
    ) -> object:
        x = ops.lift(input)
        if self.mode == "first":
            return ops.lower(x[:, 0])
        if attention_mask is None:
            return ops.lower(uf_ops.mean(x, axis=1))
        return ops.lower(masked_mean(x, ops.lift(attention_mask)))


register_wirings(Chain, Skip, Pooling, LowRank)
