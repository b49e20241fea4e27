"""A file holds all that the engine's own would, or the call is refused."""

import warnings

import numpy as np
import pytest
import safetensors
from packaging.version import Version

import unifreeze as uf
from support import changed, mlp_spec, values, vectors
from support.methods import need_torch
from unifreeze import recipes

X, Y = vectors()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def quantised(seed, per_channel=False, recurrent=False):
    torch = need_torch()
    torch.manual_seed(seed)
    tools, body = torch.ao.quantization, torch.nn.LSTM(5, 6) if recurrent else torch.nn.Linear(5, 6)
    config = tools.per_channel_dynamic_qconfig if per_channel else tools.default_dynamic_qconfig
    with warnings.catch_warnings(action="ignore"):
        model = torch.nn.Sequential(body, torch.nn.Linear(6, 3))
        return uf.wrap(tools.quantize_dynamic(model, {"0": config}), was_loaded=True, new="1")


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("how", ["model", "run"])
def test_a_quantised_backbone_makes_the_round_trip(file, per_channel, how):
    block, other = quantised(0, per_channel), quantised(1, per_channel)
    (trainer := uf.Trainer(block)).step(X, Y)
    if how == "run":
        trainer.save(file.parent), uf.Trainer(other).restore(file.parent)
    else:
        block.save(file), other.load_weights(file)
    assert np.array_equal(other.predict(X), block.predict(X))


def test_state_that_is_no_plain_data_is_refused(file):
    with pytest.raises(uf.CheckpointError, match="holds a ScriptObject, which is no plain data"):
        quantised(0, recurrent=True).save(file)
    assert not file.exists()


def test_extra_state_is_kept_and_a_file_without_it_is_not_whole(file):
    torch = need_torch()

    class Counting(torch.nn.Linear):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    first, second = Counting(2, 2), Counting(2, 2)
    first.seen = {"steps": 12, 3: (torch.ones(2, dtype=torch.bfloat16), ["a", None])}
    uf.wrap(first).save(file), uf.wrap(second).load_weights(file)
    assert repr(second.seen) == repr(first.seen)
    uf.wrap(torch.nn.Linear(2, 2)).save(file)
    with pytest.raises(uf.CheckpointError, match="Missing: _other_state"):
        uf.wrap(second).load_weights(file)


def test_what_a_hook_adds_and_sparse_buffers_are_kept(file):
    torch = need_torch()

    def model(number):
        layer = torch.nn.Linear(2, 2)
        layer.scale = torch.tensor(number)
        layer.register_buffer("graph", (torch.eye(2) * number).to_sparse())
        layer.register_state_dict_post_hook(
            lambda m, s, prefix, _: s.update({f"{prefix}s": m.scale})
        )
        layer.register_load_state_dict_pre_hook(lambda m, s, *_: setattr(m, "scale", s.pop("s")))
        return layer

    uf.wrap(model(3.0)).save(file), uf.wrap(other := model(0.0)).load_weights(file)
    assert other.scale == 3 and other.graph.is_sparse and other.graph.to_dense().sum() == 6


def test_nnx_variables_that_hold_no_array_are_kept(file):
    nnx = pytest.importorskip("flax.nnx")
    first, second = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2))
    first.scale, second.scale = nnx.Variable(0.25), nnx.Variable(1.0)
    uf.wrap(first).save(file), uf.wrap(second).load_weights(file)
    assert second.scale * 1 == 0.25


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_float8_makes_the_round_trip_from_both_formats(file, name):
    torch = need_torch()
    first, second, third = (torch.nn.Linear(4, 4).to(getattr(torch, name)) for _ in range(3))
    block = uf.wrap(first, was_loaded=True)
    torch.save(first.state_dict(), file), uf.wrap(second).load_weights(file)
    assert torch.equal(second.weight.view(torch.uint8), first.weight.view(torch.uint8))
    if name.endswith("fnuz") and Version(safetensors.__version__) < Version("0.8"):
        with pytest.raises(uf.CheckpointError, match=rf"too old.*{name}.*safetensors>=0\.8"):
            block.save(file)
        return
    with uf.audit(block):
        block.save(file), uf.wrap(third).load_weights(file)
    assert torch.equal(third.weight.view(torch.uint8), first.weight.view(torch.uint8))


def test_a_model_on_the_meta_device_is_refused_until_it_has_memory(file):
    torch = need_torch()
    uf.wrap(source := torch.nn.Linear(2, 2)).save(file)
    block = uf.wrap(torch.nn.Linear(2, 2, device="meta"))
    for call in (block.load_weights, block.save):
        with pytest.raises(uf.CheckpointError, match=r'" is on the meta device.*to_empty'):
            call(file)
    block.native.to_empty(device="cpu"), block.load_weights(file)
    assert torch.equal(block.native.weight, source.weight)


@pytest.mark.parametrize("delta", [False, True])
def test_adapters_of_another_scale_are_refused(uf_engine, file, delta):
    uf.build(mlp_spec(), engine=uf_engine).save(base := file.with_name("base"))
    saved, wrong, right = (
        recipes.lora(uf.load(base, engine=uf_engine), "a", alpha=alpha) for alpha in (64, 16, 64)
    )
    uf.Trainer(saved).step(X, Y), saved.save(file, delta=delta)
    before = values(wrong)
    with pytest.raises(uf.CheckpointError, match=r"by 8 in the file and by 2 in.*alpha=64"):
        wrong.load_weights(file)
    assert not changed(wrong, before)
    assert wrong.load_weights(file, strict=False).mismatched == ["a.lora_B.weight"]
    assert right.load_weights(file) and np.array_equal(right.predict(X), saved.predict(X))


def test_pefts_adapters_of_another_scale_are_refused_too(file):
    torch, peft = need_torch(), pytest.importorskip("peft")
    saved, wrong = (
        uf.wrap(peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(2, 2)), config))
        for config in (peft.LoraConfig(target_modules=["0"], lora_alpha=a) for a in (64, 16))
    )
    saved.save(file)
    with pytest.raises(uf.CheckpointError, match="alpha=64"):
        wrong.load_weights(file)


def gpt2():
    torch, transformers = need_torch(), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=10, **sizes))
    return uf.wrap(model.eval(), was_loaded=True)


def test_save_pretrained_of_unmerged_adapters_opens_as_the_same_model(tmp_path):
    block, again, strict = (recipes.lora(gpt2(), ["*.c_attn", "*.c_fc"]) for _ in range(3))
    for value in block.parameters("*.lora_B"):
        value.assign(np.random.default_rng(0).normal(size=value.shape))
    block.native.save_pretrained(tmp_path)
    plain = uf.wrap(type(block.native).from_pretrained(tmp_path))
    again.load_weights(tmp_path)
    state = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    assert not strict.native.load_state_dict(state, strict=False).unexpected_keys
    for other in (plain, again, strict):
        ours, theirs = (b.predict(np.arange(4)[None]).logits for b in (block, other))
        np.testing.assert_allclose(theirs, ours, atol=1e-5)
    wrong = recipes.lora(gpt2(), ["*.c_attn", "*.c_fc"], alpha=4)
    with pytest.raises(uf.CheckpointError, match="alpha=16"):
        wrong.load_weights(tmp_path)
    with pytest.raises(RuntimeError, match="alpha / rank = 2"):
        wrong.native.load_state_dict(state, strict=False)


def test_save_pretrained_refuses_what_from_pretrained_cannot_rebuild(tmp_path):
    block, path = gpt2(), "transformer.ln_f"
    block.replace(path, uf.nn.Sequential(block[path], uf.nn.Linear(8, 8)))
    with pytest.raises(uf.CheckpointError, match=f'from_pretrained cannot rebuild "{path}"'):
        block.native.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
