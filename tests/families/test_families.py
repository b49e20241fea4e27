"""Every family and option against transformers, in outputs and gradients."""

import json

import numpy as np
import pytest

import unifreeze as uf
from support import values
from support.families import assert_same, auto, inputs, library, predict, run, stock
from support.methods import need_torch
from unifreeze._models._renames import in_memory

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


def rope(**options):
    return {"rope_parameters": {"rope_theta": 50.0, **options}}


CASES = [
    ("roberta", "sequence", {}),
    ("xlm-roberta", "token", {}),
    ("distilbert", "sequence", {"activation": "relu"}),
    ("gpt2", "causal", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 24}),
    ("gpt2", "sequence", {"scale_attn_weights": False}),
    (
        "llama",
        "causal",
        {"tie_word_embeddings": True} | rope(rope_type="llama3", factor=8.0, **LLAMA3),
    ),
    ("qwen2", "sequence", rope(rope_type="linear", factor=2.0)),
    ("qwen3", "causal", rope(**YARN)),
    ("vit", "image", {"qkv_bias": False}),
    ("dinov2", "image", {}),
]
OTHERS = [
    ("roberta", "bare", {}),
    ("distilbert", "token", {}),
    ("gpt2", "token", {}),
    ("gpt2", "bare", {}),
    ("gpt2", "causal", {"tie_word_embeddings": False}),
    ("llama", "token", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    ("llama", "bare", {"num_key_value_heads": 4}),
    ("qwen2", "causal", rope(**YARN, attention_factor=1.5, beta_fast=2.0, truncate=False)),
    ("camembert", "sequence", {}),
    ("data2vec-text", "token", {}),
    ("mistral", "causal", {"head_dim": 6, "attention_bias": True}),  # which it does not read
    ("vit", "bare", {}),
    ("dinov2", "bare", {"use_swiglu_ffn": True}),
]


@pytest.mark.parametrize("family, head, options", CASES)
def test_outputs_and_gradients_are_transformers(uf_engine, tmp_path, family, head, options):
    model = stock(tmp_path, family, head, **options)
    x, other = inputs(family, size=(8, 20)), {"interpolate_pos_encoding": True}
    block, theirs = (
        uf.load(tmp_path, engine=uf_engine),
        run(model, x, **other if family == "vit" else {}),
    )
    assert_same(predict(block, x), theirs, x)

    y = np.random.default_rng(1).integers(0, theirs.shape[-1], theirs.shape[:-1])
    y, torch = np.where(x["attention_mask"], y, -100) if y.ndim > 1 else y, need_torch()
    torch.nn.functional.cross_entropy(theirs.flatten(0, -2), torch.tensor(y).flatten()).backward()
    before = values(block)
    uf.Trainer(block, optimizer=uf.optim.SGD(1.0)).step(x, y)
    for path, after in values(block).items():
        expected = model.get_parameter(in_memory(path, family)).grad
        np.testing.assert_allclose(before[path] - after, expected, 1e-3, 2e-5, err_msg=path)


@pytest.mark.parametrize("family, head, options", OTHERS + CASES)
def test_left_padding_and_a_saved_copy(tmp_path, family, head, options):
    model, x = stock(tmp_path, family, head, **options), inputs(family, "left")
    block = uf.load(tmp_path, engine="torch")
    assert_same(block.predict(**x), run(model, x), x)
    block.save(tmp_path / "copy")
    assert_same(uf.load(tmp_path / "copy", engine="torch").predict(**x), run(model, x), x)


def test_left_padding_sees_no_later_token(uf_engine, tmp_path):
    stock(tmp_path, "gpt2", "causal")
    block, x = uf.load(tmp_path, engine=uf_engine), inputs("gpt2", "left")
    other = x | {"input_ids": np.where(x["attention_mask"], 5, 1)}
    np.testing.assert_allclose(predict(block, x)[1, :3], predict(block, other)[1, :3], atol=1e-6)


@pytest.mark.parametrize(
    "family, source, uf_engine",
    [
        ("vit", "google/vit-base-patch16-224", "torch"),
        ("dinov2", "facebook/dinov2-small", "jax"),
        ("distilbert", "distilbert/distilbert-base-uncased", "mxnet"),
        ("roberta", "FacebookAI/roberta-base", "torch"),
        ("gpt2", "distilbert/distilgpt2", "mxnet"),
        ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct", "jax"),
    ],
    indirect=["uf_engine"],
)
def test_published_models_give_transformers_outputs(family, source, uf_engine):
    """One engine each, since the core reads the files, and tiny models hold the arithmetic."""
    head = {"vit": "image", "gpt2": "causal", "llama": "causal"}.get(family, "bare")
    x = {name: each[1:] for name, each in inputs(family, size=(224, 224), tokens=20000).items()}
    expected = run(auto(head).from_pretrained(source, dtype="float32").requires_grad_(False), x)
    assert_same(predict(uf.load(source, engine=uf_engine), x), expected, x, 1e-3)


@pytest.mark.parametrize(
    "family, options, message",
    [
        ("llama", rope(rope_type="dynamic", factor=2.0), '"dynamic"'),
        ("llama", rope(**YARN, mscale=1.0), "mscale=1.0"),
        ("mistral", {"sliding_window": 2}, "sliding_window=2"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("dinov2", {"drop_path_rate": 0.1}, "drop_path_rate"),
        ("roberta", {"is_decoder": True}, "decoder"),
    ],
)
@pytest.mark.parametrize("uf_engine", ["jax"], indirect=True)
def test_an_option_that_is_not_built_needs_torch(uf_engine, tmp_path, family, options, message):
    model = stock(tmp_path, family, "bare", **options)
    with pytest.raises(uf.CheckpointError, match=f'{message}.*engine="torch"'):
        uf.load(tmp_path, engine=uf_engine)
    assert type(uf.load(tmp_path, engine="torch").native) is type(model)


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_a_head_that_is_not_built_is_transformers_own(tmp_path, family):
    config = stock(tmp_path, family, "bare").config
    model = library().AutoModelForQuestionAnswering.from_config(config)
    model.save_pretrained(tmp_path)
    assert type(uf.load(tmp_path, engine="torch").native) is type(model)


@pytest.mark.parametrize("family", ["camembert", "data2vec-text", "mistral"])
def test_another_name_of_a_family_takes_a_head_and_is_exported(uf_engine, tmp_path, family):
    stock(tmp_path, family, "bare")
    block, x = uf.load(tmp_path, engine=uf_engine, task="sequence", classes=3), inputs(family)
    block.export(tmp_path / "out")
    assert_same(block.predict(**x), run(auto("sequence").from_pretrained(tmp_path / "out"), x), x)


def rewrite(folder, **options):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))


def test_a_bert_that_names_no_head_is_told_by_its_labels_or_the_task(tmp_path):
    stock(tmp_path, "bert", "sequence")
    x = inputs("bert")
    rewrite(tmp_path, architectures=None)
    with pytest.raises(uf.CheckpointError, match='task="token"'):
        uf.load(tmp_path, engine="torch")
    assert uf.load(tmp_path, engine="torch", task="sequence").predict(**x).shape == (3, 2)
    assert uf.load(tmp_path, engine="torch", task="token").predict(**x).shape == (3, 7, 2)
    rewrite(tmp_path, id2label={"0": "O", "1": "B-PER"})
    assert uf.load(tmp_path, engine="torch").predict(**x).shape == (3, 7, 2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"task": "image", "classes": 2}, "Its tasks are"),
        ({"task": "sequence"}, "Pass classes="),
        ({"classes": 2}, "Name the head"),
        ({"task": "token", "classes": ["a", "a"]}, "each class once"),
        ({"task": "token", "classes": "ab"}, "classes"),
        ({"revision": "main"}, "local path"),
    ],
)
def test_a_head_that_cannot_be_is_refused(tmp_path, options, message):
    stock(tmp_path, "roberta", "bare")
    with pytest.raises(uf.CheckpointError, match=message):
        uf.load(tmp_path, engine="torch", **options)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "gpt2", "llama"])
def test_tokens_that_do_not_fit_are_refused(uf_engine, tmp_path, family):
    stock(tmp_path, family, "sequence")
    block = uf.load(tmp_path, engine=uf_engine)
    with pytest.raises(uf.DataError, match="index 20 is out of range"):
        block.predict(np.full((1, 3), 20))
    if family != "llama":
        with pytest.raises(uf.DataError, match="positions"):
            block.predict(np.full((1, 1100), 2))


def test_a_loaded_language_model_is_not_taught_to_copy(tmp_path):
    stock(tmp_path, "llama", "causal")
    ids = inputs("llama")["input_ids"]
    with pytest.raises(uf.DataError, match="causal_lm"):
        uf.Trainer(uf.load(tmp_path, engine="torch")).step(ids, ids)


@pytest.mark.parametrize(
    "family, task", [("vit", "image"), ("llama", "sequence"), ("gpt2", "sequence")]
)
def test_the_cache_serves_a_new_head_and_the_last_block(uf_engine, tmp_path, family, task):
    stock(tmp_path, family, "bare")
    losses = []
    for cache in ("off", "auto"):
        block = uf.load(tmp_path, engine=uf_engine, task=task, classes=3)
        trainer = uf.Trainer(block.unfreeze(uf.last_blocks(1)), cache=cache)
        losses.append(trainer.fit((inputs(family), np.arange(3)), epochs=3)[-1]["loss"])
    assert "6 examples hit and 3 missed" in trainer.plan
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize(
    "family, head, kept",
    [
        ("llama", "causal", ("model.layers.1.", "model.norm.")),
        ("gpt2", "causal", ("transformer.h.1.", "transformer.ln_f.")),
        ("bert", "sequence", ("bert.encoder.layer.1.", "bert.pooler.", "classifier.")),
        ("resnet", "image", ("resnet.encoder.stages.1.layers.1.", "classifier.")),
    ],
)
def test_last_blocks_picks_alike_in_loaded_and_wrapped_models(tmp_path, family, head, kept):
    model = stock(tmp_path, family, head, tie_word_embeddings=True)
    uf.Policy().freeze().unfreeze(uf.last_blocks(1)).save(tmp_path / "policy.toml")
    assert "{ last_blocks = 1 }" in (tmp_path / "policy.toml").read_text()
    for block in (uf.wrap(model), uf.load(tmp_path, engine="torch")):
        block.apply_policy(uf.Policy.load(tmp_path / "policy.toml"))
        for value in (each for each in block.parameters() if "inv_freq" not in each.path):
            assert value.frozen != value.path.startswith(kept), value.path
        with pytest.raises(uf.SelectionError, match="so it has no last 5"):
            block.freeze(uf.last_blocks(5))


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_a_wrapped_model_takes_its_own_file_under_transformers_new_names(tmp_path, family):
    model, x = stock(tmp_path, family, "image"), inputs(family)
    other = type(model)(model.config).eval()
    uf.wrap(other).load_weights(tmp_path)
    assert_same(run(other, x).numpy(), run(model, x), x, 0)


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2", "llama"])
@pytest.mark.parametrize("options", [{}, {"batch_size": 1}])
def test_predict_takes_a_tokenizers_output_whole(uf_engine, tmp_path, family, options):
    stock(tmp_path, family, "sequence")
    block = uf.load(tmp_path, engine=uf_engine)
    texts = {"input_ids": [[2, 5, 3], [2, 3, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}
    encoding = library().BatchEncoding(texts | {"labels": [0, 1]})
    np.testing.assert_allclose(block.predict(encoding, **options), block.predict(**texts), 0, 1e-5)
