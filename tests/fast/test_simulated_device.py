"""The cache on an accelerator, played by the CPU: work is queued, and the host returns at once."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import unifreeze as uf
from support.fast import hits_in
from unifreeze_torch import _devices
from unifreeze_torch._prefix import _serialize, _trace_mode
from unifreeze_torch._prefix._executor import Executor

EPOCHS, BATCHES, SIZE = 30, 4, 2
TRANSFER, STEP = 0.005, 1.0  # seconds


@dataclass
class Device:
    """Only waiting for it moves the host's clock, and a transfer."""

    prefix: float = 0.1  # the seconds of a batch's frozen work
    now: float = 0.0
    busy_until: float = 0.0

    def __post_init__(self):
        self.transfers = []  # their bytes

    def queue(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def wait(self, device=None):
        self.now = max(self.busy_until, self.now)


@pytest.fixture
def device(monkeypatch):
    train(epochs=1)  # the self-check runs on the real CPU
    device, run = Device(), Executor._run

    def to_host(tensor):
        device.queue(TRANSFER)
        device.wait()
        device.transfers.append(tensor.nbytes)
        return tensor

    def queued(*args):
        device.queue(device.prefix)
        return run(*args)

    for module in (_devices, _serialize):
        monkeypatch.setattr(module, "is_accelerator", lambda device: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", device.wait)
    monkeypatch.setattr(torch.Tensor, "cpu", to_host)
    monkeypatch.setattr(Executor, "_run", queued)
    monkeypatch.setattr("time.perf_counter", lambda: device.now)
    monkeypatch.setattr(_trace_mode, "perf_counter", lambda: device.now)
    return device


def make():
    torch.manual_seed(0)
    frozen = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(32, 1))


def train(after_step=lambda: None, epochs=EPOCHS):
    model, data = make(), torch.randn(BATCHES, SIZE, 32)
    with uf.fast(uf.wrap(model)) as run:
        for batch in [*data] * epochs:
            model(batch).sum().backward()
            after_step()
    return run.plan


def test_a_prefix_that_pays_is_kept_though_each_lookup_waits_for_the_step_before(device):
    plan = train(lambda: device.queue(STEP))
    assert hits_in(plan) == (EPOCHS - 1) * BATCHES * SIZE


def test_a_prefix_that_is_quicker_than_its_lookups_is_still_given_up(device):
    device.prefix = TRANSFER / 10
    assert "The cache was left" in train(lambda: device.queue(STEP))


def test_without_waiting_the_prefix_that_pays_would_be_given_up(device, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    assert "The cache was left" in train(lambda: device.queue(STEP))


def test_all_frozen_values_take_one_small_transfer_and_a_write_to_one_is_seen(device):
    model, x = make(), torch.randn(SIZE, 32)
    with uf.fast(uf.wrap(model), cache=(cache := uf.Cache())):
        model(x)
        device.transfers.clear()
        model(x)
        assert sorted(device.transfers)[0] == 6 * 16
        assert sum(device.transfers) <= 6 * 16 + 2 * x.nbytes
        model[0][1].weight.data[5, 7] *= -1
        got = model(x)
    torch.testing.assert_close(got, model(x))
    assert (cache.hits, cache.misses) == (SIZE, 2 * SIZE)


def test_folded_convolutions_and_padded_texts_take_one_transfer_of_digests_too(device, monkeypatch):
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4))

        def forward(self, input_ids, attention_mask):
            return (self.layers(input_ids) * attention_mask[..., None]).sum(1)

    sent, checksums = [], _serialize.checksums
    monkeypatch.setattr(
        _serialize, "checksums", lambda all: sent.append(len(all)) or checksums(all)
    )
    ids = torch.tensor([[1, 2, 3], [4, 0, 0]])
    images = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1))
    calls = (Text(), "auto", (ids, (ids != 0).long())), (images, "off", (torch.ones(2, 1, 2, 2),))
    for model, cache, inputs in calls:
        with uf.fast(uf.wrap(model).freeze(), cache=cache):
            model(*inputs)
            sent.clear()
            model(*inputs)
        assert sent == [4]
