"""Frozen linear layers on oneDNN give torch's own results, and only within the trainer's steps."""

import copy

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, values
from support.methods import run_self_checks

torch = pytest.importorskip("torch")
WIDTH = 384
pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN"
)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The weight of each product that oneDNN computes."""
    run_self_checks()
    kernel, weights = torch.ops.mkldnn._linear_pointwise, []

    def noting(x, weight, *rest):
        weights.append(weight)
        return kernel(x, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", noting)
    return weights


class Net(torch.nn.Sequential):
    """Its class is not torch's own."""


class Slope(Net):
    def forward(self, x):
        first, *rest = self
        return torch.nn.Sequential(*rest)(torch.func.jvp(first, (x,), (x,))[1])


def make(cls):
    torch.manual_seed(0)
    first, second, third = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))
    return cls(first, torch.nn.Tanh(), second, third, torch.nn.Linear(WIDTH, 3))


def data():
    return np.random.default_rng(0).normal(size=(6, WIDTH)).astype("f"), np.arange(6) % 3


def by_hand(model, steps):
    model, (x, y) = copy.deepcopy(model), map(torch.from_numpy, data())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return values(uf.wrap(model))


@pytest.mark.parametrize("cache", ["auto", "off"])
@pytest.mark.parametrize("cls", [torch.nn.Sequential, Net])
def test_only_frozen_layers_that_no_gradient_crosses_take_the_kernel(calls, cls, cache):
    model = make(cls)
    block = uf.wrap(model).freeze("0", "3")
    expected, before = by_hand(model, 3), values(block)
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache)
    trainer.fit(data(), epochs=3)
    assert calls and all(weight is model[0].weight for weight in calls)
    assert "oneDNN" in trainer.plan and ("cached" in trainer.plan) == (cache == "auto")
    assert_close(values(block), expected, 1e-6)
    assert changed(block, before) == {"2.weight", "2.bias", "4.weight", "4.bias"}
    calls.clear()
    block.predict(data()[0])
    assert not calls


@pytest.mark.parametrize("cls", [torch.nn.Sequential, Net])
def test_a_cached_fit_has_the_bits_of_single_epochs_so_a_resumed_run_does(cls):
    whole, parts = (uf.wrap(make(cls)).freeze("0", "3") for _ in range(2))
    history = uf.Trainer(whole).fit(data(), epochs=2, validation=data())
    trainer = uf.Trainer(parts)
    assert history == [trainer.fit(data(), validation=data())[0] for _ in range(2)]
    assert not changed(whole, values(parts))


def test_a_step_reads_the_present_weight_and_keeps_the_users_own_forward(calls):
    model = make(Net)
    trainer = uf.Trainer(block := uf.wrap(model).freeze("0"), optimizer=uf.optim.SGD(0.1))
    trainer.step(*data())
    model[0].weight.data.mul_(2)
    for forward in (None, torch.sin):
        if forward:
            model[0].forward = forward
        expected = by_hand(model, 1)
        trainer.step(*data())
        assert_close(values(block), expected, 1e-6)
    assert len(calls) == 2 and model[0].forward is torch.sin


@pytest.mark.parametrize("way", ["jvp", "compiled", "compiled inside", "float64"])
def test_what_the_kernel_cannot_serve_falls_back(calls, way):
    model = make(Slope if way == "jvp" else Net)
    uf.wrap(model).freeze("0")
    expected, native = by_hand(model, 1), model.double() if way == "float64" else model
    if way == "compiled":
        native = torch.compile(model, backend="eager")
    if way == "compiled inside":
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    uf.Trainer(block := uf.wrap(native), optimizer=uf.optim.SGD(0.1)).step(*data())
    assert not calls
    assert_close(values(block), expected, 1e-6)


def test_a_pruned_layer_that_last_ran_without_gradients_still_trains(calls):
    prune, model = pytest.importorskip("torch.nn.utils.prune"), make(Net)
    prune.l1_unstructured(model[0], "weight", 0.5)
    block = uf.wrap(model).freeze("0.bias")
    block.predict(data()[0])
    before = values(block)
    uf.Trainer(block).step(*data())
    assert not calls and "0.weight_orig" in changed(block, before)
