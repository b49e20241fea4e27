"""After Ctrl-C at any kind of point, `finetune --resume` writes the unbroken run's files."""

import itertools
import signal

import pytest
from safetensors.numpy import load_file

import unifreeze as uf
from support.files import cli, photo_folder, tiny_resnet
from unifreeze._cli import _tuning
from unifreeze._training._stopping import Best
from unifreeze._training._train_state import TrainState

ENGINE = uf.engines()[-1]
POINTS = {
    "first step": (TrainState, "_prepare", 1),
    "step": (TrainState, "_prepare", 5),
    "an epoch's last step": (TrainState, "_prepare", 6),
    "validation": (_tuning._Run, "_score", 2),
    "callback": (_tuning._Run, "_finish_epoch", 2),
    "save of the run": (_tuning, "write_snapshot", 2),
    "save of the model": (_tuning, "save_model", 2),
    "return to the best epoch": (Best, "restore", 1),
    "report": (_tuning, "save_report", 1),
}


def files_in(out):
    """The arrays of the model and of the run, and the log."""
    names = "model.safetensors", "trainer.safetensors"
    arrays = [{k: a.tobytes() for k, a in load_file(out / ENGINE / n).items()} for n in names]
    return arrays, (out / ENGINE / "metrics.csv").read_text()


@pytest.fixture(scope="module")
def second_epoch_is_best():
    score = _tuning._Run._score

    def scripted(run, logits, labels):
        score(run, logits, labels)
        return 0.9 if run._state.position.epoch == 1 else 0.5

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tuning._Run, "_score", scripted)
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, second_epoch_is_best):
    """The command without its --out, and the files of its run."""
    root = tmp_path_factory.mktemp("unbroken")
    inputs = "--model", tiny_resnet(root / "model"), "--data", photo_folder(root / "data")
    options = "--engine", ENGINE, "--batch-size", 4, "--lr", 0.03, "--patience", 2, "--augment"
    command = "finetune", *inputs, *options, "--out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNIFREEZE_HOME", str(root / "home"))
        patch.setenv("UNIFREEZE_KERNELS", "plain")
        assert "keeping epoch 2 of 4" in cli(*command, root / "run").stderr
    return command, files_in(root / "run")


@pytest.mark.parametrize(
    "point, presses", [*((point, 1) for point in POINTS), ("step", 2), ("save of the model", 2)]
)
def test_ctrl_c_and_resume(unbroken, tmp_path, monkeypatch, point, presses):
    (command, expected), (owner, name, at) = unbroken, POINTS[point]
    original, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == at:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setenv("UNIFREEZE_KERNELS", "plain")
    monkeypatch.setattr(owner, name, interrupted)
    assert cli(*command, tmp_path).exit_code == 130
    assert "keeping epoch 2 of 4" in cli(*command, tmp_path, "--resume").stderr
    assert files_in(tmp_path) == expected
    assert (tmp_path / ENGINE / "report.html").exists()
