"""What a Trainer trains after a load, judged by which values really change."""

import logging

import numpy as np
import pytest

import unifreeze as uf
from support import changed, conv_spec, images, pretrained, values
from unifreeze import nn


@pytest.fixture
def net(uf_engine, tmp_path):
    return pretrained(conv_spec(), uf_engine, tmp_path)


def trained(block):
    before = values(block)
    uf.Trainer(block).step(*images())
    return changed(block, before)


def under(block, prefix=""):
    return {path for path in values(block) if path.startswith(prefix)}


def test_untouched_everything_trains_and_the_change_lasts(net, caplog):
    with caplog.at_level(logging.INFO, "unifreeze"):
        assert trained(net) == under(net)
    assert "lifted" in caplog.text
    assert net.was_loaded
    assert "lifted by a Trainer" in net["fc.bias"].reason


def test_an_explicit_freeze_stands(net):
    assert trained(net.freeze("stem")) == under(net) - under(net, "stem.")


def test_an_explicit_unfreeze_is_all_that_trains(net):
    assert trained(net.unfreeze("fc")) == under(net, "fc.")


def test_a_replaced_head_is_all_that_trains(net):
    assert trained(net.replace("fc", nn.Linear(8, 4))) == under(net, "fc.")


def test_an_added_head_is_all_that_trains(net):
    whole = uf.build(nn.Sequential(base=net, head=nn.Linear(3, 3)))
    assert trained(whole) == {"head.weight", "head.bias"}


def test_unfreezing_the_shared_base_trains_everything_in_both_views(net):
    whole, before = uf.build(nn.Sequential(base=net, head=nn.Linear(3, 3))), values(net)
    whole.predict(images()[0])
    net.unfreeze()
    assert trained(whole) == under(whole)
    assert changed(net, before) == under(net)


@pytest.mark.parametrize(
    "make", [uf.Block.freeze, lambda net: uf.build(nn.Sequential(net, nn.ReLU()))]
)
def test_with_nothing_to_train_the_error_shows_the_fix(net, make):
    block = make(net)
    with pytest.raises(uf.NothingToTrainError, match=r"block\.unfreeze\("):
        trained(block)
    assert not any(block.get_trainable().values())


def test_making_a_trainer_evaluating_and_a_failed_step_change_nothing(net):
    before, (x, y) = values(net), images()
    trainer = uf.Trainer(net)
    trainer.evaluate((x, y))
    with pytest.raises(uf.DataError):
        trainer.step(x, y + 3)
    assert all(p.frozen for p in net.parameters())
    assert not changed(net, before)


def test_the_schedule_applies_before_the_carve_out_decides(net):
    before = values(net)
    uf.Trainer(net, schedule=uf.Schedule({0: uf.Policy().unfreeze("fc")})).step(*images())
    assert changed(net, before) == under(net, "fc.")


def test_the_users_own_loop_gets_no_carve_out(net):
    with pytest.raises(uf.NothingToTrainError):
        uf.optim.SGD().build(net)


def test_trainable_true_lifts_the_default(net, tmp_path):
    lifted = uf.load(tmp_path / "pretrained.safetensors", engine=net.engine, trainable=True)
    assert trained(lifted.replace("fc", nn.Linear(8, 3))) == under(net)


def test_a_value_that_the_model_had_frozen_is_never_lifted():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, 3))
    model[1].bias.requires_grad = False
    assert trained(uf.wrap(model, was_loaded=True)) == {"1.weight"}


def test_a_pretrained_embedding_counts_as_loaded(uf_engine):
    table = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
    spec = nn.Sequential(nn.Embedding.from_pretrained(table), nn.Pool("mean"), nn.Linear(4, 2))
    net = uf.build(spec, engine=uf_engine)
    before = values(net)
    uf.Trainer(net).step(np.array([[0, 1], [2, 4]]), np.array([0, 1]))
    assert changed(net, before) == {"2.weight", "2.bias"}
    np.testing.assert_array_equal(net["0.weight"].numpy(), table)
