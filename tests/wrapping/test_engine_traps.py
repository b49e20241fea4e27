"""Habits of the engines that built layers and the Trainer must work around."""

import copy
import sys

import numpy as np
import pytest

import unifreeze as uf
from support import changed, mlp_spec, values, vectors
from support.natives import PLAIN, on
from unifreeze import nn


def test_a_built_model_that_has_run_can_be_copied(uf_engine):
    block, x = uf.build(mlp_spec(), engine=uf_engine).freeze("a"), vectors()[0]
    expected = block.predict(x)
    twin = copy.deepcopy(block)
    np.testing.assert_array_equal(twin.predict(x), expected)
    assert twin["a.weight"].frozen


@on(["torch-module"])
def test_building_draws_none_of_torchs_random_numbers(flavour):
    import torch

    before = torch.get_rng_state()
    uf.build(nn.Sequential(nn.Embedding(3, 5), mlp_spec()), engine="torch")
    assert torch.get_rng_state().equal(before)


@on(["torch-module"])
def test_moments_follow_a_change_of_memory_layout(flavour):
    import torch

    def run(layout):
        block = uf.build(nn.Conv2d(3, 4, 2), engine="torch")
        trainer = uf.Trainer(block, loss=lambda output, y: output.square().mean())
        x = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype("float32")
        trainer.step(x, x)
        block.native.to(memory_format=layout)
        block.freeze("bias")
        trainer.step(x, x)
        return block["weight"].numpy()

    np.testing.assert_allclose(run(torch.channels_last), run(torch.contiguous_format), atol=1e-6)


@on(["mxnet-block"])
def test_a_half_precision_table_is_read_at_large_indices(flavour):
    table = np.arange(2050)[:, None] % 2
    block = uf.build(nn.Embedding.from_pretrained(table.astype("float32")), engine="mxnet")
    block.native.cast("float16")
    assert block.predict(np.array([2048, 2049])).tolist() == [[0], [1]]


@on(["jax-pytree"])
def test_an_optax_state_may_hold_the_values_themselves(flavour):
    import optax

    keeping = optax.GradientTransformation(lambda params: params, lambda g, state, _: (g, state))
    block = flavour.wrap().freeze().unfreeze("head")
    before, trainer = values(block), uf.Trainer(block, optimizer=keeping)
    original = block["head.b"].native
    for _ in range(2):
        trainer.step(*vectors())
    assert changed(block, before) == flavour.paths(block, "head")
    assert not original.is_deleted()


@on([*PLAIN, "jax-pytree"])
def test_wrapping_and_freezing_take_calls_in_proportion_and_copy_nothing(flavour):
    def calls(count):
        if flavour.sort == "pytree":
            import jax

            model = {str(i): {"w": jax.device_put(np.ones(1))} for i in range(count)}
        else:
            spec = nn.Sequential(*(nn.Linear(1, 1) for _ in range(count)))
            model = uf.build(spec, engine=flavour.engine).native
        held, seen, earlier = uf.wrap(model)["0"].parameters()[0].native, [], sys.getprofile()
        sys.setprofile(lambda *event: seen.append(None))
        try:
            block = uf.wrap(model, was_loaded=True).unfreeze().freeze("*1")
        finally:
            sys.setprofile(earlier)
        assert block["0"].parameters()[0].native is held
        return len(seen)

    assert calls(200) < 11 * calls(20)


def test_nesterov_decays_by_the_value_before_the_step(uf_engine):
    block = uf.build(nn.Linear(1, 1, bias=False), engine=uf_engine)
    block["weight"].assign(np.ones((1, 1)))
    optimizer = uf.optim.SGD(lr=0.5, momentum=0.9, nesterov=True, weight_decay=0.5)
    trainer, zeros = uf.Trainer(block, loss="mse", optimizer=optimizer), np.zeros((1, 1), "float32")
    weight, buffer = 1.0, 0.0
    for _ in range(3):
        trainer.step(zeros, zeros)
        buffer = 0.9 * buffer + 0.5 * weight
        weight -= 0.5 * (0.5 * weight + 0.9 * buffer)
    assert block["weight"].numpy().item() == pytest.approx(weight, abs=1e-6)


def test_a_norm_of_vectors_runs_after_one_of_single_pixels_with_as_many_channels(uf_engine):
    """With AVX-512, MXNet's own layers crash the process here."""
    pixel = nn.Sequential(nn.Conv2d(3, 3, 6), nn.BatchNorm2d(3), nn.Flatten())
    block = uf.build(nn.Sequential(pixel, nn.BatchNorm1d(3)), engine=uf_engine)
    x = np.random.default_rng(0).normal(size=(23, 3, 6, 6)).astype("float32")
    loss = uf.Trainer(block, loss="mse").step(x, np.zeros((23, 3), "float32"))
    assert float(loss) == pytest.approx(1, abs=1e-3)  # the variance of what a norm gives
