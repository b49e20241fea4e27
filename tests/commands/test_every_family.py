"""From `finetune` through `predict` and `export` to transformers' pipeline, on each family."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from support.families import auto, library, stock, tiny_text_model
from support.files import (
    FIXTURES,
    cli,
    keep_heads_as_they_start,
    photo_folder,
    read_csv,
    some_texts,
    tiny_resnet,
    write_csv,
)
from unifreeze._checkpoint._sources import locate
from unifreeze._cli._data._tokenizing import tokenizing_of

TEXTS = ["Good day", " a bad  day", "dull " * 40, "", "Café [MASK] <mask> \u65e5\u672c"]


def finetune(folder, model, data, *more, engine="torch"):
    inputs = "--model", model, "--data", data, "--engine", engine, "--epochs", 2
    result = cli("finetune", *inputs, "--out", folder, "--json", *more)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)[0]


def predicted(run, *inputs):
    answers = json.loads(cli("predict", run, *inputs, "--json").stdout)
    return [answer["probabilities"] for answer in answers]


def on_texts(run):
    return predicted(run, *(word for text in TEXTS for word in ("--text", text)))


def exported(run, folder, *more):
    result = cli("export", run, folder, *more)
    assert result.exit_code == 0, result.stderr
    return str(folder)


def assert_same(ours, answers, tolerance=1e-5):
    assert len(ours) == len(answers) > 0
    for chances, answer in zip(ours, answers, strict=True):
        theirs = {each["label"]: each["score"] for each in answer}
        assert chances == pytest.approx(theirs, abs=tolerance)


def assert_pipeline_agrees(run, folder):
    classify = library().pipeline("text-classification", exported(run, folder), top_k=None)
    assert_same(on_texts(run), classify(TEXTS, truncation=True))


def assert_image_pipeline_agrees(folder, *options):
    run, new = folder / "run", folder / "new.png"
    result = finetune(run, folder / "model", photo_folder(folder / "data", 2), *options)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (31, 47, 3), "uint8")).save(new)
    classify = library().pipeline("image-classification", exported(run, folder / "out"))
    assert_same(predicted(run, new), classify([str(new)]))
    return result


@pytest.fixture
def moods(tmp_path):
    return write_csv(tmp_path / "moods.csv", some_texts())


def test_a_text_model_learns_on_every_engine(uf_engine, tmp_path, moods):
    model = tiny_text_model(tmp_path / "model", hidden_dropout_prob=0.1)
    options = "--epochs", 5, "--batch-size", 4, "--lr", 0.01, "--last", 1, "--max-length", 16
    result = finetune(tmp_path / "run", model, moods, *options, engine=uf_engine)
    assert result["accuracy"] == 1 and result["frozen_unchanged"]
    assert_pipeline_agrees(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "head"),
    [("bert", "token"), ("distilbert", "masked"), ("roberta", "bare"), ("xlm-roberta", "sequence")],
)
def test_the_pipeline_gives_what_predict_gives_for_texts(tmp_path, moods, family, head):
    finetune(tmp_path / "run", tiny_text_model(tmp_path / "model", family, head), moods)
    assert_pipeline_agrees(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "head"), [("vit", "image"), ("vit", "bare"), ("dinov2", "bare"), ("resnet", "bare")]
)
def test_the_pipeline_gives_what_predict_gives_for_images(tmp_path, family, head):
    stock(tmp_path / "model", family, head)
    (tmp_path / "model" / "preprocessor_config.json").write_text('{"size": 12, "crop_size": 12}')
    assert_image_pipeline_agrees(tmp_path, "--image-size", 20)


def test_the_pipeline_gives_what_predict_gives_for_timms_resnet_with_lora(tmp_path):
    tiny_resnet(tmp_path / "model")
    result = assert_image_pipeline_agrees(tmp_path, "--lora", 1, "--last", 1, "--lr", 0.1)
    assert result["trainable"] == 15 + 2 * (4 * 9 + 4) + (4 + 4)


def test_an_export_replaces_weights_only_when_told_and_another_model_never(tmp_path, moods):
    finetune(run := tmp_path / "run", own := tiny_text_model(tmp_path / "own"), moods)
    other = tiny_text_model(tmp_path / "other", "distilbert")
    before = {file: file.read_bytes() for file in tmp_path.glob("o*/*")}
    assert "--overwrite" in cli("export", run, own).stderr
    assert "model_type is distilbert" in cli("export", run, other, "--overwrite").stderr
    assert before == {file: file.read_bytes() for file in tmp_path.glob("o*/*")}
    exported(run, exported(run, tmp_path / "new"), "--overwrite")


def test_a_checkpoint_of_version_1_is_exported(tmp_path):
    run, files = FIXTURES / "finetune-v1", sorted(photo_folder(tmp_path / "data", 1).glob("*/*"))
    classify = library().pipeline("image-classification", exported(run, tmp_path / "out"))
    assert_same(predicted(run, *files), classify(list(map(str, files))), 1e-3)


def test_lora_exports_whole_and_as_an_adapter(tmp_path, moods, monkeypatch):
    model, run = tiny_text_model(tmp_path / "model", "distilbert"), tmp_path / "run"
    result = finetune(run, model, moods, "--lora", 2, "--last", 1, "--lr", 0.03)
    assert result["trainable"] == 4 * 2 * (16 + 16) + (16 + 1) * 2
    assert_pipeline_agrees(run, tmp_path / "whole")
    adapter = exported(run, tmp_path / "adapter", "--format", "peft")
    base = auto("sequence").from_pretrained(model, id2label={0: "glad", 1: "sad"})
    merged = pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter).merge_and_unload()
    classify = library().pipeline("text-classification", merged, tokenizer=adapter, top_k=None)
    assert_same(on_texts(run), classify(TEXTS, truncation=True))
    keep_heads_as_they_start(monkeypatch)
    finetune(tmp_path / "again", run, moods, "--lora", 2, "--lr", 1e-20)
    for before, after in zip(on_texts(run), on_texts(tmp_path / "again"), strict=True):
        assert after == pytest.approx(before, abs=1e-5)
    assert (
        "went on from" in cli("export", tmp_path / "again", tmp_path / "x", "--format=peft").stderr
    )
    assert "holds a checkpoint" in cli("export", run, run / "torch").stderr


def test_going_on_from_an_export_keeps_its_head(tmp_path, moods, monkeypatch):
    finetune(tmp_path / "run", tiny_text_model(tmp_path / "model"), moods)
    keep_heads_as_they_start(monkeypatch)
    more = write_csv(tmp_path / "more.csv", some_texts((5, 5, 5)))
    finetune(tmp_path / "on", exported(tmp_path / "run", tmp_path / "out"), more, "--lr", 1e-20)
    old, new = (load_file(tmp_path / run / "torch" / "model.safetensors") for run in ("run", "on"))
    np.testing.assert_array_equal(new["classifier.weight"][1:], old["classifier.weight"])
    assert_pipeline_agrees(tmp_path / "on", tmp_path / "second")


def test_texts_stay_text_in_the_report_and_the_results(tmp_path):
    rows = [("=1+1 <script>good</script>", label) for label in ("<i>", "@b") for _ in range(5)]
    table = write_csv(tmp_path / "t.csv", rows)
    finetune(tmp_path / "run", tiny_text_model(tmp_path / "model"), table)
    page = (tmp_path / "run" / "torch" / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;good" in page and "<script" not in page and "<i>" not in page
    cli("predict", tmp_path / "run", table, "--csv", tmp_path / "out.csv")
    assert [row["text"] for row in read_csv(tmp_path / "out.csv")] == [f"'{t}" for t, _ in rows]


def test_a_model_that_cannot_be_used_is_refused_before_any_work(tmp_path, moods):
    stock(tmp_path / "mute", "bert", "bare")
    stock(tmp_path / "vit", "vit", "bare")
    bert = tiny_text_model(tmp_path / "bert")
    for words, options in {
        "has no tokenizer.json": (tmp_path / "mute", "--data", moods),
        "does not take texts": (tmp_path / "vit", "--data", moods),
        "does not take images": (bert, "--data", photo_folder(tmp_path / "photos", 2)),
        "--max-length from 3 to 32": (bert, "--data", moods, "--max-length", 33),
        "--augment does not apply": (bert, "--data", moods, "--augment"),
    }.items():
        result = cli("finetune", "--out", tmp_path / "run", "--model", *options)
        assert result.exit_code == 2 and words in result.stderr and not (tmp_path / "run").exists()


def assert_tokens_agree(source):
    files = locate(source)
    ours = tokenizing_of(source, files, files.config())
    theirs = library().AutoTokenizer.from_pretrained(source)
    texts = [*TEXTS, "day " * 600]
    expected = theirs(texts, truncation=True, max_length=ours.length)["input_ids"]
    assert [text["input_ids"].tolist() for text in ours.encode(texts)] == expected
    return ours


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_tokens_are_those_of_transformers_from_older_files_too(tmp_path, family):
    tiny_text_model(tmp_path, family)
    assert assert_tokens_agree(str(tmp_path)).length == {"bert": 32, "roberta": 30}[family]
    library().AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert_tokens_agree(str(tmp_path))


def test_a_real_tokenizer_is_not_cut_by_the_length_that_its_file_holds():
    assert assert_tokens_agree("sentence-transformers/all-MiniLM-L6-v2").length == 512
