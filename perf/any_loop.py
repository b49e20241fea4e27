"""The groups for fast paths in any loop. Every batch holds 32 examples."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, StackDataset

import unifreeze as uf
from perf import workloads
from perf.baselines import Job, loop_for
from perf.baselines.on_torch import Loop
from perf.contenders import (
    EPOCHS,
    FIT_LR,
    Contender,
    Epochs,
    ExpertSteps,
    Fits,
    Group,
    Plain,
    Steps,
)
from unifreeze.bench._counts import Counts, count_loop

SIZE = 32
_PIXELS_160 = partial(workloads.images, pixels=160)
_TOKENS_128 = partial(workloads.texts, tokens=128)
# Each model's source, its inputs and its batches in an epoch.
STOCK = {
    "resnet50": ("microsoft/resnet-50", _PIXELS_160, 4),
    "vit": ("google/vit-base-patch16-224", partial(workloads.images, pixels=224), 2),
    "bert": ("google-bert/bert-base-uncased", _TOKENS_128, 2),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", _TOKENS_128, 2),
}


def group_named(name: str, engine: str, folder: Path) -> Group:
    if name in STOCK:
        return _stock(name)
    if name in ("biases", "checkpointing"):
        return _backward(name)
    return {"loader": _loader, "augmented": _augmented, "scale": _scale}[name](engine, folder)


class _Shuffled:
    """The orders in which `fit` and the baselines take arrays, so that their losses compare."""

    def __init__(self, size: int) -> None:
        self._size, self._epochs = size, count(1)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        yield from np.random.default_rng([0, next(self._epochs)]).permutation(self._size).tolist()


def _loader_of(x: Any, y: Any) -> Any:
    examples = StackDataset(StackDataset(**x) if isinstance(x, dict) else x, y)
    return DataLoader(examples, SIZE, sampler=_Shuffled(len(y)))


class _OwnLoop(Contender):
    """Ten epochs of the baseline's own loop over a `DataLoader`, in a `with` of their own."""

    def __init__(self, loop: Loop, block: uf.Block, data: Any, cache: str) -> None:
        self.losses, self._loop, self._loader = [], loop, _loader_of(*data)
        self._fast = partial(uf.fast, block, cache=cache)

    def run(self) -> None:
        with self._fast():
            for _ in range(EPOCHS):
                self.losses.append(np.mean([self._loop.step(*b) for b in self._loader]).item())

    def sample(self, repeats: int) -> float:
        return self._timed(self.run, repeats) / EPOCHS


def stock_model(name: str) -> tuple[Any, str]:
    """A `transformers` classifier as it comes, and the path of its new head."""
    import transformers

    text = STOCK[name][1] is _TOKENS_128
    auto = getattr(transformers, f"AutoModelFor{'Sequence' if text else 'Image'}Classification")
    torch.manual_seed(0)
    options = {"num_labels": workloads.CLASSES, "ignore_mismatched_sizes": True}
    model = auto.from_pretrained(STOCK[name][0], dtype=torch.float32, **options)
    return model, "score" if name == "smollm2" else "classifier"


def _data(name: str, batches: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    return STOCK[name][1](rng, SIZE * batches), rng.integers(0, workloads.CLASSES, SIZE * batches)


def _stock(name: str) -> Group:
    data, job = _data(name, STOCK[name][2]), Job(name, {}, bool, FIT_LR)

    def make(who: str, what: str) -> Contender:
        model, head = stock_model(name)
        if who == "expert":
            # Inference mode gives the losses of cache="inference", and spares it the dropout.
            model.eval().base_model.requires_grad_(False)
            return Epochs(Loop(job, model), data, SIZE, 1)
        block = uf.wrap(model.train(), was_loaded=True, new=head)
        return _OwnLoop(Loop(job, model), block, data, "inference" if name == "bert" else "auto")

    return Group(f"{len(data[1])} examples in batches of {SIZE}", make, 0, warm_runs=1)


class _FastSteps(Steps):
    def __init__(self, loop: Loop, batches: Any, block: uf.Block) -> None:
        super().__init__(loop, batches)
        self._block = block

    def step(self) -> None:
        with uf.fast(self._block, cache="off"):
            super().step()

    def counts(self, detour: bool) -> Counts:
        return count_loop(self._block, self.step, ())


def _backward(name: str) -> Group:
    """ResNet-50's biases, or SmolLM2's top four layers under gradient checkpointing."""
    source = "resnet50" if name == "biases" else "smollm2"
    batches, top = [_data(source, 1)], tuple(f"model.layers.{n}." for n in range(26, 30))

    def make(who: str, what: str) -> Contender:
        model, _ = stock_model(source)
        for path, value in model.named_parameters():
            value.requires_grad_(path.endswith(".bias") or path.startswith((*top, "score")))
        if name == "checkpointing":
            model.train().gradient_checkpointing_enable()
            model.disable_input_require_grads()
        loop = Loop(Job(name, {}, bool, 1e-5), model)
        if who != "expert":
            return _FastSteps(loop, batches, uf.wrap(model))
        return ExpertSteps(loop, batches, "torch")

    return Group(f"{source}, a batch of {SIZE}", make, 0, warm_runs=2)


def _resnet(engine: str, folder: Path, **options: Any) -> uf.Trainer:
    workload, frozen = workloads.resnet(folder), options.pop("frozen", None)
    policy = uf.Policy().unfreeze().freeze(frozen) if frozen else workload.policy("head")
    block = workload.build(engine).apply_policy(policy)
    return uf.Trainer(block, optimizer=uf.optim.AdamW(FIT_LR), **options)


class _TenFits(Fits):
    _with_tracing = True

    def _fit(self) -> None:
        for _ in range(EPOCHS):
            self.losses.append(self._trainer.fit(self._data, progress=False)[0]["loss"])


class _SecondProcess(Fits):
    _with_tracing = True

    def _forget(self) -> None:
        """The folder stays as the other process left it."""

    def faults(self) -> list[str]:
        misses = self._cache.misses if self._cache else 0
        return [f"{misses} examples that another process had stored were missed"] * bool(misses)


def _fill(engine: str, folder: Path) -> None:
    trainer = _resnet(engine, folder, cache=uf.Cache(folder / "features"))
    trainer.fit(_data("resnet50", 10), batch_size=SIZE, shuffle=False, progress=False)


def _loader(engine: str, folder: Path) -> Group:
    data = _data("resnet50", 10)

    def make(who: str, what: str) -> Contender:
        if who == "expert":
            job = replace(workloads.resnet(folder).job("head"), lr=FIT_LR)
            return Epochs(loop_for(engine, job), data, SIZE, 3)
        if who == "cached":
            return _TenFits(_resnet(engine, folder), _loader_of(*data), SIZE, EPOCHS)
        first = multiprocessing.get_context("spawn").Process(target=_fill, args=(engine, folder))
        first.start()
        first.join()
        trainer = _resnet(engine, folder, cache=uf.Cache(folder / "features"))
        return _SecondProcess(trainer, _loader_of(*data), SIZE, 1)

    return Group(f"ResNet-18, 10 batches of {SIZE} at 160 px", make, 0, warm_runs=1)


class _Augmented(Contender):
    """One trainer for all samples, on images that never come again."""

    def __init__(self, trainer: uf.Trainer, batches: int) -> None:
        self.losses, self._trainer, self._data = [], trainer, _data("resnet50", batches)

    def sample(self, repeats: int) -> float:
        return self._timed(self._fit, repeats)

    def faults(self) -> list[str]:
        held = cache.nbytes if (cache := self._trainer._runners.caching.cache) else 0
        return [f"{held:,} bytes of features that never hit"] * (held > 256e6)

    def _fit(self) -> None:
        x, y = self._data
        x[:, 0, 0, 0] += 0.01
        batches = list(zip(np.split(x, len(y) // SIZE), np.split(y, len(y) // SIZE), strict=True))
        self.losses.append(self._trainer.fit(batches, progress=False)[0]["loss"])


def _augmented(engine: str, folder: Path) -> Group:
    """With only the stem frozen, an example's features take 400 kB, and soon reach the limit."""

    def make(cache: str, what: str) -> Contender:
        frozen = ["conv1", "bn1"] if what == "stem" else None
        return _Augmented(_resnet(engine, folder, cache=cache, frozen=frozen), 3)

    return Group(f"ResNet-18, 3 batches of {SIZE} at 160 px", make, 40, warm_runs=1)


def _scale(engine: str, folder: Path) -> Group:
    def make(batches: str, what: str) -> Contender:
        trainer = _resnet(engine, folder)
        # A short epoch takes no other kernels, so the long one takes none either.
        return Plain(Fits(trainer, _data("resnet50", int(batches)), SIZE, EPOCHS))

    return Group(f"ResNet-18, 10 epochs of 2 and 20 batches of {SIZE}", make, 0, warm_runs=1)
