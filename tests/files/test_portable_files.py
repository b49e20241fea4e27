"""Our files hold no absolute path, and find a local base from wherever both are."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import unifreeze as uf
from support.files import FIXTURES, bits, cli, photo_folder, some_engine, tiny_resnet
from unifreeze._checkpoint._origins import base_name, origin_of


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "private-name"
    tiny_resnet(folder / "models/base")
    monkeypatch.chdir(folder)
    return folder


def tuned(source):
    return uf.load(source, engine=some_engine(), task="image", classes=2)


def origin(path):
    return origin_of(uf.load(path, engine=some_engine())._place.scope().node)


def holding(folder, text):
    return [f for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


@pytest.mark.parametrize("absolute", [False, True])
def test_a_project_moves_whole(project, tmp_path, monkeypatch, absolute):
    net = tuned(project / "models/base" if absolute else "./models/base")
    monkeypatch.chdir(tmp_path)
    net.save(project / "out/deep/delta", delta=True)
    net.save(project / "models/base/full")
    uf.Trainer(net).save(project / "run", delta=True)
    assert not holding(project, project.name)
    moved = project.rename(tmp_path / "moved")
    for name in ("out/deep/delta", "models/base/full", "run/trainer.safetensors"):
        assert bits(uf.load(moved / name, engine=some_engine())) == bits(net)
        found = origin(moved / name)
        assert Path(found["source"]) == moved / "models/base"
        assert base_name(found) == ("moved/models/base" if absolute else "./models/base")


def test_a_delta_that_is_saved_again_elsewhere_or_linked_finds_its_base(project):
    net = tuned("models/base/model.safetensors")
    net.save("first", delta=True)
    uf.load("first", engine=some_engine()).save("a/b/c/second", delta=True)
    Path("first").unlink()
    Path("latest").symlink_to("a/b/c/second")
    assert bits(uf.load("latest", engine=some_engine())) == bits(net)
    assert base_name(origin("latest")) == "models/base"


def test_a_delta_that_was_moved_alone_says_where_its_base_belongs(project):
    tuned("models/base").save("delta", delta=True)
    Path("elsewhere").mkdir()
    shutil.move("delta", "elsewhere")
    with pytest.raises(uf.CheckpointError, match=r"elsewhere/models/base.*load_weights"):
        uf.load("elsewhere/delta", engine=some_engine())
    tuned("models/base").load_weights("elsewhere/delta")


def test_a_finetune_run_holds_no_absolute_path(project):
    photo_folder(Path("photos"))
    options = "--epochs", 1, "--engine", some_engine(), "--out", "out"
    assert cli("finetune", "--model", "./models/base", "--data", "photos", *options).exit_code == 0
    assert list(project.glob("out/*/trainer.safetensors"))
    assert not holding(project, project.name)


def test_an_old_files_absolute_path_is_not_handed_on(tmp_path):
    old = FIXTURES / "texts-v2.safetensors"
    name = Path(base_name(origin(old)))
    assert not name.is_absolute() and name.resolve() == Path(origin(old)["source"])
    uf.load(old, engine=some_engine()).save(tmp_path / "again")
    assert origin(tmp_path / "again") == origin(old)
    assert not holding(tmp_path, json.dumps(origin(old)["source"]))


def test_a_stored_delta_with_a_relative_base_and_a_checksum():
    path = FIXTURES / "relative-v2/tuned/delta.safetensors"
    # Every value is 1 but the last norm's bias of 3, which each of three words sums up.
    logits = uf.load(path, engine=some_engine()).predict(np.zeros((1, 1), int))
    assert logits.tolist() == [[[6, 6, 6]]]
    assert Path(origin(path)["source"]) == (FIXTURES / "relative-v2/base").resolve()
    assert base_name(origin(path)) == "./base"
