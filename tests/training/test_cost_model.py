"""When the default cache pauses or gives up, on every engine, and that no result follows that."""

from types import SimpleNamespace

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values
from unifreeze import nn
from unifreeze._cache import _cost_model
from unifreeze._cache._cost_model import Caches, CostModel


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(_cost_model, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def run(costs, clock, names, lookup, compute, computed=4):
    for name in names:
        clock.now += lookup + compute
        if costs.wants(lambda count, name=name: [b"%d" % name, b"other"][:count]):
            costs.record(lookup, compute, 4, computed)
    return costs.decision


@pytest.mark.parametrize(
    ("judges", "lookup", "compute", "decision"),
    [
        (True, 0.01, 0.005, Caches.GIVEN_UP),
        (True, 0.01, 0.1, Caches.PAUSED),
        (True, 0.01, 1, Caches.YES),
        (True, 0.001, 0.0005, Caches.YES),  # too little time to judge by
        (False, 0.01, 0.005, Caches.YES),
    ],
)
def test_examples_that_never_come_again(clock, judges, lookup, compute, decision):
    assert run(CostModel(judges), clock, range(200), lookup, compute) is decision


def test_a_pause_ends_for_good_when_an_example_comes_again(clock):
    costs = CostModel(judges=True)
    assert run(costs, clock, range(200), 0.01, 0.1) is Caches.PAUSED
    assert run(costs, clock, [150, *range(200, 400)], 0.01, 0.1) is Caches.YES


def test_a_fit_that_gives_the_cache_up_says_so_and_has_the_same_result(uf_engine, monkeypatch):
    def fitted(cache):
        spec = nn.Sequential(body=nn.Linear(5, 8), act=nn.Tanh(), head=nn.Linear(8, 3))
        block = uf.build(spec, engine=uf_engine).freeze("body")
        x = np.random.default_rng(0).normal(size=(16, 5)).astype("float32")
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache)
        trainer.fit((x, np.arange(16) % 3), epochs=3, batch_size=4)
        return values(block), trainer.plan

    record = CostModel.record
    monkeypatch.setattr(CostModel, "record", lambda costs, a, b, *rest: record(costs, 9, 1, *rest))
    monkeypatch.setattr(_cost_model, "_FEWEST_CALLS", 2)
    got, plan = fitted("auto")
    assert "The cache was left" in plan and "0 examples hit and 8 missed" in plan
    assert_close(got, fitted("off")[0], 1e-6)
