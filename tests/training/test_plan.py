"""`plan` tells training from evaluation, and names the change that would gain most."""

import importlib
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values, vectors
from unifreeze import nn

DATA, HELD_OUT = vectors(12), vectors(6, seed=1)
PIN = 'To gain most, pin the norms with block.freeze(uf.role("statistic"))'


def net_with(engine, between):
    """Its four products take 40, 256, 256 and 24 of the 576 multiplications."""
    layers = {
        "a": nn.Linear(5, 8),
        "between": between,
        "b": nn.Linear(8, 32),
        "c": nn.Linear(32, 8),
    }
    net = uf.build(nn.Sequential(**layers, fc=nn.Linear(8, 3)), engine=engine)
    return net.freeze().unfreeze("fc")


def phases(net, **options):
    trainer = uf.Trainer(net, **options)
    trainer.fit(DATA, epochs=4, batch_size=6, shuffle=False, validation=HELD_OUT)
    return re.search(r"(Training:.*)(Evaluation:.*)", trainer.plan, re.DOTALL).groups()


def test_a_prefix_that_pays_needs_no_advice(uf_engine):
    for phase, size in zip(phases(net_with(uf_engine, nn.Tanh())), (12, 6), strict=True):
        assert f"{3 / 4 * 552 / 576:.0%} of the forward work was skipped" in phase
        assert f"holds {552 / 576:.0%} of the work" in phase and 'where "fc.' in phase
        assert f"{3 * size} examples hit and {size} missed ({size} new)" in phase
        assert "To gain most" not in phase


def test_norms_that_move_are_named_though_examples_hit(uf_engine):
    net = net_with(uf_engine, nn.BatchNorm1d(8)).unfreeze(uf.role("statistic"))
    training, evaluation = phases(net)
    assert f"{3 / 4 * 40 / 576:.0%} of the forward work was skipped" in training
    assert 'at a norm in "between" whose statistics move' in training
    assert "36 examples hit" in training and f"{PIN}. Up to {512 / 576:.0%} more" in training
    assert PIN in evaluation and int(re.match(r"Evaluation: (\d+)%", evaluation)[1]) <= 5
    # A graph is cut before the norm in evaluation too. torch goes on, and finds other statistics.
    assert ("seen before, but with other frozen values" in evaluation) == (uf_engine == "torch")
    training, _ = phases(net.freeze(uf.role("statistic")))
    assert f"holds {552 / 576:.0%} of the work" in training


def test_dropout_is_named_for_training_alone(uf_engine):
    training, evaluation = phases(net_with(uf_engine, nn.Dropout(0.5)))
    assert "at dropout" in training and "To gain most, pass frozen_dropout=False." in training
    assert "dropout" not in evaluation and f"holds {552 / 576:.0%}" in evaluation


def test_a_full_cache_is_named(uf_engine):
    training, _ = phases(net_with(uf_engine, nn.Tanh()), cache=uf.Cache(limit_mb=500e-6))
    assert "seen before, but not kept" in training and "give the cache more room" in training


def test_a_folder_that_is_deleted_is_not_taken_for_a_full_one(uf_engine, tmp_path):
    trainer = uf.Trainer(net_with(uf_engine, nn.Tanh()), cache=uf.Cache(tmp_path / "cache"))
    trainer.fit(DATA, epochs=2, callbacks=[lambda _: shutil.rmtree(tmp_path / "cache")])
    assert "12 seen before, but lost" in trainer.plan and "more room" not in trainer.plan


def test_dropout_goes_off_where_a_frozen_block_or_the_model_begins(uf_engine):
    def trained(rate):
        block = nn.Sequential(nn.Dropout(rate), nn.Linear(8, 8))
        spec = nn.Sequential(drop=nn.Dropout(rate), a=nn.Linear(5, 8), b=block, fc=nn.Linear(8, 3))
        net = uf.build(spec, engine=uf_engine).freeze("a", "b")
        uf.Trainer(net, frozen_dropout=False).fit(DATA, epochs=2)
        return values(net)

    assert_close(trained(0.5), trained(0.0), 1e-6)


def test_the_switch_turns_the_cache_off_and_keeps_frozen_dropout_off(uf_engine, monkeypatch):
    def trained(rate, **options):
        trainer = uf.Trainer(net := net_with(uf_engine, nn.Dropout(rate)), **options)
        trainer.fit(DATA, epochs=2, batch_size=6)
        return values(net), trainer.plan

    expected, _ = trained(0.0)
    monkeypatch.setenv("UNIFREEZE_FAST", "off")
    got, plan = trained(0.5, frozen_dropout=False, cache=(cache := uf.Cache()))
    assert_close(got, expected, 1e-5)
    assert cache.misses == 0 and "UNIFREEZE_FAST=off" in plan
    monkeypatch.setenv("UNIFREEZE_FAST", "0")
    with pytest.raises(uf.UnifreezeError, match='"on" or "off"'):
        trained(0.0)


@pytest.mark.parametrize("options", [{"cache": "inference"}, {"frozen_dropout": False}])
def test_a_new_heads_dropout_and_an_adapters_stay_on_in_steps_too(uf_engine, options):
    def losses(frozen, new, adapter=0.0):
        body = nn.Sequential(nn.Linear(5, 8), nn.Dropout(frozen), nn.Linear(8, 8))
        head = nn.Sequential(nn.Dropout(new), nn.Linear(8, 3))
        net = uf.build(nn.Sequential(body=body, head=head), engine=uf_engine).freeze("body")
        if adapter:
            uf.recipes.lora(net, "body.2", rank=2, dropout=adapter).unfreeze("head")
            net["body.2.lora_B.weight"].assign(np.ones((8, 2)))
        trainer = uf.Trainer(net, optimizer=uf.optim.SGD(0.0), **options)
        return {round(float(trainer.step(*DATA)), 5) for _ in range(3)}

    assert losses(0.5, 0.0) == losses(0.0, 0.0) and len(losses(0.0, 0.0)) == 1
    assert len(losses(0.5, 0.5)) == len(losses(0.5, 0.0, adapter=0.5)) == 3


@pytest.mark.parametrize("engine", ["jax", "mxnet"])
def test_a_split_that_mixes_examples_shows_in_the_first_hits(engine, monkeypatch):
    if engine not in uf.engines():
        pytest.skip(f"{engine} does not work here")
    module = importlib.import_module(f"unifreeze_{engine}._prefix._split")
    split = getattr(module, f"{engine.title()}Split")
    real = split.features

    def mixed(self, batch):
        reversed_batch = replace(batch, inputs=tuple(x[::-1].copy() for x in batch.inputs))
        return real(self, reversed_batch)

    def trained(cache):
        net = net_with(engine, nn.Tanh())
        trainer = uf.Trainer(net, cache=cache, frozen_dropout=False)
        trainer.fit(DATA, epochs=3, batch_size=6)
        return values(net), trainer.plan

    monkeypatch.setattr(split, "features", mixed)
    with pytest.warns(UserWarning, match="cached no more") as caught:
        got, plan = trained("auto")
    assert_close(got, trained("off")[0], 1e-6)
    assert [each.category for each in caught].count(UserWarning) == 1
    assert "found to be wrong" in plan


def test_a_teacher_that_is_not_frozen_is_named():
    torch = pytest.importorskip("torch")

    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = torch.nn.Linear(5, 30), torch.nn.Linear(5, 10)

        def forward(self, x):
            with torch.no_grad():
                wanted = self.teacher(x)
            return self.student(x) - wanted[:, :10]

    block, x = uf.wrap(Pair()), torch.ones(4, 5)
    with uf.fast(block) as run:
        block.native(x)
    assert 'it would end where "teacher.weight" is not frozen' in run.plan
    assert "such as a teacher's. Up to 75% more" in run.plan
    for given, cache, words in (
        (x.clone().requires_grad_(), "auto", "no input is a plain tensor"),
        (x, "off", "The cache is off."),
    ):
        with uf.fast(block, cache=cache) as run:
            block.native(given)
        assert words in run.plan


def test_no_advice_is_given_that_cannot_be_followed():
    torch = pytest.importorskip("torch")

    class SelfTaught(torch.nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                wanted = super().forward(x)
            return super().forward(x.flip(1)) - wanted

    norm = torch.nn.BatchNorm1d(5, track_running_stats=False)
    normed = torch.nn.Sequential(norm, torch.nn.Linear(5, 5)).requires_grad_(False)
    for model in (SelfTaught(5, 5), normed):
        with uf.fast(uf.wrap(model)) as run:
            for _ in range(20):
                model(torch.eye(5))
        assert "Training" in run.plan and "To gain most" not in run.plan
