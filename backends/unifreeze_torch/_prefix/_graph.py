"""Recipes: tensor work that is written down, and not done until its result is needed."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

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
from unifreeze_torch._prefix._op_table import Known
from unifreeze_torch._prefix._work import WORK
from unifreeze_torch._widened import is_half

_TRIAL_BATCH = 2
_fresh_numbers = itertools.count()
_WORDS = {int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}


class Form(NamedTuple):
    """All about a tensor but its elements. `axis` holds the examples, each in one run."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    axis: int | None

    @staticmethod
    def of(tensor: Tensor, axis: int | None) -> "Form":
        return Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, axis)

    def resized(self, old: int, new: int) -> "Form":
        """For a batch of another size."""
        if self.axis is None or old == new:
            return self
        shape, extent = list(self.shape), self.strides[self.axis] * self.shape[self.axis]
        shape[self.axis] = shape[self.axis] // old * new
        strides = (s * new // old if 0 < extent <= s else s for s in self.strides)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def overlaps(self) -> bool:
        return any(size > 1 and not s for size, s in zip(self.shape, self.strides, strict=True))


class Slot(int):
    """Stands for the operand of this number."""

    def __repr__(self) -> str:
        return f"<{int(self)}>"


def take_apart(given: Any, tensors: list[Any], words: list[Any]) -> bool:
    """Lists the tensors in some arguments, and all else. False if a recipe cannot hold them."""
    fit = True
    for part in given:
        cls = type(part)
        if cls in _WORDS:
            words.append(part)
        elif isinstance(part, Tensor):
            tensors.append(part)
            words.append(Tensor)
        elif cls is float or cls is bool or isinstance(part, np.number):
            words.append((cls, repr(part)))  # since True == 1 == 1.0, and 0.0 == -0.0
        elif cls in (tuple, list, torch.Size, slice):
            words.append(cls)
            inner = (part.start, part.stop, part.step) if cls is slice else part
            fit &= take_apart(inner, tensors, words)
            words.append(cls)
        else:
            fit = False
    return fit


def swapped(given: Any, kind: type, swap: Callable[[Any], Any]) -> Any:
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
class Step:
    """One operation on operands of certain forms, with what a trial has shown about it."""

    func: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]  # with a Slot for each operand
    axes: tuple[int | None, ...]  # on which it takes each operand's examples; None for a constant
    autocast: tuple[str, torch.dtype] | None
    results: tuple[Form | None, ...]
    number: int  # which stands for the forms of its results, in the keys of later steps
    pack: Callable[[Sequence[Any]], Any] | None  # makes its container, if it gives several
    same: bool  # it gives its first operand back untouched
    views: bool
    writes: bool
    text: bytes  # a digest of all that decides its result for one example, but for its operands
    half: bool = False  # it computes in 16 bits
    work: int = 0  # its multiplications, for the whole batch

    def run(self, operands: Sequence[Any]) -> Any:
        args, kwargs = swapped(self.arguments, Slot, operands.__getitem__)
        with (
            torch.autocast(*self.autocast, cache_enabled=False) if self.autocast else nullcontext()
        ):
            return self.func(*args, **kwargs)


class Handle:
    """The one weak reference to a deferred tensor, which must be gone when that turns real."""

    __slots__ = ("reference",)

    def __init__(self, tensor: Tensor) -> None:
        self.reference: weakref.ref[Any] | None = weakref.ref(tensor)

    def tensor(self) -> Any:
        tensor = None if self.reference is None else self.reference()
        if tensor is not None:
            # Where only C++ held it, older releases of torch must be told that Python holds it
            # again. Otherwise they free it while it is in use.
            revive(tensor)
        return tensor


class Node:
    """A result of a step, or with no step a real tensor that a recipe reads."""

    # A call makes thousands, so whatever most of them never set is a default of the class.
    pick: int | None = None  # it is this one of the results of its only parent
    value: Any = None
    rows: Any = None  # the examples that `value` holds, or None for all
    key: Any = None  # a digest of its recipe, or of a constant's elements
    examples: Any = None  # a digest of each example's inputs, if it depends on the batch
    half = False  # some of its recipe computes in 16 bits
    changing = False  # its recipe is another one at every call
    version: int | None = None  # of a real tensor when it was first used
    source: Any = None  # the real tensor, where `value` is a copy because NumPy may write to it
    computed = False  # for any examples
    fetched = False  # its value was asked for, and not only that of a later node
    users = 0  # nodes that will still want its value
    holder: Handle | None = None  # of the deferred tensor that stands for it
    root: "Node | None" = None  # the node whose memory it shares
    views: tuple[Handle, ...] = ()  # of the deferred tensors that share its memory

    def __init__(self, form: Any, step: Step | None, parents: Sequence["Node"]) -> None:
        weight, when, worth = "", 0, False
        for parent in parents:
            parent.users += 1
            worth = worth or parent.worth
            if parent.weight and parent.when >= when:
                weight, when = parent.weight, parent.when
        self.form, self.step, self.parents = form, step, parents
        self.weight: str = weight  # the path of the last of the model's values that went into it
        self.when: int = when  # that value was first used
        self.worth: bool = worth  # whether computing it costs more than looking it up

    def require_unwritten(self) -> None:
        """Raises if a real tensor was written to by code that the call could not see."""
        if self.version is not None and version_of(self.value) != self.version:
            raise UnifreezeError(
                "Another thread, or TorchScript, wrote to a frozen tensor in the middle of a call "
                "that had used it. Set UNIFREEZE_FAST=off for this model."
            )

    @property
    def held(self) -> bool:
        return self.holder is not None and self.holder.tensor() is not None

    @property
    def size(self) -> int:
        return prod(self.form.shape)


def ancestry(target: Node, stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """A node after all that it is computed from, as far back as the nodes that `stop` picks."""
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
    """For work of our own, which no setting of the code around it may reach."""
    with ExitStack() as stack:
        stack.enter_context(unwatched())
        stack.enter_context(without_transforms())
        stack.enter_context(without_autocast())
        stack.enter_context(torch.inference_mode(False))
        yield


def plan_step(
    func: Any,
    known: Known,
    arguments: tuple[Any, dict[str, Any]],
    forms: Sequence[tuple[Form, bool]],
    tensors: Sequence[Tensor],
    batch: int,
    autocast: Any,
    numbers: dict[Any, int],
) -> Step | None:
    """None if the operation cannot be deferred.

    `forms` says too which operands are deferred. `numbers` has those of the results' forms so far.
    """
    operands = [Operand(form.shape, form.axis, batch, deferred) for form, deferred in forms]
    given = iter(operands)
    args, kwargs = swapped(arguments, Tensor, lambda _: next(given))
    try:
        with unobserved():
            assert known.rule is not None
            found = apply_rule(known.rule, args, kwargs)
            if any(each.deferred and each.taken != each.axis for each in operands):
                raise Mixes
            if known.writes and operands[0].taken is None:  # the trial would write to the real one
                return None
            # A view costs nothing, so it is tried as it is, which shows too whether it fails.
            size = batch if known.views and "einsum" not in known.name else min(batch, _TRIAL_BATCH)
            samples = [
                tensor.detach()
                if each.taken is None
                else _sample(form._replace(axis=each.taken).resized(batch, size), known.views)
                for each, (form, _), tensor in zip(operands, forms, tensors, strict=True)
            ]
            spelled = swapped((args, kwargs), Operand, lambda each: Slot(operands.index(each)))
            trial = Step(func, spelled, (), autocast, (), 0, None, False, False, False, b"")
            version = version_of(samples[0])
            result = trial.run(samples)
    except Exception:  # the real call then raises what the user should see, if anything
        return None
    name = known.name
    if isinstance(found, Respelled):
        spelled = swapped((found.args, {}), Operand, lambda each: Slot(operands.index(each)))
        func, name, found = found.func, found.func.__name__, found.axis
    several = isinstance(result, tuple | list)
    results = list(result) if several else [result]
    if not all(each is None or (type(each) is Tensor and each.numel()) for each in results):
        return None
    axes = found if isinstance(found, tuple) else [found] * len(results)
    made = tuple(
        None if each is None else Form.of(each, axis(each.ndim) if callable(axis) else axis)
        for each, axis in zip(results, axes, strict=True)
    )
    writes = version_of(samples[0]) != version
    shares = results[0].untyped_storage() is samples[0].untyped_storage()
    if any(form and form.dtype.is_complex for form in made) or (
        shares and operands[0].taken is None
    ):
        return None
    taken = tuple(each.taken for each in operands)
    text = repr((name, spelled, taken, autocast, [form and form.dtype for form in made]))
    return Step(
        func,
        spelled,
        taken,
        autocast,
        made := tuple(form and form.resized(size, batch) for form in made),
        numbers.setdefault(made, next(_fresh_numbers)),
        type(result) if several else None,
        same=result is samples[0] and not writes,
        views=shares and not writes,
        writes=writes,
        text=digest_of(text.encode()),
        half=bool(autocast) or any(map(is_half, filter(None, (*made, *(f for f, _ in forms))))),
        work=_work_of(func, [form for form, _ in forms], made[0]),
    )


def _work_of(func: object, operands: Sequence[Form], result: Form | None) -> int:
    if func not in WORK or result is None:
        return 0
    return WORK[func]([form.shape for form in operands], result.shape)


def _sample(form: Form, viewed: bool) -> Tensor:
    """Zeros, since they are valid as indices too. A view reads no element."""
    sample = form.empty()
    if not viewed:
        sample.untyped_storage().fill_(0)
    return sample
