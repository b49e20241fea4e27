"""Architectures that are not ours, from a folder through the commands to transformers' pipeline."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import unifreeze as uf
from support.architectures import BART, CONVNEXT, DECODER, IDS, OPT, SWIN, T5, TOWERS, VIT
from support.families import TEXT, library, tiny_text_model
from support.files import cli, photo_folder, read_csv, some_texts, write_csv
from support.methods import need_torch
from unifreeze._checkpoint import _hub
from unifreeze._cli._pretrained import Pretrained
from unifreeze._training._train_state import TrainState

TEXTS = ["Good day", " a bad  day", "dull " * 40, "Caf\u00e9 [MASK] \u65e5\u672c"]
WORDS = ["good", "bad", "dull", "a", "day", "cafe", "caf\u00e9"]
NARROW = TEXT | IDS | {"embedding_size": 8}
DEBERTA_V3 = TEXT | IDS | {"relative_attention": True, "position_buckets": 8, "type_vocab_size": 0}
DEBERTA_V3 |= {"pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm", "share_att_key": True}
DEBERTA_V3 |= {"position_biased_input": False}
SIDES = {"size": {"height": 12, "width": 12}}
CROPS = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
# By the class that is saved: its options, and its tokenizer's class.
TEXT_MODELS = {
    "DebertaV2ForMaskedLM": (DEBERTA_V3, "DebertaV2"),
    "MPNetModel": (TEXT, "MPNet"),
    "ElectraForPreTraining": (NARROW, "Bert"),
    "AlbertModel": (NARROW, "Albert"),
    "ModernBertForMaskedLM": (TEXT | IDS | {"cls_token_id": 0, "sep_token_id": 2}, "DistilBert"),
    "ConvBertModel": (NARROW, "Bert"),  # its convolutions read padding
    "RoFormerModel": (NARROW, "Bert"),
    "ErnieForTokenClassification": (TEXT | IDS, "Bert"),
    "BartForConditionalGeneration": (BART | {"max_position_embeddings": 32}, "DistilBert"),
    "T5ForConditionalGeneration": (T5 | {"vocab_size": 384}, "ByT5"),  # a tokenizer in Python
    "Gemma2ForCausalLM": (DECODER, "DistilBert"),
    "OPTForCausalLM": (OPT, "DistilBert"),
    "GPTNeoXForCausalLM": (TEXT | {"rotary_pct": 0.5}, "DistilBert"),  # it names no padding
}
# Likewise, with its image processor's class and options.
IMAGE_MODELS = {
    "CLIPModel": (TOWERS, "CLIP", {"size": 12, "crop_size": 12}),
    "SiglipModel": (TOWERS, "Siglip", SIDES),
    "SwinForImageClassification": (SWIN, "ViT", SIDES),
    "ConvNextModel": (CONVNEXT, "ConvNext", {"size": 16}),
    "BeitModel": (VIT, "Beit", SIDES | {"do_center_crop": False}),
    "DeiTModel": (VIT, "DeiT", {"size": 14, "crop_size": 12}),
    # This processor turns the channels round.
    "RegNetModel": (STAGES | {"embedding_size": 8, "groups_width": 4}, "MobileViT", CROPS),
}


def tokenizer(kind):
    cls = getattr(library(), f"{kind}Tokenizer")
    if kind == "ByT5":
        return cls(model_max_length=32)
    names = ["<s>", "<pad>", "</s>"] if kind == "MPNet" else ["[CLS]", "[PAD]", "[SEP]"]
    names += ["[UNK]", "[MASK]"]
    if kind in ("DebertaV2", "Albert"):
        pieces = [(name, 0.0) for name in names] + [(f"\u2581{word}", -1.0) for word in WORDS]
        return cls(vocab=pieces, pad_token="[PAD]", unk_token="[UNK]")
    return cls(vocab={word: at for at, word in enumerate(names + WORDS)}, mask_token="[MASK]")


def saved(folder, name):
    """A random model with its tokenizer or processor, as its makers would publish it."""
    torch, cls = need_torch(), getattr(library(), name)
    options, kind, *settings = (TEXT_MODELS | IMAGE_MODELS)[name]
    torch.manual_seed(0)
    model = cls(cls.config_class(**options))
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.add_(0.2 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    if settings:
        config = {"image_processor_type": f"{kind}ImageProcessor", **settings[0]}
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
    else:
        tokenizer(kind).save_pretrained(folder)
    return folder


def done(*arguments):
    result = cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def tuned(folder, model, data, *options):
    """Runs `finetune` and `export`, and gives the folders that they wrote."""
    run, out = folder / "run", folder / "out"
    options = "--model", model, "--data", data, "--out", run, "--epochs", 1, *options
    assert json.loads(done("finetune", *options, "--json"))[0]["frozen_unchanged"]
    done("export", run, out)
    return run, str(out)


def predicted(run, inputs=tuple(word for text in TEXTS for word in ("--text", text))):
    return [each["probabilities"] for each in json.loads(done("predict", run, *inputs, "--json"))]


def assert_same(ours, answers):
    assert len(ours) == len(answers) and len({str(each) for each in ours}) > 1
    for chances, answer in zip(ours, answers, strict=True):
        theirs = {each["label"]: each["score"] for each in answer}
        assert chances == pytest.approx(theirs, abs=1e-4)


def assert_texts_agree(run, model, **options):
    classify = library().pipeline("text-classification", model, top_k=None, **options)
    assert_same(predicted(run), classify(TEXTS, truncation=True))


@pytest.fixture
def moods(tmp_path):
    return write_csv(tmp_path / "moods.csv", some_texts((5, 5, 5)))


def test_a_stopped_run_on_texts_goes_on_bit_for_bit(tmp_path, monkeypatch):
    rows = [("good bad " * (n % 7) + "a day " * (n % 3) + "dull", "ab"[n % 2]) for n in range(21)]
    data, model = write_csv(tmp_path / "t.csv", rows), saved(tmp_path / "model", "MPNetModel")
    command = "finetune", "--model", model, "--data", data, "--last", 1, "--lr", 0.01
    command += "--batch-size", 4, "--epochs", 2, "--out"
    whole, run, step = tmp_path / "whole", tmp_path / "run", TrainState.step

    def interrupted(state, *rest):
        if state.position.step == 6:
            raise KeyboardInterrupt
        return step(state, *rest)

    done(*command, whole)
    with monkeypatch.context() as patch:
        patch.setattr(TrainState, "step", interrupted)
        assert cli(*command, run).exit_code == 130
    assert "resuming after 6 steps" in cli(*command, run, "--resume").stderr
    assert done("diff", whole, run).startswith("0 values")


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_the_pipeline_gives_what_predict_gives_for_texts(tmp_path, moods, name):
    model = saved(tmp_path / "model", name)
    run, out = tuned(tmp_path, model, moods, "--last", 1)
    assert_texts_agree(run, out)
    own, exported = (library().AutoTokenizer.from_pretrained(each) for each in (model, out))
    assert type(own) is type(exported) and own(TEXTS[:2]) == exported(TEXTS[:2])
    written = [*run.rglob("*.safetensors"), *(tmp_path / "out").iterdir()]
    assert not [file for file in written if str(tmp_path).encode() in file.read_bytes()]


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_the_pipeline_gives_what_predict_gives_for_images(tmp_path, name):
    model, photos = saved(tmp_path / "model", name), photo_folder(tmp_path / "photos", 2)
    adapted = ["--lora", 2] if name == "ConvNextModel" else []  # which has no attention
    run, out = tuned(tmp_path, model, photos, "--last", 1, *adapted)
    new = [str(tmp_path / "new.png"), str(photos / "red" / "0.png")]
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (41, 57, 3), "uint8")).save(new[0])
    # With the published processor, so that the run is known to have followed that.
    classify = library().pipeline("image-classification", out)
    own = type(classify)(classify.model, image_processor=processor_in(model))
    for each in (classify, own):
        assert_same(predicted(run, new), each(new))


def processor_in(folder):
    name = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    cls = getattr(library(), f"{name}Pil", None) or getattr(library(), name)
    return cls.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "pooler"),
    [("AlbertModel", "albert.pooler"), ("DebertaV2ForMaskedLM", "pooler.dense")],
)
def test_the_head_is_probed_on_the_first_token_and_not_on_a_pooler(tmp_path, moods, name, pooler):
    model, run = saved(tmp_path / "model", name), tmp_path / "run"
    done("finetune", "--model", model, "--data", moods, "--out", run, "--epochs", 1, "--lr", 1e-6)
    weight = load_file(run / "torch" / "model.safetensors")[f"{pooler}.weight"]
    np.testing.assert_array_equal(weight / weight[0, 0], np.eye(16))
    # So small a rate teaches nothing, so the probe has fitted these.
    answers = [each["class"] for each in json.loads(done("predict", run, moods, "--json"))]
    assert np.mean([answers[at] == row["label"] for at, row in enumerate(read_csv(moods))]) > 0.7


def test_lora_is_shown_exported_as_an_adapter_and_gone_on_from(tmp_path, moods):
    model = saved(tmp_path / "model", "MPNetModel")
    run, out = tuned(tmp_path, model, moods, "--lora", 2, "--lr", 0.03)
    assert_texts_agree(run, out)
    assert "lora_A" in done("show", run, "--depth", 9)
    done("export", run, adapter := tmp_path / "adapter", "--format", "peft")
    labels = library().AutoConfig.from_pretrained(out).id2label
    base = library().AutoModelForSequenceClassification.from_pretrained(model, id2label=labels)
    merged = pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter).merge_and_unload()
    assert_texts_agree(run, merged, tokenizer=str(adapter))
    fewer = write_csv(tmp_path / "fewer.csv", some_texts((5, 5)))
    assert_texts_agree(*tuned(tmp_path / "again", run, fewer))


def test_a_policy_is_searched_for_and_shown(tmp_path, moods):
    model, out = saved(tmp_path / "model", "ElectraForPreTraining"), tmp_path / "out"
    options = "--last", 1, "--lr", 0.01, "--epochs", 1, "--out", out
    done("search", "--model", model, "--data", moods, *options)
    uf.Policy().unfreeze(uf.last_blocks(1)).save(policy := tmp_path / "last.toml")
    net = uf.load(model, engine="torch").apply_policy(uf.Policy.load(policy))
    counts = net.summary().to_dict()
    said = f"{counts['trainable']:,} of {counts['trainable'] + counts['frozen']:,} parameters"
    assert said in done("show", model, "--policy", policy)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_our_causal_families_are_trained_too(tmp_path, moods, family):
    model = tiny_text_model(tmp_path / "model", family, "causal", pad_token_id=None)
    assert_texts_agree(*tuned(tmp_path, model, moods))


@pytest.mark.parametrize(
    ("name", "task"), [("OPTForCausalLM", "regression"), ("ElectraForPreTraining", "multi-label")]
)
def test_pairs_with_numbers_or_sets_of_labels_are_exported_too(tmp_path, name, task):
    """A causal model's head has no bias to hold the mean of the numbers."""
    labels = [100, 101, 102] if task == "regression" else ["a", "a;b", "b"]
    rows = [(text, WORDS[at % 5], labels[at % 3]) for at, (text, _) in enumerate(some_texts())]
    data = write_csv(tmp_path / "pairs.csv", rows, ("text", "text_pair", "label"))
    run, out = tuned(tmp_path, saved(tmp_path / "model", name), data, "--task", task)
    ours = json.loads(done("predict", run, data, "--json"))
    classify = library().pipeline("text-classification", out, top_k=None)
    theirs = classify([{"text": text, "text_pair": pair} for text, pair, _ in rows])
    if task == "multi-label":
        assert_same([each["probabilities"] for each in ours], theirs)
        return
    numbers = [each["prediction"] for each in ours]
    assert numbers == pytest.approx([each[0]["score"] for each in theirs], abs=1e-3)
    assert np.mean(numbers) == pytest.approx(101, abs=10)


def test_what_a_native_model_cannot_do_is_refused_by_name(tmp_path):
    photos = photo_folder(tmp_path / "photos", 2)
    for words, (name, *options) in {
        "does not take images of the shape": ("CLIPModel", "--image-size", 20),
        "Leave --image-size out": ("SiglipModel", "--image-size", 20),
    }.items():
        model = saved(tmp_path / name, name)
        result = cli("finetune", "--model", model, "--data", photos, *options)
        assert result.exit_code == 2 and words in result.stderr


@pytest.mark.parametrize("uf_engine", ["jax"], indirect=True)
@pytest.mark.parametrize("command", ["finetune", "search"])
def test_another_engine_is_refused_before_the_download(
    uf_engine, monkeypatch, tmp_path, moods, command
):
    library()
    asked = []

    def download(repo, name, revision):
        asked.append(name)
        return tmp_path / name if name == "config.json" else None

    (tmp_path / "config.json").write_text('{"model_type": "mpnet"}')
    monkeypatch.setattr(_hub, "_download", download)
    result = cli(command, "--model", "someone/large", "--data", moods, "--engine", uf_engine)
    assert result.exit_code == 2 and "--engine torch" in result.stderr
    assert asked and all(name.endswith("config.json") for name in asked)


def with_settings(folder, **settings):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return str(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"strip_accents": False}),
        ("bert", {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}),
        ("bert", {"split_special_tokens": True}),
        ("bert", {"tokenizer_class": "ByT5Tokenizer"}),
        ("roberta", {"add_prefix_space": True}),
    ],
    ids=str,
)
def test_tokens_are_transformers_whatever_the_config_says(tmp_path, family, settings):
    tiny_text_model(tmp_path, family)
    texts = [*TEXTS, "d\u00e1y go\u00f6d", "a\u65e5a"]
    before = library().AutoTokenizer.from_pretrained(tmp_path)
    theirs = library().AutoTokenizer.from_pretrained(with_settings(tmp_path, **settings))
    steps = Pretrained.open(str(tmp_path)).steps()
    expected = theirs(texts, truncation=True, max_length=steps.length)["input_ids"]
    assert expected != before(texts, truncation=True, max_length=steps.length)["input_ids"]
    assert [text["input_ids"].tolist() for text in steps.encode(texts)] == expected


def test_a_tokenizer_that_needs_its_own_code_or_has_no_files_is_refused(tmp_path):
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    with pytest.raises(uf.CheckpointError, match="code of its own"):
        Pretrained.open(with_settings(tiny_text_model(tmp_path / "own"), **own)).steps()
    for file in saved(mute := tmp_path / "mute", "MPNetModel").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(uf.CheckpointError, match=r"has no tokenizer\.json"):
        Pretrained.open(str(mute)).steps()
