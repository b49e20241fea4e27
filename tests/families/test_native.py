"""`uf.load` of transformers' own classes, against `from_pretrained`."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from support.architectures import BART, BY_NAME, EXPERTS, OPT, SWIN, T5, TOWERS, opened_base
from support.families import TEXT, assert_same, inputs, library, run, stock
from support.files import bits, state
from support.methods import need_torch
from unifreeze._checkpoint import _hub

X = inputs("bert")


def published(folder, name, **options):
    return opened_base(BY_NAME[name], folder, **options)


def rewrite(folder, **options):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))


def trainable(block):
    return [value.path for value in block.parameters() if value.trainable]


def output(block, x=X):
    return uf.backend.main_output(block.predict(**x))


def test_a_model_is_the_class_that_its_config_names_and_starts_frozen(tmp_path):
    model = published(tmp_path, "MistralForCausalLM")
    random = need_torch().get_rng_state()
    block = uf.load(tmp_path, engine="torch")
    assert type(block.native) is type(model) and block.was_loaded and not trainable(block)
    assert_same(output(block), run(model, X), X, atol=0)
    assert need_torch().get_rng_state().equal(random)
    assert len(trainable(uf.load(tmp_path, engine="torch", trainable=True))) == 21


def test_a_head_that_only_the_config_has_is_left_out(tmp_path):
    model = published(tmp_path, "MPNetModel")
    rewrite(tmp_path, architectures=["MPNetForMaskedLM"])  # as all-mpnet-base-v2 is published
    block = uf.load(tmp_path, engine="torch")
    assert type(block.native) is type(model) and block.was_loaded


def test_a_new_head_trains_and_is_the_same_at_each_load(tmp_path):
    published(tmp_path, "ElectraForSequenceClassification")
    own = uf.load(tmp_path, engine="torch", task="sequence")
    # As many classes as the file has, so that no shape tells the new head from the old.
    new, again = (uf.load(tmp_path, engine="torch", task="sequence", classes=2) for _ in range(2))
    assert trainable(new) == ["classifier.out_proj.weight", "classifier.out_proj.bias"]
    assert [path for path, x in bits(own).items() if bits(new)[path] != x] == trainable(new)
    assert bits(new) == bits(again)
    with pytest.raises(uf.CheckpointError, match="Pass classes="):
        uf.load(tmp_path, engine="torch", task="token")
    with pytest.raises(uf.CheckpointError, match="classes= needs a task"):
        uf.load(tmp_path, engine="torch", classes=3)
    with pytest.raises(uf.CheckpointError, match="no AutoModelForImageClassification"):
        uf.load(tmp_path, engine="torch", task="image", classes=2)


def test_one_of_our_families_can_be_native_too(tmp_path):
    stock(tmp_path, "bert", "token")
    native = uf.load(tmp_path, engine="torch", native=True)
    assert type(native.native).__name__ == "BertForTokenClassification"
    assert_same(output(native), output(ours := uf.load(tmp_path, engine="torch")), X)
    ours.save(tmp_path / "ours")
    with pytest.raises(uf.CheckpointError, match="native=True cannot open it"):
        uf.load(tmp_path / "ours", engine="torch", native=True)


@pytest.mark.parametrize("uf_engine", ["jax", "mxnet"], indirect=True)
def test_other_engines_name_torch(uf_engine, tmp_path):
    published(tmp_path, "MPNetModel")
    with pytest.raises(uf.CheckpointError, match=r'"mpnet".*engine="torch"'):
        uf.load(tmp_path, engine=uf_engine)


# transformers renames ViT's values as it loads, joins Mixtral's, and ties or unties T5's.
@pytest.mark.parametrize(
    "name", ["ViTForImageClassification", "MixtralForCausalLM", "T5ForConditionalGeneration-untie"]
)
def test_checkpoints_and_deltas_reopen_with_their_adapters(tmp_path, name):
    published(base := tmp_path / "base", name)
    x = inputs("vit" if "ViT" in name else "bert")
    if "T5" in name:
        x["decoder_input_ids"] = x["input_ids"]
    block = uf.load(base, engine="torch", native=True)
    uf.recipes.lora(block, uf.kind("attention") & uf.kind("linear"), rank=2, alpha=3, dropout=0.1)
    for value in block.parameters("*.lora_B.weight"):
        value.assign(np.full(value.shape, 0.1))
    for delta in (False, True):
        block.save(file := tmp_path / f"{delta}.safetensors", delta=delta)
        again = uf.load(file, engine="torch", trainable="saved")
        assert bits(again) == bits(block) and state(again) == state(block)
        np.testing.assert_array_equal(output(again, x), output(block, x))
        assert not trainable(uf.load(file, engine="torch"))
        assert str(tmp_path).encode() not in file.read_bytes()
    assert all(".lora_" in path or "inv_freq" in path for path in load_file(file))
    again.export(tmp_path / "out")
    assert_same(output(block, x), run(type(block.native).from_pretrained(tmp_path / "out"), x), {})


def test_a_replaced_head_and_new_tokens_reopen_and_export(tmp_path):
    published(tmp_path / "base", "MPNetModel")
    block = uf.load(tmp_path / "base", engine="torch", task="sequence", classes=["a", "b"])
    block.replace("classifier.out_proj", uf.nn.Linear(16, 5))
    block["mpnet.embeddings.word_embeddings.weight"].grow(2)
    x = X | {"input_ids": np.where(X["attention_mask"], 21, 1)}
    uf.Trainer(block).step(x, np.arange(3))
    block.save(tmp_path / "delta", delta=True)
    again = uf.load(tmp_path / "delta", engine="torch", trainable="saved")
    assert bits(again) == bits(block) and state(again) == state(block)
    again.export(tmp_path / "out")
    assert_same(output(block, x), run(type(block.native).from_pretrained(tmp_path / "out"), x), x)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_grown_classifier_keeps_its_labels_and_its_own_loss(tmp_path, wrapped):
    names = {"id2label": {0: "a", 1: "b"}, "problem_type": "single_label_classification"}
    model = published(tmp_path / "base", "ElectraForSequenceClassification", **names)
    model.save_pretrained(tmp_path / "base")
    block = uf.wrap(model) if wrapped else uf.load(tmp_path / "base", engine="torch")
    for value in block.parameters("classifier.out_proj"):
        value.grow(1, axis="out")
    trainer, labels = uf.Trainer(block, loss="model"), np.arange(3)
    expected = -uf.ops.log_softmax(output(block))[labels, labels].mean()
    assert trainer.evaluate(X | {"labels": labels})["loss"] == pytest.approx(expected, abs=1e-5)
    if not wrapped:
        block.save(tmp_path / "delta", delta=True)
        block = uf.load(tmp_path / "delta", engine="torch")
    block.export(tmp_path / "out")
    config = library().AutoConfig.from_pretrained(tmp_path / "out")
    assert config.id2label == {0: "a", 1: "b", 2: "LABEL_2"}
    assert config.problem_type == names["problem_type"]


def test_the_size_of_the_vocabulary_follows_the_output_layer(tmp_path):
    size = published(tmp_path / "base", "MixtralForCausalLM").config.vocab_size
    block = uf.load(tmp_path / "base", engine="torch")
    batch = X | {"labels": X["input_ids"]}
    for path, expected in {"model.embed_tokens": size, "lm_head": size + 2}.items():
        block[f"{path}.weight"].grow(2)
        assert block.native.config.vocab_size == expected
        uf.Trainer(block, loss="model").step(batch)
    block.save(tmp_path / "delta", delta=True)
    assert bits(uf.load(tmp_path / "delta", engine="torch")) == bits(block)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    ("family", "head", "body"),
    [
        ("llama", "causal", "model"),
        ("roberta", "sequence", "roberta"),
        ("bert", "sequence", "bert"),
    ],
)
def test_a_pool_takes_the_body_and_refuses_the_logits(tmp_path, family, head, body, native):
    model = stock(tmp_path, family, head)
    block = uf.load(tmp_path, engine="torch", native=native)
    with pytest.raises(uf.DataError, match=rf'would get logits.*net\["{body}"\]'):
        uf.build(uf.nn.Sequential(block, uf.nn.Pool()))
    spec = uf.nn.Sequential(block[body], uf.nn.Pool())
    if family == "bert" and not native:
        with pytest.raises(uf.DataError, match=r"pooler.*native=True"):
            uf.build(spec)
        return
    ids = X["input_ids"][:1]
    hidden = model.base_model(need_torch().tensor(ids)).last_hidden_state.detach().numpy()
    np.testing.assert_allclose(uf.build(spec).predict(ids), hidden.mean(1), atol=1e-5)


def test_a_layer_that_other_code_put_in_is_not_passed_over(tmp_path):
    published(tmp_path, "MPNetModel")
    block = uf.load(tmp_path, engine="torch")
    block.native.pooler.activation = need_torch().nn.ReLU()
    block.save(tmp_path / "own")
    with pytest.raises(uf.CheckpointError, match=r'ReLU at "pooler\.activation"'):
        uf.load(tmp_path / "own", engine="torch")


def test_16_bits_are_kept_on_request_under_a_head_of_32(tmp_path):
    published(tmp_path / "wide", "MPNetModel").bfloat16().save_pretrained(tmp_path / "half")
    options = {"engine": "torch", "task": "sequence", "classes": 3}
    wide = uf.load(tmp_path / "half", **options)
    block = uf.load(tmp_path / "half", dtype="auto", **options)
    types = {(p.trainable, p.dtype.name) for p in block.parameters() if p.role != "buffer"}
    assert types == {(True, "float32"), (False, "bfloat16")}
    assert {p.dtype.name for p in wide.parameters() if p.role != "buffer"} == {"float32"}
    uf.Trainer(block).step(X, np.arange(3))
    block.save(tmp_path / "delta", delta=True)
    again = uf.load(tmp_path / "delta", engine="torch", dtype="auto")
    assert bits(again) == bits(block)
    np.testing.assert_array_equal(output(again), output(block))


def test_weights_that_do_not_fit_their_config_are_named(tmp_path):
    published(tmp_path, "MPNetModel")
    arrays = {name: x.copy() for name, x in load_file(tmp_path / "model.safetensors").items()}
    del arrays["encoder.layer.0.output.dense.bias"]
    save_file(arrays, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"lacks encoder\.layer\.0\.output\.dense\.bias"):
        assert len(trainable(uf.load(tmp_path, engine="torch"))) == 1
    rewrite(tmp_path, num_hidden_layers=1)
    with pytest.warns(UserWarning) as caught:
        uf.load(tmp_path, engine="torch")
    assert "hold encoder.layer.1." in str(caught[-1].message)
    for words, size in {"Wrong shape": 28, "weights hold": 10**9}.items():
        rewrite(tmp_path, intermediate_size=size)
        with pytest.raises(uf.CheckpointError, match=words):
            uf.load(tmp_path, engine="torch")


def test_no_code_of_a_model_is_run(tmp_path):
    published(tmp_path, "MPNetModel")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    rewrite(tmp_path, auto_map=code, attn_implementation="flash_attention_2")
    assert type(uf.load(tmp_path, engine="torch").native).__name__ == "MPNetModel"
    for change in ({"architectures": ["OwnModel"]}, {"model_type": "own"}):
        rewrite(tmp_path, **change)
        with pytest.raises(uf.CheckpointError, match="runs no"):
            uf.load(tmp_path, engine="torch")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert", "num_hidden_layers": 10**7}, "num_hidden_layers=10000000"),
        ({"model_type": "clip", "text_config": {"num_hidden_layers": 10**7}}, "limit is 2,000"),
        ({"model_type": "swin", "depths": [2, 10**7]}, "depths=10000000"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "own"}, 'no model of the type "own"'),
        ({"architecture": "vit_base_patch16_224"}, "plain ResNets"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_downloaded(
    monkeypatch, tmp_path, config, words
):
    library()
    asked = []

    def download(repo, name, revision):
        asked.append(name)
        return tmp_path / name if name == "config.json" else None

    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(_hub, "_download", download)
    with pytest.raises(uf.CheckpointError, match=words):
        uf.load("someone/large", engine="torch")
    assert asked and all(name.endswith("config.json") for name in asked)
    save_file({"weight": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(uf.CheckpointError, match=words):
        uf.load(tmp_path, engine="torch")


def tiny(name, options):
    cls = getattr(library(), name)
    need_torch().manual_seed(0)
    return cls(cls.config_class(**options)).eval()


@pytest.mark.parametrize(("family", "options"), [("Bart", BART), ("T5", T5)], ids=["bart", "t5"])
def test_an_encoder_decoder_gets_its_own_loss_or_is_refused(family, options):
    model = tiny(f"{family}ForConditionalGeneration", options)
    block = uf.wrap(model)
    source, target = need_torch().tensor([[[5, 6, 2], [7, 8, 2]], [[9, 4, 2], [3, 3, 2]]])
    expected = pytest.approx(model(source, labels=target).loss.item())
    texts = uf.data.Sequences(input_ids=source, labels=target)
    shorter = uf.data.Sequences(input_ids=source, labels=target[:, :2])
    for loss in ("cross_entropy", "causal_lm"):
        trainer = uf.Trainer(block, loss=loss)
        for call in (trainer.fit, trainer.evaluate):
            for data in (texts, shorter, (source, target)):
                with pytest.raises(uf.DataError, match='loss="model"'):
                    call(data)
    assert uf.Trainer(block, loss="model").evaluate(texts)["loss"] == expected
    shifted = model.prepare_decoder_input_ids_from_labels(target)
    fed = uf.data.Sequences(input_ids=source, decoder_input_ids=shifted, labels=target)
    assert uf.Trainer(block).evaluate(fed)["loss"] == expected


def test_a_causal_classifier_without_padding_is_told_how_to_get_it():
    options = EXPERTS | {"num_local_experts": 3, "pad_token_id": None}
    model = tiny("MixtralForSequenceClassification", options)
    block, ids = uf.wrap(model), [[5, 6, 7], [8]]
    alone = np.concatenate([output(block, {"input_ids": np.array([each])}) for each in ids])
    texts = uf.data.Sequences(input_ids=ids, labels=[0, 1])
    for call in (block.predict, uf.Trainer(block).fit, uf.Trainer(block).evaluate):
        with pytest.raises(uf.DataError, match=r"Set block\.native\.config\.pad_token_id"):
            call(texts)
    block.native.config.pad_token_id = 1
    np.testing.assert_allclose(block.predict(texts)["logits"], alone, atol=1e-6)


def outline(name, options):
    cls = getattr(library(), name)
    with need_torch().device("meta"):
        return cls(cls.config_class(**options))


def assert_picks(model, count, starts):
    block = uf.wrap(model)
    picked = {value.path for value in block.parameters(uf.last_blocks(count))}
    assert picked == {value.path for value in block.parameters() if value.path.startswith(starts)}


@pytest.mark.parametrize(
    ("name", "options", "count", "starts"),
    [
        (
            *("SwinModel", SWIN | {"depths": [2, 2]}, 3),
            ("encoder.layers.0.blocks.1", "encoder.layers.0.down", "encoder.layers.1", "layernorm"),
        ),
        ("AlbertModel", TEXT, 1, ("encoder.albert_layer_groups", "pooler")),
        (
            *("CLIPModel", TOWERS, 1),
            (
                *("text_model.encoder.layers.1", "text_model.final", "text_projection"),
                *("vision_model.encoder.layers.1", "vision_model.post", "visual_projection"),
            ),
        ),
        (
            *("BartModel", BART | {"encoder_layers": 3, "decoder_layers": 2}, 1),
            ("decoder.layers.1",),
        ),
        (
            *("MBartModel", BART | {"decoder_layers": 2}, 1),
            ("decoder.layers.1", "decoder.layer_norm"),
        ),
        ("MPNetModel", TEXT, 1, ("encoder.layer.1", "pooler")),
        (
            "DebertaV2Model",
            TEXT
            | {"relative_attention": True, "norm_rel_ebd": "layer_norm", "conv_kernel_size": 3},
            *(1, ("encoder.layer.1",)),
        ),
        (
            *("OPTModel", OPT | {"num_hidden_layers": 2, "word_embed_proj_dim": 8}, 1),
            ("decoder.layers.1", "decoder.final_layer_norm", "decoder.project_out"),
        ),
        ("T5Model", T5 | {"num_layers": 2}, 1, ("decoder.block.1", "decoder.final")),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_last_blocks_finds_the_blocks(name, options, count, starts):
    assert_picks(outline(name, options), count, starts)


@pytest.mark.parametrize("name", ["BertModel", "AlbertModel"])
def test_last_blocks_looks_inside_a_sentence_transformer(name):
    """It is a Sequential of a layer around the model, whose embeddings may be most of it."""
    nn = need_torch().nn
    around = nn.ModuleDict({"auto_model": outline(name, TEXT | {"vocab_size": 5000})})
    last = "0.auto_model.encoder." + ("layer.1" if name == "BertModel" else "albert_layer_groups")
    model = nn.Sequential(around, nn.Identity(), nn.Linear(16, 4))
    assert_picks(model, 1, (last, "0.auto_model.pooler", "2."))
