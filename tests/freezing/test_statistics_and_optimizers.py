"""Frozen statistics and values stay as they are, and trainable ones train, in every loop."""

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values, vectors
from support.natives import FLAVOURS, PLAIN, on
from unifreeze import nn

LOOPS = pytest.mark.parametrize("how", ["trainer", "built", "native"])
WITH_STATISTICS = [name for name in FLAVOURS if name != "jax-pytree"]


@on()
@LOOPS
def test_a_layer_is_fixed_from_its_freeze_and_trains_from_its_release(flavour, how):
    block = flavour.wrap().freeze(flavour.at("layer10"))
    step, before = flavour.stepper(block, how), values(block)
    step(3)
    assert changed(block, before) == flavour.paths(block, "layer1", "bn", "head")

    # The same optimizer, which holds momentum for what is now frozen.
    block.freeze(flavour.at("layer1", "bn")).unfreeze(flavour.at("layer10"))
    before = values(block)
    step(3)
    assert changed(block, before) == flavour.paths(block, "layer10", "head")


@on(WITH_STATISTICS)
@pytest.mark.parametrize("how", ["trainer", "built"])
def test_a_frozen_norm_computes_the_same_in_training_and_at_inference(flavour, how):
    block = flavour.wrap(was_loaded=True, new=flavour.at("head"))
    x, y = vectors()
    logits = block.predict(x).astype("float64")
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])
    assert flavour.stepper(block, how)()[0] == pytest.approx(expected, abs=1e-5)


@on(WITH_STATISTICS)
@pytest.mark.parametrize("how", ["trainer", "built"])
def test_released_statistics_adapt_under_fixed_weights(flavour, how):
    block = flavour.wrap().freeze().unfreeze(flavour.at("head"), uf.role("statistic"))
    before = values(block)
    flavour.stepper(block, how)(2)
    statistics = flavour.paths(block, "bn") - block.get_trainable().keys()
    assert len(statistics) >= 2
    assert changed(block, before) == statistics | flavour.paths(block, "head")


def test_a_norm_without_learnable_values_is_pinned_too(uf_engine):
    spec = nn.Sequential(bn=nn.BatchNorm1d(5, affine=False), head=nn.Linear(5, 3))
    block = uf.build(spec, engine=uf_engine).freeze("bn")
    before = values(block)
    uf.Trainer(block).fit(vectors(), epochs=5)
    assert changed(block, before) == {"head.weight", "head.bias"}


@on()
@pytest.mark.parametrize("how", ["trainer", "built"])
def test_biases_and_layers_before_frozen_ones_get_the_unfrozen_models_gradient(flavour, how):
    def steps(block):
        before = values(block)
        flavour.stepper(block, how, uf.optim.SGD(lr=1.0))()
        return {path: now - before[path] for path, now in values(block).items()}

    whole = flavour.wrap().freeze()
    whole.set_trainable(dict.fromkeys(whole.get_trainable(), True))  # the norms stay pinned
    part = flavour.wrap().freeze().unfreeze(uf.role("bias", "norm_bias"), flavour.at("layer1"))
    expected, flags = steps(whole), part.get_trainable()
    assert sum(flags.values()) == 5
    for path, got in steps(part).items():
        if flags.get(path):
            assert np.abs(got).max() > 1e-3, path
            np.testing.assert_allclose(got, expected[path], atol=1e-5, err_msg=path)
        else:
            assert not got.any(), path


@on([*PLAIN, "jax-linen", "jax-pytree"])
def test_frozen_rows_hold_under_a_built_optimizer(flavour):
    block = flavour.wrap().freeze()
    weight = block["layer10"].parameters(uf.role("weight"))[0].unfreeze(rows=[1, 4], axis=0)
    before = weight.numpy()
    flavour.stepper(block, "built")(3)
    assert np.flatnonzero((weight.numpy() != before).any(1)).tolist() == [1, 4]


@on(["torch-module", "mxnet-hybrid"])
def test_the_audit_lists_what_the_users_optimizer_lacks(flavour):
    block = flavour.wrap()
    step = flavour.stepper(block, "native")
    block.freeze("head").replace("head", nn.Linear(6, 3))
    with uf.audit(block) as report:
        step(2)
    assert sorted(report.stuck) == ["head.bias", "head.weight"]
