"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

MODELS = {"image": "timm/resnet18.a1_in1k", "text": "sentence-transformers/all-MiniLM-L6-v2"}
MODEL_HELP = (
    "A Hugging Face id, a local folder or a saved checkpoint.  "
    f"[default: {MODELS['image']} for images, {MODELS['text']} for texts]"
)
DIGITS_SIZE = 96
PATH = click.Path(path_type=Path)
COUNT = click.IntRange(1)
RATE = click.FloatRange(0, min_open=True)

Command = TypeVar("Command", bound=Callable[..., None])


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


input_columns = _together(
    click.option("--text-column", metavar="NAME", help="The table's column of texts."),
    click.option("--pair-column", metavar="NAME", help="Its column of second texts, for pairs."),
    click.option("--image-column", metavar="NAME", help="The table's column of image files."),
    click.option(
        "--encoding",
        metavar="NAME",
        help="The table's, such as cp1252.  [default: UTF-8 or UTF-16]",
    ),
)
device = click.option("--device", metavar="NAME", help="Such as cuda.  [default: the engine's]")
job_options = _together(
    click.option(
        "--data",
        type=PATH,
        help="A folder of class folders of images, a table of texts or images (CSV, TSV, JSON "
        "Lines or Parquet), or an .npz.  [default: scikit-learn's digits]",
    ),
    input_columns,
    click.option("--label-column", metavar="NAME", help="The table's column of labels."),
    click.option(
        "--task",
        type=click.Choice(["classes", "regression", "multi-label"]),
        help="Whether an example has one class, a number, or any number of labels.  "
        "[default: classes, unless the labels do not look so]",
    ),
    click.option(
        "--image-size",
        type=click.IntRange(1, 4096),
        metavar="N",
        help=f"Pixels a side.  [default: the model's own; {DIGITS_SIZE} for the digits]",
    ),
    click.option(
        "--max-length",
        type=COUNT,
        metavar="N",
        help="Cut texts to so many tokens.  [default: the model's limit]",
    ),
    click.option(
        "--augment",
        is_flag=True,
        help="Crop and mirror training images at random.",
    ),
    click.option(
        "--views",
        type=COUNT,
        metavar="N",
        help="With --augment, keep to so many versions of each image, which can be cached.",
    ),
    click.option(
        "--balance", is_flag=True, help="Weight the loss so that all classes count alike."
    ),
    click.option(
        "--lora", type=COUNT, metavar="RANK", help="Train LoRA adapters of this rank too."
    ),
    click.option("--batch-size", type=COUNT, metavar="N", help="[default: 32]"),
    device,
    click.option(
        "--seed",
        type=click.IntRange(0, 2**31 - 1),
        default=0,
        show_default=True,
        metavar="N",
        help="For new values, the order of the data, dropout and augmentation.",
    ),
)
model_and_data = _together(click.option("--model", metavar="ID", help=MODEL_HELP), job_options)
