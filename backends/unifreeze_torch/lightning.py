"""A policy, a schedule and the fast paths under Lightning."""

import warnings
from typing import Any

try:
    from lightning.pytorch import Callback
except ModuleNotFoundError:  # the same code is also published under this name
    from pytorch_lightning import Callback

from unifreeze_torch._hosting import HostCallback

__all__ = ["FreezeCallback"]


class FreezeCallback(HostCallback, Callback):
    """Trains a block under Lightning by its policy, with the fast paths and an audit.

    It applies the schedule, hands released values to the optimizer and to DDP, and keeps the
    policy in Lightning's checkpoints. The schedule's stage at 0 applies at once.

    Args:
        block: The model, or a part of it.
        schedule: Policies to apply at set epochs, or at set steps of the optimizer.
        cache: As for `uf.fast`.
        audit: Whether to raise `FreezeViolation` at the end if a frozen value has moved.
        frozen_dropout: As for `uf.fast`.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero and "MultiProcessing" in type(trainer.strategy.launcher).__name__:
            warnings.warn(
                "Lightning hands only the weights back from processes that it spawns, so the "
                "block that you hold will keep its old policy. Use the strategy ddp.",
                stacklevel=2,
            )
        self._host.begin(pl_module, trainer.optimizers)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._host.advance(trainer.current_epoch, trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        self._host.advance(trainer.current_epoch, trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        # Later callbacks and the module may still write weights, as an average of them does.
        # The strategy's turn comes after theirs, and before the model leaves its device.
        strategy, earlier = trainer.strategy, trainer.strategy.on_train_end

        def last() -> None:
            vars(strategy).pop("on_train_end", None)
            earlier()
            self._host.end()

        strategy.on_train_end = last

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        vars(trainer.strategy).pop("on_train_end", None)
        self._host.end(failed=True)

    def state_dict(self) -> dict[str, Any]:
        return self._host.run.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._host.run.restore(state_dict)
