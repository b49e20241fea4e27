"""Small files and models for the tests of checkpoints and of the command line."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import save_file

import unifreeze as uf
from support import mlp_spec
from unifreeze import nn
from unifreeze._cli import main

TESTS = Path(__file__).parents[1]
FIXTURES = TESTS / "fixtures"
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
MOODS = {"glad": "good", "sad": "bad", "bored": "dull"}


def some_engine():
    """For what the core does alike on every engine."""
    return (uf.engines() or pytest.skip("no engine works here"))[-1]


def mlp(engine, seed=0):
    return uf.build(mlp_spec(), engine=engine, seed=seed)


def table_spec(rows=50):
    return nn.Sequential(embed=nn.Embedding(rows, 8), pool=nn.Pool("mean"), fc=nn.Linear(8, 3))


def bits(block):
    return {p.path: (p.dtype, p.shape, p.numpy().tobytes()) for p in block.parameters()}


def state(block):
    return {
        p.path: (p.frozen, p.trainable_rows, p.was_loaded, p.reason) for p in block.parameters()
    }


def output_of(code, *arguments, **environment):
    """Runs code in a new process that can import `support`."""
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def edit_header(path, change):
    """Lets `change` edit the header of a safetensors file, and our metadata in it."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    manifest = json.loads(header["__metadata__"]["unifreeze"])
    change(header, manifest)
    header["__metadata__"]["unifreeze"] = json.dumps(manifest)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def tiny_resnet(folder, seed=0, head=True):
    """A folder as timm publishes one, with four channels a layer."""
    rng, arrays = np.random.default_rng(seed), {}

    def conv(name, norm, channels, kernel):
        shape = (4, channels, kernel, kernel)
        weight = arrays[f"{name}.weight"] = rng.normal(size=shape) / (20 * kernel**2)
        if not name.endswith("conv2"):  # colours reach the head, so that it can learn them
            weight[:, :, kernel // 2, kernel // 2] += np.eye(4, channels)
        for part, start in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            arrays[f"{norm}.{part}"] = np.full(4, start)

    conv("conv1", "bn1", 3, 7)
    for stage in range(1, 5):
        block = f"layer{stage}.0"
        conv(f"{block}.conv1", f"{block}.bn1", 4, 3)
        conv(f"{block}.conv2", f"{block}.bn2", 4, 3)
        if stage > 1:
            conv(f"{block}.downsample.0", f"{block}.downsample.1", 4, 1)
    if head:
        arrays |= {"fc.weight": rng.normal(size=(7, 4)), "fc.bias": np.zeros(7)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file({k: v.astype("float32") for k, v in arrays.items()}, folder / "model.safetensors")
    steps = {"input_size": [3, 16, 16], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "resnet10", "pretrained_cfg": steps}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def photo(colour, seed=0, size=(24, 20)):
    noise = np.random.default_rng(seed).integers(-20, 20, (*size[::-1], 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype("uint8"))


def some_texts(counts=(10, 10)):
    """Rows of a text and its label, in the words of `tiny_text_model`."""
    rng, rows = np.random.default_rng(0), []
    for count, (label, word) in zip(counts, MOODS.items(), strict=False):
        for _ in range(count):
            rows.append((" ".join([word, *rng.choice(["a", "day", word], rng.integers(6))]), label))
    return rows


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def photo_folder(root, count=5):
    for colour in COLOURS:
        (root / colour).mkdir(parents=True)
        for number in range(count):
            photo(colour, number).save(root / colour / f"{number}.png")
    return root


def keep_heads_as_they_start(monkeypatch):
    """Leaves `finetune`'s last layer at the rows that its probe would start from."""
    monkeypatch.setattr("unifreeze._cli._heads.is_misleading", lambda *_: False)
    monkeypatch.setattr("unifreeze._cli._heads.fit_linear", lambda *given: given[-1])
    monkeypatch.setattr("unifreeze.recipes._probe_rates._HEAD_SHARE", 0.0)
