"""Full checkpoints: across engines, with their state, ties and recipes."""

import os
import stat

import numpy as np
import pytest
from safetensors.numpy import load_file

import unifreeze as uf
from support import conv_spec, images, pretrained, values
from support.files import bits, mlp, some_engine, state, table_spec
from unifreeze import nn

TOKENS = np.random.default_rng(0).integers(0, 50, (6, 4))


def test_a_trained_model_is_the_same_on_every_other_engine(uf_engine, tmp_path):
    net = pretrained(conv_spec(), uf_engine, tmp_path).replace("fc", nn.Linear(8, 3))
    net.unfreeze("middle").unfreeze("hidden.weight", rows=[1, 4]).freeze("fc.bias")
    x, y = images()
    trainer = uf.Trainer(net, optimizer=uf.optim.AdamW(lr=0.05))
    for _ in range(2):
        trainer.step(x, y)
    net.save(tmp_path / "net.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "net.safetensors"), values(net))
    for engine in uf.engines():
        other = uf.load(tmp_path / "net.safetensors", engine=engine, trainable="saved")
        assert bits(other) == bits(net)
        assert state(other) == state(net)
        assert other["stem"].was_loaded and not other.was_loaded
        np.testing.assert_allclose(other.predict(x), net.predict(x), atol=1e-4)
        default = uf.load(tmp_path / "net.safetensors", engine=engine)
        assert default.was_loaded and all(p.frozen for p in default.parameters())


def test_ties_are_stored_once_and_survive(uf_engine, tmp_path):
    shared = uf.build(nn.Linear(5, 5), engine=uf_engine)
    uf.build(nn.Sequential(a=shared, b=shared)).save(tmp_path / "net.safetensors")
    assert load_file(tmp_path / "net.safetensors").keys() == {"a.weight", "a.bias"}
    for engine in uf.engines():
        net = uf.load(tmp_path / "net.safetensors", engine=engine)
        net["b.weight"].assign(np.ones((5, 5), "float32"))
        assert net["a.weight"].aliases == ("b.weight",)
        assert (net["a.weight"].numpy() == 1).all()


def test_lora_and_grown_rows_open_on_every_engine(uf_engine, tmp_path):
    net = pretrained(table_spec(), uf_engine, tmp_path)
    uf.recipes.lora(net, "fc", rank=2)
    net["embed.weight"].grow(2)
    uf.Trainer(net, optimizer=uf.optim.SGD(lr=0.5)).step(TOKENS + 2, np.arange(6) % 3)
    for delta in (False, True):
        net.save(tmp_path / "net.safetensors", delta=delta)
        for engine in uf.engines():
            other = uf.load(tmp_path / "net.safetensors", engine=engine, trainable="saved")
            assert bits(other) == bits(net)
            assert other.get_trainable() == net.get_trainable()
            np.testing.assert_allclose(other.predict(TOKENS), net.predict(TOKENS), atol=1e-4)


@pytest.mark.parametrize("part", ["b", slice(0, 3)], ids=["child", "slice"])
def test_a_part_saves_as_a_model_of_its_own(uf_engine, tmp_path, part):
    net = mlp(uf_engine)[part]
    net.save(tmp_path / "part.safetensors")
    x = np.ones((2, 8 if part == "b" else 5), "float32")
    loaded = uf.load(tmp_path / "part.safetensors", engine=uf_engine)
    np.testing.assert_array_equal(loaded.predict(x), net.predict(x))
    other = mlp(uf_engine, seed=1)
    other[part].load_weights(tmp_path / "part.safetensors")
    np.testing.assert_array_equal(other[part].predict(x), net.predict(x))
    assert other["b.weight"].frozen and other["fc.weight"].trainable


def test_a_wrapped_model_opens_through_load_weights_with_its_tie(tmp_path):
    torch = pytest.importorskip("torch")

    def make():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
        model[1].weight = model[0].weight
        return uf.wrap(model.to(torch.bfloat16))

    first, second = make().freeze("0", rows=[2]), make()
    first.save(tmp_path / "net.safetensors")
    with pytest.raises(uf.CheckpointError, match="load_weights"):
        uf.load(tmp_path / "net.safetensors", engine="torch")
    second.load_weights(tmp_path / "net.safetensors", trainable="saved")
    assert bits(second) == bits(first) and state(second) == state(first)
    assert second.native[0].weight is second.native[1].weight


def test_wrapped_jax_models_round_trip(tmp_path):
    jax, nnx = pytest.importorskip("jax"), pytest.importorskip("flax.nnx")

    def module(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    def tree(seed):
        return {"dense": {"kernel": jax.numpy.full((3, 4), seed, "bfloat16")}}

    for make in (module, tree):
        first, second = uf.wrap(make(0)), uf.wrap(make(1))
        assert bits(first) != bits(second)
        first.save(tmp_path / "net.safetensors")
        second.load_weights(tmp_path / "net.safetensors")
        assert bits(second) == bits(first) and second.was_loaded


def test_a_save_respects_modes_and_replaces_only_regular_files(tmp_path):
    path, net = tmp_path / "deep" / "net.safetensors", mlp(some_engine())
    umask = os.umask(0o022)
    try:
        net.save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o644
        path.chmod(0o600)
        net.save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    finally:
        os.umask(umask)
    os.mkfifo(tmp_path / "pipe")
    for target, words in ((path.parent, "is a folder"), (tmp_path / "pipe", "no regular file")):
        with pytest.raises(uf.CheckpointError, match=words):
            net.save(target)
