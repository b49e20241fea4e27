"""What `finetune` and `search` begin with: a model and data that fit, and a folder to write to."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import unifreeze as uf
from unifreeze._checkpoint._origins import origin_of
from unifreeze._cli._classifier import Classifier, Steps
from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._examples import DataSet, Kind
from unifreeze._cli._data._image_arrays import read_arrays, read_digits
from unifreeze._cli._data._image_folders import read_folder
from unifreeze._cli._data._images import Images, check_images, white_of
from unifreeze._cli._data._preprocessing import Preprocessing, imagenet_preprocessing
from unifreeze._cli._data._stock_steps import StockPreprocessing
from unifreeze._cli._data._table_examples import read_labelled
from unifreeze._cli._data._table_files import is_table
from unifreeze._cli._data._tokenizing import Text, Tokenizing
from unifreeze._cli._options import DIGITS_SIZE, MODELS
from unifreeze._cli._pretrained import Inputs, Pretrained
from unifreeze._cli._tasks import Classes, MultiLabel, Regression, Targets, Task, figure, rescaled
from unifreeze._cli._terminal import say
from unifreeze._edit._matching import repeated_blocks
from unifreeze._edit._replace import linear_form
from unifreeze._engines import backend_named, builder_of, runner_of
from unifreeze._errors import CheckpointError, DataError, listing
from unifreeze._policy._selectors import Selector
from unifreeze._tree._commit import annotate
from unifreeze.data import Sequences

_BATCH_SIZE = 32
_LOPSIDED = 3  # from this ratio of the largest class to the smallest on, --balance is suggested


@dataclass(frozen=True)
class Job:
    """What is the same on every engine, and in every trial of a search."""

    model: Pretrained
    data: DataSet
    steps: Steps
    training: tuple[Inputs, Targets]
    held_out: tuple[Inputs, Targets]
    augment: bool
    views: int | None
    balance: bool
    lora: int | None
    batch_size: int | None
    device: str | None
    seed: int

    @property
    def task(self) -> Task:
        return self.data.task

    def make_block(
        self, engine: str, last: int | None = None, stock: bool = True
    ) -> tuple[uf.Block, str]:
        """The model, and the path of its head's last layer. `last` blocks get adapters."""
        inputs, _ = self.training
        net, head = self.model.with_head(engine, self.data.classes, self.seed, inputs, stock)
        self._fit_to_task(net[head])
        if self.lora:
            targets = _adaptable(net) & uf.last_blocks(last) if last else _adaptable(net)
            uf.recipes.lora(net, targets, rank=self.lora, alpha=2 * self.lora, seed=self.seed)
        return net, head

    def _fit_to_task(self, head: uf.Block) -> None:
        """Notes on a last layer what it predicts, and brings a kept one to the targets' scale."""
        task = self.task
        if isinstance(task, Classes):
            return
        node = head._place.scope().node
        origin = origin_of(node) | {"problem_type": task.problem_type}
        annotate(node.layer, origin=json.dumps(origin))
        if self.model.kept(task.outputs):
            earlier = self.model.tuned.task if self.model.tuned else Regression(task.outputs)
            values = {value.path: value for value in head.parameters()}
            arrays = {path: value.numpy() for path, value in values.items()}
            for path, array in rescaled(arrays, earlier, task).items():
                values[path].assign(array)

    def trainer_options(self) -> dict[str, Any]:
        _, y = self.training
        return {
            "loss": self.task.loss(y, self.balance),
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
    task: str | None,
    text_column: str | None,
    pair_column: str | None,
    image_column: str | None,
    label_column: str | None,
    encoding: str | None,
    image_size: int | None,
    max_length: int | None,
    resumed: Classifier | None = None,
    engine: str | None = None,
    **rest: Any,
) -> Job:
    """Reads the model's files and the data. A `resumed` run keeps its task and its steps.

    A model that `engine` cannot run is refused before its weights are downloaded.
    """
    if rest["views"] and not rest["augment"]:
        raise DataError("--views counts the versions that --augment makes. Pass that too.")
    if data is not None and not data.exists():
        raise DataError(f'There is no file or folder "{data}". Check the path given to --data.')
    base = None if model is None else Pretrained.open(model, engine)
    columns = Columns(text_column, image_column, label_column, pair_column, task, encoding=encoding)
    if resumed:
        columns = replace(columns, task=task or resumed.task.name, paired=resumed.paired)
    if rest["balance"] and columns.task == Regression.name:
        raise DataError("--balance weights classes, and regression has none. Leave it out.")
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
    if not base.biased:  # then nothing could hold a regression's mean
        examples = replace(examples, task=replace(examples.task, mean=0.0))
    steps = base.steps()
    parts = examples.training, examples.held_out
    contents = [[example.content for example in part] for part in parts]
    inputs: Sequence[Inputs]
    if isinstance(steps, Tokenizing):
        steps = steps.reading(examples.paired, max_length or steps.length, base.config)
        inputs = _tokens(steps, contents)
        size = ""
    else:
        white = white_of(check_images([*contents[0], *contents[1]]))
        steps = _for_images(base, steps, data is None, image_size, white)
        earlier = resumed.steps if resumed else None
        if isinstance(earlier, Preprocessing) and earlier.size[0] == steps.size[0]:
            steps = earlier
        augment = rest["seed"] if rest["augment"] else None
        inputs = Images(contents[0], steps, augment, rest["views"]), Images(contents[1], steps)
        size = f" at {' by '.join(map(str, dict.fromkeys(steps.size)))} px"
    training = inputs[0], examples.labels(examples.training)
    held_out = inputs[1], examples.labels(examples.held_out)
    job = Job(base, examples, steps, training, held_out, **rest)
    _introduce(job, f"{base.source} on {data or 'the digits'}{size}")
    return job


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
    takes_any_size = not (base.native or isinstance(steps, StockPreprocessing))
    if digits and takes_any_size:  # each fills its whole square
        square = DIGITS_SIZE, DIGITS_SIZE
        steps = replace(steps, size=square, resized=DIGITS_SIZE, interpolation="bilinear")
    if white and not steps.rounds:
        steps = replace(steps, white=max(white, steps.white or 0))
        say(f"In images of more than 8 bits, {steps.white:g} is taken as white.")
    return steps.at(side)


def _tokens(steps: Tokenizing, parts: Sequence[Sequence[Text]]) -> list[Sequences]:
    encoded = [steps.encode(texts) for texts in parts]
    if full := sum(int((texts._tokens.lengths == steps.length).sum()) for texts in encoded):
        say(f"{full:,} texts reach the limit of {steps.length} tokens, and are cut there.")
    return encoded


def _adaptable(net: uf.Block) -> Selector:
    """The layers that get LoRA: attention, or else the blocks' linear layers, or convolutions."""
    scope = net._place.scope()
    if any(node.kind == "attention" for node in scope.nodes):
        return uf.kind("attention")
    blocks = repeated_blocks(scope)
    if linear := [node.path for block in blocks for node in block.walk() if node.kind == "linear"]:
        return uf.select(linear)
    builder = builder_of(net._place.backend)
    convolutions = [node for node in scope.nodes if node.kind == "conv"]
    plain = [node.path for node in convolutions if linear_form(builder, node.layer)]
    return uf.kind("conv") if len(plain) == len(convolutions) else uf.select(plain)


def _introduce(job: Job, title: str) -> None:
    data = job.data
    for note in data.notes:
        say(note)
    sizes = f"{len(data.training):,} {data.noun}s to train on, {len(data.held_out):,} held out"
    counts = data.counts()
    if isinstance(task := job.task, Regression):
        say(f'{title}: regression of "{task.outputs[0]:.60}", {sizes}.')
        mean = task.mean if job.model.biased else task.scale * float(job.training[1].mean())
        say(f"Its mean is {figure(mean)}, and its standard deviation {figure(task.scale)}.")
    else:
        noun = "labels" if isinstance(task, MultiLabel) else "classes"
        say(f"{title}: {len(data.classes)} {noun}, {sizes}.")
        named = [f"{name:.60} ({n:,})" for name, n in zip(data.classes, counts, strict=True)]
        say(f"{noun.capitalize()}: {listing(named, 20)}.")
        if counts.max() >= _LOPSIDED * counts.min() and not job.balance:
            say(f"The {noun} differ much in size. With --balance the rare ones count as much.")
    if kept := job.model.kept(data.classes):
        new = [name for name in data.classes if name not in kept]
        added = f", with new rows for {listing(new)}" if new else ""
        say(f"The model's head is kept{added}.")
    elif job.model.tuned:
        say(f"The model's outputs were {listing(job.model.classes)}, so its head is drawn anew.")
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
