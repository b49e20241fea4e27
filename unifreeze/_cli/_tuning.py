"""One run of `finetune` on one engine: training under an audit, saving and resuming."""

import hashlib
import math
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import unifreeze as uf
from unifreeze._checkpoint._manifest import typed
from unifreeze._checkpoint._saving import write_snapshot
from unifreeze._checkpoint._weights import Weights
from unifreeze._cli._classifier import SECTION, Classifier, classifier_in, save_model
from unifreeze._cli._data._tokenizing import Tokenizing
from unifreeze._cli._heads import Probe, probe, probe_ready, wants_mean
from unifreeze._cli._job import Job
from unifreeze._cli._report import Result, save_report
from unifreeze._cli._tasks import Classes, Targets, figure
from unifreeze._cli._terminal import say
from unifreeze._engines import is_main_process
from unifreeze._training._interrupts import ForcedInterrupt, uninterrupted
from unifreeze._training._resume import FILE, snapshot_trainer
from unifreeze._training._stopping import Best
from unifreeze.recipes._probe import last_linear
from unifreeze.recipes._probe_rates import optimizer_after_probe, trains_head_alone

MODEL_FILE = "model.safetensors"
REPORT_FILE = "report.html"
_RUN = "finetune"  # the section of a saved run's manifest
_RUN_VERSION = 3


@dataclass(frozen=True)
class Settings:
    """The options that `finetune` has and `search` has not."""

    last: int | None
    policy: uf.Policy
    unfreeze: tuple[str, ...]
    epochs: int
    patience: int | None
    lr: float | None


@dataclass(frozen=True)
class _Begun:
    """How a run began, which its file holds so that it goes on in the same way."""

    version: int
    options: dict[str, object]
    mean: bool = False  # whether its model's files asked for mean pooling
    head_rate: float | None = None

    @property
    def probed(self) -> bool:
        """Whether its head started from a linear probe."""
        return self.version >= 3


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
    with warnings.catch_warnings(), uf.audit(run.net, fail_on=()) as report:
        warnings.filterwarnings("ignore", "Nothing changed")  # the probe may have done it all
        run.resume()
        epoch, logits = run.train()
    new = {value.path for value in run.net.parameters() if not value.was_loaded}
    counts = run.net.summary(0).to_dict()
    _, labels = job.held_out
    result = Result(
        engine=engine,
        scores=job.task.scores(logits, labels),
        epoch=epoch,
        trainable=counts["trainable"],
        frozen=counts["frozen"],
        # Resuming writes the new values too, some of which may be frozen.
        moved=[p for p in report.moved if not (run.resumes and p in new)],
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
        saved = _saved_run(folder)
        self.resumes = saved is not None
        # A saved run keeps the head and the rates that it began with, and so its version.
        begun = saved or _Begun(_RUN_VERSION, options={}, mean=wants_mean(job))
        if begun.probed:
            self.net = probe_ready(job, engine, settings.last, begun.mean)
        else:
            self.net, _ = job.make_block(engine, settings.last, stock=begun.version > 1)
        self._head = last_linear(self.net).path
        choose_values(self.net, settings, bool(job.lora), begun.probed)
        self._begun = replace(begun, options=_options_of(job, settings, self.net))
        if saved:
            _require_same_options(saved.options, self._begun.options, folder)
        # Then the frozen layers run once, and the trainer sees only the last layer.
        self._on_features = begun.probed and trains_head_alone(self.net) and not job.augment
        self._training: tuple[object, object] = job.training
        self._held_out: tuple[object, object] = job.held_out
        self._probe: Probe | None = None
        self._start = Best("")  # with --patience, the values before the first epoch
        optimizer = self._start_head()
        self._fills_cache = job.data.kind == "text" and not self._on_features
        cache = uf.Cache() if self._fills_cache else "auto"
        self.trainer = uf.Trainer(
            self.net[self._head] if self._on_features else self.net,
            optimizer=optimizer,
            cache="off" if self._on_features else cache,
            metrics={job.task.ranking: self._score},
            **job.trainer_options(),
        )
        self._state = self.trainer._train_state
        self._classifier = Classifier(job.task, job.steps, engine, job.model.saved)
        self._extra = {SECTION: self._classifier.to_dict()}
        self._latest: NDArray[np.float32] | None = None  # the logits of the held-out examples
        self._kept: NDArray[np.float32] | None = None  # those of the epoch to end with
        self._saved_at: tuple[int, int] | None = None  # the epoch and the batch

    def _start_head(self) -> uf.optim.AdamW:
        """Probes the head, and takes the features if it trains on those.

        A resumed run probes again, to know what it has to beat.
        """
        job, net, lr = self._job, self.net, self._settings.lr
        if not self._begun.probed:
            return _unprobed_optimizer(net, lr)
        self._probe, training, held_out = probe(job, net)
        rate = self._probe.rate if self._begun.head_rate is None else self._begun.head_rate
        self._begun = replace(self._begun, head_rate=rate)
        if self._on_features:
            self._training, self._held_out = training, held_out
        if self._settings.patience:
            self._start.note(-self._probe.score, 0, net._place.scope())
        return optimizer_after_probe(net, lr, batches_in(job), rate)

    def resume(self) -> None:
        """Takes up the saved run, if there is one."""
        if self._folder is None or not self.resumes:
            return
        self.trainer.restore(self._folder)
        if not self._begun.probed:
            training = self.trainer._read(self._training, self._job.batch(), 1, scored=False)
            if training.fingerprint() != self._state.position.data:
                padded = self._job.at_one_length()  # or it would lose its place and its best epoch
                self._training, self._held_out = padded.training, padded.held_out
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
        elif not self.resumes:  # there are no epochs
            self._save_run()
        epoch = state.best.epoch if patience and state.best else state.position.epoch
        if self._kept is None:  # an earlier process trained it, and may have died between its files
            self._keep_present()
        if epoch and self._yields_to_probe():
            epoch = 0
            self._start.restore(self.net._place.scope())
            self._keep_present()
        if patience:
            kept = f"epoch {epoch} of {state.position.epoch}" if epoch else "the probe"
            say(f"{self.net.engine}: keeping {kept}, the best.")
        if self._on_features:
            self._save_model()
        assert self._kept is not None
        return epoch, self._kept

    def _yields_to_probe(self) -> bool:
        """Whether --patience goes back to the probe. Without it, a clear loss is only told."""
        probed, task = self._probe, self._job.task
        assert self._kept is not None
        score = task.rank(self._kept, self._job.held_out[1])
        if probed is None or score >= probed.score:
            return False
        if not self._settings.patience and score < probed.score - probed.margin:
            say(
                f"{self.net.engine}: training made the model worse. Its {task.titles[task.ranking]}"
                f" is {figure(score)}, and the probe's was {figure(probed.score)}. Pass a lower "
                "--lr, or --patience to keep the best."
            )
        return bool(self._settings.patience)

    def _keep_present(self) -> None:
        self.trainer.evaluate(self._held_out, batch_size=self._job.batch())
        self._keep()

    def _fit(self, epochs: int) -> None:
        job = self._job
        patience = self._settings.patience
        if self._fills_cache:
            # A text's last bits depend on the others in its batch. In this one order, a resumed
            # run caches the bits that the first process did.
            self.trainer.evaluate(self._training, batch_size=job.batch())
        try:
            self.trainer.fit(
                self._training,
                epochs=epochs,
                batch_size=job.batch(),
                validation=self._held_out,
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
            if self._on_features:
                if self._state.best:
                    self._state.best.restore(self._state.place.scope())
                self._save_model()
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
            run = {_RUN: vars(self._begun)}
            write_snapshot(snapshot_trainer(self._state, self._extra | run), self._folder / FILE)
            self._saved_at = self._now()

    def _keep(self) -> None:
        """Makes the model, as it is now, the run's result."""
        self._kept = self._latest
        if not self._on_features:  # such epochs take less time than writing the model does
            self._save_model()

    def _save_model(self) -> None:
        if self._folder is not None:
            save_model(self.net, self._head, self._classifier, self._folder / MODEL_FILE)


def _saved_run(folder: Path | None) -> _Begun | None:
    """How the run in a folder began, or None if there is none."""
    if folder is None or not (folder / FILE).exists():
        return None
    if begun := Weights(folder / FILE).section(_RUN, _RUN_VERSION, _read_begun):
        return begun
    raise uf.CheckpointError(
        f'"{folder / FILE}" is no run of finetune. Open it with Trainer.restore, or choose '
        "another --out."
    )


def _read_begun(section: dict[str, Any]) -> _Begun:
    begun = _Begun(section["version"], typed(section["options"], dict))
    if not begun.probed:
        return begun
    mean, head_rate = typed(section["mean"], bool), typed(section["head_rate"], float)
    return replace(begun, mean=mean, head_rate=head_rate)


def _options_of(job: Job, settings: Settings, net: uf.Block) -> dict[str, object]:
    """What a resumed run must have in common with the saved one. Version 1 lacks most."""
    steps = job.steps
    return {
        "--task": None if isinstance(job.task, Classes) else job.task.name,
        "--data": job.data.digest(),
        "--model": _digest(net),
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
        "--unfreeze or --policy": net.get_trainable(),
    }


def _require_same_options(
    saved: Mapping[str, object], given: Mapping[str, object], folder: Path | None
) -> None:
    if other := [name for name, now in given.items() if saved.get(name) != now]:
        raise uf.CheckpointError(
            f'The run in "{folder}" had another {other[0]}. Resume it with the options '
            "that it began with, or start anew with another --out."
        )


def batches_in(job: Job) -> int:
    """The number of steps in an epoch."""
    return math.ceil(len(job.data.training) / job.batch())


def choose_values(net: uf.Block, settings: Settings, adapted: bool, probed: bool = True) -> None:
    """Applies --policy and then the other flags, since a policy may begin by freezing all."""
    net.apply_policy(settings.policy)
    if settings.last and not adapted:
        net.unfreeze(uf.last_blocks(settings.last))
    if settings.unfreeze:
        net.unfreeze(*settings.unfreeze)
    if probed and any(p.role == "statistic" and not p.frozen for p in net.parameters()):
        net.freeze(uf.role("statistic"))  # a batch's own would give the probe other features
    if adapted and not any(p.trainable for p in net.parameters() if ".lora_" in p.path):
        raise uf.PolicyError(
            '--policy freezes every adapter of --lora. Drop one, or add --unfreeze "*.lora_*".'
        )
    net._place.scope().require_trainable()  # now, and not after the probe


def _unprobed_optimizer(net: uf.Block, lr: float | None) -> uf.optim.AdamW:
    """The constant rates of the runs of versions 1 and 2."""
    head = last_linear(net).path
    groups: dict[object, dict[str, float]] = {head: {"lr": lr or 1e-2}}
    inner = (p for p in net.parameters() if not p.path.startswith(f"{head}."))
    if new := tuple(p.path for p in inner if p.trainable and not p.was_loaded):
        groups[new] = {"lr": lr or 1e-3}
    return uf.optim.AdamW(lr=lr or 1e-4, groups=groups)


def _digest(net: uf.Block) -> str:
    """A digest of the pretrained values, which knows a model again in another folder."""
    baselines = (entry.record.baseline for entry in net._place.scope().entries)
    return hashlib.sha256(b"".join(each.digests for each in baselines if each)).hexdigest()
