"""What `finetune` and `search` begin with: a model and data that fit, and a folder to write to."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

import unifreeze as uf
from unifreeze._cli._classifier import Steps
from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._csv import is_table
from unifreeze._cli._data._examples import DataSet, Kind
from unifreeze._cli._data._image_arrays import read_arrays, read_digits
from unifreeze._cli._data._image_folders import read_folder
from unifreeze._cli._data._images import Images, check_images, white_of
from unifreeze._cli._data._preprocessing import Preprocessing, imagenet_preprocessing
from unifreeze._cli._data._table_examples import read_labelled
from unifreeze._cli._data._tokenizing import Tokenizing, most_tokens
from unifreeze._cli._options import DIGITS_SIZE, MODELS
from unifreeze._cli._pretrained import Inputs, Pretrained
from unifreeze._cli._terminal import say
from unifreeze._engines import backend_named, runner_of
from unifreeze._errors import CheckpointError, DataError, listing
from unifreeze._policy._selectors import Selector
from unifreeze.data import Sequences

MONITOR = "val_balanced_accuracy"
_BATCH_SIZE = 32
_LOPSIDED = 3  # from this ratio of the largest class to the smallest on, --balance is suggested


@dataclass(frozen=True)
class Job:
    """What is the same on every engine, and in every trial of a search."""

    model: Pretrained
    data: DataSet
    steps: Steps
    training: tuple[Inputs, NDArray[np.int64]]
    held_out: tuple[Inputs, NDArray[np.int64]]
    augment: bool
    views: int | None
    balance: bool
    lora: int | None
    batch_size: int | None
    device: str | None
    seed: int

    def make_block(
        self, engine: str, last: int | None = None, stock: bool = True
    ) -> tuple[uf.Block, str]:
        """The model, and the path of its head's last layer. `last` blocks get adapters."""
        inputs, _ = self.training
        net, head = self.model.with_head(engine, self.data.classes, self.seed, inputs, stock)
        if self.lora:
            targets = _adaptable(net) & uf.last_blocks(last) if last else _adaptable(net)
            uf.recipes.lora(net, targets, rank=self.lora, alpha=2 * self.lora, seed=self.seed)
        return net, head

    def trainer_options(self) -> dict[str, Any]:
        counts = self.data.counts()
        weighted = uf.losses.CrossEntropy(weight=counts.mean() / counts)
        return {
            "loss": weighted if self.balance else "cross_entropy",
            # Dropout in a text model's frozen layers would keep them from being cached.
            "frozen_dropout": self.data.kind != "text",
            "seed": self.seed,
            "device": self.device,
        }

    def at_one_length(self) -> "Job":
        """The same job with all texts padded to the longest, as runs of release 0.2 have them."""
        (training, y), (held_out, held_out_y) = self.training, self.held_out
        if not (isinstance(training, Sequences) and isinstance(held_out, Sequences)):
            return self
        assert isinstance(self.steps, Tokenizing)
        longest = max(training._tokens.longest, held_out._tokens.longest)
        return replace(
            self,
            training=(self.steps.padded(training, longest), y),
            held_out=(self.steps.padded(held_out, longest), held_out_y),
        )

    def batch(self) -> int:
        """The batch size. By default it leaves no last batch of one, which a norm cannot take."""
        sizes = range(_BATCH_SIZE, 2 * _BATCH_SIZE)
        count = len(self.data.training)
        return self.batch_size or next(size for size in sizes if count % size != 1)


def make_job(
    model: str | None,
    data: Path | None,
    text_column: str | None,
    image_column: str | None,
    label_column: str | None,
    image_size: int | None,
    max_length: int | None,
    resumed: Steps | None = None,
    **rest: Any,
) -> Job:
    """Reads the model's files and the data. A resumed run keeps its own steps, in `resumed`."""
    if rest["views"] and not rest["augment"]:
        raise DataError("--views counts the versions that --augment makes. Pass that too.")
    if data is not None and not data.exists():
        raise DataError(f'There is no file or folder "{data}". Check the path given to --data.')
    base = None if model is None else Pretrained.open(model)
    columns = Columns(text_column, image_column, label_column)
    examples = _read(data, columns, base.kind if base else None)
    kind = examples.kind
    base = base or Pretrained.open(MODELS[kind])
    if base.kind != kind:
        raise CheckpointError(
            f'"{base.source}" does not take {kind}s, which {data or "the digits"} holds, but '
            f"{base.kind}s. Name another model, such as {MODELS[kind]}."
        )
    idle = {"--image-size": image_size, "--augment": rest["augment"]}
    for option, given in (idle if kind == "text" else {"--max-length": max_length}).items():
        if given:
            raise DataError(f"{option} does not apply to {kind}s. Leave it out.")
    steps = base.steps()
    parts = examples.training, examples.held_out
    contents = [[example.content for example in part] for part in parts]
    inputs: Sequence[Inputs]
    if isinstance(steps, Tokenizing):
        steps = _for_texts(base, steps, max_length)
        inputs = _tokens(steps, contents)
        size = ""
    else:
        white = white_of(check_images([*contents[0], *contents[1]]))
        steps = _for_images(base, steps, data is None, image_size, white)
        if isinstance(resumed, Preprocessing) and resumed.size[0] == steps.size[0]:
            steps = resumed
        augment = rest["seed"] if rest["augment"] else None
        inputs = Images(contents[0], steps, augment, rest["views"]), Images(contents[1], steps)
        size = f" at {' by '.join(map(str, dict.fromkeys(steps.size)))} px"
    training = inputs[0], examples.labels(examples.training)
    held_out = inputs[1], examples.labels(examples.held_out)
    job = Job(base, examples, steps, training, held_out, **rest)
    _introduce(job, f"{base.source} on {data or 'the digits'}{size}")
    return job


def balanced_accuracy(logits: NDArray[np.float32], y: NDArray[np.int64]) -> float:
    """The mean of the classes' recalls, which a rare class sways as much as a common one."""
    right = np.bincount(y, logits.argmax(-1) == y)
    counts = np.bincount(y)
    return float(np.mean(right[counts > 0] / counts[counts > 0]))


def _read(path: Path | None, columns: Columns, wanted: Kind | None) -> DataSet:
    if path is not None and is_table(path):
        return read_labelled(path, columns, wanted)
    if path is not None and path.is_dir():
        return read_folder(path, columns, wanted)
    columns.require_none(path or "digits")
    return read_digits() if path is None else read_arrays(path)


def _for_images(
    base: Pretrained,
    steps: Preprocessing | None,
    digits: bool,
    side: int | None,
    white: float | None,
) -> Preprocessing:
    if steps is None:
        say(f"{base.source} does not say how it wants its images, so they are as for ImageNet.")
        steps = imagenet_preprocessing()
    if len(steps.mean) != base.channels:
        raise CheckpointError(
            f'"{base.source}" does not take images of {len(steps.mean)} channels. '
            "Name another model, or train this one from Python with uf.Trainer."
        )
    if digits:  # each fills its whole square
        square = DIGITS_SIZE, DIGITS_SIZE
        steps = replace(steps, size=square, resized=DIGITS_SIZE, interpolation="bilinear")
    if white and not steps.rounds:
        steps = replace(steps, white=max(white, steps.white or 0))
        say(f"In images of more than 8 bits, {steps.white:g} is taken as white.")
    return steps.at(side)


def _for_texts(base: Pretrained, steps: Tokenizing, length: int | None) -> Tokenizing:
    most = most_tokens(base.config)
    if length is not None and not steps.fewest <= length <= most:
        raise DataError(f'"{base.source}" takes a --max-length from {steps.fewest} to {most}.')
    return replace(steps, length=length or steps.length)


def _tokens(steps: Tokenizing, parts: Sequence[Sequence[str]]) -> list[Sequences]:
    encoded = [steps.encode(texts) for texts in parts]
    if full := sum(int((texts._tokens.lengths == steps.length).sum()) for texts in encoded):
        say(f"{full:,} texts reach the limit of {steps.length} tokens, and are cut there.")
    return encoded


def _adaptable(net: uf.Block) -> Selector:
    """The layers that get LoRA: a transformer's attention, or a ResNet's convolutions."""
    attends = any(node.kind == "attention" for node in net._place.scope().nodes)
    return uf.kind("attention" if attends else "conv")


def _introduce(job: Job, title: str) -> None:
    data = job.data
    counts = data.counts()
    for note in data.notes:
        say(note)
    say(
        f"{title}: {len(data.classes)} classes, {len(data.training):,} {data.kind}s to train on, "
        f"{len(data.held_out):,} held out."
    )
    named = [f"{name:.60} ({count:,})" for name, count in zip(data.classes, counts, strict=True)]
    say(f"Classes: {listing(named, 20)}.")
    if kept := job.model.kept(data.classes):
        new = [name for name in data.classes if name not in kept]
        added = f", with new rows for {listing(new)}" if new else ""
        say(f"The model's head is kept{added}.")
    elif job.model.tuned:
        say(f"The model's classes were {listing(job.model.classes)}, so its head is drawn anew.")
    if counts.max() >= _LOPSIDED * counts.min() and not job.balance:
        say("The classes differ much in size. With --balance the rare ones count as much.")
    if job.augment and not job.views:
        say("With --augment every epoch runs the whole model. With --views 4 it can be cached.")


@contextmanager
def claimed(folder: Path, engine: str) -> Iterator[None]:
    """Locks a run's folder, and fails now if it cannot be written. A kill lifts the lock."""
    peers = runner_of(backend_named(engine)).peers(start=True)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            if not peers or peers.rank == 0:  # which alone writes
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise CheckpointError(
                f'Another run is writing to "{folder}". Wait for it, or choose another --out.'
            ) from None
        except OSError as error:
            raise CheckpointError(
                f'Cannot write to "{folder}": {error.strerror}. Choose another --out.'
            ) from None
        yield
