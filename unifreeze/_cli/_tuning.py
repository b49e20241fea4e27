"""One run of `finetune` on one engine: a new head, training under an audit, and saving."""

import hashlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import unifreeze as uf
from unifreeze._checkpoint._manifest import require_version
from unifreeze._checkpoint._saving import save_block, write_snapshot
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._cli._data._preprocessing import SECTION, Classifier, Preprocessing
from unifreeze._cli._results import Result
from unifreeze._training._resume import FILE, snapshot_trainer

MODEL_FILE = "model.safetensors"
_HEAD_RATE = 1e-2
_LOADED_RATE = 1e-4  # the head's rate would wreck pretrained features
_BATCH_SIZE = 32
_RUN, _RUN_VERSION = "finetune", 1


@dataclass(frozen=True)
class Job:
    """What is the same on every engine."""

    model: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    training: tuple[Any, Any]
    held_out: tuple[Any, Any]
    data_digest: str
    policy: uf.Policy
    unfreeze: tuple[str, ...]
    epochs: int
    lr: float | None
    out: Path | None


class Interrupted(Exception):
    """Ctrl-C stopped a run, and the run was saved."""


def tune(job: Job, engine: str, say: Callable[[str], None]) -> Result:
    start = time.perf_counter()
    net, head = _with_new_head(uf.load(job.model, engine=engine), job)
    net.apply_policy(job.policy)
    if job.unfreeze:
        net.unfreeze(*job.unfreeze)
    rates = (_LOADED_RATE, _HEAD_RATE) if job.lr is None else (job.lr, job.lr)
    optimizer = uf.optim.AdamW(lr=rates[0], groups={head: {"lr": rates[1]}})
    run = _Run(job, net, uf.Trainer(net, optimizer=optimizer))
    # Resuming inside the audit also checks the saved frozen values against the pretrained ones.
    with uf.audit(net, fail_on=()) as report:
        if done := run.resume():
            say(f"{engine}: resuming after {done} steps.")
        accuracy = run.train()
    learnable = [p for p in net.parameters() if p.role not in ("statistic", "buffer")]
    trainable = sum(map(_trainable_size, learnable))
    frozen = sum(p.size for p in learnable) - trainable
    return Result(engine, accuracy, trainable, frozen, report.moved, time.perf_counter() - start)


class _Run:
    def __init__(self, job: Job, net: uf.Block, trainer: uf.Trainer) -> None:
        self._job, self._net, self._trainer = job, net, trainer
        self._folder = job.out and job.out / net.engine
        self._classifier = Classifier(job.classes, job.preprocessing, net.engine).to_dict()
        # A resumed run must have these in common with the saved one.
        self._options = {
            "--data": job.data_digest,
            "--model": _digest(net),
            "--image-size": job.preprocessing.size,
            "--lr": job.lr,
            "--unfreeze or --policy": net.get_trainable(),
        }

    def resume(self) -> int:
        """Takes up the saved run, if there is one, and gives the number of its steps."""
        if self._folder is None or not (path := self._folder / FILE).exists():
            return 0
        manifest = Weights(path).manifest
        with faults_of(path):
            section = (manifest.extra if manifest else {})[_RUN]
            require_version(section, _RUN_VERSION, _RUN)
            other = [name for name, now in self._options.items() if section["options"][name] != now]
        if other:
            raise uf.CheckpointError(
                f'The run in "{self._folder}" had another {other[0]}. Resume it with the options '
                "that it began with, or start anew with another --out."
            )
        self._trainer.restore(self._folder)
        return self._trainer._train_state.position.step

    def train(self) -> float:
        """Trains the epochs that are left, and gives the held-out accuracy."""
        job, trainer = self._job, self._trainer
        left = job.epochs - trainer._train_state.position.epoch
        if left <= 0:
            self._save()  # the process may have died between its two files
            return trainer.evaluate(job.held_out)["accuracy"]
        # A norm cannot take statistics from a last batch of one image.
        count = len(job.training[1])
        size = next(size for size in range(_BATCH_SIZE, 2 * _BATCH_SIZE) if count % size != 1)
        try:
            history = trainer.fit(
                job.training,
                epochs=left,
                batch_size=size,
                validation=job.held_out,
                callbacks=[self._finish_epoch],
            )
        except KeyboardInterrupt:
            if self._folder is None:
                raise
            self._save()
            raise Interrupted(self._folder) from None
        return history[-1]["val_accuracy"]

    def _finish_epoch(self, metrics: Mapping[str, float]) -> None:
        if not math.isfinite(metrics["val_loss"]):
            raise uf.UnifreezeError(
                f"The loss became {metrics['val_loss']} in epoch {metrics['epoch']}, which was "
                "not saved. Pass a lower --lr."
            )
        self._save()

    def _save(self) -> None:
        if self._folder is not None:
            extra = {SECTION: self._classifier}
            run = {_RUN: {"version": _RUN_VERSION, "options": self._options}}
            snapshot = snapshot_trainer(self._trainer._train_state, extra | run)
            write_snapshot(snapshot, self._folder / FILE)
            save_block(self._net._place, self._folder / MODEL_FILE, extra)


def _with_new_head(net: uf.Block, job: Job) -> tuple[uf.Block, str]:
    """The model with a head for the job's classes, and the path of that head."""
    shapes = {p.path: p.shape or () for p in net.parameters() if p.role == "weight"}
    first, last = next(iter(shapes.values()), ()), next(reversed(shapes), "")
    channels = len(job.preprocessing.mean)
    if len(first) != 4 or first[1] != channels:
        raise uf.CheckpointError(
            f'"{job.model}" does not take images of {channels} channels, so finetune cannot use '
            "it. Name an image model, or train this one from Python with uf.Trainer."
        )
    if (
        any(p.path.endswith("embeddings.cls_token") for p in net.parameters())
        and "classifier" not in net.children()
    ):
        return uf.load(
            job.model, engine=net.engine, task="image", classes=job.classes
        ), "classifier"
    if len(shapes[last]) == 2 and (path := last.rpartition(".")[0]):
        return net.replace(path, uf.nn.Linear(shapes[last][1], len(job.classes))), path
    features = net.predict(job.training[0][np.arange(1)]).size  # it was published without a head
    head = uf.nn.Linear(features, len(job.classes))
    if "fc" in net.children():
        return net.replace("fc", head), "fc"
    return uf.build(uf.nn.Sequential(base=net, flatten=uf.nn.Flatten(), head=head)), "head"


def _digest(net: uf.Block) -> str:
    """Of the pretrained values, so that the model may have moved to another folder."""
    baselines = (entry.record.baseline for entry in net._place.scope().entries)
    return hashlib.sha256(b"".join(each.digests for each in baselines if each)).hexdigest()


def _trainable_size(parameter: uf.Parameter) -> int:
    rows, shape = parameter.trainable_rows, parameter.shape or ()
    if rows is None or not parameter.trainable:
        return parameter.size * parameter.trainable
    return parameter.size // shape[parameter.trainable_axis or 0] * len(rows)
