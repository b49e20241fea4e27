"""What the two `FreezeCallback`s share: keeping another trainer's optimizers and DDP in line."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Adagrad, Optimizer

from unifreeze import Block, Cache, CheckpointError, EngineError, Schedule
from unifreeze._training._external import AuditReport, ExternalRun
from unifreeze.backend import Item, snapshot
from unifreeze_torch._internals import DDP_FORWARD, Patch
from unifreeze_torch._step._masters import Masters
from unifreeze_torch._view._ddp_check import follow_flags
from unifreeze_torch._widened import is_half

_PATHS = "unifreeze_paths"  # in a saved group: each member's path, or None if it is not the block's
_GROUPS = "unifreeze_groups"  # stands in for the groups, where an optimizer saves none
_VALUES = "unifreeze_values"  # in release 0.2's first group: the values that PEFT did not save
_UNDECAYED = "bias", "norm_weight", "norm_bias"
_SHARDING = "deepspeed.", "torch.distributed.fsdp.", "torch_xla.distributed.fsdp."
_with_masters: WeakSet[Optimizer] = WeakSet()


class BaseFreezeCallback:
    def __init__(
        self,
        block: Block,
        schedule: Schedule | None = None,
        cache: str | Cache = "auto",
        audit: bool = True,
        *,
        frozen_dropout: bool = True,
        skip_padding: bool | None = None,
    ) -> None:
        if getattr(block, "engine", "torch") != "torch":
            raise EngineError(f"FreezeCallback takes a Block on torch, not on {block.engine}.")
        self._host = Host(ExternalRun(block, schedule, cache, audit, frozen_dropout, skip_padding))

    @property
    def plan(self) -> str:
        """What the fast paths have done in the last run."""
        return self._host.run.plan

    @property
    def report(self) -> AuditReport | None:
        """What the audit has found in the last run, or None without one."""
        return self._host.run.report


class Host:
    """A run under another library's trainer, with the optimizers that this has made."""

    def __init__(self, run: ExternalRun) -> None:
        self.__setstate__(run)

    def __getstate__(self) -> ExternalRun:
        return self.run

    def __setstate__(self, run: ExternalRun) -> None:
        self.run = run
        self.until_end = ExitStack()
        self.carried: set[str] = set()  # the paths of values that came in an optimizer's state
        self._optimizers: list[Optimizer] = []

    def adopt(self, optimizers: Iterable[Optimizer]) -> None:
        """Has optimizers save their members, and take those back before they load their state.

        This lasts, since a trainer may save after the run. Hooks would not do: an optimizer
        with methods of its own may never call them, or may check its groups first.
        """
        for optimizer in map(_innermost, optimizers):
            weak = ref(optimizer)
            vars(optimizer).update(
                state_dict=partial(_save, weak, self.run.block),
                load_state_dict=partial(_load, weak, self.run.block, self.carried),
            )

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.end(failed=True)
        classes = {type(part) for part in (*model.modules(), *map(_innermost, optimizers))}
        if any(base.__module__.startswith(_SHARDING) for cls in classes for base in cls.__mro__):
            raise sharding_refusal()
        if set(map(id, model.parameters())).isdisjoint(map(id, self.tensors().values())):
            raise EngineError(
                "FreezeCallback's block is no part of the model that is being trained. "
                "Call uf.wrap on that model, not on a copy."
            )
        self.adopt(optimizers)
        self._optimizers = [_innermost(optimizer) for optimizer in optimizers]
        self._require_room(_learnable(self.run.releases()))
        self.run.begin()
        self.until_end.enter_context(_DDP_FOLLOWS)

    def advance(self, epoch: int, step: int) -> list[Item] | None:
        """Prepares for a step. Gives the values, if their state may have changed."""
        items = self.run.advance(epoch, step)
        if items is not None:
            self._add_to_optimizer(_learnable(items))
        return items

    def end(self, failed: bool = False) -> None:
        self.until_end.close()
        self._optimizers = []
        self.run.end(failed)

    def tensors(self) -> dict[str, Tensor]:
        return _tensors(self.run.block)

    def _missing(self, items: Iterable[Item]) -> list[Item]:
        held = {id(tensor) for optimizer in self._optimizers for tensor in _members(optimizer)}
        return [item for item in items if id(item.value.native) not in held]

    def _can_add(self) -> bool:
        """Whether there is just one optimizer, and values can be added to it."""
        return len(self._optimizers) == 1 and _takes_members(self._optimizers[0])

    def _require_room(self, items: Sequence[Item]) -> None:
        """Refuses values that are to train, and that the optimizers could not train."""
        optimizers = self._optimizers
        missing = self._missing(items)
        if missing and not self._can_add():
            names = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
            raise EngineError(
                f'"{missing[0].path}" is to train, but is in no optimizer, and FreezeCallback '
                f"cannot add it to {names or 'none'}. Make each optimizer with all that it will "
                "ever train, frozen or not, and freeze what none is to train."
            )
        halves = {id(item.value.native): item for item in items if is_half(item.value.native)}
        for optimizer in optimizers:
            held = [halves[id(tensor)] for tensor in _members(optimizer) if id(tensor) in halves]
            if held and not _takes_masters(optimizer):
                raise EngineError(
                    f'"{held[0].path}" is {held[0].value.dtype}, which rounds small updates away, '
                    f"and {type(optimizer).__name__} cannot step on a float32 copy of it. Make the "
                    "model float32, and train with mixed precision."
                )

    def _add_to_optimizer(self, items: Sequence[Item]) -> None:
        """Gives the optimizer what has been released, and frees the state of what is frozen."""
        trainable = [item for item in items if item.trainable]
        self._require_room(trainable)
        for item in self._missing(trainable):
            pick = min if item.role in _UNDECAYED else max
            groups = self._optimizers[0].param_groups
            group = pick(groups, key=lambda group: group.get("weight_decay", 0))
            group["params"].append(item.value.native)
            group.get("param_names", []).append(item.path)
        for optimizer in self._optimizers:
            _prepare(optimizer)
        if self._can_add():
            for item in items:
                if not (item.trainable or item.paused):
                    self._optimizers[0].state.pop(item.value.native, None)


def sharding_refusal() -> EngineError:
    return EngineError(
        "FreezeCallback cannot follow FSDP or DeepSpeed, which replace the model's parameters. "
        "Use DDP, or shard the model with torch's fully_shard and train it with a uf.Trainer."
    )


def _learnable(items: Iterable[Item]) -> list[Item]:
    return [item for item in items if item.value.nature == "learnable"]


def _tensors(block: Block) -> dict[str, Tensor]:
    return {item.path: item.value.native for item in snapshot(block)[1]}


def _innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside accelerate's wrappers."""
    inner = vars(optimizer).get("optimizer")
    return optimizer if inner is None else _innermost(inner)


def _delegates(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that one hands its work to, as ZeroRedundancyOptimizer does."""
    found: list[object] = []
    for part in vars(optimizer).values():
        if isinstance(part, dict):
            found += part.values()
        elif isinstance(part, list | tuple):
            found += part
        else:
            found.append(part)
    return [part for part in found if isinstance(part, Optimizer)]


def _members(optimizer: Optimizer) -> list[Tensor]:
    groups = (group for each in (optimizer, *_delegates(optimizer)) for group in each.param_groups)
    return [tensor for group in groups for tensor in group["params"]]


def _takes_members(optimizer: Optimizer) -> bool:
    """Whether it would train a tensor that is appended to one of its groups."""
    if not optimizer.param_groups or isinstance(optimizer, LBFGS):
        return False
    return all(other.param_groups is optimizer.param_groups for other in _delegates(optimizer))


def _takes_masters(optimizer: Optimizer) -> bool:
    return _takes_members(optimizer) and not _delegates(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    """Gives an optimizer what its present members need."""
    trainable = [tensor for tensor in _members(optimizer) if tensor.requires_grad]
    if any(map(is_half, trainable)):
        _give_masters(optimizer)
    if type(optimizer) is Adagrad:  # older releases of torch make its state only once
        for tensor in trainable:
            if not optimizer.state[tensor]:
                optimizer.state.update(Adagrad([tensor], **optimizer.defaults).state)


def _give_masters(optimizer: Optimizer) -> None:
    if optimizer not in _with_masters and _takes_masters(optimizer):
        _with_masters.add(optimizer)
        Masters(optimizer)


def _save(weak: ReferenceType[Optimizer], block: Block) -> dict[str, object]:
    """An optimizer's `state_dict`, with the paths of its members."""
    optimizer = weak()
    assert optimizer is not None
    saved = type(optimizer).state_dict(optimizer)
    groups = optimizer.param_groups
    if len(saved.get("param_groups", ())) == len(groups):
        key, records = "param_groups", saved["param_groups"]
    else:
        key, records = _GROUPS, [{}] * len(groups)
    paths = {id(tensor): path for path, tensor in _tensors(block).items()}
    members = ([paths.get(id(tensor)) for tensor in group["params"]] for group in groups)
    noted = [record | {_PATHS: held} for record, held in zip(records, members, strict=True)]
    return saved | {key: noted}


def _load(
    weak: ReferenceType[Optimizer], block: Block, carried: set[str], state_dict: Mapping[str, Any]
) -> None:
    """An optimizer's `load_state_dict`, for the members that it had when it was saved."""
    optimizer = weak()
    assert optimizer is not None
    saved = dict(state_dict)
    records = saved.pop(_GROUPS, None) or saved.get("param_groups", ())
    fits = len(records) == len(optimizer.param_groups)
    if records and fits and all(_PATHS in record for record in records):
        tensors = _tensors(block)
        _regroup(optimizer, records, tensors)
        for path, tensor in records[0].get(_VALUES, {}).items():
            tensors[path].data.copy_(tensor)
            carried.add(path)
    if any(map(is_half, _members(optimizer))):  # or torch would round their state to 16 bits
        _give_masters(optimizer)
    type(optimizer).load_state_dict(optimizer, saved)
    for group in optimizer.param_groups:
        group.pop(_VALUES, None)


def _regroup(
    optimizer: Optimizer, records: Sequence[Mapping[str, Any]], tensors: Mapping[str, Tensor]
) -> None:
    """Gives each group the members that it had, with all that had been released by then."""
    if lost := [p for record in records for p in record[_PATHS] if p and p not in tensors]:
        raise CheckpointError(
            f'The saved optimizer holds "{lost[0]}", which the model lacks. '
            "Make the model as it was when it was saved."
        )
    ours = set(map(id, tensors.values()))
    for group, record in zip(optimizer.param_groups, records, strict=True):
        others = [tensor for tensor in group["params"] if id(tensor) not in ours]
        if len(others) == record[_PATHS].count(None):  # or torch will refuse the state
            group["params"][:] = [tensors[p] if p else others.pop(0) for p in record[_PATHS]]


def _following(forward: Callable[..., object]) -> Callable[..., object]:
    def following(ddp: DistributedDataParallel, /, *args: object, **kwargs: object) -> object:
        if torch.is_grad_enabled():
            follow_flags(ddp)
        return forward(ddp, *args, **kwargs)

    return following


_DDP_FOLLOWS = Patch(DDP_FORWARD, _following)
