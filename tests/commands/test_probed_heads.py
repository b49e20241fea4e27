"""The head that `finetune` starts with: its pooling, its probe, and the rates that follow."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

from support.families import auto, library, need_torch, tiny_text_model
from support.files import FIXTURES, cli, photo_folder, read_csv, some_texts, tiny_resnet, write_csv
from unifreeze._training._train_state import TrainState
from unifreeze.recipes import _probe
from unifreeze.recipes._linear_fit import Objective, is_misleading

TEXTS = ["good day", "a bad dull day a day", "dull"]


def succeeds(*words):
    result = cli(*words)
    assert result.exit_code == 0, result.stderr
    return result


def sentence_model(folder, family="bert"):
    tiny_text_model(folder, family)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


@pytest.fixture
def finetune(tmp_path):
    data = write_csv(tmp_path / "moods.csv", some_texts())
    return lambda model, *more: succeeds("finetune", "--model", model, "--data", data, *more)


def chances(run):
    texts = (word for text in TEXTS for word in ("--text", text))
    answers = json.loads(succeeds("predict", run, *texts, "--json").stdout)
    return np.array([[each["probabilities"][name] for name in ("glad", "sad")] for each in answers])


def by_hand(model, run, mean):
    """The saved last layer on what transformers' own encoder gives."""
    body, tokenizer = auto("bare").from_pretrained(model), library().AutoTokenizer
    tokens = (tokenizer.from_pretrained(model)(text, return_tensors="pt") for text in TEXTS)
    states = [body(x["input_ids"]).last_hidden_state[0].detach().numpy() for x in tokens]
    x = np.stack([each.mean(0) if mean else each[0] for each in states])
    if mean:
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    saved = load_file(run / "torch" / "model.safetensors")
    return softmax(np.tanh(x / 8) @ saved["classifier.weight"].T + saved["classifier.bias"], axis=1)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_an_export_holds_mean_pooling_also_in_float16(finetune, tmp_path, family):
    model, run, out = sentence_model(tmp_path / "model", family), tmp_path / "run", tmp_path / "out"
    finetune(model, "--epochs", 1, "--out", run)
    succeeds("export", run, out)
    ours, torch = chances(run), need_torch()
    for dtype, tolerance in ((torch.float32, 2e-5), (torch.float16, 1e-2)):
        classify = library().pipeline("text-classification", str(out), top_k=None, dtype=dtype)
        answers = (sorted(each, key=lambda x: x["label"]) for each in classify(TEXTS, batch_size=3))
        theirs = [[each["score"] for each in answer] for answer in answers]
        np.testing.assert_allclose(theirs, ours, atol=tolerance)
    if family == "bert":
        np.testing.assert_allclose(by_hand(model, run, mean=True), ours, atol=1e-2)


def test_with_lora_the_head_takes_the_first_token_and_not_the_pooler(finetune, tmp_path):
    model, run = sentence_model(tmp_path / "model"), tmp_path / "run"
    finetune(model, "--epochs", 1, "--lora", 1, "--lr", 1e-9, "--out", run)
    np.testing.assert_allclose(by_hand(model, run, mean=False), chances(run), atol=1e-4)
    succeeds("export", run, tmp_path / "adapter", "--format", "peft")
    assert any("pooler" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))


def test_the_default_run_passes_each_text_once(finetune, tmp_path, monkeypatch):
    model, seen = sentence_model(tmp_path / "model"), []
    torch = need_torch()
    embedding = torch.nn.functional.embedding

    def counted(ids, table, *rest, **named):
        seen.append(len(ids))
        return embedding(ids, table, *rest, **named)

    monkeypatch.setattr(torch.nn.functional, "embedding", counted)
    monkeypatch.setattr("unifreeze_torch._prefix._runner.StepRunner", None)  # nor self-checks
    monkeypatch.setattr(_probe, "_SAMPLE_SIZE", 1)
    finetune(model, "--epochs", 1)
    once, seen[:] = sum(seen), []
    [row] = json.loads(finetune(model, "--json").stdout)
    assert row["engine"] == "torch" and row["accuracy"] == 1
    assert sum(seen) == once <= 3 * (20 + 1)  # of three tables, and one text is a sample


@pytest.mark.parametrize("options", [(), ("--last", 1)], ids=["head alone", "last block"])
def test_a_stopped_run_goes_on_for_more_epochs_as_if_unbroken(
    finetune, tmp_path, monkeypatch, options
):
    model, step = sentence_model(tmp_path / "model"), TrainState.step
    options += "--batch-size", 4, "--out"
    finetune(model, *options, tmp_path / "whole", "--epochs", 3)

    def interrupted(state, *rest):
        if state.position.step == 6:
            raise KeyboardInterrupt
        return step(state, *rest)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="Stopped"):
        patch.setattr(TrainState, "step", interrupted)
        finetune(model, *options, tmp_path / "run", "--epochs", 2)
    shutil.rmtree(model / "1_Pooling")  # the run knows how it pools
    finetune(model, *options, tmp_path / "run", "--epochs", 3, "--resume")
    assert succeeds("diff", tmp_path / "whole", tmp_path / "run").stdout.startswith("0 values")
    logs = [read_csv(tmp_path / run / "torch" / "metrics.csv") for run in ("whole", "run")]
    assert logs[0] == logs[1]
    rates = [float(row["lr"]) for row in logs[0] if row["lr"]]
    shares = [1 / 4, 2 / 4, 3 / 4, *(4 / step for step in range(4, 13))]
    expected = 1e-4 * np.array(shares) if "--last" in options else [rates[0]] * 12
    np.testing.assert_allclose(rates, expected, rtol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_a_release_goes_on_at_its_constant_rate(tmp_path, version):
    need_torch()
    out = shutil.copytree(FIXTURES / f"finetune-v{version}", tmp_path / "out")
    inputs = "--model", tiny_resnet(tmp_path / "model"), "--data", photo_folder(tmp_path / "data")
    before = load_file(out / "torch" / "model.safetensors")
    succeeds("finetune", *inputs, "--epochs", 22, "--lr", 0.1, "--out", out, "--resume")
    assert [row["lr"] for row in read_csv(out / "torch" / "metrics.csv") if row["lr"]] == [
        "0.1"
    ] * 2
    after = load_file(out / "torch" / "model.safetensors")
    assert 0 < np.abs(after["fc.weight"] - before["fc.weight"]).max() < 0.3  # two steps, no probe
    assert "conv1.weight" in load_file(out / "torch" / "trainer.safetensors")


def test_released_norms_keep_the_statistics_that_the_probe_saw(tmp_path):
    need_torch()
    inputs = "--model", tiny_resnet(tmp_path / "model"), "--data", photo_folder(tmp_path / "data")
    succeeds("finetune", *inputs, "--last", 1, "--epochs", 1, "--out", tmp_path)
    base, tuned = (load_file(tmp_path / each / "model.safetensors") for each in ("model", "torch"))
    moved = {name for name in base if base[name].tobytes() != tuned[name].tobytes()}
    assert "layer4.0.bn2.bias" in moved and not any("running" in name for name in moved)


@pytest.fixture
def regress(tmp_path):
    """Trains on the texts' lengths, with a model whose features are nearly constant."""
    need_torch()
    weights = tiny_text_model(tmp_path / "model") / "model.safetensors"
    values = load_file(weights)
    norm = max(name for name in values if name.endswith(".output.LayerNorm.bias"))
    values[norm] += 3
    values[norm.replace("bias", "weight")] *= 0.01
    save_file(values, weights, {"format": "pt"})

    def run(*more, model=weights.parent, unit=1):
        rows = [("good " * (n % 8) + "day", n % 8 * unit) for n in range(40)]
        data = "--data", write_csv(tmp_path / "t.csv", rows), "--task", "regression"
        result = succeeds("finetune", "--model", model, *data, "--json", *more)
        return json.loads(result.stdout)[0]["r2"], result.stderr

    return run


def test_the_heads_epochs_keep_a_probe_of_features_that_hardly_vary(regress, tmp_path):
    probed, _ = regress("--epochs", 0, "--out", tmp_path / "run")
    assert probed > 0.5
    for epochs in (1, 2):
        score, _ = regress("--epochs", epochs, "--out", tmp_path / "run", "--resume")
        assert score > probed - 0.02


def test_a_run_that_ends_below_its_probe_says_so_or_keeps_the_probe(regress, tmp_path):
    probed, _ = regress("--epochs", 0, "--out", tmp_path / "probe")
    options = "--last", 1, "--lr", 0.3, "--epochs", 1
    score, said = regress(*options)
    assert score < 0 and "training made the model worse" in said
    for _ in range(2):  # the second time, it resumes
        score, said = regress(*options, "--patience", 1, "--out", tmp_path / "run", "--resume")
        assert score == pytest.approx(probed, abs=1e-3) and "keeping the probe" in said
        assert succeeds("diff", tmp_path / "probe", tmp_path / "run").stdout.startswith("0 values")


def test_a_head_in_other_units_is_not_the_prior(regress, tmp_path):
    fresh, _ = regress("--epochs", 0, "--out", tmp_path / "run", unit=1e6)
    score, said = regress("--epochs", 0, model=tmp_path / "run")
    assert score == pytest.approx(fresh, abs=1e-3) and "worse than none" in said


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_kept_rows_are_judged_without_the_new_ones(loss):
    y, kept = np.eye(3)[[0, 1, 2, 2, 2, 2]], np.array([True, True, False])
    right = (20 * y - 10) * kept
    assert not is_misleading(right, y, Objective(loss), kept)
    assert is_misleading(-right, y, Objective(loss), kept)
