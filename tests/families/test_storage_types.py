"""dtype="auto": 16-bit storage under float32 arithmetic."""

import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values
from support.families import assert_same, auto, inputs, predict, run, stock
from support.methods import need_torch

WIDENING = [engine for engine in uf.engines() if engine != "mxnet"]


def narrow(folder, family, head, dtype="bfloat16", **options):
    """Saved in 16 bits, and given back in float32."""
    model = stock(folder, family, head, **options).to(getattr(need_torch(), dtype))
    model.save_pretrained(folder)
    return auto(head).from_pretrained(folder, dtype="float32")


@pytest.mark.parametrize("engine", WIDENING)
@pytest.mark.parametrize(
    "family, head, dtype",
    [
        ("gpt2", "causal", "float16"),
        ("dinov2", "image", "bfloat16"),
        ("bert", "sequence", "bfloat16"),
        ("resnet", "image", "float16"),
    ],
)
def test_outputs_are_those_of_float32(tmp_path, engine, family, head, dtype):
    model, x = narrow(tmp_path, family, head, dtype), inputs(family, size=(8, 20))
    block = uf.load(tmp_path, engine=engine, dtype="auto")
    wide = {value.path for value in block.parameters() if value.dtype != dtype}
    assert all("normalization" in path for path in wide)
    assert_same(predict(block, x), run(model, x), x)
    assert_same(predict(pickle.loads(pickle.dumps(block)), x), run(model, x), x)


@pytest.mark.parametrize("engine", WIDENING)
def test_lora_trains_saves_merges_and_exports_as_in_float32(tmp_path, engine):
    narrow(tmp_path / "base", "llama", "causal")
    x, outputs = inputs("llama"), []
    for dtype in ("float32", "auto"):
        block = uf.load(tmp_path / "base", engine=engine, dtype=dtype)
        before = values(uf.recipes.lora(block, "model.layers.1.self_attn", rank=2))
        trainer = uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.SGD(0.1))
        trainer.fit((x, x["input_ids"]), epochs=3)
        outputs.append(predict(block, x))
    assert "6 examples hit and 3 missed" in trainer.plan
    assert all("lora_" in path for path in changed(block, before))
    assert_same(*outputs, x)
    block.save(tmp_path / "delta", delta=True), block.export(tmp_path / "whole")
    for dtype, stored in (("float32", "float32"), ("auto", "bfloat16")):
        again = uf.load(tmp_path / "delta", engine=engine, dtype=dtype)
        assert again["lm_head.weight"].dtype == stored
        assert_same(predict(again, x), outputs[0], x)
    assert_same(outputs[0], run(auto("causal").from_pretrained(tmp_path / "whole"), x), x)
    assert_same(predict(uf.recipes.merge(block), x), outputs[0], x)


@pytest.mark.parametrize("engine", WIDENING)
def test_a_step_keeps_no_wide_copy_of_a_frozen_weight(tmp_path, engine):
    narrow(tmp_path, "llama", "causal", hidden_size=256, intermediate_size=512, num_hidden_layers=8)
    ids, policy = np.full((1, 2), 3), uf.Policy().unfreeze("model.layers.0.input_layernorm")
    block = uf.load(tmp_path, engine=engine, dtype="auto").apply_policy(policy)
    trainer = uf.Trainer(block, loss="causal_lm")
    counts = uf.bench.measure(trainer.step, ids, ids, block=block).to_dict()["rows"][0]["counts"]
    stored = sum(2 * value.size for value in block.parameters())
    assert counts["activation_bytes"] < stored / 10
    assert counts["peak_tensor_bytes"] < stored / 2


@pytest.mark.parametrize("engine", WIDENING)
def test_nothing_that_was_tuned_is_rounded(tmp_path, engine):
    narrow(tmp_path / "base", "bert", "sequence", num_hidden_layers=1)
    x, tuned = inputs("bert"), []

    def load(dtype):
        return uf.load(tmp_path / "base", engine=engine, dtype=dtype)

    for dtype in ("auto", "float32"):
        block = load(dtype).unfreeze("classifier.weight")
        uf.Trainer(block, optimizer=uf.optim.Adam(1e-5)).step(x, np.zeros(3, int))
        tuned.append(block["classifier.weight"].numpy())
    np.testing.assert_allclose(*tuned, atol=1e-7)
    block.save(tmp_path / "delta", delta=True), block.save(tmp_path / "whole")
    for write in (
        lambda other: other.load_weights(tmp_path / "delta"),
        lambda other: other.load_weights(tmp_path / "whole"),
        lambda other: other["classifier.weight"].assign(tuned[1]),
    ):
        write(other := load("auto"))
        assert [v.path for v in other.parameters() if v.dtype == "float32"] == ["classifier.weight"]
        np.testing.assert_array_equal(other["classifier.weight"].numpy(), tuned[1])


def test_what_is_not_kept_narrow(tmp_path):
    narrow(tmp_path, "bert", "bare")
    block = uf.load(tmp_path, engine="torch", dtype="auto", task="token", classes=2)
    assert {value.trainable for value in block.parameters() if value.dtype == "float32"} == {True}
    block.replace("classifier", uf.nn.Linear(16, 3))
    assert block.predict(**inputs("bert")).dtype == "float32"
    block = uf.load(tmp_path, engine="torch", dtype="auto", trainable=True)
    assert {value.dtype.name for value in block.parameters()} == {"float32"}
    with pytest.raises(uf.CheckpointError, match='"float32" or "auto"'):
        uf.load(tmp_path, engine="torch", dtype="int8")
    if "mxnet" in uf.engines():
        with pytest.warns(UserWarning, match="no memory is saved"):
            uf.load(tmp_path, engine="mxnet", dtype="auto")
