"""`unifreeze predict`."""

import json
from functools import partial
from pathlib import Path

import click
import numpy as np

from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._cli._tables import print_table
from unifreeze._engines import first_working
from unifreeze._errors import CheckpointError, DataError
from unifreeze._load import load

_BATCH_SIZE = 32
_SHOWN = 3


@click.command()
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.argument("images", nargs=-1, required=True, type=Path, metavar="IMAGE...")
@click.option("--engine", metavar="NAME", help="[default: the one that trained it, if it works]")
@click.option("--json", "as_json", is_flag=True, help="Print every class's probability as JSON.")
def command(checkpoint: Path, images: tuple[Path, ...], engine: str | None, as_json: bool) -> None:
    """Classify image files with a model that finetune saved."""
    from unifreeze._cli._data._images import (  # Pillow is slow to import
        Images,
        check_image,
        open_image,
    )
    from unifreeze._cli._data._preprocessing import classifier_in

    path = locate(checkpoint).weights
    classifier = classifier_in(Weights(path))
    if classifier is None:
        raise CheckpointError(
            f'"{path}" holds no class names or preprocessing. '
            "Give a model that `unifreeze finetune --out DIR` saved."
        )
    for image in images:
        if image.is_dir():
            raise DataError(f'"{image}" is a folder. Name the images, as in "{image}"/*.jpg.')
        check_image(image)
    net = load(path, engine=engine or first_working([classifier.engine]))
    inputs = Images([partial(open_image, image) for image in images], classifier.preprocessing)
    batches = np.split(np.arange(len(images)), range(_BATCH_SIZE, len(images), _BATCH_SIZE))
    logits = np.concatenate([net.predict(inputs[rows]) for rows in batches]).astype(np.float64)
    if logits.shape[1:] != (len(classifier.classes),):
        raise CheckpointError(f'"{path}" names other classes than its model has. Save it again.')
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    rankings = [
        sorted(zip(classifier.classes, row, strict=True), key=lambda pair: -pair[1])
        for row in (odds / odds.sum(axis=1, keepdims=True)).tolist()
    ]
    _report(list(zip(map(str, images), rankings, strict=True)), as_json)


def _report(answers: list[tuple[str, list[tuple[str, float]]]], as_json: bool) -> None:
    if as_json:
        data = [{"image": i, "class": r[0][0], "probabilities": dict(r)} for i, r in answers]
        click.echo(json.dumps(data, indent=2))
        return
    rows = []
    for image, ((best, chance), *others) in answers:
        runners_up = ", ".join(f"{name} {p:.3f}" for name, p in others[: _SHOWN - 1])
        rows.append((image, best, f"{chance:.3f}", runners_up))
    print_table(("image", "class", "probability", "next"), rows, names=4)
