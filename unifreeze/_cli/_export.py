"""`unifreeze export`."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unifreeze._block import Block
from unifreeze._checkpoint._origins import origin_of
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._cli._options import PATH
from unifreeze._cli._terminal import say
from unifreeze._create import load
from unifreeze._engines import first_working
from unifreeze._errors import CheckpointError
from unifreeze._export._folders import export, require_room
from unifreeze._export._subject import Arrays
from unifreeze._models._vit import resize_positions
from unifreeze._training._resume import FILE
from unifreeze._tree._commit import annotate

if TYPE_CHECKING:
    from unifreeze._cli._classifier import Classifier


@click.command()
@click.argument("checkpoint")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--format",
    "form",
    type=click.Choice(["transformers", "peft"]),
    default="transformers",
    show_default=True,
    help="A whole model, or the adapter of a run with --lora.",
)
@click.option("--engine", metavar="NAME", help="[default: the one that trained it, if it works]")
@click.option("--overwrite", is_flag=True, help="Replace the weights that DIR holds.")
def command(checkpoint: str, folder: Path, form: str, engine: str | None, overwrite: bool) -> None:
    """Write a folder that transformers or PEFT opens, with its tokenizer or preprocessing."""
    from unifreeze._cli._classifier import classifier_in  # slow to import

    path = locate(checkpoint).weights
    weights = Weights(path)
    classifier = classifier_in(weights)
    own = folder / "model.safetensors"
    if (folder / FILE).exists() or (own.exists() and own.samefile(path)):
        raise CheckpointError(f'"{folder}" holds a checkpoint. Export to another folder.')
    require_room(folder, form, overwrite)
    if form == "peft" and classifier and classifier.continued:
        raise CheckpointError(
            f'"{checkpoint}" went on from another checkpoint, whose changes an adapter over the '
            "published model would lack. Use --format transformers."
        )
    if classifier and (classifier.task.mean, classifier.task.scale) != (0, 1):
        raise CheckpointError(
            f'"{checkpoint}" holds a run whose head gives standardised numbers. '
            "Export the model.safetensors beside it."
        )
    engine = engine or first_working([classifier.engine] if classifier else [])
    # An adapter holds what was trainable.
    net = load(checkpoint, engine=engine, trainable="saved" if weights.manifest else False)
    if classifier and not origin_of(net._place.scope().node):
        _give_origin(net, classifier, checkpoint)
    own_inputs = partial(_own_inputs, classifier) if classifier else None
    export(net._place, folder, form, overwrite, own_inputs)
    say(f"Exported to {folder}.")
    if form == "peft" and classifier:
        say(
            "Open it with PeftModel.from_pretrained. An adapter cannot set the classes, so load "
            f"its base with id2label={dict(enumerate(classifier.classes))}"
        )


def _give_origin(net: Block, classifier: "Classifier", checkpoint: str) -> None:
    """Makes up the config that version 1 did not store. Only a ResNet of timm's needs none."""
    if not {"conv1", "fc"} <= net.children().keys():
        raise CheckpointError(
            f'"{checkpoint}" holds no config for transformers. To get a checkpoint that does, run '
            "finetune again with the published model as --model."
        )
    config = {"architectures": ["ResNetForImageClassification"]}
    annotate(net._place.layer(), origin=json.dumps({"source": "", "config": config}))
    annotate(net["fc"]._place.layer(), origin=json.dumps({"labels": classifier.classes}))


def _own_inputs(
    classifier: "Classifier", config: dict[str, Any], arrays: Arrays
) -> Mapping[str, str | bytes]:
    """Gives the files that prepare inputs as training did, and fits the model to those inputs."""
    if config.get("model_type") == "vit":  # which in transformers takes one size only
        resize_positions(config, arrays, classifier.steps.size)  # type: ignore[union-attr]
    if "problem_type" in config:  # the base's may ask for a sigmoid
        config["problem_type"] = classifier.task.problem_type
    return classifier.steps.files()
