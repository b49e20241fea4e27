"""The head that `finetune` and `search` start with: its pooling, and its fit by a linear probe."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

import unifreeze as uf
from unifreeze._cli._data._images import Images
from unifreeze._cli._job import Job
from unifreeze._cli._pretrained import Inputs
from unifreeze._cli._terminal import say
from unifreeze._engines import builder_of
from unifreeze._models._mean_pooling import MeanPool
from unifreeze.recipes._linear_fit import (
    Floats,
    Linear,
    Numbers,
    Objective,
    fit_linear,
    is_misleading,
)
from unifreeze.recipes._probe import batches_of, last_linear, pass_through, pooler_of
from unifreeze.recipes._probe_rates import head_rate_of

Features = tuple[Floats, Numbers]  # what the last layer gets, and the targets

_RESAMPLES = 100
_CLEARLY = 2  # standard errors


@dataclass(frozen=True)
class Probe:
    """A fitted last layer, which training has to beat."""

    job: Job
    head: Linear
    rate: float  # at which it goes on
    logits: Floats  # of the held-out examples

    @cached_property
    def score(self) -> float:
        return self.job.task.rank(self.logits, self.job.held_out[1])

    @cached_property
    def margin(self) -> float:
        """By how much a score must be lower to be clearly so, from a bootstrap of this one."""
        _, y = self.job.held_out
        resamples = np.random.default_rng(0).integers(len(y), size=(_RESAMPLES, len(y)))
        scores = [self.job.task.rank(self.logits[rows], y[rows]) for rows in resamples]
        return _CLEARLY * float(np.std(scores))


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


def probe(job: Job, net: uf.Block) -> tuple[Probe, Features, Features]:
    """Fits the last layer, near the rows that it keeps. Also gives both parts' features."""
    head = last_linear(net)
    objective = Objective.of(job.trainer_options()["loss"])
    kept = np.isin(job.data.classes, job.model.kept(job.data.classes))
    prior = head.read().keeping(kept)
    x, y = training = features_of(job, net, job.training)
    if kept.any() and is_misleading(prior(x), y, objective, kept):
        say("The kept head fits this data worse than none, so the probe starts without it.")
        prior = prior.keeping(False)
    fitted = fit_linear(x, y, objective, prior)
    head.write(fitted)
    held_out = features_of(job, net, job.held_out)
    return Probe(job, fitted, head_rate_of(fitted, x), fitted(held_out[0])), training, held_out


def features_of(job: Job, net: uf.Block, part: tuple[Inputs, Numbers]) -> Features:
    """What the last layer gets for some examples, without augmentation."""
    inputs, y = part
    # torch convolves faster with the channels last in memory, but transformers' code may view them.
    by_pixel = not job.model.native
    plain = inputs.unaugmented(by_pixel) if isinstance(inputs, Images) else inputs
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
