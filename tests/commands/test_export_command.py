"""What `unifreeze export` keeps, and what it leaves behind."""

import ast
import json
from pathlib import Path

import pytest

from support.families import library, tiny_text_model
from support.files import cli, some_texts, write_csv


def succeeds(*words):
    result = cli(*words)
    assert result.exit_code == 0, result.stderr


def finetune(out, *more):
    inputs = "--model", "./local", "--data", "moods.csv", "--engine", "torch", "--epochs", 1
    succeeds("finetune", *inputs, "--out", out, *more)


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_text_model(tmp_path / "local")
    write_csv(tmp_path / "moods.csv", some_texts())


def test_an_adapter_names_its_base_as_typed_and_keeps_the_class_names(tmp_path):
    finetune("run", "--lora", 2)
    advice = cli("export", "run", "adapter", "--format", "peft").stderr
    succeeds("export", "run", "whole")
    files = [*Path("adapter").iterdir(), *Path("whole").iterdir()]
    assert not [file for file in files if bytes(tmp_path) in file.read_bytes()]
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert Path(config["base_model_name_or_path"]) == Path("local")
    assert config["auto_mapping"]["id2label"] == {"0": "glad", "1": "sad"}
    names = ast.literal_eval(advice.partition("id2label=")[2].strip())
    base = library().AutoModelForSequenceClassification.from_pretrained("local", id2label=names)
    tuned = pytest.importorskip("peft").PeftModel.from_pretrained(base, "adapter")
    classify = library().pipeline(
        "text-classification", tuned.merge_and_unload(), tokenizer="adapter"
    )
    [theirs] = classify("a good day")
    [ours] = json.loads(cli("predict", "run", "--text", "a good day", "--json").stdout)
    assert theirs["score"] == pytest.approx(ours["probabilities"][theirs["label"]], abs=1e-4)


def test_the_runs_tokenizer_replaces_an_earlier_runs_but_not_the_users():
    finetune("long", "--max-length", 16), finetune("short", "--max-length", 8)
    opened = library().AutoTokenizer.from_pretrained
    succeeds("export", "long", "out")
    succeeds("export", "short", "out", "--overwrite")
    assert opened("out").model_max_length == 8
    Path("out/.unifreeze-export.json").unlink()  # as release 0.2 left its exports
    succeeds("export", "long", "out", "--overwrite")
    assert opened("out").model_max_length == 16
    opened("local", eos_token="day").save_pretrained("own")
    succeeds("export", "long", "own")
    assert opened("own").eos_token == "day"
