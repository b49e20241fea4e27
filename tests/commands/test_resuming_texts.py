"""`finetune --resume` on texts, also of a run that padded them all to one length."""

import pytest
from safetensors.numpy import load_file

from support import assert_close
from support.families import tiny_text_model
from support.files import cli, some_texts, write_csv
from unifreeze._cli import _tuning
from unifreeze._training._train_state import TrainState


@pytest.mark.parametrize("padded", [False, True], ids=["today", "release 0.2"])
def test_an_interrupted_epoch_goes_on(tmp_path, monkeypatch, padded):
    model, data = tiny_text_model(tmp_path / "model"), write_csv(tmp_path / "t.csv", some_texts())
    options = "--model", model, "--data", data, "--engine", "torch", "--batch-size", 4
    options += "--epochs", 2, "--last", 1
    begin, step = _tuning._Run.__init__, TrainState.step

    def as_in_the_release(run, job, *rest):
        begin(run, job.at_one_length(), *rest)

    def interrupted(state, *rest):
        if state.position.batch == 1:
            raise KeyboardInterrupt
        return step(state, *rest)

    with monkeypatch.context() as patch:
        if padded:
            patch.setattr(_tuning, "_RUN_VERSION", 2)
            patch.setattr(_tuning._Run, "__init__", as_in_the_release)
        cli("finetune", *options, "--out", tmp_path / "whole")
        patch.setattr(TrainState, "step", interrupted)
        cli("finetune", *options, "--out", tmp_path / "broken")
    resumed = cli("finetune", *options, "--out", tmp_path / "broken", "--resume")
    assert resumed.exit_code == 0 and "resuming after 1 steps" in resumed.stderr
    ends = (load_file(tmp_path / run / "torch/model.safetensors") for run in ("broken", "whole"))
    assert_close(*ends, 1e-5)
