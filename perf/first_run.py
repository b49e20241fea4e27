"""A first epoch on a new machine: each sample is a new process that remembers nothing."""

import multiprocessing
import os
import tempfile
import time
from contextlib import nullcontext

import numpy as np
import torch
import transformers

import unifreeze as uf
from perf import workloads
from perf.baselines import Job
from perf.baselines.on_torch import Loop
from perf.contenders import FIT_LR, Contender, Group

SIZE, BATCHES = 32, 32  # long enough for the kernels to be timed within it
# Their weights are random, which changes no time. The second has the sizes of ConvNeXt-Femto.
_CONFIGS = {
    "resnet": transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic"
    ),
    "convnext": transformers.ConvNextConfig(depths=[2, 2, 6, 2], hidden_sizes=[48, 96, 192, 384]),
}


def group() -> Group:
    return Group(
        f"{BATCHES} batches of {SIZE} at {workloads.PIXELS} px", _FirstEpoch, 0, warm_runs=1
    )


class _FirstEpoch(Contender):
    def __init__(self, who: str, model: str) -> None:
        self.losses, self._who, self._model = [], who, model
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload([__name__])

    def sample(self, repeats: int) -> float:
        with self._processes.Pool(1, maxtasksperchild=1) as pool:
            epochs = [pool.apply(_epoch, (self._who, self._model)) for _ in range(repeats)]
        self.losses += [loss for _, loss in epochs]
        return sum(seconds for seconds, _ in epochs) / repeats


def _epoch(who: str, name: str) -> tuple[float, float]:
    """The seconds and the mean loss of a new head's first epoch, with the default options."""
    torch.manual_seed(0)
    config, rng = _CONFIGS[name], np.random.default_rng(0)
    config.num_labels = workloads.CLASSES
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    x = workloads.images(rng, SIZE * BATCHES)
    y = rng.integers(0, workloads.CLASSES, len(x))
    with tempfile.TemporaryDirectory() as home:
        os.environ["UNIFREEZE_HOME"] = home
        start = time.perf_counter()
        if who == "expert":
            model.base_model.requires_grad_(False)
        else:
            block = uf.wrap(model).freeze().unfreeze("classifier")
        if who == "fit":
            trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(FIT_LR))
            loss = trainer.fit((x, y), batch_size=SIZE, shuffle=False, progress=False)[0]["loss"]
        else:
            loop = Loop(Job(name, {}, bool, FIT_LR), model)
            with uf.fast(block) if who == "fast" else nullcontext():
                batches = zip(np.split(x, BATCHES), np.split(y, BATCHES), strict=True)
                loss = np.mean([loop.step(*batch) for batch in batches]).item()
        return time.perf_counter() - start, loss
