"""`optimizer.build(block)`: a torch optimizer that follows the policy."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from unifreeze.backend import Feed, Item, Options
from unifreeze.backend._stepping import MASTER
from unifreeze_torch._step._masters import Masters
from unifreeze_torch._step._update import can_fuse
from unifreeze_torch._view._guards import regrouping
from unifreeze_torch._widened import is_half

_CLASSES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def build_optimizer(feed: Feed) -> Optimizer:
    """An optimizer over all values. Frozen ones cost nothing until they get a gradient."""
    members = feed.read()[1]
    groups = _grouped(members)
    # The fused SGD cannot mix values that have momentum with values that have none yet.
    dense = not any(getattr(item.layer.inner, "sparse", False) for item, _ in members)
    fused = (
        feed.default.algorithm != "sgd" and dense and can_fuse([i.value.native for i, _ in members])
    )
    optimizer = _CLASSES[feed.default.algorithm](
        [{"params": tensors, **_arguments(options)} for options, tensors in groups.items()],
        **_arguments(feed.default),
        fused=fused or None,
    )
    optimizer.register_step_pre_hook(_Follower(feed, list(groups)))
    Masters(optimizer)
    return optimizer


class _Follower:
    """Before each step, it regroups the optimizer if the policy has changed, and sets rates."""

    def __init__(self, feed: Feed, groups: list[Options]) -> None:
        self._feed = feed
        self._groups = groups

    def __call__(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._feed.changed():
            with regrouping(optimizer):
                self._follow(optimizer, self._feed.read()[1])
        # The count lives in a group, so that state_dict() saves it.
        step = optimizer.param_groups[0].get("unifreeze_step", 0)
        optimizer.param_groups[0]["unifreeze_step"] = step + 1
        for options, group in zip(self._groups, optimizer.param_groups, strict=False):
            if callable(options.lr):
                group["lr"] = float(options.lr(step))

    def _follow(self, optimizer: Optimizer, members: list[tuple[Item, Options]]) -> None:
        groups = _grouped(members)
        for options, group in zip(self._groups, optimizer.param_groups, strict=False):
            group["params"] = groups.pop(options, [])
        for options, tensors in groups.items():
            optimizer.add_param_group({"params": tensors, **_arguments(options)})
            optimizer.param_groups.insert(len(self._groups), optimizer.param_groups.pop())
            self._groups.append(options)
        held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        held -= {
            id(item.value.native) for item, _ in members if not (item.trainable or item.paused)
        }
        for tensor, state in list(optimizer.state.items()):
            if id(tensor) not in held:
                del optimizer.state[tensor]
                continue
            for name, moment in state.items():
                if getattr(moment, "ndim", 0):  # the value may have been resized, or cast
                    state[name] = _fitted(moment, tensor)
            if not is_half(tensor):
                state.pop(MASTER, None)


def _fitted(moment: Tensor, tensor: Tensor) -> Tensor:
    dtype = torch.float32 if is_half(tensor) else tensor.dtype
    if moment.shape == tensor.shape:
        return moment.to(tensor.device, dtype)
    shared = tuple(slice(min(sizes)) for sizes in zip(moment.shape, tensor.shape, strict=True))
    fitted = torch.zeros_like(tensor, dtype=dtype)
    fitted[shared] = moment[shared]
    return fitted


def _grouped(members: list[tuple[Item, Options]]) -> dict[Options, list[Tensor]]:
    groups: dict[Options, list[Tensor]] = {}
    for item, options in members:
        groups.setdefault(options, []).append(item.value.native)
    return groups


def _arguments(options: Options) -> dict[str, Any]:
    own = ("momentum", "nesterov") if options.algorithm == "sgd" else ("betas", "eps")
    arguments = {name: getattr(options, name) for name in (*own, "weight_decay")}
    return {"lr": float(options.rate(0)), **arguments}
