"""`Module`: a layer whose code runs on every engine."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from unifreeze._errors import EngineError, UnifreezeError
from unifreeze._policy._selectors import Selectable
from unifreeze.backend import Child, Children, Layer, LowRank, Ops, Wiring, input_names, map_leaves
from unifreeze.backend._low_rank import update_of
from unifreeze.backend._refusals import setting_refused
from unifreeze.nn._containers import Chain, Container
from unifreeze.nn._spec import Leaf, Spec, register
from unifreeze.nn._weight import Weight

# What a stored setting must be: in words, and as a test.
Setting = tuple[str, Callable[[object], bool]]

_BOUND = "_uf_bound"  # holds the `Children` of the stand-in that a forward gets as `self`
# By their ids, the modules that a model or a container has read, and that may no longer change.
_taken: "WeakValueDictionary[int, Module]" = WeakValueDictionary()


class _Mode:
    """In `forward`, True in a training step, and False in evaluation and `predict`."""

    # It has no `__set__`, so unlike a property it gives way to a setting of the same name.
    def __get__(self, module: "Module | None", cls: type) -> Any:
        if module is None:
            return self
        if _BOUND not in vars(module):
            raise AttributeError(f"{cls.__name__} has a mode only within its forward.")
        return vars(module)[_BOUND].training()


class Module(Spec):
    """A spec with code of its own. Derive from it, set attributes, and write `forward`.

    Attributes are specs, Blocks, `Weight`s, lists and dicts of those, and plain settings. In
    `forward` the first two are layers to call, and a `Weight` is an array.

    Example:
        >>> class Scaled(uf.nn.Module):
        ...     def __init__(self):
        ...         self.scale = uf.nn.Weight((2,), init=3.0)
        ...
        ...     def forward(self, x):
        ...         return uf.ops.relu(x) * self.scale
        >>> uf.build(Scaled(), engine="torch").predict(np.array([[-1.0, 2.0]])).tolist()
        [[0.0, 6.0]]
    """

    training = _Mode()
    _kind: ClassVar[str | None] = None
    # Only the library's own modules have these two, and a subclass does not inherit their meaning.
    _stored: ClassVar[Mapping[str, Setting] | None] = None  # the settings that a file holds
    _shapeless: ClassVar[bool] = False  # it reads no shape, so MXNet hybridizes and JAX keeps NHWC
    _causal: ClassVar[bool] = False  # each token sees only those before it
    _transposed: ClassVar[bool] = False  # a linear layer whose weight is (inputs, outputs)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """The output, computed with the attributes, operators and `uf.ops`."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, object]:
        return self._container().to_dict()

    def _described(self) -> Spec:
        container = self._container()
        if "_stored" not in vars(type(self)):
            _taken[id(self)] = self
        return container

    def _container(self) -> Container:
        cls = type(self)
        held = vars(self)
        if cls.forward is Module.forward:
            raise UnifreezeError(f"{cls.__name__} has no forward. Write one: def forward(self, x).")
        if "_stored" not in vars(cls):
            _refuse_ambiguous(self, cls.__name__, {})
        parts, weights = _layers_and_weights(held, cls.__name__)
        settings = {n: value for n, value in held.items() if n not in parts and n not in weights}
        lists = [name for name in parts if isinstance(held[name], list | tuple | dict)]
        return Container(Code(cls, settings, lists), parts, weights)

    def __setattr__(self, name: str, value: object) -> None:
        if _BOUND in vars(self):
            raise EngineError(
                f'{type(self).__name__}.forward sets "{name}", which would be lost: some engines '
                "run that code only once. Return the value instead."
            )
        if id(self) in _taken:
            raise setting_refused(type(self).__name__, name)
        super().__setattr__(name, value)


class Code(Wiring):
    """A module's class and settings, which run over the layers and values that were built."""

    def __init__(
        self, module: type[Module], settings: Mapping[str, object], lists: Iterable[str] = ()
    ) -> None:
        self.module = module
        self.settings = dict(settings)
        self.lists = frozenset(lists)  # the attributes that hold a list or a dict of layers

    label = property(lambda self: self.module.__name__)
    kind = property(lambda self: self.module._kind)
    names = property(lambda self: input_names(self.module.forward))
    custom = property(lambda self: "_stored" not in vars(self.module))
    shaped = property(lambda self: "_shapeless" not in vars(self.module))

    def inputs(self, children: Children) -> tuple[str, ...]:
        return self.names

    def forward(self, ops: Ops, children: Children, /, *inputs: object, **named: object) -> object:
        if ops.plain:
            return self.bind(ops, children).forward(*inputs, **named)
        inputs, named = map_leaves(ops.lift, (inputs, named))
        return map_leaves(ops.lower, self.bind(ops, children).forward(*inputs, **named))

    def bind(self, ops: Ops, children: Children) -> Module:
        """The `self` of a `forward`, whose attributes are the built layers and their arrays."""
        bound = object.__new__(self.module)
        bound.__dict__.update(self.settings)
        bound.__dict__.update(_members(ops, children, self.lists), _uf_bound=children)
        return bound

    def __eq__(self, other: object) -> bool:
        try:
            if not isinstance(other, Code) or self.module is not other.module:
                return False
            return self.settings == other.settings
        except ValueError:  # a setting holds an array
            return self is other

    def __hash__(self) -> int:
        return hash(self.module)

    def __repr__(self) -> str:
        return f"{self.label}({self.settings})"


@dataclass(frozen=True)
class Listed(Wiring):
    """Holds the members of a list or a dict, and is never called."""

    keyed: bool = False
    label = "ModuleList"

    def forward(self, ops: Ops, children: Children, /, *inputs: object, **named: object) -> object:
        raise EngineError("This is a Module's list of layers, which only that Module can run.")


class _Layer(Child):
    """A child whose own layers a `forward` can read by name, by position and in a loop."""

    __slots__ = ()

    def __iter__(self) -> Iterator["_Layer"]:
        _, inside = self._children.inside(self._name)
        return iter([_Layer(self._ops, inside, name) for name in inside.names()])

    def __len__(self) -> int:
        return len(self._children.inside(self._name)[1].names())

    def __bool__(self) -> bool:
        return True  # also without children, so that `if self.norm:` asks whether there is one

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return getattr(self, key)
        layers = list(iter(self))
        try:
            return _Slice(layers[key]) if isinstance(key, slice) else layers[key]
        except IndexError:
            raise IndexError(f'"{self._name}" has {len(layers)} layers, and no [{key}].') from None

    def __getattr__(self, name: str) -> Any:
        if name in Child.__slots__:  # torch.compile reads each before it is first set
            raise AttributeError(name)
        wiring, inside = self._children.inside(self._name)
        if isinstance(wiring, Code):
            return getattr(wiring.bind(self._ops, inside), name)
        members = _members(self._ops, inside, ())
        if isinstance(wiring, LowRank) and name not in members:
            own = getattr(members["base_layer"], name)
            if name != "weight" or not wiring.scale:  # an adapter that is off has a scale of 0
                return own
            down, up = members["lora_A"].weight, members["lora_B"].weight
            return _merged_weight(own, down, up, wiring.scale)
        if name not in members:
            raise AttributeError(
                f'In a forward, "{self._name}" has only its layers and values '
                f'({", ".join(members) or "none"}), and no "{name}".'
            )
        return members[name]


class _Slice(list[_Layer], Children):
    """Some of a child's layers. A call runs them one after another, as a `Sequential` does."""

    def __call__(self, *inputs: object, **named: object) -> Any:
        return Chain().forward(Ops(), self, *inputs, **named)

    def names(self) -> tuple[str, ...]:
        return tuple(map(str, range(len(self))))

    def inputs(self, name: str) -> tuple[str, ...]:
        layer = self[int(name)]
        return layer._children.inputs(layer._name)

    def call(self, name: str, /, *inputs: object, **named: object) -> object:
        return self[int(name)](*inputs, **named)


def _merged_weight(weight: Any, down: Any, up: Any, scale: float) -> object:
    """An adapted layer's weight as a merge would make it, from the weights of LoRA's factors."""
    outputs, rank = up.shape[:2]
    # The weight is (inputs, outputs) in an embedding, and (outputs, inputs, ...) in other layers.
    fits_embedding = tuple(down.shape) == (weight.shape[0], rank) and outputs == weight.shape[1]
    fits_others = tuple(down.shape) == (rank, *weight.shape[1:]) and outputs == weight.shape[0]
    if fits_embedding == fits_others:
        raise EngineError("A forward cannot read this weight under LoRA. Call the layer instead.")
    return weight + update_of(down, up, scale, table=fits_embedding)


def module_of(layer: Layer) -> type[Module]:
    """The class that a layer was built from, or else `Module` itself."""
    return getattr(getattr(layer.notes.spec, "_wiring", None), "module", Module)


def layers_of(bound: Module) -> dict[str, Child]:
    """In a `forward`, the module's layers in their order."""
    return {name: member for name, member in vars(bound).items() if isinstance(member, _Layer)}


def _members(ops: Ops, children: Children, lists: Collection[str]) -> dict[str, Any]:
    """A group's arrays and layers by name, as a `forward` sees them."""
    members = dict(children.values())
    if members and not ops.plain:
        members = {name: ops.lift(array) for name, array in members.items()}
    for name in children.names():
        if name in lists:
            members[name] = _listed(ops, children, name)
        else:
            members[name] = _Layer(ops, children, name)
    return members


def _listed(ops: Ops, children: Children, name: str) -> object:
    wiring, inside = children.inside(name)
    if not isinstance(wiring, Listed):
        return _Layer(ops, children, name)
    members = _members(ops, inside, inside.names())
    return members if wiring.keyed else [members[str(at)] for at in range(len(members))]


def _refuse_ambiguous(member: object, path: str, seen: dict[int, str]) -> None:
    """Refuses a spec that is held twice: PyTorch would share it, and `Sequential` builds two."""
    if isinstance(getattr(member, "__self__", None), Module):
        raise UnifreezeError(
            f"{path} is a bound method, which sees no built layer. Call the method itself."
        )
    inner: Iterable[tuple[object, object]] = ()
    if isinstance(member, Module) and "_stored" not in vars(type(member)):
        inner = vars(member).items()
    elif isinstance(member, list | tuple | dict):
        inner = member.items() if isinstance(member, dict) else enumerate(member)
    elif (
        isinstance(member, Spec)
        and _has_values(member)
        and seen.setdefault(id(member), path) != path
    ):
        raise UnifreezeError(
            f"{seen[id(member)]} and {path} are one spec. For two layers, make a spec for each. "
            "To share one, keep it in one attribute and call that twice."
        )
    for name, each in inner:
        _refuse_ambiguous(each, f"{path}.{name}", seen)


def _has_values(spec: object) -> bool:
    spec = spec._described() if isinstance(spec, Spec) else spec
    if isinstance(spec, Container):
        return any(map(_has_values, spec._parts.values()))
    return isinstance(spec, Leaf) and bool(spec._slots())


def _layers_and_weights(
    members: Mapping[str, object], owner: str
) -> tuple[dict[str, object], dict[str, Weight]]:
    """The layers and the weights among a module's attributes. The rest are its settings."""
    parts: dict[str, object] = {}
    weights: dict[str, Weight] = {}
    for name, member in members.items():
        if isinstance(member, Weight):
            weights[name] = member
        elif isinstance(member, Spec | Selectable):
            parts[name] = member
        elif isinstance(member, np.ndarray):
            raise UnifreezeError(
                f"{owner}.{name} is a NumPy array, which would be neither saved nor moved. "
                "Use uf.nn.Weight(array.shape, array, constant=True)."
            )
        elif isinstance(member, list | tuple | dict):
            keyed = member.items() if isinstance(member, dict) else enumerate(member)
            named = {str(key): each for key, each in keyed}
            inner_parts, inner_weights = _layers_and_weights(named, f"{owner}.{name}")
            count = len(inner_parts) + len(inner_weights)
            if 0 < count < len(member):
                raise UnifreezeError(
                    f"{owner}.{name} mixes layers with other things. Keep those apart, and put "
                    "uf.nn.Identity() where there is no layer."
                )
            if count:
                parts[name] = Container(
                    Listed(isinstance(member, dict)), inner_parts, inner_weights
                )
    return parts, weights


def register_modules(*modules: type[Module]) -> None:
    """Marks modules as the library's own, and lets a file name them."""
    for module in modules:
        module._stored = vars(module).get("_stored", {})
        register(module.__name__, partial(_from_file, module))


def _from_file(
    module: type[Module],
    /,
    layers: Iterable[tuple[str, Spec]] = (),
    weights: Iterable[tuple[str, list[int]]] = (),
    **settings: object,
) -> Container:
    known = module._stored or {}
    if settings.keys() != known.keys():
        raise ValueError(f"it takes the settings {sorted(known)}, not {sorted(settings)!r:.80}")
    for name, (meaning, fits) in known.items():
        if not fits(settings[name]):
            raise ValueError(f"{name} must be {meaning}, not {settings[name]!r:.40}")
    own = {name: Weight(shape) for name, shape in weights}
    return Container(Code(module, settings), dict(layers), own)


def released_wiring(name: str, module: type[Module]) -> type:
    """The class that pickles of release 0.1 name for a module, with its settings as attributes."""
    members = {"module": module, "settings": property(vars), "lists": frozenset()}
    return type(name, (Code,), members | {"__module__": module.__module__})
