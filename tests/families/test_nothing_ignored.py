"""A loaded model heeds all of its source and all of its input, or refuses them by name."""

import importlib
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from support.families import CONFIGS, assert_same, auto, inputs, run, stock, tiny_text_model
from support.files import cli, some_texts, write_csv
from support.methods import need_torch

TABLES = {
    "llama": "model.embed_tokens.weight",
    "gpt2": "transformer.wte.weight",
    "bert": "bert.embeddings.word_embeddings.weight",
    "roberta": "roberta.embeddings.word_embeddings.weight",
    "distilbert": "distilbert.embeddings.word_embeddings.weight",
}
OUTPUTS = {
    "bert": "cls.predictions.decoder.weight",
    "roberta": "lm_head.decoder.weight",
    "distilbert": "vocab_projector.weight",
}


def rewrite(folder, **options):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))


def store(folder, arrays):
    """Adds arrays to a folder's weights, and takes out those that are None."""
    held = {name: x.copy() for name, x in load_file(folder / "model.safetensors").items()} | arrays
    held = {name: x for name, x in held.items() if x is not None}
    save_file(held, folder / "model.safetensors", {"format": "pt"})


def table_of(model):
    return model.get_input_embeddings().weight.detach().numpy().copy()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("stored", ["differing", "equal", "alone"])
def test_the_arrays_decide_on_a_tie(tmp_path, family, stored):
    torch, x = need_torch(), inputs(family)
    model = stock(tmp_path, family, "causal", tie_word_embeddings=True)
    output = table_of(model)
    if stored == "differing":
        output = output[::-1].copy()
        model.lm_head.weight = torch.nn.Parameter(torch.tensor(output))
    store(tmp_path, {"lm_head.weight": output})
    if stored == "alone":
        store(tmp_path, {TABLES[family]: None})
    block = uf.load(tmp_path, engine="torch")
    assert_same(block.predict(**x), run(model, x), x)
    assert bool(block[TABLES[family]].aliases) == (stored != "differing")
    block.save(tmp_path / "delta", delta=True)
    assert_same(uf.load(tmp_path / "delta", engine="torch").predict(**x), run(model, x), x)
    block.export(tmp_path / "out")
    assert_same(block.predict(**x), run(auto("causal").from_pretrained(tmp_path / "out"), x), x)


@pytest.mark.parametrize("family", TABLES)
def test_an_embedding_that_is_stored_as_the_output_layer_serves_a_new_head(tmp_path, family):
    head = "masked" if family in OUTPUTS else "causal"
    table = table_of(stock(tmp_path, family, head, tie_word_embeddings=True))
    store(tmp_path, {OUTPUTS.get(family, "lm_head.weight"): table, TABLES[family]: None})
    block = uf.load(tmp_path, engine="torch", task="sequence", classes=2)
    np.testing.assert_array_equal(block[TABLES[family]].numpy(), table)
    rewrite(tmp_path, tie_word_embeddings=False)
    with pytest.raises(uf.CheckpointError, match=f"Missing: {TABLES[family]}"):
        uf.load(tmp_path, engine="torch", task="sequence", classes=2)


def test_an_adapter_beside_its_base_is_not_passed_over(tmp_path):
    model, x = stock(tmp_path, "llama", "causal"), inputs("llama")
    plain = uf.load(tmp_path, engine="torch")
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(tmp_path)
    with pytest.raises(uf.CheckpointError, match="load_adapter"):
        uf.load(tmp_path, engine="torch")
    with pytest.raises(uf.CheckpointError, match="load_adapter"):
        plain.load_weights(tmp_path)
    block = uf.recipes.load_adapter(
        uf.load(tmp_path / "model.safetensors", engine="torch"), tmp_path
    )
    assert_same(block.predict(**x), run(adapted.eval(), x), x)


def variants(config):
    """For each plain key of a config, a value that might change the numbers."""
    for name, value in config.items():
        if name.startswith("_") or "drop" in name or name in ("return_dict", "use_cache"):
            continue
        if isinstance(value, bool):
            yield {name: not value}
        elif name.endswith(("eps", "epsilon")):
            yield {name: 0.5}
        elif isinstance(value, str) and "act" in name:
            yield {name: "silu" if value != "silu" else "gelu"}
        elif "head" in name and isinstance(value, int):
            yield {name: max(value // 2, 1)}
        elif name == "pad_token_id":
            yield {name: 5}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
MORE = {
    "resnet": [{"hidden_act": "gelu"}],
    "gpt2": [{"num_attention_heads": 2}],
    "distilbert": [{"num_attention_heads": 2}],
    "llama": [
        {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 7.0},
        {"rope_parameters": YARN | {"rope_theta": 50.0}, "original_max_position_embeddings": 8},
        {"rope_parameters": {"rope_theta": 50.0}, "rope_theta": 7.0},
        {"rope_parameters": {"rope_theta": 50.0}, "type": "linear", "factor": 3.0},
        {"sliding_window": 2},
    ],
}


@pytest.mark.parametrize("family", sorted(CONFIGS.keys() - {"xlm-roberta"}))
@pytest.mark.filterwarnings("ignore:.* lacks .*crossattention")
def test_every_key_of_a_config_is_honoured_or_refused(tmp_path, family):
    x = inputs(family)
    head = "image" if "pixel_values" in x else "sequence"
    stock(tmp_path, family, head)
    file = tmp_path / "config.json"
    saved, honoured = json.loads(file.read_text()), 0
    for change in [*variants(saved), *MORE.get(family, ())]:
        file.write_text(json.dumps(saved | change))
        try:
            ours = uf.load(tmp_path, engine="torch").predict(**x)
        except uf.CheckpointError:
            ours = None
        if not isinstance(ours, np.ndarray):  # it is refused, or left to transformers' own class
            assert change not in MORE.get(family, ())
            continue
        # In transformers 5.2, only the eager attention heeds GPT-2's options for the scale.
        model = auto(head).from_pretrained(tmp_path, attn_implementation="eager")
        theirs = run(model, x).detach().numpy()
        np.testing.assert_allclose(ours, theirs, atol=1e-4, err_msg=str(change))
        honoured += 1
    assert honoured >= 3


@pytest.mark.parametrize(
    "options",
    [
        {"per_layer_config": {"1": {"hidden_act": "relu"}}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"transformers_weights": "other.safetensors"},
        {"configuration_files": ["config.4.0.0.json"]},
    ],
)
@pytest.mark.parametrize("uf_engine", ["jax"], indirect=True)
def test_a_key_that_points_elsewhere_is_refused_by_name(uf_engine, tmp_path, options):
    stock(tmp_path, "qwen2", "bare")
    rewrite(tmp_path, **options)
    with pytest.raises(uf.CheckpointError, match=next(iter(options))):
        uf.load(tmp_path, engine=uf_engine)


def test_finetune_takes_a_bert_whose_head_is_unclear(tmp_path):
    rewrite(tiny_text_model(tmp_path / "model", head="sequence"), architectures=None)
    data = write_csv(tmp_path / "texts.csv", some_texts())
    options = "--model", tmp_path / "model", "--data", data, "--epochs", 1, "--engine", "torch"
    assert cli("finetune", *options).exit_code == 0


IDS = np.array([[5, 6, 7, 8, 9], [9, 8, 7, 6, 5]])
PACKED = np.array([[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_texts_stay_apart(uf_engine, tmp_path, family):
    model = stock(tmp_path, family, "causal")
    block = uf.load(tmp_path, engine=uf_engine)
    packed = {"input_ids": IDS, "position_ids": PACKED}
    expected = run(model, packed, use_cache=False)
    assert_same(expected[:1, 2:].detach().numpy(), run(model, {"input_ids": IDS[:1, 2:]}), {})
    assert_same(block.predict(**packed), expected, {})
    # Packed and then padded, with a mask that numbers the texts.
    padded = packed | {"attention_mask": np.array([[1, 1, 2, 2, 0], [1, 1, 1, 1, 2]])}
    assert_same(block.predict(**padded), expected, padded)
    # Padding of any position, on the left or in the middle, starts no text.
    holes = {
        "input_ids": IDS,
        "attention_mask": np.array([[0, 0, 1, 1, 1], [1, 1, 0, 1, 1]]),
        "position_ids": np.array([[1, 1, 0, 1, 2], [0, 1, 0, 2, 3]]),
    }
    assert_same(block.predict(**holes), run(model, holes), holes)


def test_packed_texts_train_as_in_transformers_through_the_cache(uf_engine, tmp_path):
    torch, model = need_torch(), stock(tmp_path, "llama", "causal")
    block = uf.load(tmp_path, engine=uf_engine).unfreeze(uf.last_blocks(1))
    x, labels = {"input_ids": IDS, "position_ids": PACKED}, np.where(PACKED == 0, -100, IDS)
    tensors = {name: torch.tensor(each) for name, each in (x | {"labels": labels}).items()}
    trainer = uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.SGD(1e-9))
    losses = [epoch["loss"] for epoch in trainer.fit((x, labels), epochs=3)]
    assert losses == pytest.approx([model(**tensors, use_cache=False).loss.item()] * 3, abs=1e-5)
    assert "4 examples hit" in trainer.plan


@pytest.mark.parametrize("family, head", [("llama", "causal"), ("bert", "bare")])
def test_any_nonzero_mask_value_counts_as_one(uf_engine, tmp_path, family, head):
    model = stock(tmp_path, family, head)
    x = {"input_ids": IDS, "attention_mask": np.array([[1, 2, 3, 4, 5], [7, 1, 1, 0, 0]])}
    assert_same(uf.load(tmp_path, engine=uf_engine).predict(**x), run(model, x), x)


def test_the_last_token_under_a_mask_of_any_values_is_classified(uf_engine, tmp_path):
    model = stock(tmp_path, "gpt2", "sequence", pad_token_id=None)
    block = uf.load(tmp_path, engine=uf_engine)
    ours = block.predict(IDS[:1], np.array([[1, 9, 1, 0, 0]]))
    assert_same(ours, run(model, {"input_ids": IDS[:1, :3]}), {})


@pytest.mark.parametrize(
    "family, head",
    [
        *(("bert", "bare"), ("roberta", "sequence"), ("distilbert", "bare")),
        *(("llama", "causal"), ("gpt2", "token"), ("vit", "image"), ("resnet", "image")),
    ],
)
def test_an_input_that_a_model_does_not_have_is_refused_by_name(uf_engine, tmp_path, family, head):
    stock(tmp_path, family, head)
    block, x = uf.load(tmp_path, engine=uf_engine, trainable=True), inputs(family)
    name = "inputs_embeds" if "pixel_values" in x else "decoder_inputs_embeds"
    embedded = {name: np.ones((3, 7, 16), "float32")}
    with pytest.raises(uf.DataError, match=f'"{name}"'):
        block.predict(**embedded)
    with pytest.raises(uf.DataError, match=f'"{name}"'):
        uf.Trainer(block).step(embedded, np.arange(3) % 2)
    other = "attention_mask" if "pixel_values" in x else "head_mask"
    with pytest.raises(uf.DataError, match=f'"{other}"'):
        block.predict(**x, **{other: np.ones((3, 10), int)})


@pytest.mark.parametrize(
    "family, head",
    [
        *(("bert", "sequence"), ("roberta", "bare"), ("distilbert", "token")),
        *(("llama", "causal"), ("gpt2", "sequence")),
    ],
)
def test_vectors_in_place_of_ids_give_what_transformers_does(uf_engine, tmp_path, family, head):
    model = stock(tmp_path, family, head, max_position_embeddings=32)
    block = uf.load(tmp_path, engine=uf_engine)
    vectors = np.random.default_rng(0).normal(size=(3, 7, 16)).astype("float32")
    x = {"inputs_embeds": vectors, "attention_mask": inputs(family, "left")["attention_mask"]}
    assert_same(block.predict(**x), run(model, x), x)
    with pytest.raises(uf.DataError, match="exactly one"):
        block.predict(inputs(family)["input_ids"], **x)
    with pytest.raises(uf.DataError, match=r"\(batch, tokens, 16\)"):
        block.predict(inputs_embeds=vectors[..., :8])
    if family != "llama":  # whose positions have no table
        with pytest.raises(uf.DataError, match="positions, but the sequences have 35"):
            block.predict(inputs_embeds=np.tile(vectors, (1, 5, 1)))


def test_positions_of_another_shape_are_refused(tmp_path):
    stock(tmp_path, "gpt2", "causal")
    with pytest.raises(uf.DataError, match=r"position_ids of shape \(2, 5\)"):
        uf.load(tmp_path, engine="torch").predict(input_ids=IDS, position_ids=PACKED[:, :1])


@pytest.mark.parametrize("index", [-1, 9])
def test_an_engines_own_array_of_tokens_is_checked_too(uf_engine, index):
    """JAX and MXNet would give another row."""
    block = uf.build(uf.nn.Sequential(uf.nn.Embedding(9, 4), uf.nn.Pool()), engine=uf_engine)
    module = {"torch": "torch", "jax": "jax.numpy", "mxnet": "mxnet.ndarray"}[uf_engine]
    native = getattr(importlib.import_module(module), "tensor" if module == "torch" else "array")
    good = np.array([[1, 8]])
    np.testing.assert_array_equal(block.predict(native(good)), block.predict(good))
    with pytest.raises(uf.DataError, match=f"the index {index} is out"):
        block.predict(native([[1, index]]))


def test_a_mean_over_tokens_takes_any_nonzero_mask_value_as_one(uf_engine):
    block = uf.build(uf.nn.Sequential(uf.nn.Embedding(10, 4), uf.nn.Pool()), engine=uf_engine)
    ours = block.predict(IDS[:1], attention_mask=np.array([[1, 2, 3, 0, 0]]))
    np.testing.assert_allclose(ours[0], block["0.weight"].numpy()[IDS[0, :3]].mean(0), atol=1e-6)
