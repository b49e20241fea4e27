"""One run of `finetune` on one engine: training under an audit, saving and resuming."""

import hashlib
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import unifreeze as uf
from unifreeze._checkpoint._manifest import require_version, typed
from unifreeze._checkpoint._saving import write_snapshot
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._cli._classifier import SECTION, Classifier, classifier_in, save_model
from unifreeze._cli._data._tokenizing import Tokenizing
from unifreeze._cli._job import Job
from unifreeze._cli._report import Result, save_report
from unifreeze._cli._tasks import Classes, Targets
from unifreeze._cli._terminal import say
from unifreeze._engines import is_main_process
from unifreeze._training._interrupts import ForcedInterrupt, uninterrupted
from unifreeze._training._resume import FILE, snapshot_trainer

MODEL_FILE = "model.safetensors"
REPORT_FILE = "report.html"
_HEAD_RATE = 1e-2
_NEW_RATE = 1e-3  # of adapters and a head's inner layers
_LOADED_RATE = 1e-4  # the head's rate would wreck pretrained features
_RUN = "finetune"  # the section of a saved run's manifest
_RUN_VERSION = 2


@dataclass(frozen=True)
class Settings:
    """The options that `finetune` has and `search` has not."""

    last: int | None
    policy: uf.Policy
    unfreeze: tuple[str, ...]
    epochs: int
    patience: int | None
    lr: float | None


class Interrupted(Exception):
    """Ctrl-C stopped a run, which can be resumed from its folder."""


def require_free(folder: Path, resume: bool) -> None:
    saved = [name for name in (FILE, MODEL_FILE) if (folder / name).exists()]
    if saved and not (resume and FILE in saved):
        fix = "Pass --resume to go on with it, or" if FILE in saved else "Remove it, or"
        raise uf.CheckpointError(f'"{folder}" holds an earlier run. {fix} choose another --out.')


def saved_classifier(folders: Iterable[Path]) -> Classifier | None:
    runs = (folder / FILE for folder in folders if (folder / FILE).exists())
    return next((found for run in runs if (found := classifier_in(Weights(run)))), None)


def tune(job: Job, settings: Settings, engine: str, folder: Path | None) -> Result:
    start = time.perf_counter()
    run = _Run(job, settings, engine, folder)
    try:
        return _complete(run, job, engine, folder, start)
    except KeyboardInterrupt:
        if folder is None or not (folder / FILE).exists():
            raise
        raise Interrupted(folder) from None


def _complete(run: "_Run", job: Job, engine: str, folder: Path | None, start: float) -> Result:
    # Resuming inside the audit also checks the saved frozen values against the pretrained ones.
    with uf.audit(run.net, fail_on=()) as report:
        run.resume()
        epoch, logits = run.train()
    counts = run.net.summary(0).to_dict()
    _, labels = job.held_out
    result = Result(
        engine=engine,
        scores=job.task.scores(logits, labels),
        epoch=epoch,
        trainable=counts["trainable"],
        frozen=counts["frozen"],
        moved=report.moved,
        seconds=time.perf_counter() - start,
    )
    if folder is not None and is_main_process(run.net._place.backend):
        save_report(folder / REPORT_FILE, job, result, run.net, run.trainer.history, logits)
        say(f"{engine}: saved {folder / MODEL_FILE}. See {folder / REPORT_FILE}.")
    return result


class _Run:
    def __init__(self, job: Job, settings: Settings, engine: str, folder: Path | None) -> None:
        self._job = job
        self._settings = settings
        self._folder = folder
        version, self._saved_options = _saved_run(folder)
        # A run of version 1 keeps the layers that it began with, and so stays one.
        self._version = version or _RUN_VERSION
        self.net, head = job.make_block(engine, settings.last, stock=self._version > 1)
        _choose_values(self.net, settings, adapted=bool(job.lora))
        self.trainer = uf.Trainer(
            self.net,
            optimizer=_optimizer(self.net, head, settings.lr),
            metrics={job.task.ranking: self._score},
            **job.trainer_options(),
        )
        self._state = self.trainer._train_state
        self._head = head
        self._classifier = Classifier(job.task, job.steps, engine, job.model.saved)
        self._extra = {SECTION: self._classifier.to_dict()}
        self._latest: NDArray[np.float32] | None = None  # the logits of the held-out examples
        self._kept: NDArray[np.float32] | None = None  # those of the epoch to end with
        self._saved_at: tuple[int, int] | None = None  # the epoch and the batch
        steps = job.steps
        # A resumed run must have these in common with the saved one. Version 1 lacks most.
        self._options = {
            "--task": None if isinstance(job.task, Classes) else job.task.name,
            "--data": job.data.digest(),
            "--model": _digest(self.net),
            "--image-size": None if isinstance(steps, Tokenizing) else steps.size[0],
            "--max-length": steps.length if isinstance(steps, Tokenizing) else None,
            "--lr": settings.lr,
            "--batch-size": job.batch_size,
            "--seed": job.seed or None,
            "--augment": job.augment or None,
            "--views": job.views,
            "--balance": job.balance or None,
            "--lora": job.lora,
            "--last": settings.last,
            "--unfreeze or --policy": self.net.get_trainable(),
        }

    def resume(self) -> None:
        """Takes up the saved run, if there is one."""
        if self._folder is None or (saved := self._saved_options) is None:
            return
        if other := [name for name, now in self._options.items() if saved.get(name) != now]:
            raise uf.CheckpointError(
                f'The run in "{self._folder}" had another {other[0]}. Resume it with the options '
                "that it began with, or start anew with another --out."
            )
        self.trainer.restore(self._folder)
        training = self.trainer._read(self._job.training, self._job.batch(), 1, scored=False)
        if training.fingerprint() != self._state.position.data:
            self._job = self._job.at_one_length()  # or it would lose its place and its best epoch
        self._saved_at = self._now()
        say(f"{self.net.engine}: resuming after {self._state.position.step} steps.")

    def train(self) -> tuple[int, NDArray[np.float32]]:
        """Trains the epochs that are left. Gives the one that it ends with, and its logits."""
        state = self._state
        patience = self._settings.patience
        left = self._settings.epochs - state.position.epoch
        if left > 0 and not (patience and state.best and state.best.waited >= patience):
            self._fit(left)
        elif patience and state.best:
            state.best.restore(state.place.scope())
        epoch = state.best.epoch if patience and state.best else state.position.epoch
        if patience:
            say(f"{self.net.engine}: keeping epoch {epoch} of {state.position.epoch}, the best.")
        if self._kept is None:  # an earlier process trained it, and may have died between its files
            self.trainer.evaluate(self._job.held_out, batch_size=self._job.batch())
            self._keep()
        assert self._kept is not None
        return epoch, self._kept

    def _fit(self, epochs: int) -> None:
        job = self._job
        patience = self._settings.patience
        try:
            self.trainer.fit(
                job.training,
                epochs=epochs,
                batch_size=job.batch(),
                validation=job.held_out,
                callbacks=[self._finish_epoch],
                monitor=job.task.monitor,
                mode="max",
                patience=patience,
                keep_best=patience is not None,
                log=self._folder,
            )
        except ForcedInterrupt:  # a step may be half done, so the last save stands
            raise
        except KeyboardInterrupt:
            # At the end of a fit the model may be back at its best epoch, which is not the run.
            if self._now() != self._saved_at:
                with uninterrupted():
                    self._save_run()
                    if self._state.best is None or not self._state.best.epoch:
                        self._keep()
            raise

    def _now(self) -> tuple[int, int]:
        return self._state.position.epoch, self._state.position.batch

    def _score(self, logits: NDArray[np.float32], labels: Targets) -> float:
        self._latest = logits
        return self._job.task.rank(logits, labels)

    def _finish_epoch(self, metrics: Mapping[str, float]) -> None:
        if not math.isfinite(metrics["val_loss"]):
            raise uf.UnifreezeError(
                f"The loss became {metrics['val_loss']} in epoch {metrics['epoch']}, which was "
                "not saved. Pass a lower --lr."
            )
        self._save_run()
        if self._state.best is None or self._state.best.epoch == metrics["epoch"]:
            self._keep()

    def _save_run(self) -> None:
        if self._folder is not None:
            run = {_RUN: {"version": self._version, "options": self._options}}
            write_snapshot(snapshot_trainer(self._state, self._extra | run), self._folder / FILE)
            self._saved_at = self._now()

    def _keep(self) -> None:
        """Makes the model, as it is now, the run's result."""
        self._kept = self._latest
        if self._folder is not None:
            save_model(self.net, self._head, self._classifier, self._folder / MODEL_FILE)


def _saved_run(folder: Path | None) -> tuple[int | None, dict[str, object] | None]:
    """The version and the options of the run in a folder. None for both if there is none."""
    if folder is None or not (folder / FILE).exists():
        return None, None
    path = folder / FILE
    manifest = Weights(path).manifest
    with faults_of(path):
        section = (manifest.extra if manifest else {})[_RUN]
        require_version(section, _RUN_VERSION, _RUN)
        return section["version"], typed(section["options"], dict)


def _choose_values(net: uf.Block, settings: Settings, adapted: bool) -> None:
    """Applies --policy and then the other flags, since a policy may begin by freezing all."""
    net.apply_policy(settings.policy)
    if settings.last and not adapted:
        net.unfreeze(uf.last_blocks(settings.last))
    if settings.unfreeze:
        net.unfreeze(*settings.unfreeze)
    if adapted and not any(p.trainable for p in net.parameters() if ".lora_" in p.path):
        raise uf.PolicyError(
            '--policy freezes every adapter of --lora. Drop one, or add --unfreeze "*.lora_*".'
        )


def _optimizer(net: uf.Block, head: str, lr: float | None) -> uf.optim.AdamW:
    groups: dict[object, dict[str, float]] = {head: {"lr": lr or _HEAD_RATE}}
    inner = (p for p in net.parameters() if not p.path.startswith(f"{head}."))
    if new := tuple(p.path for p in inner if p.trainable and not p.was_loaded):
        groups[new] = {"lr": lr or _NEW_RATE}
    return uf.optim.AdamW(lr=lr or _LOADED_RATE, groups=groups)


def _digest(net: uf.Block) -> str:
    """A digest of the pretrained values, which knows a model again in another folder."""
    baselines = (entry.record.baseline for entry in net._place.scope().entries)
    return hashlib.sha256(b"".join(each.digests for each in baselines if each)).hexdigest()
