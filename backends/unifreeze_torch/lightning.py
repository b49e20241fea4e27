"""A policy, a schedule and the fast paths under Lightning."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError:  # the same code is also published under this name
    from pytorch_lightning import Callback, LightningModule, Trainer

import torch
from torch import Tensor, nn

from unifreeze import EngineError
from unifreeze.backend import Item
from unifreeze_torch._external import BaseFreezeCallback, sharding_refusal
from unifreeze_torch._internals import NormBase, shadowed
from unifreeze_torch._view._pins import fixed_rows, is_pinned

__all__ = ["FreezeCallback"]
_SHARDING = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


class FreezeCallback(BaseFreezeCallback, Callback):
    """Trains a block under Lightning by its policy, with the fast paths and an audit.

    It applies the schedule, hands released values to the optimizer and to DDP, and keeps the
    policy in Lightning's checkpoints. The schedule's stage at 0 applies at once.

    Args:
        block: The model, or a part of it.
        schedule: Policies to apply at set epochs, or at set steps of the optimizer.
        cache: As for `uf.fast`.
        audit: Whether to raise `FreezeViolation` if a frozen value moves, or if other code undoes
            a freeze or a release.
        frozen_dropout: As for `uf.fast`.
        skip_padding: As for `uf.fast`.
    """

    _spawned_with: Mapping[str, object] | None = None  # the policy that the first process keeps
    _averages: "_Averages | None" = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if not _SHARDING.isdisjoint(cls.__name__ for cls in type(trainer.strategy).__mro__):
            raise sharding_refusal()
        spawned = "MultiProcessing" in type(trainer.strategy.launcher).__name__
        if spawned and self._host.run.has_stages_left:
            raise _spawning_refusal()
        self._spawned_with = self._host.run.block.get_trainable() if spawned else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._host.adopt(trainer.optimizers)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._host.begin(pl_module, trainer.optimizers)
        self._averages = _Averages(pl_module, trainer.callbacks)
        self._host.until_end.callback(delattr, self, "_averages")
        for owner, name, wrapper in self._averages.wrappers():
            self._host.until_end.enter_context(shadowed(owner, name, wrapper))
        self._advance(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, index: int
    ) -> None:
        self._advance(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Later callbacks and the module may still write weights, as an average of them does.
        # The strategy's turn comes after theirs, and before the model leaves its device.
        def last(plain: Callable[[], None]) -> None:
            plain()
            self._host.end()

        self._host.until_end.enter_context(shadowed(trainer.strategy, "on_train_end", last))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._host.end(failed=True)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # a tuner ends its runs without any other call
            self._host.end(failed=True)

    def state_dict(self) -> dict[str, object]:
        return self._host.run.state()

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        self._host.run.restore(state_dict)

    def _advance(self, trainer: Trainer) -> None:
        items = self._host.advance(trainer.current_epoch, trainer.global_step)
        if items is None:
            return
        if self._spawned_with not in (None, self._host.run.block.get_trainable()):
            raise _spawning_refusal()
        if self._averages is not None:
            self._averages.follow(items)


def _spawning_refusal() -> EngineError:
    return EngineError(
        "The policy changes during this run, but Lightning hands only the weights back from "
        'processes that it spawns. Your block would keep its old policy. Use strategy="ddp".'
    )


class _Averages:
    """Keeps what is frozen exact in the copies of a model that Lightning's callbacks average.

    They write those copies back to the model, and the mean of equal numbers may be rounded.
    """

    def __init__(self, model: nn.Module, callbacks: list[Callback]) -> None:
        self._model = model
        self._callbacks = [c for c in callbacks if getattr(c, "_average_model", None) is not None]
        self._held: list[Item] = []

    def wrappers(self) -> Iterator[tuple[object, str, Callable[..., object]]]:
        """The methods to wrap. StochasticWeightAveraging updates its copy, others ask the copy."""
        for callback in self._callbacks:
            yield callback, "update_parameters", self._update
            yield vars(callback)["_average_model"], "update_parameters", self._update
            yield callback, "reset_batch_norm_and_save_state", partial(_reset_norms, callback)

    def follow(self, items: list[Item]) -> None:
        self._held = [item for item in items if not item.state.free or item.state.rows is not None]
        self._copy_frozen()

    def _update(self, plain: Callable[..., None], *args: object) -> None:
        plain(*args)
        self._copy_frozen()

    def _copy_frozen(self) -> None:
        for callback in self._callbacks:
            average = vars(callback)["_average_model"]
            if isinstance(average, torch.optim.swa_utils.AveragedModel):
                average = average.module
            copies = dict(zip(map(id, _tensors(self._model)), _tensors(average), strict=False))
            for item in self._held:
                tensor = item.value.native
                copy = copies.get(id(tensor))
                if copy is None or copy.shape != tensor.shape:
                    continue
                wanted = tensor.detach().to(copy)
                if item.state.rows is not None:
                    rows = torch.tensor(item.state.rows, device=copy.device)
                    axis = item.state.axis
                    wanted = wanted.index_copy(axis, rows, copy.data.index_select(axis, rows))
                copy.data.copy_(wanted)


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    """A model's tensors, in the order by which Lightning pairs a model with its average."""
    return chain(model.parameters(), model.buffers())


def _reset_norms(swa: Callback, plain: Callable[[nn.Module], None], model: nn.Module) -> None:
    """Lets StochasticWeightAveraging reset only those statistics that may move."""
    live = [m for m in model.modules() if isinstance(m, NormBase) and not is_pinned(m)]
    free = [norm for norm in live if fixed_rows(norm) is None]
    with shadowed(model, "modules", lambda _: iter(free)):
        plain(model)
    for norm in live:
        if fixed_rows(norm) is not None:
            swa.momenta[norm] = norm.momentum
            norm.momentum = None
            norm.reset_running_stats()  # which keeps its frozen rows
