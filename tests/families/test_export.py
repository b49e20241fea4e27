"""Handing a model to transformers and PEFT, and taking PEFT's adapters."""

import json

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values
from support.families import assert_same, auto, inputs, library, predict, run, stock
from support.methods import need_torch
from unifreeze import nn


def peft():
    need_torch()
    return pytest.importorskip("peft")


def shaken(block):
    """As if all that is trainable had trained."""
    rng = np.random.default_rng(0)
    for value in block.parameters():
        if value.trainable and value.trainable_rows is None and value.role != "statistic":
            value.assign(value.numpy() + rng.normal(0, 0.1, value.shape))
    return block


def opened(head, folder):
    model, report = auto(head).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@pytest.mark.parametrize(
    "family, base, task, targets",
    [
        ("bert", "bare", "sequence", "*.query"),
        ("bert", "masked", "sequence", "*.value"),
        ("roberta", "masked", "sequence", "*.query"),
        ("distilbert", "masked", "sequence", "*.q_lin"),
        ("distilbert", "bare", "token", "*.q_lin"),
        ("gpt2", "causal", "sequence", "*.c_proj"),
        ("qwen3", "causal", "token", "*.q_proj"),
        ("vit", "image", "image", "*.query"),
        ("dinov2", "bare", "image", "*.output.dense"),
        ("resnet", "image", "image", "*.stages.1"),
        ("roberta", "bare", "token", uf.kind("embedding")),
    ],
)
def test_a_new_head_and_lora_open_in_both_libraries(tmp_path, family, base, task, targets):
    stock(tmp_path / "base", family, base)
    options, x = {"task": task, "classes": ["no", "yes", "é"]}, inputs(family)
    block = uf.load(tmp_path / "base", engine="torch", **options)
    assert {v.was_loaded for v in block.parameters() if v.trainable} == {False}
    shaken(uf.recipes.lora(block, targets, rank=2, alpha=3)).save(tmp_path / "delta", delta=True)
    block, expected = uf.load(tmp_path / "delta", engine="torch"), predict(block, x)
    before = values(block)
    block.export(tmp_path / "whole"), block.export(tmp_path / "adapter", format="peft")
    assert not changed(block, before)

    model = opened(task, tmp_path / "whole")
    assert_same(expected, run(model, x), x)
    assert model.config.id2label == {0: "no", 1: "yes", 2: "é"}
    model = auto(task).from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    assert_same(expected, run(peft().PeftModel.from_pretrained(model, tmp_path / "adapter"), x), x)
    fresh = uf.load(tmp_path / "base", engine="torch", **options)
    assert_same(predict(uf.recipes.load_adapter(fresh, tmp_path / "adapter"), x), expected, x)


@pytest.mark.parametrize(
    "family, table", [("llama", "model.embed_tokens"), ("gpt2", "transformer.wte")]
)
def test_new_tokens_of_a_tied_model_go_out_and_come_back(uf_engine, tmp_path, family, table):
    model, x = (
        stock(tmp_path / "base", family, "causal", tie_word_embeddings=True),
        inputs(family, tokens=22),
    )
    (tmp_path / "base/tokenizer.json").write_text("{}")
    block = uf.load(tmp_path / "base", engine=uf_engine)
    block[f"{table}.weight"].grow(2)
    uf.recipes.lora(block, uf.kind("attention") & uf.kind("linear"), rank=2)
    labels = np.where(x["attention_mask"], x["input_ids"], -100)
    trainer = uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.AdamW(0.02))
    trainer.fit((x, labels), epochs=3)
    block.export(tmp_path / "whole"), block.export(tmp_path / "adapter", format="peft")
    expected, whole = predict(block, x), opened("causal", tmp_path / "whole")
    assert_same(expected, run(whole, x), x)
    loss = whole(**{n: need_torch().tensor(a) for n, a in (x | {"labels": labels}).items()}).loss
    assert trainer.evaluate((x, labels))["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert (tmp_path / "whole/tokenizer.json").read_text() == "{}"
    model.resize_token_embeddings(22, mean_resizing=False)
    assert_same(expected, run(peft().PeftModel.from_pretrained(model, tmp_path / "adapter"), x), x)
    fresh = uf.load(tmp_path / "base", engine=uf_engine)
    assert_same(predict(uf.recipes.load_adapter(fresh, tmp_path / "adapter"), x), expected, x)


@pytest.mark.parametrize("wrapped", [False, True])
def test_lora_on_a_tied_output_layer_unties_the_copy(tmp_path, wrapped):
    model, x = (
        stock(tmp_path / "base", "llama", "causal", tie_word_embeddings=True),
        inputs("llama"),
    )
    block = (
        uf.wrap(model, was_loaded=True) if wrapped else uf.load(tmp_path / "base", engine="torch")
    )
    shaken(uf.recipes.lora(block, "lm_head")).export(tmp_path / "whole")
    expected = run(model, x).detach().numpy() if wrapped else predict(block, x)
    assert_same(expected, run(opened("causal", tmp_path / "whole"), x), x, 1e-4)


@pytest.mark.parametrize(
    "family, head, targets", [("vit", "image", "*.v_proj"), ("gpt2", "causal", "*.c_attn")]
)
def test_a_wrapped_model_exports(tmp_path, family, head, targets):
    base, x = stock(tmp_path / "base", family, head), inputs(family)
    block = uf.wrap(model := auto(head).from_pretrained(tmp_path / "base"), was_loaded=True)
    shaken(uf.recipes.lora(block, targets, rank=2))
    block.export(tmp_path / "whole"), block.export(tmp_path / "adapter", format="peft")
    expected = run(model, x).detach().numpy()
    assert_same(expected, run(opened(head, tmp_path / "whole"), x), x)
    assert_same(expected, run(peft().PeftModel.from_pretrained(base, tmp_path / "adapter"), x), x)


@pytest.mark.parametrize(
    "family, head, options",
    [
        ("llama", "causal", {"use_rslora": True, "trainable_token_indices": [3, 7]}),
        (
            "llama",
            "causal",
            {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.self_attn.q_proj": 1}},
        ),
        ("qwen2", "sequence", {"target_modules": ["embed_tokens", "v_proj"], "lora_dropout": 0.5}),
        ("resnet", "image", {"target_modules": ["convolution"]}),
        ("bert", "sequence", {"task_type": "SEQ_CLS", "bias": "all"}),
        ("bert", "bare", {"target_modules": "all-linear"}),
        ("roberta", "sequence", {"task_type": "SEQ_CLS", "bias": "all"}),
        ("vit", "image", {"target_modules": ["q_proj", "fc2"], "modules_to_save": ["classifier"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_of_pefts_gives_its_outputs(tmp_path, family, head, options):
    tuned, x = adapted(tmp_path, family, head, **options), inputs(family)
    block = uf.recipes.load_adapter(
        uf.load(tmp_path / "base", engine="torch"), tmp_path / "adapter"
    )
    assert_same(predict(block, x), run(tuned, x), x)
    if "bias" not in options:
        block.export(tmp_path / "again", format="peft")
        config = json.loads((tmp_path / "again/adapter_config.json").read_text())
        assert config["lora_dropout"] == options.get("lora_dropout", 0)


def adapted(folder, family, head, **options):
    model = stock(folder / "base", family, head, tie_word_embeddings=True)
    tuned = peft().get_peft_model(model, peft().LoraConfig(r=2, lora_alpha=5, **options)).eval()
    for tensor in tuned.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * need_torch().randn_like(tensor)
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return tuned


@pytest.mark.parametrize(
    "options, base, message",
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({}, {"num_key_value_heads": 4}, "v_proj.lora_B.weight"),
        ({}, {"num_hidden_layers": 1}, "layers.1.self_attn"),
        ({"modules_to_save": ["lm_head"]}, {}, "tied in the model"),
    ],
)
@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_that_does_not_fit_changes_nothing(tmp_path, options, base, message):
    adapted(tmp_path, "llama", "causal", **options)
    stock(tmp_path / "other", "llama", "causal", tie_word_embeddings=True, **base)
    block = uf.load(tmp_path / "other", engine="torch")
    before = values(block)
    with pytest.raises(uf.CheckpointError, match=message):
        uf.recipes.load_adapter(block, tmp_path / "adapter")
    assert values(block).keys() == before.keys() and not changed(block, before)
    with pytest.raises(uf.CheckpointError, match="load_adapter"):
        uf.load(tmp_path / "adapter", engine="torch")


def test_a_replaced_head_takes_its_labels_with_it(tmp_path):
    stock(tmp_path / "base", "resnet", "image", id2label={0: "cat", 1: "dog"})
    block, x = uf.load(tmp_path / "base", engine="torch"), inputs("resnet")
    for labels in ({"0": "cat", "1": "dog"}, {"0": "LABEL_0", "1": "LABEL_1"}):
        block.export(tmp_path / "out", overwrite=True)
        assert json.loads((tmp_path / "out/config.json").read_text())["id2label"] == labels
        assert_same(predict(block, x), run(opened("image", tmp_path / "out"), x), x)
        block.replace("classifier.1", nn.Linear(16, 2))


def test_what_a_format_cannot_hold_is_refused_by_path(tmp_path):
    model, out = stock(tmp_path / "base", "bert", "sequence"), tmp_path / "out"
    block = uf.load(tmp_path / "base", engine="torch")

    def refused(subject, message, folder=out, **options):
        with pytest.raises(uf.CheckpointError, match=message):
            subject.export(folder, **options)
        assert not out.exists()

    refused(block, "holds no LoRA", format="peft")
    refused(block, "format takes", format="onnx")
    refused(block, "was loaded from", tmp_path / "base")
    refused(uf.build(nn.Sequential(base=block, act=nn.ReLU())), "pass task=")
    uf.recipes.lora(block, "*.query").unfreeze("*.0.*.query.base_layer.bias")
    refused(block, r"layer\.0\.attention\.self\.query", format="peft")
    refused(block.replace("bert.pooler.act", nn.ReLU()), "bert.pooler.act")
    refused(uf.wrap(model).replace("classifier", nn.Linear(16, 5)), '"classifier"')


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_a_pooler_that_was_left_out_is_exported_as_the_base_has_it(tmp_path, family):
    base = stock(tmp_path / "base", family, "bare")
    uf.load(tmp_path / "base", engine="torch").export(tmp_path / "out")
    assert opened("bare", tmp_path / "out").pooler.dense.weight.equal(base.pooler.dense.weight)


def test_a_resnet_of_timms_becomes_one_of_transformers(tmp_path):
    block = uf.load("timm/resnet18.a1_in1k", engine="torch", task="image", classes=["a", "b"])
    x = inputs("resnet", size=(40, 40))
    shaken(uf.recipes.lora(block, "layer4", rank=2)).export(tmp_path)
    assert_same(predict(block, x), run(model := opened("image", tmp_path), x), x, 1e-3)
    assert model.config.id2label == {0: "a", 1: "b"}
    assert json.loads((tmp_path / "preprocessor_config.json").read_text())["crop_pct"] == 0.95
    with pytest.raises(uf.CheckpointError, match="no class of transformers"):
        block.export(tmp_path / "adapter", format="peft")


def test_a_new_head_does_not_keep_the_old_ones_problem_type(tmp_path):
    stock(tmp_path / "base", "bert", "sequence", problem_type="multi_label_classification")
    for options, kind in (({}, "multi_label_classification"), ({"classes": 1}, None)):
        uf.load(tmp_path / "base", engine="torch", task="sequence", **options).export(
            tmp_path / "a", overwrite=True
        )
        assert opened("sequence", tmp_path / "a").config.problem_type == kind


def test_an_adapter_from_a_tuned_file_holds_all_that_differs_from_the_base(tmp_path):
    base, x = stock(tmp_path / "base", "bert", "sequence"), inputs("bert")
    block = uf.recipes.lora(uf.load(tmp_path / "base", engine="torch"), "*.query")
    shaken(block.unfreeze("classifier")).save(tmp_path / "tuned")
    uf.load(tmp_path / "tuned", engine="torch").export(tmp_path / "adapter", format="peft")
    tuned = peft().PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert tuned.peft_config["default"].modules_to_save == ["classifier"]
    assert_same(predict(block, x), run(tuned, x), x)


def test_dinov2s_gated_layers_go_out_by_their_names_or_are_refused(tmp_path):
    base, x = stock(tmp_path / "base", "dinov2", "bare", use_swiglu_ffn=True), inputs("dinov2")
    block = shaken(uf.recipes.lora(uf.load(tmp_path / "base", engine="torch"), "*.weights_out"))
    block.export(tmp_path / "out", format="peft")
    assert_same(
        predict(block, x), run(peft().PeftModel.from_pretrained(base, tmp_path / "out"), x), x
    )
    with pytest.raises(uf.CheckpointError, match=r"weights_in.* as two layers"):
        uf.recipes.lora(block, "*.weights_in").export(tmp_path / "more", format="peft")


@pytest.mark.filterwarnings("ignore:::peft")
def test_new_tokens_come_in_with_lora_on_both_tables(tmp_path):
    model, x = stock(tmp_path / "base", "llama", "causal"), inputs("llama", tokens=22)
    model.resize_token_embeddings(22, mean_resizing=False)
    options = {"target_modules": ["embed_tokens", "lm_head"], "init_lora_weights": False}
    tuned = peft().get_peft_model(model, peft().LoraConfig(r=2, **options)).eval()
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    block = uf.recipes.load_adapter(
        uf.load(tmp_path / "base", engine="torch"), tmp_path / "adapter"
    )
    assert_same(predict(block, x), run(tuned, x), x, 1e-4)


def test_an_untied_output_layer_must_grow_with_the_embedding(uf_engine, tmp_path):
    stock(tmp_path / "base", "llama", "causal", tie_word_embeddings=False)
    block, x = uf.load(tmp_path / "base", engine=uf_engine), inputs("llama", tokens=22)
    block["model.embed_tokens.weight"].grow(2)
    with pytest.raises(uf.CheckpointError, match=r'22 tokens, and "lm_head" has 20\. Grow'):
        block.export(tmp_path / "whole")
    block["lm_head.weight"].grow(2, axis="out")
    shaken(block).export(tmp_path / "whole")
    assert_same(predict(block, x), run(opened("causal", tmp_path / "whole"), x), x)


def test_a_published_models_files_are_fetched_by_the_hubs_list(tmp_path):
    need_torch()
    uf.load("sentence-transformers/all-MiniLM-L6-v2", engine="torch").export(tmp_path)
    assert json.loads((tmp_path / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    assert library().AutoTokenizer.from_pretrained(tmp_path)("no")["input_ids"] == [101, 2053, 102]
