"""A policy, a schedule and the fast paths under transformers' `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from unifreeze_torch._hosting import HostCallback

__all__ = ["FreezeCallback"]
_PEFTS = "modules_to_save", "trainable_tokens", "prompt_encoder"  # beside its adapters
_KEY = "unifreeze"  # in trainer_state.json. The Trainer would rebuild a class of this name.


class FreezeCallback(HostCallback, TrainerCallback):
    """Trains a block under a `Trainer` by its policy, with the fast paths and an audit.

    It applies the schedule, hands released values to the optimizer and to DDP, and keeps the
    policy in the `Trainer`'s checkpoints. The schedule's stage at 0 applies at once.

    Args:
        block: The model, or a part of it.
        schedule: Policies to apply at set epochs, or at set steps of the optimizer.
        cache: As for `uf.fast`.
        audit: Whether to raise `FreezeViolation` at the end if a frozen value has moved.
        frozen_dropout: As for `uf.fast`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if (saved := state.stateful_callbacks.get(_KEY)) is not None:
            self._host.run.restore(saved["attributes"])
        if hasattr(given["model"], "peft_config"):
            own = (getattr(getattr(given["model"], "base_model", None), "prefix", "lora_"), *_PEFTS)
            self._host.saves = lambda path: any(part in path for part in own)
        self._host.begin(given["model"], [given["optimizer"]])

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._host.advance(int(state.epoch or 0), state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._note(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._note(state)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_training_stop:  # the best weights may be loaded next, which is no fault
            self._host.end()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._host.end()

    def _note(self, state: Any) -> None:
        """No callback runs just before a save, and any of them may ask for one."""
        state.stateful_callbacks[_KEY] = {"args": {}, "attributes": self._host.run.state()}
