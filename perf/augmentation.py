"""Random crops and flips: the time with `Views`, the cache without them, and the accuracy."""

import gzip
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import DataLoader

import unifreeze as uf
from perf import workloads
from perf.baselines.on_torch import Loop
from perf.contenders import FIT_LR, Contender, Group
from unifreeze import nn
from unifreeze._prefix._fast import OpenRun, opened
from unifreeze._prefix._options import Caching

EPOCHS, VIEWS, SIZE = 24, 4, 32
_PIXELS, _MARGIN, _BATCHES = 160, 32, 4
_HELD_OUT, _MOST_BYTES = 64, 256e6
_STEM_BYTES = 64 * (_PIXELS // 4) ** 2 * 4  # of one image's features


@dataclass(frozen=True)
class Crops:
    """Square images of bytes in memory. Each read crops one at random, and flips it by chance."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    pixels: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[NDArray[np.float32], np.int64]:
        top, left = np.random.randint(self.images.shape[-1] - self.pixels + 1, size=2)
        image = self.images[row, :, top : top + self.pixels, left : left + self.pixels]
        if np.random.random() < 0.5:
            image = image[..., ::-1]
        return _normalised(image), self.labels[row]

    def centred(self) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """All the examples, without augmentation."""
        start = (self.images.shape[-1] - self.pixels) // 2
        middle = slice(start, start + self.pixels)
        return _normalised(self.images[..., middle, middle]), self.labels


def _normalised(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    return (images.astype(np.float32) - np.float32(114)) / np.float32(58)


def _random_crops(count: int, seed: int = 0) -> Crops:
    rng, side = np.random.default_rng(seed), _PIXELS + _MARGIN
    images = rng.integers(0, 256, (count, 3, side, side), np.uint8)
    return Crops(images, rng.integers(0, workloads.CLASSES, count), _PIXELS)


def group_named(name: str, folder: Path) -> Group:
    return _fresh() if name == "fresh" else _own_loop(folder, with_views=name == "views")


class _Epochs(Contender):
    """The baseline's own loop over a `DataLoader`. A sample is so many epochs, in one `with`."""

    def __init__(
        self,
        loop: Loop,
        data: Crops | uf.data.Views,
        epochs: int = 1,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.losses, self._loop = [], loop
        self._epochs, self._within = epochs, within
        order = torch.Generator().manual_seed(0)
        self._loader = DataLoader(data, SIZE, shuffle=True, generator=order)  # type: ignore[arg-type, var-annotated]

    def sample(self, repeats: int) -> float:
        return self._timed(self._run, repeats) / self._epochs

    def _run(self) -> None:
        with self._within():
            for _ in range(self._epochs):
                np.random.seed(len(self.losses))  # so that both sides get the same images
                self.losses.append(np.mean([self._loop.step(*b) for b in self._loader]).item())


def _own_loop(folder: Path, with_views: bool) -> Group:
    """With views, our sample is all epochs on an empty cache. Without, it is a run's next one."""
    job = replace(workloads.resnet(folder).job("head"), lr=FIT_LR)
    crops = _random_crops(SIZE * _BATCHES)

    def make(who: str, what: str) -> Contender:
        loop = Loop(job)
        data = uf.data.Views(crops, VIEWS) if with_views else crops
        if who == "expert":
            return _Epochs(loop, data)
        block = uf.wrap(loop.native)
        if with_views:
            return _Epochs(loop, data, EPOCHS, partial(uf.fast, block))
        run = OpenRun(block._place, Caching.of("auto", True, None))
        return _Epochs(loop, data, within=partial(opened, run))

    setting = f"ResNet-18, {_BATCHES} batches of {SIZE} at {_PIXELS} px"
    if with_views:
        return Group(f"{setting}, {VIEWS} views", make, 0, warm_runs=1)
    return Group(setting, make, 50, warm_runs=1)


class _FreshEpochs(Contender):
    """One trainer for all samples. Each is an epoch of new crops, and then the validation."""

    def __init__(self, cache: str, count: int) -> None:
        net = uf.load(workloads.RESNET, engine="torch")
        stem = nn.Sequential(*(net[name] for name in ("conv1", "bn1", "act1", "maxpool")))
        head = nn.Sequential(
            nn.Conv2d(64, 16, 1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, workloads.CLASSES),
        )
        block = uf.build(nn.Sequential(stem=stem, head=head), seed=0).freeze("stem")
        self.losses = []
        self._trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(FIT_LR), cache=cache)
        self._crops = _random_crops(count)
        x, y = _random_crops(_HELD_OUT, seed=1).centred()
        parts = _HELD_OUT // SIZE
        self._validation = list(zip(np.split(x, parts), np.split(y, parts), strict=True))
        self._hits = 0  # of validation

    def sample(self, repeats: int) -> float:
        return self._timed(self._epoch, repeats)

    def faults(self) -> list[str]:
        cache = self._trainer._runners.caching.cache
        assert cache is not None
        due = _HELD_OUT * (len(self.losses) - 1)
        beyond = cache.nbytes - _HELD_OUT * _STEM_BYTES
        seen = (
            f"After {len(self.losses)} epochs of {len(self._crops)} images, validation has hit "
            f"{self._hits} times of {due}, and the cache holds {beyond / 1e6:.1f} MB beyond it."
        )
        print(seen, file=sys.stderr)
        return [] if self._hits == due and beyond <= _MOST_BYTES else [seen]

    def _epoch(self) -> None:
        np.random.seed(len(self.losses))
        (metrics,) = self._trainer.fit(
            self._crops, batch_size=SIZE, validation=self._validation, progress=False
        )
        self.losses.append(metrics["val_loss"])
        if plan := self._trainer._runners.plan():
            self._hits += plan.observed.evaluation.hits


def _fresh() -> Group:
    """A side's "what" is its number of images. The stem's features are large and quick to make."""

    def make(cache: str, count: str) -> Contender:
        return _FreshEpochs(cache, int(count))

    setting = f"ResNet-18's stem at {_PIXELS} px, with {_HELD_OUT} images to validate on"
    return Group(setting, make, 0, warm_runs=1)


def accuracies(
    folder: Path, training: int = 384, held_out: int = 2000, seeds: int = 3
) -> Iterator[tuple[str, list[float]]]:
    """For each way to augment, the held-out accuracy of ResNet-18's head with each seed."""
    crops = _fashion(folder, "train", training)
    validation = _fashion(folder, "t10k", held_out).centred()
    net, cache = uf.load(workloads.RESNET, engine="torch"), uf.Cache()

    def accuracy(data: object, seed: int) -> float:
        np.random.seed(seed)
        net.replace("fc", nn.Linear(512, workloads.CLASSES), seed=seed)
        trainer = uf.Trainer(net, optimizer=uf.optim.AdamW(3e-3), cache=cache, seed=seed)
        trainer.fit(data, epochs=EPOCHS, batch_size=SIZE, progress=False)
        return trainer.evaluate(validation, batch_size=SIZE)["accuracy"]

    each = range(seeds)
    yield "none", list(map(accuracy, itertools.repeat(crops.centred()), each))
    yield "views", [accuracy(uf.data.Views(crops, VIEWS, seed), seed) for seed in each]
    yield "fresh", [accuracy(crops, seed) for seed in each]


def _fashion(folder: Path, part: str, count: int) -> Crops:
    """Fashion-MNIST's first images, enlarged to 72 px, for crops of 64."""
    pixels = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    small = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)[:count]
    large = [Image.fromarray(each).resize((72, 72), Image.Resampling.BILINEAR) for each in small]
    images = np.array(large, np.uint8)[:, None].repeat(3, axis=1)
    return Crops(images, np.frombuffer(labels, np.uint8, offset=8)[:count].astype(np.int64), 64)
