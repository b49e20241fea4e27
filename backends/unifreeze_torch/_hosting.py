"""What the two `FreezeCallback`s share: keeping a host's optimizers and DDP in line."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakSet

import torch

from unifreeze import Block, Cache, CheckpointError, EngineError, Schedule
from unifreeze.backend import Item, snapshot
from unifreeze.hosted import HostedRun
from unifreeze_torch._internals import DDP_FORWARD, OPTIMIZER_LOAD, Patch
from unifreeze_torch._view._ddp_check import follow_flags

_PATHS = "unifreeze_paths"  # in a saved group: each member's path, or None if it is not the block's
_VALUES = "unifreeze_values"  # in the first: those that have trained and that the host won't save
_UNDECAYED = "bias", "norm_weight", "norm_bias"
_hosts: WeakSet["Host"] = WeakSet()


class HostCallback:
    def __init__(
        self,
        block: Block,
        schedule: Schedule | None = None,
        cache: str | Cache = "auto",
        audit: bool = True,
        *,
        frozen_dropout: bool = True,
    ) -> None:
        if getattr(block, "engine", "torch") != "torch":
            raise EngineError(f"FreezeCallback takes a Block on torch, not on {block.engine}.")
        self._host = Host(HostedRun(block, schedule, cache, audit, frozen_dropout))

    @property
    def plan(self) -> str:
        """What the fast paths have done in the last run."""
        return self._host.run.plan

    @property
    def report(self) -> Any:
        """What the audit has found in the last run, or None without one."""
        return self._host.run.report


class Host:
    def __init__(self, run: HostedRun) -> None:
        self.__setstate__(run)

    def __getstate__(self) -> HostedRun:
        return self.run

    def __setstate__(self, run: HostedRun) -> None:
        self.run, self._stack = run, ExitStack()
        self._optimizers: list[Any] = []
        self.saves: Callable[[str], bool] = lambda path: True  # whether the host's files hold it
        self.unsaved: set[str] = set()
        _hosts.add(self)
        _regroup_before_loads()

    def begin(self, model: Any, optimizers: Sequence[Any]) -> None:
        self.end(failed=True)
        if set(map(id, model.parameters())).isdisjoint(map(id, self.tensors().values())):
            raise EngineError(
                "FreezeCallback's block is no part of the model that is being trained. "
                "Call uf.wrap on that model, not on a copy."
            )
        self._optimizers = [_innermost(optimizer) for optimizer in optimizers]
        for optimizer in self._optimizers:
            if not vars(optimizer).get(_PATHS):  # it may save after the run has ended
                vars(optimizer)[_PATHS] = True
                optimizer.register_state_dict_post_hook(
                    partial(_note_paths, self.run.block, self.unsaved)
                )
        self.run.begin()
        self._stack.enter_context(_DDP_FOLLOWS)

    def advance(self, epoch: int, step: int) -> None:
        if (items := self.run.advance(epoch, step)) is not None:
            self._note_unsaved(items)
            self._enrol([item for item in items if item.value.nature == "learnable"])

    def end(self, failed: bool = False) -> None:
        self._stack.close()
        self._optimizers = []
        self.run.end(failed)

    def tensors(self) -> dict[str, Any]:
        return {item.path: item.value.native for item in snapshot(self.run.block)[1]}

    def _note_unsaved(self, items: Sequence[Item]) -> None:
        moving = (i.path for i in items if i.state.free and i.value.nature != "buffer")
        if fresh := [path for path in moving if not (self.saves(path) or path in self.unsaved)]:
            self.unsaved.update(fresh)
            warnings.warn(
                f'"{fresh[0]}" may change, but PEFT saves only its adapters. The run can resume '
                "from its checkpoints. Keep the trained model with block.save(path).",
                stacklevel=2,
            )

    def _enrol(self, items: Sequence[Item]) -> None:
        """Gives the optimizer what has been released, and frees the state of what is frozen."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        held = {id(tensor) for group in groups for tensor in group["params"]}
        missing = [item for item in items if item.trainable and id(item.value.native) not in held]
        if len(self._optimizers) != 1:
            if missing:
                warnings.warn(
                    f'"{missing[0].path}" is trainable, but none of the {len(self._optimizers)} '
                    "optimizers holds it. Give one of them all that it is to train, frozen or not.",
                    stacklevel=2,
                )
            return
        for item in missing:
            pick = min if item.role in _UNDECAYED else max
            group = pick(groups, key=lambda group: group.get("weight_decay", 0))
            group["params"].append(item.value.native)
            group.get("param_names", []).append(item.path)
        for item in items:
            if not (item.trainable or item.paused):
                self._optimizers[0].state.pop(item.value.native, None)


def _innermost(optimizer: Any) -> Any:
    """Without accelerate's wrapper."""
    return _innermost(optimizer.optimizer) if "optimizer" in vars(optimizer) else optimizer


def _note_paths(block: Block, unsaved: set[str], optimizer: Any, saved: Any) -> None:
    tensors = {item.path: item.value.native for item in snapshot(block)[1]}
    paths = {id(tensor): path for path, tensor in tensors.items()}
    if unsaved:
        saved["param_groups"][0][_VALUES] = {path: tensors[path].detach() for path in unsaved}
    for group, record in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        record[_PATHS] = [paths.get(id(tensor)) for tensor in group["params"]]


@cache
def _regroup_before_loads() -> None:
    """transformers' Trainer loads an optimizer's state before any callback has seen it."""
    Patch(OPTIMIZER_LOAD, _regrouping).install()


def _regrouping(load: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @wraps(load)
    def load_state_dict(optimizer: Any, state_dict: Any) -> Any:
        _regroup(optimizer, state_dict.get("param_groups", ()))
        return load(optimizer, state_dict)

    return load_state_dict


def _regroup(optimizer: Any, saved: Sequence[Any]) -> None:
    """Gives each group the members that it had, with all that had been released by then."""
    groups = optimizer.param_groups
    if len(saved) != len(groups) or not all(_PATHS in record for record in saved):
        return
    held = {id(tensor) for group in groups for tensor in group["params"]}
    for host in list(_hosts):
        tensors = host.tensors()
        if held.isdisjoint(ours := set(map(id, tensors.values()))):
            continue
        if lost := [p for record in saved for p in record[_PATHS] if p and p not in tensors]:
            raise CheckpointError(
                f'The saved optimizer holds "{lost[0]}", which the model lacks. '
                "Make the model as it was when it was saved."
            )
        for group, record in zip(groups, saved, strict=True):
            others = [tensor for tensor in group["params"] if id(tensor) not in ours]
            if len(others) == record[_PATHS].count(None):  # or torch will refuse the state
                group["params"] = [tensors[p] if p else others.pop(0) for p in record[_PATHS]]
        for path, tensor in saved[0].get(_VALUES, {}).items():
            tensors[path].data.copy_(tensor)
            host.unsaved.add(path)
        return


def _following(forward: Any) -> Any:
    def following(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            follow_flags(ddp)
        return forward(ddp, *args, **kwargs)

    return following


_DDP_FOLLOWS = Patch(DDP_FORWARD, _following)
