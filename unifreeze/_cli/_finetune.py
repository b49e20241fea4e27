"""`unifreeze finetune`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unifreeze._checkpoint._sources import locate
from unifreeze._cli._results import Result, print_results
from unifreeze._engines import backend_named, first_working, leads, probe, registered
from unifreeze._errors import CheckpointError, DataError, FreezeViolation, UnifreezeError, listing
from unifreeze._policy._policy import Policy
from unifreeze._training._resume import FILE

if TYPE_CHECKING:
    from unifreeze._cli._data._examples import DataSet
    from unifreeze._cli._tuning import Job

_DIGITS_SIZE = 96
_PATH = click.Path(path_type=Path)


@click.command()
@click.option(
    "--model",
    default="timm/resnet18.a1_in1k",
    show_default=True,
    metavar="ID",
    help="A Hugging Face id, a local folder or a saved checkpoint.",
)
@click.option(
    "--data",
    type=_PATH,
    help="A folder of class folders of images, or an .npz.  [default: scikit-learn's digits]",
)
@click.option("--engine", metavar="NAME", help="An engine, or all.  [default: one that works]")
@click.option("--unfreeze", multiple=True, metavar="SELECTOR", help="Train this too. Repeatable.")
@click.option("--policy", type=_PATH, metavar="FILE", help="Rules to apply before --unfreeze.")
@click.option("--epochs", type=click.IntRange(1), default=10, show_default=True, metavar="N")
@click.option(
    "--lr",
    type=click.FloatRange(0, min_open=True),
    metavar="X",
    help="AdamW's rate for all.  [default: 1e-2 for the head, 1e-4 for pretrained values]",
)
@click.option(
    "--image-size",
    type=click.IntRange(1, 4096),
    metavar="N",
    help=f"Pixels a side.  [default: the model's own; {_DIGITS_SIZE} for the digits]",
)
@click.option("--out", type=_PATH, metavar="DIR", help="Save each epoch to DIR/ENGINE/.")
@click.option("--resume", is_flag=True, help="Go on with the run in --out.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def command(engine: str | None, resume: bool, as_json: bool, **options: Any) -> None:
    """Put a new head on a pretrained model, train, evaluate and audit."""
    from unifreeze._cli._tuning import MODEL_FILE, Interrupted, tune  # Pillow is slow to import

    out = options["out"]
    if resume and out is None:
        raise UnifreezeError("--resume needs the run's folder. Pass the same --out as before.")
    job = _make_job(**options)
    chosen = _choose_engines(engine, out if resume else None)
    if out is None:
        _say("Nothing is saved without --out DIR.")
    else:
        _check_out([out / name for name in chosen], (FILE, MODEL_FILE), resume)
    results: list[Result] = []
    try:
        for name in chosen:
            _say(f"{name}: training for {job.epochs} epochs.")
            results.append(tune(job, name, _say))
            if out is not None:
                _say(f"{name}: saved {out / name / MODEL_FILE}")
    except Interrupted as folder:
        _say(f"Stopped, and saved to {folder}. Run the same command with --resume to go on.")
        raise SystemExit(130) from None
    finally:
        if results and all(leads(backend_named(name)) for name in chosen):
            print_results(results, as_json)
    if moved := [f"{path} on {result.engine}" for result in results for path in result.moved]:
        raise FreezeViolation(
            f"These frozen values differ from those of --model: {listing(moved)}. "
            "Do not use the result. If no other program changed the run's files, report a bug."
        )


def _make_job(
    model: str, data: Path | None, policy: Path | None, image_size: int | None, **rest: Any
) -> Job:
    from unifreeze._cli._data._preprocessing import imagenet_preprocessing, preprocessing_of
    from unifreeze._cli._tuning import Job

    rules = Policy() if policy is None else Policy.load(policy)
    examples = _read_data(data)
    steps = preprocessing_of(locate(model))
    if steps is None:
        _say(f"{model} does not say how it wants its images, so they are prepared as for ImageNet.")
        steps = imagenet_preprocessing()
    if data is None:  # a digit fills its whole square
        steps = replace(steps, size=_DIGITS_SIZE, crop=1.0, interpolation="bilinear")
    steps = replace(steps, size=image_size or steps.size)
    for note in examples.notes:
        _say(note)
    _say(
        f"{model} on {data or 'the digits'} at {steps.size} px: {len(examples.classes)} classes, "
        f"{len(examples.training):,} images to train on, {len(examples.held_out):,} held out."
    )
    training, held_out = (examples.arrays(e, steps) for e in (examples.training, examples.held_out))
    return Job(model, examples.classes, steps, training, held_out, examples.digest(), rules, **rest)


def _read_data(path: Path | None) -> DataSet:
    from unifreeze._cli._data._image_arrays import read_arrays, read_digits
    from unifreeze._cli._data._image_folders import read_folder

    if path is None:
        return read_digits()
    if not path.exists():
        raise DataError(f'There is no file or folder "{path}". Check the path given to --data.')
    return read_folder(path) if path.is_dir() else read_arrays(path)


def _choose_engines(wanted: str | None, resumed: Path | None) -> list[str]:
    if wanted not in (None, "all"):
        return [backend_named(str(wanted)).name]
    first = first_working([n for n in registered() if resumed and (resumed / n).is_dir()])
    if wanted is None:
        return [first]
    for name in registered():
        if isinstance(fault := probe(name), str):
            _say(f"{name} is left out. {fault}")
    return [name for name in registered() if not isinstance(probe(name), str)]


def _check_out(folders: list[Path], files: tuple[str, ...], resume: bool) -> None:
    """Fails now, not after the first epoch."""
    for folder in folders:
        saved = [name for name in files if (folder / name).exists()]
        if saved and not (resume and FILE in saved):
            fix = "Pass --resume to go on with it, or" if FILE in saved else "Remove it, or"
            raise CheckpointError(f'"{folder}" holds an earlier run. {fix} choose another --out.')
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(
                f'Cannot make "{folder}": {error.strerror}. Choose another --out.'
            ) from None


def _say(text: str) -> None:
    from unifreeze._summary._wording import printable  # rich is slow to import

    click.echo(printable(text), err=True)
