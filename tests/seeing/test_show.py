"""`unifreeze show`, against the summary of the live model."""

import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

import unifreeze as uf
from support import conv_spec, pretrained
from unifreeze import nn
from unifreeze._cli import main


def show(*arguments, code=0):
    result = CliRunner().invoke(main, ["show", *map(str, arguments)], env={"COLUMNS": "80"})
    assert result.exit_code == code, result.output or result.exception
    return result.output


def body(text):
    """All after the title."""
    text = str(text).strip()
    return text[text.index("\nTrainable") :]


@pytest.fixture
def published(tmp_path):
    arrays = {f"layer{at}.weight": np.zeros((3, 3), "float32") for at in range(12)}
    save_file(arrays | {"head.bias": np.zeros(3, "float16")}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("delta", [False, True])
def test_a_checkpoint_shows_what_its_model_showed(uf_engine, tmp_path, delta):
    net = pretrained(conv_spec(), uf_engine, tmp_path).replace("fc", nn.Linear(8, 2))
    net.unfreeze("middle.bn").unfreeze("hidden.weight", rows=[1, 2])
    net.save(tmp_path / "tuned.safetensors", delta=delta)
    assert body(show(tmp_path / "tuned.safetensors", "--depth", 3)) == body(net.summary(depth=3))


def test_a_published_model_shows_as_it_loads_and_follows_a_policy(tmp_path):
    pytest.importorskip("torch")
    source, file = "timm/resnet18.a1_in1k", tmp_path / "policy.toml"
    uf.Policy().unfreeze("layer4", uf.role("norm_bias")).save(file)
    net = uf.load(source, engine="torch").apply_policy(uf.Policy.load(file))
    assert body(show(source, "--policy", file)) == body(net.summary())


def test_a_wrapped_torch_model_shows_its_recorded_state_and_ties(tmp_path):
    torch = pytest.importorskip("torch")
    layers = [torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5)]
    layers[2].weight = layers[0].weight
    uf.wrap(torch.nn.Sequential(*layers)).freeze("0", "1").save(tmp_path / "own.safetensors")
    text = " ".join(show(tmp_path / "own.safetensors").split())
    for said in ("5 of 26 parameters", "all 3 statistics pinned", "0.weight = 2.weight", "guessed"):
        assert said in text
    assert 'Frozen by freeze(["0", "1"])' in text


def test_any_file_of_weights_shows_without_an_engine(published, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'jax', 'mxnet']));"
        "from unifreeze._cli import main; main()"
    )
    command = [sys.executable, "-X", "utf8", "-c", script, "show", published]
    run = subprocess.run([*command, "--html", tmp_path / "page.html"], capture_output=True)
    assert run.returncode == 0, run.stderr
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert page.startswith("<!doctype html>")
    for text in (run.stdout.decode(), page):
        assert "0 of 111 parameters" in text and "layer0-11" in text


def test_mistakes_are_named_and_write_nothing(published, tmp_path):
    before, page = published.read_bytes(), tmp_path / "page.html"
    uf.Policy().unfreeze("haed").save(tmp_path / "typo.json")
    assert "Nearest: head" in show(
        published, "--policy", tmp_path / "typo.json", "--html", page, code=2
    )
    assert "no file or folder" in show(tmp_path / "absent.safetensors", code=2)
    assert "would overwrite" in show(published, "--html", published, code=2)
    assert str(tmp_path) in show(published, "--html", tmp_path, code=2)
    assert published.read_bytes() == before and not page.exists()
