"""The graph of tensor work that is recorded, and not done until its result is needed."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from unifreeze import UnifreezeError
from unifreeze._digests import digest_of
from unifreeze_torch._internals import (
    revive,
    unwatched,
    version_of,
    without_autocast,
    without_transforms,
)
from unifreeze_torch._prefix._batch_rules import Mixes, Operand, Respelled, apply_rule
from unifreeze_torch._prefix._op_table import WORK, Func, KnownOp
from unifreeze_torch._prefix._tokens import Step, Tokens
from unifreeze_torch._widened import widened_linear

_TRIAL_BATCH = 2
_LINEAR = torch.nn.functional.linear, widened_linear
_HALF = torch.float16, torch.bfloat16
_fresh_numbers = itertools.count()
_WORDS = {int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}

K = TypeVar("K")
Arguments = tuple[tuple[object, ...], dict[str, object]]  # by position, and by name
Autocast = tuple[str, torch.dtype] | None  # the type of device, and the type that it computes in
Rows = tuple[int, ...] | None  # some examples by their places in the batch, or None for all


class TensorMeta(NamedTuple):
    """All about a tensor but its elements. The examples lie along `axis`, each in one stretch."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    axis: int | None

    @staticmethod
    def of(tensor: Tensor, axis: int | None) -> "TensorMeta":
        return TensorMeta(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, axis)

    def resized(self, old: int, new: int) -> "TensorMeta":
        """The same tensor in a batch of `new` examples, in place of `old`."""
        if self.axis is None or old == new:
            return self
        extent = self.strides[self.axis] * self.shape[self.axis]
        shape = list(self.shape)
        shape[self.axis] = shape[self.axis] // old * new
        strides = (s * new // old if 0 < extent <= s else s for s in self.strides)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def overlaps(self) -> bool:
        return any(size > 1 and not s for size, s in zip(self.shape, self.strides, strict=True))


class Keys(NamedTuple):
    """The digests of a node.

    Attributes:
        graph: Of its graph, or of a constant's elements.
        examples: Of each example's inputs, if it depends on the batch.
        half: Some of its graph computes in 16 bits.
    """

    graph: bytes
    examples: Sequence[bytes] = ()
    half: bool = False


class Placeholder(int):
    """Stands for the operand of this number. Its `repr` goes into cache keys."""

    def __repr__(self) -> str:
        return f"<{int(self)}>"


def take_apart(given: Iterable[Any], tensors: list[Tensor], words: list[object]) -> bool:
    """Appends the tensors in some arguments to `tensors`, and all else to `words`.

    Gives False if there is anything among them that a graph cannot hold.
    """
    fit = True
    for part in given:
        cls = type(part)
        if cls in _WORDS:
            words.append(part)
        elif isinstance(part, Tensor):
            tensors.append(part)
            words.append(Tensor)
        elif cls is bool or (cls is float and part > 0):
            words.append((cls, part))  # since True == 1 == 1.0
        elif cls is float or isinstance(part, np.number):
            words.append((cls, repr(part)))  # since 0.0 == -0.0, and NaN equals nothing
        elif cls in (tuple, list, torch.Size, slice):
            words.append(cls)
            inner = (part.start, part.stop, part.step) if cls is slice else part
            fit &= take_apart(inner, tensors, words)
            words.append(cls)
        else:
            fit = False
    return fit


def swapped(given: Any, kind: type[K], swap: Callable[[K], object]) -> Any:
    """Arguments with `swap` applied to each thing of a kind, in the order of `take_apart`."""
    cls = type(given)
    if cls is tuple or cls is list:
        return cls([swapped(part, kind, swap) for part in given])
    if cls is dict:
        return {name: swapped(part, kind, swap) for name, part in given.items()}
    if cls is slice:
        return slice(*swapped((given.start, given.stop, given.step), kind, swap))
    return swap(given) if isinstance(given, kind) else given


@dataclass(frozen=True, eq=False)
class Op:
    """One operation on operands of certain shapes and types, with what a trial has shown of it."""

    func: Func
    arguments: Arguments  # with a Placeholder for each operand
    axes: tuple[int | None, ...] = ()  # on which it takes each operand's examples, if it has any
    autocast: Autocast = None
    results: tuple[TensorMeta | None, ...] = ()
    number: int = -1  # stands for `results` where the plan of a later op is looked up
    pack: Callable[[Sequence[object]], object] | None = None  # makes a container for its results
    same: bool = False  # it gives its first operand back untouched
    views: bool = False
    writes: bool = False
    digest: bytes = b""  # of all that decides its result for one example, but for its operands
    half: bool = False  # it computes in 16 bits
    work: int = 0  # its multiplications, for the whole batch

    def run(self, operands: Sequence[Tensor]) -> Any:
        return _call(self.func, self.arguments, self.autocast, operands)


def _call(func: Func, arguments: Arguments, autocast: Autocast, operands: Sequence[Tensor]) -> Any:
    args, kwargs = swapped(arguments, Placeholder, operands.__getitem__)
    with torch.autocast(*autocast, cache_enabled=False) if autocast else nullcontext():
        return func(*args, **kwargs)


class Handle:
    """The one weak reference to a lazy tensor, which must be gone when that is materialized."""

    __slots__ = ("reference",)

    def __init__(self, tensor: Tensor) -> None:
        self.reference: weakref.ref[Tensor] | None = weakref.ref(tensor)

    def tensor(self) -> Any:
        tensor = None if self.reference is None else self.reference()
        if tensor is not None:
            # Where only C++ held it, older releases of torch must be told that Python holds it
            # again. Otherwise they free it while it is in use.
            revive(tensor)
        return tensor


class Node:
    """The result of an op. One with no op is a leaf: an ordinary tensor that the graph reads."""

    # A call makes thousands, so whatever most of them never set is a default of the class.
    several = False  # its op gives several results, and `meta` is that of the first
    pick: int | None = None  # it is this one of the results of its only parent
    value: Any = None  # once it is computed: a tensor, or a sequence of several
    rows: Rows = None  # the examples that `value` holds
    keys: Keys | None = None  # `_keys.py` sets them
    changing = False  # its graph is another one at every call
    version: int | None = None  # of a leaf's tensor when it was first used
    source: Tensor | None = None  # of a leaf whose `value` is a copy, as NumPy may write to it
    computed = False  # for any examples
    fetched = False  # its value was asked for, and not only that of a later node
    users = 0  # nodes that will still want its value
    holder: Handle | None = None  # of the lazy tensor that stands for it
    root: "Node | None" = None  # the node whose memory it shares
    views: tuple[Handle, ...] = ()  # of the lazy tensors that share its memory
    heavy = False  # its graph holds a product or a convolution
    # In a padded call:
    step: Step | None = None  # what its op does with tokens
    tokens: Tokens | None = None
    by_token = False  # it comes after a product on tokens, so their real positions alone decide it
    keeps_width = False  # and the batch's width

    def __init__(self, meta: TensorMeta, op: Op | None, parents: Sequence["Node"]) -> None:
        self.meta = meta
        self.op = op
        self.parents = parents
        self.weight = ""  # the path of the last of the model's values that went into it
        self.when = 0  # in the call that value was first used
        self.worth_caching = False  # computing it costs more than looking it up
        for parent in parents:
            parent.users += 1
            if parent.worth_caching:
                self.worth_caching = True
            if parent.heavy:
                self.heavy = True
            if parent.by_token:
                self.by_token = True
                self.keeps_width = self.keeps_width or parent.keeps_width
            if parent.weight and parent.when >= self.when:
                self.weight = parent.weight
                self.when = parent.when

    def require_unwritten(self) -> None:
        """Raises if a leaf's tensor was written to by code that the trace mode could not see."""
        if self.version is not None and version_of(self.value) != self.version:
            raise UnifreezeError(
                "Another thread, or TorchScript, wrote to a frozen tensor in the middle of a call "
                "that had used it. Set UNIFREEZE_FAST=off for this model."
            )

    @property
    def held(self) -> bool:
        """Whether a lazy tensor that stands for it is still alive."""
        return self.holder is not None and self.holder.tensor() is not None

    @property
    def size(self) -> int:
        return prod(self.meta.shape)


# Ops in their order. An operand is a leaf, or a number: 0 for the input, n for the n-th result.
Tape = list[tuple[Op, list[Node | int]]]


def ancestry(target: Node, stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """A node and its ancestors, parents first, as far back as the nodes that `stop` picks."""
    done: dict[Node, None] = {}
    stack = [(target, _parents_of(target, stop))]
    while stack:
        node, parents = stack[-1]
        for parent in parents:
            if parent in done:
                continue
            if parent.parents:
                stack.append((parent, _parents_of(parent, stop)))
                break
            done[parent] = None
        else:
            done[node] = None
            stack.pop()
    return list(done)


def _parents_of(node: Node, stop: Callable[[Node], bool] | None) -> Iterator[Node]:
    return iter(() if stop and stop(node) else node.parents)


@contextmanager
def unobserved() -> Iterator[None]:
    """Shields work of our own from the modes, transforms and autocast of the code around it."""
    with unwatched(), without_transforms(), without_autocast(), torch.inference_mode(False):
        yield


def plan_op(
    func: Func,
    known: KnownOp,
    arguments: Arguments,
    described: Sequence[tuple[TensorMeta, bool]],
    tensors: Sequence[Tensor],
    batch: int,
    autocast: Autocast,
    numbers: dict[Hashable, int],
) -> Op | None:
    """Tries an operation on zeros, to learn what it gives. None if it cannot be lazy.

    `described` has each operand's meta, and whether it is lazy. `numbers` has `Op.number` for the
    results of all ops so far.
    """
    metas = [meta for meta, _ in described]
    operands = [Operand(meta.shape, meta.axis, batch, lazy) for meta, lazy in described]
    given = iter(operands)
    args, kwargs = swapped(arguments, Tensor, lambda _: next(given))
    # A view costs nothing, so it is tried as it is, which shows too whether it fails.
    size = batch if known.views and "einsum" not in known.name else min(batch, _TRIAL_BATCH)

    def placeholder(operand: Operand) -> Placeholder:
        return Placeholder(operands.index(operand))

    try:
        with unobserved():
            assert known.rule is not None
            found = apply_rule(known.rule, args, kwargs)
            if any(each.lazy and each.taken != each.axis for each in operands):
                raise Mixes
            if known.writes and operands[0].taken is None:  # the trial would write to the real one
                return None
            samples = [
                tensor.detach()
                if each.taken is None
                else _sample(meta._replace(axis=each.taken).resized(batch, size), known.views)
                for each, meta, tensor in zip(operands, metas, tensors, strict=True)
            ]
            spelled = swapped((args, kwargs), Operand, placeholder)
            version = version_of(samples[0])
            result = _try(func, spelled, autocast, samples)
    except Exception:  # the real call then raises what the user should see, if anything
        return None
    name = known.name
    if isinstance(found, Respelled):
        spelled = swapped((found.args, {}), Operand, placeholder)
        func = found.func
        name = func.__name__
        found = found.axis
    several = isinstance(result, tuple | list)
    results = list(result) if several else [result]
    if not all(each is None or (type(each) is Tensor and each.numel()) for each in results):
        return None
    if any(each is not None and each.is_complex() for each in results):
        return None
    writes = version_of(samples[0]) != version
    shares = results[0].untyped_storage() is samples[0].untyped_storage()
    if shares and operands[0].taken is None:
        return None
    axes = found if isinstance(found, tuple) else [found] * len(results)
    tried = [
        None if each is None else TensorMeta.of(each, axis(each.ndim) if callable(axis) else axis)
        for each, axis in zip(results, axes, strict=True)
    ]
    made = tuple(meta.resized(size, batch) if meta else None for meta in tried)
    taken = tuple(each.taken for each in operands)
    dtypes = [meta.dtype if meta else None for meta in made]
    return Op(
        func=func,
        arguments=spelled,
        axes=taken,
        autocast=autocast,
        results=made,
        number=numbers.setdefault(made, next(_fresh_numbers)),
        pack=type(result) if several else None,
        same=result is samples[0] and not writes,
        views=shares and not writes,
        writes=writes,
        digest=digest_of(repr((name, spelled, taken, autocast, dtypes)).encode()),
        half=bool(autocast) or any(meta.dtype in _HALF for meta in (*made, *metas) if meta),
        work=_work_of(func, metas, made[0]),
    )


def _try(func: Func, arguments: Arguments, autocast: Autocast, samples: list[Tensor]) -> Any:
    """Runs a trial. A linear map computes only two outputs, since each new width is tried anew."""
    x, *values = samples
    if func in _LINEAR and len(arguments[0]) > 1 and values[0].ndim == 2:
        outputs = len(values[0])
        if all(value.shape[:1] == (outputs,) for value in values):
            few = _call(func, arguments, autocast, [x, *(value[:2] for value in values)])
            if few.is_contiguous():
                return few.new_empty(*few.shape[:-1], outputs)
    return _call(func, arguments, autocast, samples)


def _work_of(func: object, operands: Sequence[TensorMeta], result: TensorMeta | None) -> int:
    if func not in WORK or result is None:
        return 0
    return WORK[func]([meta.shape for meta in operands], result.shape)


def _sample(meta: TensorMeta, viewed: bool) -> Tensor:
    """An operand for a trial: zeros, which are valid as indices too. A view reads no element."""
    sample = meta.empty()
    if not viewed:
        sample.untyped_storage().fill_(0)  # type: ignore[attr-defined, unused-ignore]
    return sample
