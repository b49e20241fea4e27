"""The head that `finetune` and `search` start with: its pooling, and its fit by a linear probe."""

from itertools import chain

import numpy as np

import unifreeze as uf
from unifreeze._cli._data._images import Images
from unifreeze._cli._job import Job
from unifreeze._cli._pretrained import Inputs
from unifreeze._engines import builder_of
from unifreeze._models._mean_pooling import MeanPool
from unifreeze.recipes._linear_fit import Floats, Linear, Numbers, Objective, fit_linear
from unifreeze.recipes._probe import batches_of, last_linear, pass_through, pooler_of

Features = tuple[Floats, Numbers]  # what the last layer gets, and the targets


def wants_mean(job: Job) -> bool:
    """Whether sentence-transformers' files name the mean. An adapter could not hold that."""
    if job.data.kind != "text" or job.lora:
        return False
    pooling = job.model.files.config("1_Pooling/config.json")
    modes = pooling.get("pooling_mode")
    return bool(pooling.get("pooling_mode_mean_tokens")) or modes in ("mean", ["mean"])


def probe_ready(job: Job, engine: str, last: int | None, mean: bool) -> uf.Block:
    """The job's model on its device, with nothing between its features and its last layer.

    With `mean`, a new head of one of our text families takes the mean of the tokens.
    """
    net, _ = job.make_block(engine, last)
    if job.model.config:  # else the layers are the user's own
        _switch_off_dropout(net)
    pooler = None if job.model.kept(job.data.classes) else pooler_of(net)
    if pooler:
        width = pooler.form.inputs
        net.replace(pooler.path, uf.nn.Linear(width, width, pooler.read().bias is not None))
        pools = [n for n in net._place.scope().nodes if n.layer.notes.spec == uf.nn.Pool("first")]
        if mean and pools and not job.model.saved:
            net.replace(pools[0].path, MeanPool(width))
    if job.device is not None:
        builder_of(net._place.backend).place(net._place.layer(), job.device)
    if pooler:
        pass_through(pooler, last_linear(net), next(batches_of(job.training, job.batch())))
        net.freeze(pooler.path)
    return net


def probe(job: Job, net: uf.Block) -> tuple[Linear, Features]:
    """Fits the last layer, near the rows that it keeps. Gives its values, and its features."""
    head = last_linear(net)
    objective = Objective.of(job.trainer_options()["loss"])
    prior = head.read().keeping(np.isin(job.data.classes, job.model.kept(job.data.classes)))
    training = features_of(job, net, job.training)
    fitted = fit_linear(*training, objective, prior)
    head.write(fitted)
    return fitted, training


def features_of(job: Job, net: uf.Block, part: tuple[Inputs, Numbers]) -> Features:
    """What the last layer gets for some examples, without augmentation."""
    inputs, y = part
    plain = inputs.unaugmented() if isinstance(inputs, Images) else inputs
    head = last_linear(net)
    batches = batches_of((plain, y), job.batch())
    first = next(batches)
    head.require_last(first)
    return head.features(chain([first], batches), job.batch())[0], y


def _switch_off_dropout(net: uf.Block) -> None:
    """Takes the dropout out of the head, since a probe's weights would magnify its noise."""
    scope = net._place.scope()
    body = scope.uses[0].path.partition(".")[0]
    for node in scope.nodes:
        if node.layer.type_name == "Dropout" and node.path.partition(".")[0] != body:
            net.replace(node.path, uf.nn.Dropout(0.0))
