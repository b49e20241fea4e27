"""Pinned statistics on NNX and Linen."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from unifreeze.backend import Resolved, input_names
from unifreeze_jax._arrays import get_raw, set_raw

_FLAG = "use_running_average"
_STATISTICS = "batch_stats"
FREE_ROWS = "_unifreeze_free_rows"


def pin(module: Any, state: Resolved) -> None:
    """`model.train()` overrides the flag, so a pinned module gets a subclass that ignores it."""
    cls = base = unpinned_class(module)
    if state.rows is not None or FREE_ROWS in vars(module):
        vars(module)[FREE_ROWS] = state.rows
    if not state.free:
        cls = _pinned_class(base)
    elif state.rows is not None and isinstance(module, nnx.BatchNorm):
        cls = _split_class(base)
    object.__setattr__(module, "__class__", cls)


def unpin(module: Any) -> None:
    """Gives a module its own class back. A pinned norm keeps the flag until the next `train()`."""
    if getattr(module, _FLAG, False) and _FLAG in vars(module):
        vars(module)[_FLAG] = True
    vars(module).pop(FREE_ROWS, None)
    object.__setattr__(module, "__class__", unpinned_class(module))


def can_split(module: Any) -> bool:
    """A built norm reads `FREE_ROWS` itself."""
    return isinstance(module, nnx.BatchNorm) or hasattr(type(module), "reported_dtypes")


def by_rows(rows: Sequence[int], free: Any, fixed: Any, axis: int = -1) -> Any:
    """Some rows of one array, and the others of another."""
    mask = np.isin(np.arange(free.shape[axis]), rows)
    return jnp.where(mask.reshape(-1, *[1] * (free.ndim - 1 - axis % free.ndim)), free, fixed)


@cache
def _split_class(base: Any) -> Any:
    """Each channel is normalised as a pinned norm would, or as a live one would."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        rows, held = vars(self)[FREE_ROWS], [(v, get_raw(v)) for v in (self.mean, self.var)]
        object.__setattr__(self, "__class__", _pinned_class(base))
        try:
            pinned = self(*args, **kwargs)
        finally:
            object.__setattr__(self, "__class__", _split_class(base))
        live = base.__call__(self, *args, **kwargs)
        for variable, array in held:
            set_raw(variable, by_rows(rows, get_raw(variable), array))
        return by_rows(rows, live, pinned, self.axis)

    def reduce(self: Any, protocol: int) -> Any:
        return _revive, (base, True), self.__getstate__()

    return subclass(base, _unpinned=base, __call__=call, __reduce_ex__=reduce)


def unpinned_class(module: Any) -> Any:
    return vars(type(module)).get("_unpinned", type(module))


def subclass(base: Any, **members: Any) -> Any:
    """A subclass that passes for its base in names and in pytrees."""
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (base,), members, pytree=base._pytree__is_pytree)


@cache
def _pinned_class(base: Any) -> Any:
    declared = input_names(base.__call__) if callable(vars_of(base).get("__call__")) else ()

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _FLAG in declared:
            args, kwargs = forced(declared, _FLAG, args, kwargs)
        # A norm of the user's own may know no flag, so its statistics are put back too.
        own = jax.tree.leaves(list(vars(self).values()), _is_part)
        held = [(v, get_raw(v)) for v in own if isinstance(v, nnx.BatchStat)]
        output = base.__call__(self, *args, **kwargs)
        for variable, array in held:
            set_raw(variable, array)
        return output

    def remember(self: Any, value: Any) -> None:
        vars(self)[_FLAG] = value

    def reduce(self: Any, protocol: int) -> Any:
        return _revive, (base,), self.__getstate__()

    flag = {_FLAG: property(lambda self: True, remember)}
    return subclass(base, _unpinned=base, __call__=call, __reduce_ex__=reduce, **flag)


def _is_part(member: Any) -> bool:
    return isinstance(member, nnx.Variable | nnx.Module)


def vars_of(cls: type) -> dict[str, Any]:
    """What a class and its bases define, without what its metaclass does."""
    return {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}


def _revive(base: Any, split: bool = False) -> Any:
    return object.__new__(_split_class(base) if split else _pinned_class(base))


def pinning(
    pins: Mapping[tuple[str, ...], tuple[int, ...] | None], inference: bool = False
) -> AbstractContextManager[Any]:
    """While active, the Linen norms at these paths use their running statistics.

    Each path has the rows in which its norm does not, if there are any.
    """
    paths = {path for path, rows in pins.items() if rows is None}
    split = {path: rows for path, rows in pins.items() if rows and not inference}

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or module.scope is None:
            return call(*args, **kwargs)
        if (path := tuple(module.path)) in split and not module.is_initializing():
            rows = split.pop(path)  # the pinned twin has a path of its own, which may be the same
            try:
                return _split_call(module, rows, call, args, kwargs)
            finally:
                split[path] = rows
        is_pinned = path in paths
        flags = [_FLAG] if inference or is_pinned else []
        flags += ["deterministic"] if inference else []
        declared = input_names(type(module).__call__)
        for flag in flags:
            # Linen takes each flag from the field or from the call, and refuses both.
            if getattr(module, flag, None) is not None:
                object.__setattr__(module, flag, True)
            elif flag in declared:
                args, kwargs = forced(declared, flag, args, kwargs)
        # A norm of the user's own may know no flag, so its statistics are put back too.
        moves = is_pinned and module.is_mutable_collection(_STATISTICS)
        held = dict(module.variables.get(_STATISTICS, {})) if moves else {}
        output = call(*args, **kwargs)
        for name, array in held.items():
            if not isinstance(array, Mapping):  # those are a child's
                module.put_variable(_STATISTICS, name, array)
        return output

    return linen.intercept_methods(intercept)


def _split_call(module: Any, rows: Sequence[int], call: Any, args: Any, kwargs: Any) -> Any:
    variables = {name: dict(collection) for name, collection in module.variables.items()}
    with pinning({(): None}):
        pinned = module.clone(parent=None, name=None).apply(variables, *args, **kwargs)
    live = call(*args, **kwargs)
    if module.is_mutable_collection(_STATISTICS):
        for name, old in variables[_STATISTICS].items():
            moved = module.get_variable(_STATISTICS, name)
            module.put_variable(_STATISTICS, name, by_rows(rows, moved, old))
    return by_rows(rows, live, pinned, getattr(module, "axis", -1))


def forced(declared: tuple[str, ...], flag: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A call's arguments with a flag set to True, whether it is given by position or by name."""
    index = declared.index(flag)
    if index < len(args):
        return (*args[:index], True, *args[index + 1 :]), kwargs
    return args, {**kwargs, flag: True}
