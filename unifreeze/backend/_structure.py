"""Walking the inputs and outputs of models, which nest arrays in many containers."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, Protocol, TypeGuard

from unifreeze._errors import DataError


class Array(Protocol):
    """An array of NumPy or of any engine, of which the core reads only the shape and the type."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> object:
        """The engine's own type of its elements."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """Inputs and targets, as NumPy or native arrays."""

    inputs: tuple[Any, ...]
    named: Mapping[str, Any]
    target: Any = None

    @property
    def size(self) -> int:
        """The number of examples: the length of the first input, with nested ones coming last."""
        given = (*self.inputs, *self.named.values())
        for part in given:
            if shape := getattr(part, "shape", ()):
                return int(shape[0])
        # The arrays in a record are those of one example, so they say least.
        parts = sorted((*given, self.target), key=is_records)
        shapes = (getattr(leaf, "shape", ()) for leaf in leaves_in(parts))
        return next((int(shape[0]) for shape in shapes if shape), 1)


def is_records(part: object) -> TypeGuard[list[Mapping[str, object]]]:
    """Whether it is a list with a dict for each example, as a detector's labels are."""
    if not (isinstance(part, list) and part):
        return False
    return isinstance(part[0], Mapping) and isinstance(part[-1], Mapping)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` in its own containers, with `function` applied to everything else."""
    if hasattr(type(tree), "shape"):  # an array. The tests below are slow for a step's batch.
        return function(tree)
    if type(tree) is dict:
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, MutableMapping):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        parts = [map_leaves(function, part) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_leaves(function, getattr(tree, field.name)))
        return record
    return function(tree)


def leaves_in(tree: Any) -> list[Any]:
    """All that `map_leaves` would visit, in its order."""
    if hasattr(type(tree), "shape"):
        return [tree]
    if type(tree) is not tuple:
        if type(tree) is dict or isinstance(tree, Mapping):
            tree = tree.values()
        elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
            tree = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
        elif not isinstance(tree, tuple | list):
            return [tree]
    leaves = []
    for part in tree:
        leaves += leaves_in(part)
    return leaves


def output_field(output: object, name: str) -> Any:
    """An output's attribute or key of this name, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def main_output(output: object) -> Any:
    """The array that the next layer wants from a model that returns a record of several."""
    if isinstance(output, Mapping):
        for name in ("logits", "last_hidden_state"):
            if (field := output.get(name)) is not None:
                return field
    return output


def scored_logits(output: object) -> Any:
    """An output's `.logits` where it has them, else the output if it is one array, else None."""
    if hasattr(type(output), "shape"):
        return output
    logits = output_field(output, "logits")
    found = output if logits is None else logits
    several = isinstance(found, Mapping | tuple | list) or dataclasses.is_dataclass(found)
    return None if several else found


def logits_of(output: object) -> Any:
    """What the named losses read."""
    found = scored_logits(output)
    if found is None:
        raise DataError(
            f"The model returns a {type(output).__name__} without logits, so a named loss cannot "
            "read it. Pass a function: loss=lambda outputs, y: ..."
        )
    return found


def own_loss(output: object) -> Any:
    """What `loss="model"` reads."""
    loss = output_field(output, "loss")
    if loss is None:
        raise DataError(
            'loss="model" needs an output with a .loss, and this one has none. '
            'Put the targets in the batch (often as "labels"), or name another loss.'
        )
    return loss


@lru_cache(maxsize=1024)
def input_names(method: Callable[..., object]) -> tuple[str, ...]:
    """The names of an unbound method's arguments, without `self`, `*args` and `**kwargs`."""
    arguments = list(inspect.signature(method).parameters.values())[1:]
    return tuple(a.name for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD))


@lru_cache(maxsize=1024)
def has_kwargs(method: Callable[..., object]) -> bool:
    """Whether a method takes `**kwargs`."""
    return any(a.kind is a.VAR_KEYWORD for a in inspect.signature(method).parameters.values())
