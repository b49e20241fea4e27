"""Marking each call of a layer that may drop out, and running some of those calls without it.

Layers share random streams, and a Linen or Equinox model has only one. So a draw is traced to its
layer by a named scope around the layer's call.
"""

import copy
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar

import jax
from flax import linen, nnx
from flax.linen.module import InterceptorContext
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from unifreeze.backend import Layer, input_names, map_leaves
from unifreeze_jax._build._group import Group
from unifreeze_jax._layout import Built
from unifreeze_jax._view._pins import Args, Kwargs, forced, subclass
from unifreeze_jax._view._pytree._calls import reach
from unifreeze_jax._view._pytree._index import is_equinox
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._pytree._view import TreeLayer
from unifreeze_jax._view._view import view_module

T = TypeVar("T")
Path = tuple[str, ...]

_SCOPE = "unifreeze_call_"
_MARK = "_unifreeze_dropout"  # the attribute in which a marked layer has its path and its calls
_FLAG = "deterministic"
READ_MODE = "unifreeze_read_mode"  # names the results of a `Module` that has read `self.training`


class DropoutCalls:
    """The calls of one trace, numbered in their order.

    Args:
        off: The numbers of the calls that run as at inference.

    Attributes:
        paths: The path of each call's layer.
        modules: Those of the paths at which a user's `Module` lies.
    """

    def __init__(self, off: Collection[int] = ()) -> None:
        self._off = off
        self.paths: list[Path] = []
        self.modules: set[Path] = set()

    def mark(self, model: nnx.Module) -> None:
        """Makes a copy of a model report its calls here."""
        self.paths.clear()
        for path, module in _modules_by_path(view_module(model), (), set()):
            if _FLAG in vars(module) and callable(module):
                vars(module)[_MARK] = _Mark(self, path)
                if isinstance(module, Group):
                    self.modules.add(path)
                base: type = type(module)
                object.__setattr__(module, "__class__", _marked_class(base))

    @contextmanager
    def calling(self, path: Path) -> Iterator[bool]:
        """Encloses a call of a layer, and says whether its dropout is off."""
        number = len(self.paths)
        self.paths.append(path)
        with jax.named_scope(f"{_SCOPE}{number}"):
            yield number in self._off


class _Mark:
    """Ties a layer to a trace. It equals only itself, so `nnx.jit` reuses no other's trace."""

    def __init__(self, calls: DropoutCalls, path: Path) -> None:
        self.calls = calls
        self.path = path
        self.has_read_mode = False


def calls_around(equation: JaxprEqn) -> tuple[int, ...]:
    """The numbers of the calls in which an equation was traced, the outermost first."""
    return tuple(map(int, re.findall(rf"{_SCOPE}(\d+)", str(equation.source_info.name_stack))))


def _modules_by_path(
    layer: Layer, path: Path, seen: set[Hashable]
) -> Iterator[tuple[Path, nnx.Module]]:
    if layer.identity in seen:
        return
    seen.add(layer.identity)
    if isinstance(layer, TreeLayer):
        yield path, layer.model
        return
    if isinstance(layer.native, nnx.Module):
        yield path, layer.native
    for name, child in layer.children().items():
        yield from _modules_by_path(child, (*path, name), seen)


@cache
def _marked_class(base: type[nnx.Module]) -> type[nnx.Module]:
    name = "typed" if issubclass(base, Built) else "__call__"  # a group calls `typed`
    method = getattr(base, name)
    declared = input_names(method)

    @wraps(method)
    def call(self: nnx.Module, *args: object, **kwargs: object) -> object:
        attributes = vars(self)
        mark = attributes[_MARK]
        before = attributes[_FLAG]
        with mark.calls.calling(mark.path) as is_off, _linen_marked(self):
            if not is_off:
                output = method(self, *args, **kwargs)
                return map_leaves(_named_for_mode, output) if mark.has_read_mode else output
            if _FLAG in declared:
                args, kwargs = forced(declared, _FLAG, args, kwargs)
            attributes[_FLAG] = True
            try:
                return method(self, *args, **kwargs)
            finally:
                attributes[_FLAG] = before

    members: dict[str, Callable[..., object]] = {name: call}
    if issubclass(base, TreeModel):
        members["tree"] = _marked_tree
    if issubclass(base, Group):
        members["_in_training"] = _noting_mode
    return subclass(base, **members)


def _noting_mode(group: Group) -> bool:
    vars(group)[_MARK].has_read_mode = True
    return Group._in_training(group)


def _named_for_mode(leaf: object) -> object:
    return checkpoint_name(leaf, READ_MODE) if isinstance(leaf, jax.Array) else leaf


@contextmanager
def _linen_marked(model: nnx.Module) -> Iterator[None]:
    """While a pytree model runs, the Linen layers that have the flag report their calls."""
    mark = vars(model)[_MARK]

    def intercept(
        call: Callable[..., T], args: Args, kwargs: Kwargs, context: InterceptorContext
    ) -> T:
        module = context.module
        if context.method_name != "__call__" or module.scope is None:
            return call(*args, **kwargs)
        declared = input_names(type(module).__call__)
        field = getattr(module, _FLAG, None)
        if field is None and _FLAG not in declared:
            return call(*args, **kwargs)
        with mark.calls.calling((*mark.path, *module.path)) as is_off:
            if not is_off:
                return call(*args, **kwargs)
            # Linen takes the flag from the field or from the call, and refuses both.
            if field is None:
                args, kwargs = forced(declared, _FLAG, args, kwargs)
                return call(*args, **kwargs)
            object.__setattr__(module, _FLAG, True)
            try:
                return call(*args, **kwargs)
            finally:
                object.__setattr__(module, _FLAG, field)

    if isinstance(model, TreeModel):
        with linen.intercept_methods(intercept):
            yield
    else:
        yield


def _marked_tree(model: TreeModel, path: Path = ()) -> object:
    """A new copy of the user's tree, in which Equinox's layers with the flag report their calls."""
    tree = TreeModel.tree(model, path)
    mark = vars(model)[_MARK]
    if path != model.at:
        return tree
    for inner, node in model.store.nodes():
        drops_out = is_equinox(node.cls) and node.inference is not None and node.kind != "norm"
        if drops_out and inner[: len(path)] == path:
            below = inner[len(path) :]
            marked = _marked_equinox_class(node.cls, _Mark(mark.calls, (*mark.path, *below)))
            object.__setattr__(reach(tree, below), "__class__", marked)
    return tree


def _marked_equinox_class(base: type[Any], mark: _Mark) -> type:
    """A subclass that reports its calls. A layer would lose a mark of its own when flattened."""

    @wraps(base.__call__)
    def call(self: object, *args: object, **kwargs: object) -> object:
        with mark.calls.calling(mark.path) as is_off:
            if not is_off:
                return base.__call__(self, *args, **kwargs)
            declared = input_names(base.__call__)
            if "inference" in declared:
                args, kwargs = forced(declared, "inference", args, kwargs)
            without_dropout = copy.copy(self)
            object.__setattr__(without_dropout, "inference", True)
            return base.__call__(without_dropout, *args, **kwargs)

    metaclass: Callable[..., type] = type(base)
    return metaclass(base.__name__, (base,), {"__call__": call})
