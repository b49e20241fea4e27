"""A policy, a schedule and the fast paths under transformers' `Trainer`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState

from unifreeze import CheckpointError
from unifreeze.backend import Item, snapshot
from unifreeze_torch._build._peft_saves import keep_in_saves, left_out_by_peft, prepare_to_resume
from unifreeze_torch._external import BaseFreezeCallback, Host, sharding_refusal
from unifreeze_torch._internals import shadowed
from unifreeze_torch._prefix._verdicts import taking_loss_of
from unifreeze_torch._view._view import unwrap

__all__ = ["FreezeCallback"]
_KEY = "unifreeze"  # in trainer_state.json. The Trainer would rebuild a class of this name.


class FreezeCallback(BaseFreezeCallback, TrainerCallback):
    """Trains a block under a `Trainer` by its policy, with the fast paths and an audit.

    It applies the schedule, hands released values to the optimizer and to DDP, and keeps the
    policy in the `Trainer`'s checkpoints. The schedule's stage at 0 applies at once.

    Args:
        block: The model, or a part of it.
        schedule: Policies to apply at set epochs, or at set steps of the optimizer.
        cache: As for `uf.fast`.
        audit: Whether to raise `FreezeViolation` if a frozen value moves, or if other code undoes
            a freeze or a release.
        frozen_dropout: As for `uf.fast`.
        skip_padding: As for `uf.fast`.
    """

    _files: "_Files | None" = None  # while `Trainer.train` runs

    def on_train_begin(
        self, args: object, state: TrainerState, control: object, **given: Any
    ) -> None:
        if (saved := state.stateful_callbacks.get(_KEY)) is not None:
            self._host.run.restore(saved["attributes"])
        self._host.begin(given["model"], [given["optimizer"]])
        if self._files is not None:
            self._files.begin()

    def on_step_begin(
        self, args: object, state: TrainerState, control: object, **_: object
    ) -> None:
        items = self._host.advance(int(state.epoch or 0), state.global_step)
        if items is not None and self._files is not None:
            self._files.keep(_paths(item for item in items if item.state.free))

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._note(state)

    def on_epoch_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._note(state)

    def on_train_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if self._files is None:  # or else the audit also sees what later callbacks do
            self._host.end()

    def _note(self, state: TrainerState) -> None:
        """Puts the policy into the Trainer's state, since no callback runs just before a save."""
        attributes = self._host.run.state()
        if self._files is not None:
            attributes["base_values"] = list(self._files.base_values)
        state.stateful_callbacks[_KEY] = {"args": {}, "attributes": attributes}

    @contextmanager
    def _attending(self, trainer: Trainer) -> Iterator[None]:
        """Surrounds `trainer.train`."""
        if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled or trainer.is_deepspeed_enabled:
            raise sharding_refusal()
        self._files = _Files(self._host, trainer)
        try:
            with self._files.wrapping(), _marking_steps(trainer):
                yield
            self._host.end()
        finally:
            self._files = None
            self._host.end(failed=True)


class _Files:
    """Sees to it that a Trainer's checkpoints hold all that trains, and that it loads all that."""

    def __init__(self, host: Host, trainer: Trainer) -> None:
        self._host, self._trainer = host, trainer
        # The values that PEFT would not save and that may have changed, by path. With each, what
        # it was before, where an earlier checkpoint may be loaded that does not hold it.
        self.base_values: dict[str, Tensor | None] = {}
        self._unloaded: set[str] = set()

    @contextmanager
    def wrapping(self) -> Iterator[None]:
        """Wraps the Trainer's saving and loading, of which it tells no callback."""
        wrappers: dict[str, Callable[..., object]] = {
            "save_model": self._save_model,
            "_load_from_checkpoint": self._load_model,
            "_issue_warnings_after_load": self._after_load,
            "_load_optimizer_and_scheduler": self._load_optimizer,
            "_load_best_model": self._load_best,
        }
        with ExitStack() as stack:
            for name, wrapper in wrappers.items():
                stack.enter_context(shadowed(self._trainer, name, wrapper))
            yield

    def begin(self) -> None:
        """Refuses a run that would lose values. A checkpoint's policy is restored by now."""
        host = self._host
        coming = _paths(host.run.releases())
        self._left_out(coming)  # refuses now what could not be saved later
        free = _paths(item for item in snapshot(host.run.block)[1] if item.state.free)
        if lost := sorted(self._unloaded.intersection(free)):
            raise CheckpointError(
                f'The Trainer has not loaded "{lost[0]}", since the checkpoint holds it under '
                "another name. Open that folder with from_pretrained, and train on from there."
            )
        if host.carried and self._trainer.args.load_best_model_at_end:
            raise CheckpointError(
                f'The earlier checkpoints hold no "{min(host.carried)}" beside the adapter, '
                "so the best one cannot be loaded whole. Resume without load_best_model_at_end."
            )
        self.keep(host.carried)

    def keep(self, paths: Iterable[str]) -> None:
        """Has every save from now on hold these values, which are about to change."""
        fresh = self._left_out(path for path in paths if path not in self.base_values)
        keep_in_saves(self._model, fresh.values())
        goes_back = self._trainer.args.load_best_model_at_end
        for path, tensor in fresh.items():
            self.base_values[path] = tensor.detach().to("cpu", copy=True) if goes_back else None

    @property
    def _model(self) -> nn.Module:
        return unwrap(self._trainer.model)

    def _left_out(self, paths: Iterable[str]) -> dict[str, Tensor]:
        tensors = self._host.tensors()
        return left_out_by_peft(self._model, {p: tensors[p] for p in paths if p in tensors})

    def _save_model(self, plain: Callable[..., None], *args: object, **options: object) -> None:
        # By default a ViT is saved under older names, which a run that resumes passes over.
        with ExitStack() as stack:
            if isinstance(self._model, PreTrainedModel):
                stack.enter_context(shadowed(self._model, "save_pretrained", _under_own_names))
            plain(*args, **options)

    def _load_model(self, plain: Callable[..., None], folder: str, *args: object) -> None:
        prepare_to_resume(self._model, Path(folder))
        if (file := Path(folder, "trainer_state.json")).exists():
            saved = TrainerState.load_from_json(file).stateful_callbacks.get(_KEY, {})
            self.keep(saved.get("attributes", {}).get("base_values", ()))
        plain(folder, *args)

    def _after_load(self, plain: Callable[[object], None], result: Any) -> None:
        """Notes the values that a load has passed over, for keys that the model did not know."""
        if result.unexpected_keys:
            held = self._model.state_dict(keep_vars=True)
            missing = set(result.missing_keys)
            loaded = {id(tensor) for name, tensor in held.items() if name not in missing}
            unloaded = {id(held[name]) for name in missing & held.keys()} - loaded
            self._unloaded = {p for p, t in self._host.tensors().items() if id(t) in unloaded}
        plain(result)

    def _load_optimizer(self, plain: Callable[[str | None], None], folder: str | None) -> None:
        self._host.adopt([self._trainer.optimizer])
        plain(folder)

    def _load_best(self, plain: Callable[[], None]) -> None:
        self._host.end()  # what is frozen now may have been training then, which is no fault
        tensors = self._host.tensors()
        for path, before in self.base_values.items():
            assert before is not None
            tensors[path].data.copy_(before)
        plain()


def _marking_steps(trainer: Trainer) -> AbstractContextManager[object]:
    """Tells the fast paths of each step that takes the model's own loss, and nothing else of it."""
    steps = "training_step", "compute_loss"
    stock = all(getattr(trainer, name) == getattr(Trainer, name).__get__(trainer) for name in steps)
    if not (stock and trainer.compute_loss_func is None and trainer.label_smoother is None):
        return nullcontext()

    def step(plain: Callable[..., object], *args: object, **options: object) -> object:
        with taking_loss_of(unwrap(trainer.model)):
            return plain(*args, **options)

    return shadowed(trainer, "training_step", step)


def _paths(items: Iterable[Item]) -> list[str]:
    """The paths of weights and statistics. Other buffers are free unless a model was frozen."""
    return [item.path for item in items if item.value.nature != "buffer"]


def _under_own_names(plain: Callable[..., None], *args: object, **options: object) -> None:
    plain(*args, **{"save_original_format": False, **options})


def _attended(plain: Callable[..., object]) -> Callable[..., object]:
    """Wraps `Trainer.train`, since transformers tells no callback of an exception."""

    @wraps(plain)
    def train(trainer: Trainer, *args: object, **options: object) -> object:
        with ExitStack() as stack:
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, FreezeCallback):
                    stack.enter_context(callback._attending(trainer))
            return plain(trainer, *args, **options)

    return train


Trainer.train = _attended(Trainer.train)
