"""Finding the same base again: by commit, through links, and from another system's path."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub as hub
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from support import changed, values
from support.families import stock, tiny_text_model
from support.files import cli, some_texts, tiny_resnet, write_csv
from support.methods import need_torch
from unifreeze._checkpoint._sources import locate

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A cached, sharded model whose files are links, as the hub's client leaves them. Offline."""
    home = tmp_path / "hub/models--someone--tiny"
    stock(tmp_path / "made", "gpt2", "causal").save_pretrained(home / "blobs", max_shard_size=20000)
    (snapshot := home / "snapshots" / OLD).mkdir(parents=True)
    for number, file in enumerate(sorted((home / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(str(number))))
    (home / "refs").mkdir(), (home / "refs/main").write_text(OLD)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    return home


def tuned(source, path, **options):
    block = uf.load(source, engine="torch", task="sequence", classes=2, **options)
    block.save(path, delta=True)
    return values(block)


def test_a_delta_keeps_its_commit_when_main_moves(repository, tmp_path):
    before = tuned("someone/tiny", tmp_path / "delta")
    (repository / "snapshots" / NEW).mkdir(), (repository / "refs/main").write_text(NEW)
    with pytest.warns(UserWarning, match=f'revision="{OLD}"'):
        tuned("someone/tiny", tmp_path / "again")
    stock(repository / "snapshots" / NEW, "gpt2", "causal", n_layer=1)
    assert not changed(uf.load(tmp_path / "delta", engine="torch"), before)
    assert tuned("someone/tiny", tmp_path / "again", revision=OLD).keys() == before.keys()
    assert tuned("someone/tiny", tmp_path / "again").keys() < before.keys()


def test_a_delta_finds_a_sharded_snapshot(repository, tmp_path):
    assert (repository / "snapshots" / OLD / "model.safetensors.index.json").is_symlink()
    before = tuned(repository / "snapshots" / OLD, tmp_path / "delta")
    assert not changed(uf.load(tmp_path / "delta", engine="torch"), before)


def test_a_delta_from_windows_finds_the_base_beside_it(tmp_path):
    stock(tmp_path / "made", "gpt2", "causal")
    before = tuned(tmp_path / "made", delta := tmp_path / "delta")
    with safe_open(delta, "np") as file:
        manifest = json.loads(file.metadata()["unifreeze"])
    for kept in manifest["kept"].values():
        kept["source"] = r"C:\models\base\model.safetensors"
    save_file(load_file(delta), tmp_path / "moved", {"unifreeze": json.dumps(manifest)})
    shutil.move(tmp_path / "made", tmp_path / "base")
    assert not changed(uf.load(tmp_path / "moved", engine="torch"), before)


def test_a_resnet_without_a_config_is_judged_by_the_name_in_its_file(tmp_path):
    torch, file = need_torch(), tmp_path / "model.pth"
    weights = load_file(tiny_resnet(tmp_path / "made") / "model.safetensors")
    weights = {name: torch.tensor(array) for name, array in weights.items()}
    torch.save({"state_dict": weights}, file)
    with pytest.raises(uf.CheckpointError, match=r"config\.json"):
        uf.load(file, engine="torch")
    (tmp_path / "config.json").write_text('{"architecture": "resnet50"}')
    plain = values(uf.load(file, engine="torch"))
    (tmp_path / "config.json").write_text('{"epochs": 90}')  # a training script's
    torch.save({"state_dict": weights, "arch": "resnet18"}, file)
    assert not changed(uf.load(file, engine="torch"), plain)
    torch.save({"state_dict": weights, "arch": "resnetblur18"}, file)
    with pytest.raises(uf.CheckpointError, match='"resnetblur18" model'):
        uf.load(file, engine="torch")


@pytest.mark.parametrize("main", ["never seen", "without weights"])
@pytest.mark.parametrize("branch", ["dev", None])
def test_main_is_never_another_branch_or_commit(repository, main, branch):
    (repository / "refs/main").unlink()
    if branch:
        (repository / "refs" / branch).write_text(OLD)
    if main == "without weights":
        (repository / "snapshots" / NEW).mkdir(), (repository / "refs/main").write_text(NEW)
    uf.load("someone/tiny", engine="torch", revision=branch or OLD)
    with pytest.raises(uf.CheckpointError, match=f"cannot be reached.*someone/tiny@{OLD}"):
        uf.load("someone/tiny", engine="torch")


def test_a_downloaded_model_is_tuned_and_exported_offline(repository, tmp_path):
    """`hf download` leaves no mark for the files that a model does not have."""
    tiny_text_model(repository / "snapshots" / NEW), (repository / "refs/main").write_text(NEW)
    data = write_csv(tmp_path / "texts.csv", some_texts())
    options = "--epochs", 1, "--engine", "torch", "--out", tmp_path / "run"
    assert cli("finetune", "--model", "someone/tiny", "--data", data, *options).exit_code == 0
    uf.load("someone/tiny", engine="torch").export(tmp_path / "out")
    theirs = repository / "snapshots" / NEW / "tokenizer.json"
    assert (tmp_path / "out/tokenizer.json").read_bytes() == theirs.read_bytes()


def test_a_file_that_the_download_left_out_is_not_taken_for_absent(repository, monkeypatch):
    if not hasattr(hub, "get_cached_repo_tree"):  # older clients keep no list of files
        listed = [SimpleNamespace(path="tokenizer.json")]
        monkeypatch.setattr(hub, "get_cached_repo_tree", lambda *_, **__: listed, raising=False)
    tree = {"format_version": 1, "files": {"tokenizer.json": {"size": 1, "blob_id": NEW}}}
    (repository / "trees").mkdir(), (repository / f"trees/{OLD}.json").write_text(json.dumps(tree))
    files = locate("someone/tiny")
    assert files.beside("vocab.txt") is None
    with pytest.raises(uf.CheckpointError, match=r"tokenizer\.json.*hf download someone/tiny"):
        files.beside("tokenizer.json")
