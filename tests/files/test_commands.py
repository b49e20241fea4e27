"""`finetune`, `predict` and `diff`, on a tiny ResNet."""

import json
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import unifreeze as uf
from support.files import FIXTURES, cli, output_of, photo, photo_folder, some_engine, tiny_resnet
from unifreeze._cli import _finetune, _tuning
from unifreeze._training._train_state import TrainState as Steering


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
        assert row.pop("seconds") > 0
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
    monkeypatch.setattr(_tuning._Run, "_save", lambda run: run._net["bn1.bias"].assign(np.ones(4)))
    result = finetune()
    assert result.exit_code == 2 and "CHANGED" in result.stdout and "bn1.bias" in result.stderr


def test_ctrl_c_and_resume_give_the_run_that_never_stopped(finetune, tmp_path, monkeypatch):
    options, step = ("--epochs", 3, "--unfreeze", "layer4", "--out"), Steering.step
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


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--unfreeze", "layer5"), "Nearest: layer4"),
        (("--engine", "tf"), "no engine 'tf'"),
        (("--data", "nowhere"), "no file or folder"),
        (("--resume",), "--out"),
        (("--model", FIXTURES / "full-v1.safetensors"), "does not take images"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(finetune, options, words):
    result = finetune(*options)
    assert result.exit_code == 2 and words in result.stderr and not result.stdout


def test_predict_names_what_it_cannot_use(tmp_path):
    assert "gone.png" in cli("predict", FIXTURES / "finetune-v1", tmp_path / "gone.png").stderr
    assert "no class names" in cli("predict", FIXTURES / "full-v1.safetensors", "a.png").stderr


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
        "print(sorted({'torch', 'jax', 'mxnet', 'sklearn', 'PIL'} & set(sys.modules)))"
    )
    assert output_of(code).splitlines()[-1] == "[]"
