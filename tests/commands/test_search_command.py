"""`unifreeze search`, on tiny models."""

import json
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.families import tiny_text_model
from support.files import cli, photo_folder, read_csv, some_engine, tiny_resnet, write_csv
from unifreeze._cli import _searching
from unifreeze._cli._heads import Probe
from unifreeze._cli._tasks import Classes
from unifreeze._search._timing import StepTimes

ENGINE = some_engine()


@pytest.fixture
def photos(tmp_path):
    return "--model", tiny_resnet(tmp_path / "model"), "--data", photo_folder(tmp_path / "data")


def search(*options):
    result = cli("search", "--engine", ENGINE, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr.splitlines()


def assert_finetune_repeats(found, printed, out):
    """The command that a search has printed trains as its best trial did."""
    best = found["best"]
    [row] = json.loads(cli(*shlex.split(printed[-1])[1:], "--json").stdout)
    assert row[found["monitor"].removeprefix("val_")] == pytest.approx(best["score"], abs=1e-4)
    assert row["trainable"] == best["trainable"]
    log = read_csv(out / ENGINE / "metrics.csv") if best["epoch"] else []  # a probe has none
    logged = [x for x in log if x["val_loss"]]
    losses = [[float(x["epoch_loss"]), float(x["val_loss"])] for x in logged]
    expected = [[x["loss"], x["val_loss"]] for x in best["history"][: best["epoch"]]]
    np.testing.assert_allclose(losses, expected, rtol=1e-3, atol=1e-6)


def test_the_best_trial_is_the_run_that_it_suggests(photos, tmp_path):
    out = tmp_path / "a b"
    tried = "--last", 1, "--lr", 0.003, "--lr", 1e30, "--epochs", 2, "--seed", 3, "--batch-size", 4
    found, printed = search(*photos, *tried, "--out", out)
    assert [(t["lr"], t["diverged"]) for t in found["trials"]] == [(0.003, False), (1e30, True)]
    assert "<svg" in (out / "search.html").read_text(encoding="utf-8")
    assert "would overwrite" in cli("search", *photos, "--out", out).stderr
    assert_finetune_repeats(found, printed, out)
    changed = cli("diff", tmp_path / "model", out).stdout
    assert "layer4.0.bn1.weight" in changed and "running" not in changed


@pytest.mark.parametrize(
    ("task", "more"), [("regression", ("--last", 1)), ("multi-label", ("--last", 0, "--lora", 2))]
)
def test_so_it_is_for_pairs_of_texts_in_the_other_tasks(task, more, tmp_path):
    rows = []
    for at in range(20):
        words = [word for bit, word in enumerate(("good", "bad", "dull")) if at >> bit & 1]
        label = 5000 + 300 * len(words) if task == "regression" else ";".join(words)
        rows.append(("a " * (at % 3) + "day", " ".join(["a", *words]), label))
    data = write_csv(tmp_path / "pairs.csv", rows, ("text", "text_pair", "label"))
    inputs = "--model", tiny_text_model(tmp_path / "model"), "--data", data, "--task", task
    found, printed = search(*inputs, *more, "--epochs", 2, "--batch-size", 8, "--out", tmp_path)
    assert sum(bool(trial["history"]) for trial in found["trials"]) == 2
    assert_finetune_repeats(found, printed, tmp_path)


def test_models_are_ranked_by_one_probe_each_and_a_blind_one_gets_no_trials(
    photos, tmp_path, monkeypatch
):
    weights = tiny_resnet(tmp_path / "blind") / "model.safetensors"
    save_file(load_file(weights) | {"conv1.weight": np.zeros((4, 3, 7, 7), "float32")}, weights)
    probed, probe = [], _searching.probe
    monkeypatch.setattr(_searching, "probe", lambda *a: probed.append(1) or probe(*a))
    found, printed = search("--model", weights.parent, *photos, "--epochs", 1, "--out", tmp_path)
    assert len(probed) == 2
    first, second, *_ = found["notes"]
    assert str(tmp_path / "model") in first and "1.0000" in first
    assert str(weights.parent) in second and "no trials" in second
    assert [(t["model"], t["name"], t["lr"]) for t in found["trials"]] == [
        (str(tmp_path / "model"), name, lr)
        for name, rates in (
            ("new values", [None]),
            ("last block", _searching._PRETRAINED_RATES),
            ("last 2 blocks", _searching._PRETRAINED_RATES),
        )
        for lr in rates
    ]
    assert found["best"]["name"] == "new values" and "--lr" not in printed[-1]
    assert_finetune_repeats(found, printed, tmp_path)


def test_a_trial_that_wrecks_the_model_is_stopped(photos):
    found, printed = search(*photos, "--last", 2, "--lr", 1e-6, "--lr", 3, "--epochs", 2)
    assert [(t["stopped"], len(t["history"])) for t in found["trials"]] == [(False, 2), (True, 1)]
    assert any("stopped after epoch 1" in line for line in printed)


def test_the_probe_is_best_if_every_trial_is_worse(photos, tmp_path):
    found, printed = search(*photos, "--last", 2, "--lr", 3, "--epochs", 1, "--out", tmp_path)
    wrecked, probed = found["trials"]
    assert found["best"] == probed and probed["score"] > wrecked["score"]
    assert "--epochs 0" in printed[-1]
    assert_finetune_repeats(found, printed, tmp_path)


def test_a_trial_loses_only_by_more_than_the_margin_and_to_the_same_epoch():
    rival = SimpleNamespace(history=[{"score": score} for score in (0.9, 0.6, 0.9)])

    def loses(epoch, score):
        return _searching.is_losing("score", 0.5, 0.1, {"epoch": epoch, "score": score}, [rival])

    assert not loses(1, 0.85) and not loses(2, 0.55) and not loses(4, 0.45)
    assert loses(2, 0.45) and loses(3, 0.75) and loses(4, 0.35)


def test_the_standard_error_of_an_accuracy_is_the_binomial_one():
    y = np.arange(400) % 2
    said = np.where(np.arange(400) < 80, 1 - y, y)
    job = SimpleNamespace(task=Classes(("a", "b")), held_out=(None, y))
    expected = (0.8 * 0.2 / 400) ** 0.5
    assert Probe(job, None, 0.0, np.eye(2)[said]).margin == pytest.approx(2 * expected, rel=0.2)


@pytest.mark.parametrize(
    ("more", "minutes"), [((), 40 + 40 + 27), (("--augment",), 40 + 8 + 27 + 64)]
)
def test_the_estimate_comes_before_any_probe(photos, monkeypatch, more, minutes):
    """There are 4 batches to train on and 1 held out."""

    def probe(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_searching, "time_steps", lambda *_: StepTimes(60, 480, 180))
    monkeypatch.setattr(_searching, "probe", probe)
    result = cli("search", *photos, "--last", 0, "--epochs", 2, "--batch-size", 3, *more)
    assert re.search(r"will take about (.*?) for", result.stderr)[1] == f"{minutes / 60:.1f} h"
