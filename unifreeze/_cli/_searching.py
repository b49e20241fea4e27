"""One run of `search`: its estimate, the probes of its models, and the trials of the best ones."""

import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import unifreeze as uf
from unifreeze._cli._heads import Probe, probe, probe_ready, wants_mean
from unifreeze._cli._job import Job
from unifreeze._cli._terminal import say
from unifreeze._cli._tuning import Settings, batches_in, choose_values
from unifreeze._engines import backend_named, is_main_process
from unifreeze._search._policies import default_policies, trained_under
from unifreeze._search._result import SearchResult, Trial
from unifreeze._search._timing import time_steps
from unifreeze._search._trials import Candidate, Course, Trials
from unifreeze._training._stopping import Watch
from unifreeze._tree._scan import cheap_collections
from unifreeze.recipes._probe import last_linear
from unifreeze.recipes._probe_rates import optimizer_after_probe

_PRETRAINED_RATES = (3e-5, 1e-4)
_ADAPTER_RATES = (3e-4, 1e-3)
_DEFAULT_RATE = (0.0,)  # finetune's own, for a head that trains alone


@dataclass(frozen=True)
class Choices:
    """What the user asks to be tried. Where nothing is named, the defaults are."""

    depths: Sequence[int]
    policies: Mapping[str, uf.Policy]
    rates: Sequence[float]
    epochs: int


@cheap_collections()
def search(jobs: Sequence[Job], choices: Choices, engine: str) -> SearchResult:
    """Probes each job's model, and runs the trials of those that are not clearly behind."""
    cache = uf.Cache()
    models = [_Model(job, choices, engine, cache, named=len(jobs) > 1) for job in jobs]
    _say_estimate(models)
    probes = {model: model.probe() for model in models}
    task = jobs[0].task
    scores = {model: probes[model].score for model in models}
    best, *others = sorted(models, key=lambda model: -scores[model])
    margin = probes[best].margin
    kept = [best, *(model for model in others if scores[model] >= scores[best] - margin)]
    notes = [
        f"The probe of {model.job.model.source} has {task.monitor} {scores[model]:.4f}."
        + ("" if model in kept else " That is clearly behind, so the model gets no trials.")
        for model in (best, *others)
    ]
    for note in notes:
        say(note)
    trials = Trials(
        [candidate for model in kept for candidate in model.candidates],
        Watch(task.monitor, sign=-1, patience=None, keeps=True),
        [*notes, *(note for model in kept for note in model.notes)],
        partial(is_losing, task.monitor, scores[best], margin),
    )
    result = trials.run(progress=is_main_process(backend_named(engine)))
    if any(trial.score >= scores[best] for trial in result.trials):
        return result
    return replace(result, trials=(*result.trials, best.untrained(scores[best])))


def is_losing(
    monitor: str, probed: float, margin: float, metrics: Mapping[str, float], done: Sequence[Trial]
) -> bool:
    """Whether a trial is over the margin behind the probe, or behind another at this epoch."""
    epoch = int(metrics["epoch"])
    rivals = [trial.history[epoch - 1][monitor] for trial in done if len(trial.history) >= epoch]
    return any(metrics[monitor] < score - margin for score in (probed, *rivals))


class _Model:
    """One `--model`: its trials, and the probed head that each of them starts with."""

    def __init__(
        self, job: Job, choices: Choices, engine: str, cache: uf.Cache, named: bool
    ) -> None:
        self.job = job
        self._choices, self._engine = choices, engine
        self._probe: Probe | None = None
        self._name = job.model.source if named else ""
        # Images that never come again would only fill a shared cache.
        self._repeats = bool(job.views or not job.augment)
        self._cache = cache
        net = self._fresh_block()
        policies, self.notes = _policies_for(net, choices)
        self.candidates = list(self._candidates(net, policies))
        self._counts = net.summary(0).to_dict()

    def probe(self) -> Probe:
        """Fits the head for all trials."""
        self._probe, _, _ = probe(self.job, self._fresh_block())
        return self._probe

    def untrained(self, score: float) -> Trial:
        """The probe, as a trial of no epochs."""
        return Trial(
            "probe alone",
            uf.Policy(),
            lr=0.0,
            score=score,
            history=[],
            trainable=self._counts["trainable"],
            seconds=0.0,
            _model=self._name,
            _total=self._counts["trainable"] + self._counts["frozen"],
            _epoch=0,
            _diverged=False,
            _stopped=False,
            _epoch_seconds=0.0,
            _bytes=None,
        )

    def seconds(self) -> tuple[float, float]:
        """About how long the probe and the trials will take, from a few steps of each policy."""
        job = self.job
        training = len(job.data.training) / job.batch()  # in batches
        held_out = len(job.data.held_out) / job.batch()
        policies = {candidate.name: candidate.policy for candidate in self.candidates}
        times = {
            name: time_steps(partial(self._trainer, policy, 0.0), job.training, job.batch())
            for name, policy in policies.items()
        }
        # Each frozen layer runs once for the probe, and once for the cache that the trials share.
        prefix = max(each.prefix for each in times.values())
        versions = min(job.views or 1, self._choices.epochs) if self._repeats else 0
        trials = prefix * (training * versions + held_out)
        for candidate in self.candidates:
            step = times[candidate.name]
            epoch = step.rest * (training + held_out / 3)  # a forward pass is a third of a step
            if not self._repeats:
                epoch += step.prefix * training
            trials += step.setup + self._choices.epochs * epoch
        return prefix * (training + held_out), trials

    def _candidates(self, net: uf.Block, policies: Mapping[str, uf.Policy]) -> Iterator[Candidate]:
        job = self.job
        course = Course(job.training, job.held_out, self._choices.epochs, job.batch())
        pretrained = {value.path for value in net.parameters() if value.was_loaded}
        cache = self._cache if self._repeats else "auto"
        for name, policy in policies.items():
            trained = trained_under(name, policy, net, None)
            rates: Sequence[float] = _ADAPTER_RATES if job.lora else _DEFAULT_RATE
            if trained & pretrained:
                rates = _PRETRAINED_RATES
            for lr in dict.fromkeys(self._choices.rates or rates):
                make_trainer = partial(self._trainer, policy, lr, cache)
                yield Candidate(name, policy, lr, len(trained), course, make_trainer, self._name)

    def _fresh_block(self) -> uf.Block:
        gc.collect()  # two models may not fit in memory
        return probe_ready(self.job, self._engine, None, wants_mean(self.job))

    def _trainer(self, policy: uf.Policy, lr: float, cache: uf.Cache | str) -> uf.Trainer:
        """The trainer that `finetune` makes for this policy and rate."""
        job, net = self.job, self._fresh_block()
        head_rate = 0.0  # for the steps that are only timed
        if self._probe:
            last_linear(net).write(self._probe.head)
            head_rate = self._probe.rate
        settings = Settings(None, policy, (), self._choices.epochs, None, lr or None)
        choose_values(net, settings, adapted=bool(job.lora))
        return uf.Trainer(
            net,
            optimizer=optimizer_after_probe(net, settings.lr, batches_in(job), head_rate),
            cache=cache,
            metrics={job.task.ranking: job.task.rank},
            **job.trainer_options(),
        )


def _policies_for(net: uf.Block, choices: Choices) -> tuple[dict[str, uf.Policy], list[str]]:
    """The policies to try on a model, and notes on the default ones that it lacks."""
    if choices.depths or choices.policies:
        return dict(map(_depth, choices.depths)) | dict(choices.policies), []
    return default_policies(net._place.scope(), option="--policy")


def _depth(blocks: int) -> tuple[str, uf.Policy]:
    """The name and the policy for training so many last blocks beside the new values."""
    if not blocks:
        return "new values", uf.Policy()
    name = f"last {blocks} blocks" if blocks > 1 else "last block"
    return name, uf.Policy().unfreeze(uf.last_blocks(blocks))


def _say_estimate(models: Sequence[_Model]) -> None:
    probes, trials = np.sum([model.seconds() for model in models], axis=0)
    count = sum(len(model.candidates) for model in models)
    say(
        f"The search will take about {_duration(probes + trials)} for {count} trials, of which "
        f"{_duration(probes)} go to probing. It ends sooner if some are clearly losing."
    )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
