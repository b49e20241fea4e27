"""The commands on images, with a tiny ResNet."""

import json
import re
import shutil
import signal
import tempfile

import numpy as np
import pytest
from click.testing import CliRunner
from filelock import FileLock
from PIL import Image
from safetensors.numpy import load_file
from sklearn import metrics

import unifreeze as uf
from support.files import (
    FIXTURES,
    cli,
    keep_heads_as_they_start,
    output_of,
    photo,
    photo_folder,
    read_csv,
    some_engine,
    tiny_resnet,
    write_csv,
)
from support.pages import tables_in
from unifreeze._cli import _finetune, _tuning, main
from unifreeze._training._train_state import TrainState as Steering

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 70, 3), dtype="uint8"))


@pytest.fixture
def finetune(tmp_path):
    inputs = "--model", tiny_resnet(tmp_path / "model"), "--data", photo_folder(tmp_path / "data")
    return lambda *more: cli("finetune", *inputs, "--engine", some_engine(), "--epochs", 2, *more)


def test_every_engine_learns_saves_and_predicts(finetune, tmp_path):
    result = finetune("--engine", "all", "--epochs", 20, "--lr", 0.1, "--out", tmp_path, "--json")
    base = load_file(tmp_path / "model" / "model.safetensors")
    frozen = sum(a.size for n, a in base.items() if "running" not in n and "fc." not in n)
    rows = json.loads(result.stdout)
    assert [row.pop("engine") for row in rows] == uf.engines()
    photo("green", seed=77).save(tmp_path / "[red]new.jpg")
    for row, engine in zip(rows, uf.engines(), strict=True):
        assert row.pop("seconds") > 0 and row.pop("balanced_accuracy") == 1
        assert row == {"accuracy": 1, "trainable": 15, "frozen": frozen, "frozen_unchanged": True}
        saved = load_file(tmp_path / engine / "model.safetensors")
        assert {n for n in base if saved[n].tobytes() != base[n].tobytes()} == {
            "fc.weight",
            "fc.bias",
        }
        line = cli("predict", tmp_path / engine, tmp_path / "[red]new.jpg").stdout.splitlines()[-1]
        assert line.split()[:2] == [str(tmp_path / "[red]new.jpg"), "green"]


def test_an_engine_that_does_not_work_is_left_out_with_the_reason(finetune, monkeypatch):
    probe, working = _finetune.probe, some_engine()
    monkeypatch.setattr(_finetune, "probe", lambda n: probe(n) if n == working else "No wheel.")
    result = finetune("--engine", "all")
    assert result.exit_code == 0 and "is left out. No wheel." in result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[2:]] == [working]


def test_a_frozen_bit_that_changes_fails_the_run(finetune, monkeypatch):
    keep = _tuning._Run._keep
    monkeypatch.setattr(
        _tuning._Run, "_keep", lambda run: (keep(run), run.net["bn1.bias"].assign(np.ones(4)))
    )
    result = finetune()
    assert result.exit_code == 2 and "CHANGED" in result.stdout and "bn1.bias" in result.stderr


def test_views_are_cached_and_a_resumed_run_keeps_their_number(finetune, tmp_path, monkeypatch):
    trainers, fit = [], uf.Trainer.fit
    monkeypatch.setattr(uf.Trainer, "fit", lambda t, *a, **k: trainers.append(t) or fit(t, *a, **k))
    options = "--augment", "--out", tmp_path / "run"
    assert finetune(*options, "--views", 2, "--epochs", 4).exit_code == 0
    hits, misses = re.search(r"(\d+) examples hit and (\d+) missed", trainers[0].plan).groups()
    assert hits == misses != "0"
    assert "another --views" in finetune(*options, "--resume", "--views", 3).stderr
    assert "Pass that too" in finetune("--views", 2).stderr


def test_ctrl_c_and_resume_give_the_run_that_never_stopped(finetune, tmp_path, monkeypatch):
    options, step = ("--epochs", 3, "--unfreeze", "layer4", "--augment", "--out"), Steering.step
    finetune(*options, tmp_path / "whole")

    def interrupted(steering, *arguments):
        if steering.position.step == 1:
            signal.raise_signal(signal.SIGINT)
        return step(steering, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Steering, "step", interrupted)
        assert finetune(*options, tmp_path / "run").exit_code == 130
    assert "earlier run" in finetune(*options, tmp_path / "run").stderr
    assert "another --lr" in finetune(*options, tmp_path / "run", "--resume", "--lr", 1).stderr
    assert "another --seed" in finetune(*options, tmp_path / "run", "--resume", "--seed", 1).stderr
    other = "--resume", "--model", tiny_resnet(tmp_path / "other", seed=1)
    assert "another --model" in finetune(*options, tmp_path / "run", *other).stderr
    for steps in (2, 3):
        assert f"after {steps} steps" in finetune(*options, tmp_path / "run", "--resume").stderr
        assert cli("diff", tmp_path / "whole", tmp_path / "run").stdout.startswith("0 values")


def test_a_policy_file_and_a_model_without_a_head(finetune, tmp_path):
    (tmp_path / "policy.toml").write_text('[[rule]]\nunfreeze = "bn1.bias"\n')
    model = tiny_resnet(tmp_path / "bare", head=False)
    result = finetune("--model", model, "--policy", tmp_path / "policy.toml", "--json")
    assert json.loads(result.stdout)[0]["trainable"] == 15 + 4
    (tmp_path / "policy.toml").write_text("[[rule]]\nfreeze = true\n")
    result = finetune("--policy", tmp_path / "policy.toml", "--last", 1, "--json")
    assert json.loads(result.stdout)[0]["trainable"] == 15 + 2 * 4 * 4 * 9 + 4 * 4 + 3 * 8


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--unfreeze", "layer5"), "Nearest: layer4"),
        (("--engine", "tf"), "no engine 'tf'"),
        (("--data", "nowhere"), "no file or folder"),
        (("--resume",), "--out"),
        (("--max-length", 9), "does not apply to images"),
        (("--label-column", "kind"), "is no table"),
        (("--device", "abacus"), "abacus"),
        (("--out", FIXTURES / "README.md" / "run"), "Cannot write to"),
        (("--model", FIXTURES / "full-v1.safetensors"), "does not take images"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(finetune, options, words):
    result = finetune(*options)
    assert result.exit_code == 2 and words in result.stderr and not result.stdout


@pytest.fixture
def lopsided(tmp_path):
    """Some of the rare class look like the common one. Its name is markup, and a formula."""
    root, rare = tmp_path / "lopsided", "=<b>rare"
    for part, name, colours in (
        *(("train", "common", ["red"] * 24), ("train", rare, ["red"] * 4 + ["blue"] * 2)),
        *(("val", "common", ["red"] * 6), ("val", rare, ["red", "red", "blue"])),
    ):
        (root / part / name).mkdir(parents=True)
        for number, colour in enumerate(colours):
            photo(colour, number).save(root / part / name / f"{number}.png")
    return root


def test_scores_report_and_predictions_agree_with_sklearn(finetune, lopsided, tmp_path):
    result = finetune("--data", lopsided, "--epochs", 15, "--lr", 0.1, "--out", tmp_path, "--json")
    assert "Classes: =<b>rare (6), common (24)." in result.stderr and "--balance" in result.stderr
    run, [row] = tmp_path / some_engine(), json.loads(result.stdout)
    asked = "predict", run, lopsided / "val", "--csv", tmp_path / "out.csv", "--json"
    answers = json.loads(cli(*asked).stdout)
    true, said = [a["image"].split("/")[-2] for a in answers], [a["class"] for a in answers]
    assert row["accuracy"] == pytest.approx(metrics.accuracy_score(true, said)) == 7 / 9
    assert row["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(true, said))
    assert {row["class"] for row in read_csv(tmp_path / "out.csv")} == {"'=<b>rare", "common"}
    assert [row["epoch"] for row in read_csv(run / "metrics.csv") if row["val_loss"]][-1] == "15"
    scores, confusion, mistakes = tables_in(run / "report.html")
    assert scores[1] == ["=<b>rare", "1.000", "0.333", "0.500", "3", "6"]
    assert [[int(n or 0) for n in r[1:]] for r in confusion[1:]] == (
        metrics.confusion_matrix(true, said).tolist()
    )
    assert sorted(r[1] for r in mistakes[1:]) == [f"val/=<b>rare/{n}.png" for n in (0, 1)]


def test_balance_weights_the_classes_alike(finetune, lopsided, tmp_path):
    finetune("--data", lopsided, "--balance", "--epochs", 1, "--out", tmp_path)
    answers = json.loads(
        cli("predict", tmp_path / some_engine(), lopsided / "val", "--json").stdout
    )
    true = [answer["image"].split("/")[-2] for answer in answers]
    chances = [answer["probabilities"]["common"] for answer in answers]
    weights = [1 / 24 if name == "common" else 1 / 6 for name in true]
    logged = read_csv(tmp_path / some_engine() / "metrics.csv")[-1]["val_loss"]
    expected = metrics.log_loss(true, chances, sample_weight=weights)
    assert float(logged) == pytest.approx(expected, rel=1e-4)


def test_patience_ends_with_the_best_epoch_also_after_a_resume(finetune, tmp_path):
    options = "--lr", 0.1, "--epochs", 30, "--patience", 4, "--out", tmp_path / "run"
    finetune(*options)
    log = tmp_path / "run" / some_engine() / "metrics.csv"
    scores = [float(row["val_balanced_accuracy"]) for row in read_csv(log) if row["val_loss"]]
    best = np.argmax(scores) + 1
    assert len(scores) == best + 4
    finetune("--lr", 0.1, "--epochs", best, "--out", tmp_path / "short")
    assert cli("diff", tmp_path / "run", tmp_path / "short").stdout.startswith("0 values")
    assert f"keeping epoch {best} of {best + 4}" in finetune(*options, "--resume").stderr
    assert cli("diff", tmp_path / "run", tmp_path / "short").stdout.startswith("0 values")


def test_going_on_from_a_checkpoint_keeps_its_rows_and_preprocessing(
    finetune, tmp_path, monkeypatch
):
    old = FIXTURES / "finetune-v1" / "torch" / "model.safetensors"
    keep_heads_as_they_start(monkeypatch)
    options = "--model", old, "--lr", 1e-20, "--epochs", 1, "--out"
    assert "head is kept." in finetune(*options, tmp_path / "same").stderr
    NOISE.save(tmp_path / "new.png")
    before, after = (
        json.loads(
            cli("predict", each, tmp_path / "new.png", "--engine", some_engine(), "--json").stdout
        )
        for each in (old, tmp_path / "same")
    )
    assert before == after
    shutil.copytree(tmp_path / "data" / "red", tmp_path / "data" / "crimson")
    assert "new rows for crimson" in finetune(*options, tmp_path / "more").stderr
    grown = load_file(tmp_path / "more" / some_engine() / "model.safetensors")
    for name in ("fc.weight", "fc.bias"):
        np.testing.assert_array_equal(grown[name][[0, 2, 3]], load_file(old)[name])


def test_a_folder_in_use_or_read_only_is_refused_before_training(finetune, tmp_path, monkeypatch):
    (folder := tmp_path / "run" / some_engine()).mkdir(parents=True)
    with FileLock(folder / ".lock"):
        result = finetune("--out", tmp_path / "run", "--resume")
    assert "Another run is writing" in result.stderr and "training for" not in result.stderr

    def denied(**_):  # permissions do not bind the superuser, who often runs tests
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", denied)
    result = finetune("--out", tmp_path / "run")
    assert "Permission denied" in result.stderr and "training for" not in result.stderr


def test_a_table_of_files_trains_and_predicts(finetune, tmp_path):
    rows = [(f"data\\{f.parent.name}\\{f.name}", f.parent.name) for f in tmp_path.glob("data/*/*")]
    table = write_csv(tmp_path / "files.csv", rows, ("Photo", "Class"))
    finetune("--data", table, "--epochs", 20, "--lr", 0.1, "--out", tmp_path / "run")
    assert "overwrite" in cli("predict", tmp_path / "run", table, "--csv", table).stderr
    cli("predict", tmp_path / "run", table, "--csv", tmp_path / "out.csv")
    answers = read_csv(tmp_path / "out.csv")
    assert [(a["Photo"], a["class"]) for a in answers] == rows
    assert all(a["given Class"] == a["class"] for a in answers)


def test_show_works_where_the_terminal_is_not_utf_8(tmp_path):
    np.savez(tmp_path / "\u6a21\u578b.npz", **{"\u5c42.weight": np.ones((2, 2))})
    result = CliRunner("latin-1").invoke(main, ["show", str(tmp_path / "\u6a21\u578b.npz")])
    assert result.exit_code == 0 and r"\u5c42" in result.stdout


def test_predict_names_what_it_cannot_use(tmp_path):
    assert "gone.png" in cli("predict", FIXTURES / "finetune-v1", tmp_path / "gone.png").stderr
    assert "no class names" in cli("predict", FIXTURES / "full-v1.safetensors", "a.png").stderr


def test_predict_says_when_images_are_on_a_larger_scale(finetune, tmp_path):
    for name, level in {"data/red/deep": 4095, "same": 4000, "brighter": 60000}.items():
        Image.fromarray(np.full((8, 8), level, "uint16")).save(tmp_path / f"{name}.png")
    finetune("--out", tmp_path / "run")
    assert not cli("predict", tmp_path / "run", tmp_path / "same.png").stderr
    assert "4095 as white" in cli("predict", tmp_path / "run", tmp_path / "brighter.png").stderr


def test_diff_measures_changes_across_formats(tmp_path):
    weight = np.float32([[0, 1, 2], [3, 4, 8]])
    np.savez(tmp_path / "b.npz", **{"module.weight": weight, "module.\x1b[2J": weight})
    arguments = "diff", FIXTURES / "linear.params", tmp_path / "b.npz"
    changed, *others = json.loads(cli(*arguments, "--json").stdout)["different"]
    assert [changed[key] for key in ("path", "changed", "size", "largest")] == ["weight", 1, 6, 3]
    assert changed["relative"] == pytest.approx(3 / 55**0.5)
    assert [other["note"] for other in others] == ["only in A", "only in B"]
    assert r"\x1b[2J" in cli(*arguments).stdout
    delta = cli("diff", FIXTURES / "full-v1.safetensors", FIXTURES / "delta-v1.safetensors")
    assert "3 of 6" in delta.stdout and "2 values differ, and 3 are" in delta.stdout


def test_help_loads_no_engine():
    code = (
        "import sys; from unifreeze._cli import main; main(['--help'], standalone_mode=False);"
        "heavy = {'torch', 'jax', 'mxnet', 'sklearn', 'PIL', 'tokenizers'};"
        "print(sorted(heavy & set(sys.modules)))"
    )
    assert output_of(code).splitlines()[-1] == "[]"
