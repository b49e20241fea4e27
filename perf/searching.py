"""The default search on ViT-Base, against the same nine runs with plain freezing."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import unifreeze as uf
from perf import workloads
from perf.any_loop import SIZE, STOCK, stock_model
from perf.baselines import Job
from perf.baselines.on_torch import Loop
from perf.contenders import Contender, Group

# Few, so that plain freezing ends in minutes. That is the hard case for a search, whose costs for
# loading and for each step are then spread over less work.
TRAINING, VALIDATION = 16, 4
RATES, DEPTHS, EPOCHS = (1e-2, 1e-3, 1e-4), (0, 1, 2), 5

Data = tuple[Any, Any]


def group() -> Group:
    rng, count = np.random.default_rng(0), TRAINING + VALIDATION
    x, y = STOCK["vit"][1](rng, count), rng.integers(0, workloads.CLASSES, count)
    data = (x[:TRAINING], y[:TRAINING]), (x[TRAINING:], y[TRAINING:])

    def make(who: str, what: str) -> Contender:
        side = PlainRuns if who == "expert" else Search
        return side(lambda: stock_model("vit")[0], *data)

    return Group(f"{TRAINING} images of 224 px, and {VALIDATION} to score", make, 0, warm_runs=1)


class _Trials(Contender):
    """Its losses are the nine scores, by rate and then by depth. Each trial loads its model."""

    def __init__(self, make_model: Callable[[], Any], data: Data, validation: Data) -> None:
        self.losses, self._make_model = [], make_model
        self._data, self._validation = data, validation


class Search(_Trials):
    """A sample is a whole search, which begins with an empty cache."""

    def sample(self, repeats: int) -> float:
        return self._timed(self._search, repeats)

    def _search(self) -> None:
        def make_block() -> uf.Block:
            return uf.wrap(self._make_model(), was_loaded=True, new="classifier")

        result = uf.search(make_block, self._data, validation=self._validation, progress=False)
        self.losses += [trial.score for lr in RATES for trial in result.trials if trial.lr == lr]


class PlainRuns(_Trials):
    """The rate changes no work, so a sample is the three runs of the next rate, times three."""

    def __init__(self, make_model: Callable[[], Any], data: Data, validation: Data) -> None:
        super().__init__(make_model, data, validation)
        self._rates = itertools.cycle(RATES)

    def sample(self, repeats: int) -> float:
        return self._timed(partial(self._runs, next(self._rates)), repeats) * len(RATES)

    def _runs(self, lr: float) -> None:
        self.losses += [self._run(depth, lr) for depth in DEPTHS]

    def _run(self, depth: int, lr: float) -> float:
        model, (x, y) = self._make_model().requires_grad_(False), self._data
        blocks = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
        for part in [model.classifier, *([*blocks[-depth:], model.vit.layernorm] if depth else [])]:
            part.requires_grad_(True)
        loop, scores = Loop(Job("vit", {}, bool, lr), model), []
        images, labels = map(torch.as_tensor, self._validation)
        for epoch in range(1, EPOCHS + 1):
            model.train()
            order = np.random.default_rng([0, epoch]).permutation(len(y))
            for rows in np.split(order, range(SIZE, len(y), SIZE)):
                loop.step(x[rows], y[rows])
            with torch.inference_mode():
                scores.append(float(F.cross_entropy(model.eval()(images).logits, labels)))
        return min(scores)
