"""Pinned statistics on NNX and Linen."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.linen.module import InterceptorContext
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Resolved, input_names
from unifreeze_jax._arrays import get_raw, set_raw

T = TypeVar("T")
Args = tuple[object, ...]
Kwargs = dict[str, object]

_FLAG = "use_running_average"
_STATISTICS = "batch_stats"
FREE_ROWS = "_unifreeze_free_rows"
IS_FREE = "_unifreeze_is_free"
_ROW = "_unifreeze_row"


class RowNumbers(nnx.BatchStat):
    """The number of each norm in a stack, which `scan` slices along with the statistics.

    NNX slices only state. So this says nothing of the policy, and `nnx.update` passes over it.
    """

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        own = get_raw(self)
        is_concrete = isinstance(own, jax.Array) and not isinstance(own, jax.core.Tracer)
        if is_concrete and own.is_deleted():  # a step was given it, and now gives it back
            super().update_from_state(variable_state)


def pin(module: nnx.Module, state: Resolved) -> None:
    """Puts a norm's state into effect, by a subclass since `model.train()` overrides the flag."""
    cls = base = unpinned_class(module)
    if isinstance(module, nnx.BatchNorm) and state.rows != vars(module).get(FREE_ROWS):
        _number_stack(module, state.rows)
    if state.rows is not None or FREE_ROWS in vars(module):
        vars(module)[FREE_ROWS] = state.rows
    if not state.free:
        cls = _pinned_class(base)
    elif state.rows is not None and isinstance(module, nnx.BatchNorm):
        cls = _split_class(base)
    object.__setattr__(module, "__class__", cls)


def _number_stack(module: nnx.BatchNorm, rows: Sequence[int] | None) -> None:
    """Numbers stacked norms of which some are free, since none knows its own row in a `scan`."""
    if _ROW in vars(module):
        delattr(module, _ROW)
    mean = get_raw(module.mean)
    if rows is not None and mean.ndim == 2:
        setattr(module, _ROW, RowNumbers(jnp.asarray(np.arange(len(mean), dtype="int32"))))


def flag_stack(module: object) -> None:
    """Gives a copy of stacked norms flags in place of numbers, which a divided scan can fold."""
    attributes = vars(module)
    if _ROW in attributes and attributes.get(FREE_ROWS) is not None:
        count = len(get_raw(attributes["mean"]))
        with jax.ensure_compile_time_eval():
            set_raw(attributes[_ROW], jnp.asarray(row_flags(attributes[FREE_ROWS], count)))


def _is_free(row: jax.Array, rows: Sequence[int]) -> jax.Array:
    """Whether a norm of a stack is free. An average of states has made its number a float."""
    return row if row.dtype == bool else jnp.isin(jnp.round(row), np.asarray(rows))


def row_flags(rows: Sequence[int], count: int) -> NDArray[np.bool_]:
    return np.isin(np.arange(count), rows)


def unpin(module: nnx.Module) -> None:
    """Gives a module its own class back. A pinned norm keeps the flag until the next `train()`."""
    if getattr(module, _FLAG, False) and _FLAG in vars(module):
        vars(module)[_FLAG] = True
    if isinstance(module, nnx.BatchNorm):
        _number_stack(module, None)
    vars(module).pop(FREE_ROWS, None)
    object.__setattr__(module, "__class__", unpinned_class(module))


def can_split(module: object) -> bool:
    """Whether a norm can be pinned in some channels. A built one reads `FREE_ROWS` itself."""
    if hasattr(type(module), "reported_dtypes"):
        return bool(get_raw(vars(module)["running_mean"]).ndim == 1)
    return isinstance(module, nnx.BatchNorm)


def by_rows(rows: Sequence[int], free: jax.Array, fixed: jax.Array, axis: int = -1) -> jax.Array:
    """An array that takes these rows from `free`, and the others from `fixed`."""
    mask = row_flags(rows, free.shape[axis])
    return jnp.where(mask.reshape(-1, *[1] * (free.ndim - 1 - axis % free.ndim)), free, fixed)


def _blended(
    rows: Sequence[int], flag: jax.Array | None, free: jax.Array, fixed: jax.Array, axis: int = -1
) -> jax.Array:
    """What a norm gives that is free in some channels, or by its flag as one of a stack."""
    if flag is None:
        return by_rows(rows, free, fixed, axis)
    if flag.ndim:
        raise EngineError(
            "A norm whose statistics are frozen in some layers of a stack was called on the whole "
            'stack. Slice its statistics by scan or vmap, or freeze uf.role("statistic") whole.'
        )
    return jax.lax.select_n(flag, fixed.astype(free.dtype), free)


@cache
def _split_class(base: Any) -> type:
    """A subclass that normalises its free channels as a live norm, and the others as pinned."""

    def call(self: nnx.BatchNorm, *args: object, **kwargs: object) -> jax.Array:
        rows = vars(self)[FREE_ROWS]
        flag = _is_free(get_raw(vars(self)[_ROW]), rows) if _ROW in vars(self) else None
        held = [(v, get_raw(v)) for v in (self.mean, self.var)]
        object.__setattr__(self, "__class__", _pinned_class(base))
        try:
            pinned = self(*args, **kwargs)
        finally:
            object.__setattr__(self, "__class__", _split_class(base))
        live = base.__call__(self, *args, **kwargs)
        for variable, array in held:
            set_raw(variable, _blended(rows, flag, get_raw(variable), array))
        return _blended(rows, flag, live, pinned, self.axis)

    def reduce(self: nnx.BatchNorm, protocol: int) -> tuple[object, ...]:
        return _revive, (base, True), self.__getstate__()

    return subclass(base, _unpinned=base, __call__=call, __reduce_ex__=reduce)


def unpinned_class(module: object) -> type:
    return vars(type(module)).get("_unpinned", type(module))


def subclass(base: type[nnx.Module], **members: object) -> type:
    """A subclass that passes for its base in names and in pytrees."""
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
    metaclass: Callable[..., type] = type(base)
    return metaclass(base.__name__, (base,), members, pytree=base._pytree__is_pytree)


@cache
def _pinned_class(base: Any) -> type:
    """A subclass that always uses its running statistics, and never moves them."""
    declared = input_names(base.__call__) if callable(vars_of(base).get("__call__")) else ()

    def call(self: nnx.Module, *args: object, **kwargs: object) -> object:
        if _FLAG in declared:
            args, kwargs = forced(declared, _FLAG, args, kwargs)
        # A norm of the user's own may know no flag, so its statistics are put back too.
        own = jax.tree.leaves(list(vars(self).values()), _is_part)
        held = [(v, get_raw(v)) for v in own if isinstance(v, nnx.BatchStat)]
        output = base.__call__(self, *args, **kwargs)
        for variable, array in held:
            set_raw(variable, array)
        return output

    def remember(self: nnx.Module, value: bool) -> None:
        vars(self)[_FLAG] = value

    def reduce(self: nnx.Module, protocol: int) -> tuple[object, ...]:
        return _revive, (base,), self.__getstate__()

    flag = {_FLAG: property(lambda self: True, remember)}
    return subclass(base, _unpinned=base, __call__=call, __reduce_ex__=reduce, **flag)


def _is_part(member: object) -> bool:
    return isinstance(member, nnx.Variable | nnx.Module)


def vars_of(cls: type) -> dict[str, object]:
    """What a class and its bases define, without what its metaclass does."""
    return {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}


def _revive(base: type, split: bool = False) -> nnx.Module:
    return object.__new__(_split_class(base) if split else _pinned_class(base))


def pinning(
    pins: Mapping[tuple[str, ...], tuple[int, ...] | None], inference: bool = False
) -> AbstractContextManager[None]:
    """While active, the Linen norms at these paths use their running statistics.

    Each path has the rows in which its norm does not, if there are any.
    """
    paths = {path for path, rows in pins.items() if rows is None}
    split = {path: rows for path, rows in pins.items() if rows and not inference}

    def intercept(
        call: Callable[..., T], args: Args, kwargs: Kwargs, context: InterceptorContext
    ) -> T:
        module = context.module
        if context.method_name != "__call__" or module.scope is None:
            return call(*args, **kwargs)
        path = tuple(module.path)
        if path in split and not module.is_initializing():
            rows = split.pop(path)  # the pinned twin has a path of its own, which may be the same
            try:
                return _split_call(module, rows, call, args, kwargs)
            finally:
                split[path] = rows
        is_pinned = path in paths
        flags = [_FLAG] if inference or is_pinned else []
        if inference:
            flags.append("deterministic")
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


def _split_call(
    module: linen.Module, rows: Sequence[int], call: Callable[..., T], args: Args, kwargs: Kwargs
) -> T:
    variables = {name: dict(collection) for name, collection in module.variables.items()}
    flag = variables[_STATISTICS].pop(IS_FREE, None)
    with pinning({(): None}):
        pinned = module.clone(parent=None, name=None).apply(variables, *args, **kwargs)
    live = call(*args, **kwargs)
    if module.is_mutable_collection(_STATISTICS):
        for name, old in variables[_STATISTICS].items():
            moved = module.get_variable(_STATISTICS, name)
            module.put_variable(_STATISTICS, name, _blended(rows, flag, moved, old))
    return _blended(rows, flag, live, pinned, getattr(module, "axis", -1))


def forced(declared: Sequence[str], flag: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A call's arguments with a flag set to True, whether it is given by position or by name."""
    index = declared.index(flag)
    if index < len(args):
        return (*args[:index], True, *args[index + 1 :]), kwargs
    return args, {**kwargs, flag: True}
