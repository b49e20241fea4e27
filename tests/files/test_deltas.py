"""Deltas hold every change, whoever made it, and little else."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import unifreeze as uf
from support import conv_spec, images, mlp_spec, pretrained, vectors
from support.files import bits, mlp, some_engine, table_spec
from unifreeze import nn


@pytest.fixture
def delta(tmp_path):
    return tmp_path / "delta.safetensors"


def test_a_new_head_on_resnet18_takes_under_a_hundredth(tmp_path, delta):
    def base():
        net = uf.load("timm/resnet18.a1_in1k", engine=some_engine())
        return net.replace("fc", nn.Linear(512, 10))

    net, full = base(), tmp_path / "full.safetensors"
    net["fc.bias"].assign(np.arange(10.0))
    net.save(full)
    net.save(delta, delta=True)
    assert delta.stat().st_size < full.stat().st_size / 100
    assert bits(uf.load(delta, engine=some_engine())) == bits(net)
    other = base()
    other["layer4.1.bn2.bias"].assign(np.zeros(512))
    before = bits(other)
    with pytest.raises(uf.CheckpointError, match=r"another base.*layer4\.1\.bn2\.bias.*timm/"):
        other.load_weights(delta)
    assert bits(other) == before


def test_what_trained_and_was_frozen_again_is_in(uf_engine, tmp_path, delta):
    net = pretrained(conv_spec(), uf_engine, tmp_path).unfreeze("middle")
    uf.Trainer(net).step(*images())
    net.freeze()
    net["fc.bias"].assign(np.ones(3))
    net.save(delta, delta=True)
    assert load_file(delta).keys() == {p.path for p in net.parameters("middle", "fc.bias")}
    for engine in uf.engines():
        other = uf.load(tmp_path / "pretrained.safetensors", engine=engine)
        other.load_weights(delta)
        assert bits(other) == bits(net)


def test_a_write_behind_the_librarys_back_is_in(tmp_path, delta):
    pytest.importorskip("torch")
    net = pretrained(mlp_spec(), "torch", tmp_path)
    net.native.b.weight.data[3, 2] += 1
    net.save(delta, delta=True)
    assert {name: a.shape for name, a in load_file(delta).items()} == {"b.weight": (1, 8)}
    assert bits(uf.load(delta, engine="torch")) == bits(net)


def test_only_new_and_released_rows_are_stored(uf_engine, tmp_path, delta):
    net = pretrained(table_spec(), uf_engine, tmp_path).unfreeze("embed", rows=[7])
    net["embed.weight"].grow(2)
    uf.Trainer(net).step(np.array([[7, 50, 51, 3]]), np.array([1]))
    net.save(delta, delta=True)
    rows = net["embed.weight"].numpy()[[7, 50, 51]]
    np.testing.assert_equal(load_file(delta), {"embed.weight": rows})
    other = uf.load(tmp_path / "pretrained.safetensors", engine=uf_engine)
    with pytest.raises(uf.CheckpointError, match=r"\(52, 8\)"):
        other.load_weights(delta, strict=False)
    other["embed.weight"].grow(2)
    other.load_weights(delta)
    assert bits(other) == bits(net)


def test_later_deltas_are_over_the_first_base(uf_engine, tmp_path, delta):
    first = pretrained(mlp_spec(), uf_engine, tmp_path)
    net = uf.build(nn.Sequential(base=first, head=nn.Linear(3, 3))).unfreeze("base.b")
    trainer = uf.Trainer(net)
    trainer.step(*vectors())
    trainer.save(tmp_path / "run")
    trainer.restore(tmp_path / "run")
    net.save(delta, delta=True)
    net = uf.load(delta, engine=uf_engine)
    net["base.a.bias"].assign(np.ones(8))
    net.save(delta, delta=True)
    shutil.rmtree(tmp_path / "run")
    assert bits(uf.load(delta, engine=uf_engine)) == bits(net)
    assert "base.a.weight" not in load_file(delta)


def test_merged_lora_is_in(uf_engine, tmp_path, delta):
    net = pretrained(mlp_spec(), uf_engine, tmp_path)
    uf.recipes.lora(net, "b", rank=2)
    uf.Trainer(net).step(*vectors())
    net.save(delta, delta=True)
    assert all("lora" in name for name in load_file(delta))
    uf.recipes.merge(net)
    net.save(delta, delta=True)
    assert "b.weight" in load_file(delta) and "a.weight" not in load_file(delta)
    assert bits(uf.load(delta, engine=uf_engine)) == bits(net)


def wrapped(engine):
    return uf.wrap(mlp(engine).native, was_loaded=True, new="fc")


def release_and_freeze(net):
    uf.Trainer(net.unfreeze("b.weight")).step(*vectors())
    net.freeze("b")


def release_rows_and_freeze(net):
    uf.Trainer(net.unfreeze("b.weight", rows=[2])).step(*vectors())
    net.freeze("b")


def release_temporarily(net):
    with net.temporarily(uf.Policy().unfreeze("b.weight")):
        uf.Trainer(net).step(*vectors())


def assign(net):
    net["b.weight"].assign(np.ones((8, 8)))


@pytest.mark.parametrize(
    "change", [release_and_freeze, release_rows_and_freeze, release_temporarily, assign]
)
def test_a_wrapped_model_leaves_out_only_what_was_always_frozen(delta, change):
    net, other = wrapped(some_engine()), wrapped(some_engine())
    change(net)
    net.save(delta, delta=True)
    assert load_file(delta).keys() == {"b.weight", "fc.weight", "fc.bias"}
    other.load_weights(delta)
    assert bits(other) == bits(net)


def test_what_other_code_writes_to_a_wrapped_model_is_in(uf_engine, delta):
    net, other = wrapped(uf_engine), wrapped(uf_engine)
    weight = net["a.weight"].numpy()
    weight[2, 0] += 1
    if uf_engine == "torch":
        net.native.a.weight.data[2, 0] += 1
    elif uf_engine == "mxnet":
        net.native.a.weight.set_data(weight)
    else:
        variable = net["a.weight"].native
        variable[...] = (
            variable[...].at[(2, 0) if variable.shape == weight.shape else (0, 2)].add(1)
        )
    net.save(delta, delta=True)
    assert load_file(delta).keys() == {"a.weight", "fc.weight", "fc.bias"}
    np.testing.assert_array_equal(load_file(delta)["a.weight"], weight[[2]])
    other.load_weights(delta)
    assert bits(other) == bits(net)


def test_a_model_that_had_no_data_when_it_was_wrapped_is_stored_whole(delta):
    torch = pytest.importorskip("torch")
    model, other = torch.nn.Linear(2, 2, device="meta"), torch.nn.Linear(2, 2)
    net = uf.wrap(model, was_loaded=True)
    model.load_state_dict(torch.nn.Linear(2, 2).state_dict(), assign=True)
    net.save(delta, delta=True)
    uf.wrap(other).load_weights(delta)
    assert torch.equal(other.weight, model.weight)


def test_a_base_may_move_with_its_delta_but_not_change_or_be_overwritten(tmp_path):
    engine, old, new = some_engine(), tmp_path / "old", tmp_path / "new"
    with pytest.raises(uf.CheckpointError, match="has no base"):
        mlp(engine).save(old / "delta.safetensors", delta=True)
    net = pretrained(mlp_spec(), engine, old).unfreeze("fc")
    with pytest.raises(uf.CheckpointError, match="is the base of this delta"):
        net.save(old / "pretrained.safetensors", delta=True)
    net.save(old / "delta.safetensors", delta=True)
    old.rename(new)
    assert bits(uf.load(new / "delta.safetensors", engine=engine)) == bits(net)
    mlp(engine, seed=1).save(new / "pretrained.safetensors")
    with pytest.raises(uf.CheckpointError, match="another base"):
        uf.load(new / "delta.safetensors", engine=engine)
    (new / "pretrained.safetensors").unlink()
    with pytest.raises(uf.CheckpointError, match="its base cannot be opened"):
        uf.load(new / "delta.safetensors", engine=engine)
