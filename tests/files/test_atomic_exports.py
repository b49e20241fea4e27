"""An export that is stopped at any file operation leaves the old model or the new one."""

import errno
import io
import itertools
import os
import shutil
from contextlib import contextmanager

import pytest

import unifreeze as uf
from support.families import stock

OPERATIONS = "mkdir", "rmdir", "replace", "rename", "symlink", "link", "unlink", "chmod", "fsync"


@contextmanager
def before_each_file_operation(action):
    busy = False

    def watched(operation):
        def call(*args, **options):
            nonlocal busy
            reads = operation is plain_open and "w" not in options.get("mode", "".join(args[1:2]))
            if not (busy or reads):
                busy = True
                try:
                    action()
                finally:
                    busy = False
            return operation(*args, **options)

        return call

    plain_open = io.open
    with pytest.MonkeyPatch.context() as patch:
        for name in OPERATIONS:
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(io, "open", watched(io.open))
        yield


def seen_in(folder):
    """What a program that opens the folder's files reads."""
    files = (path for path in folder.rglob("*") if path.is_file())
    names = {path.relative_to(folder).as_posix(): path for path in files}
    return {name: path.read_bytes() for name, path in names.items() if not name.startswith(".")}


def everything_in(folder):
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")
    }


class Case:
    """Two models of one shape, whose weights, configs and companions all differ."""

    def __init__(self, root, form, fresh):
        self.root, self.form = root, form
        self.start = root / "start"
        self.start.mkdir()
        (self.start / "notes.md").write_text("mine")
        if not fresh:
            self.tuned(2, {"vocab.txt": "old", "merges.txt": "old"}).export(self.start, form)
        self.block = self.tuned(3, {"vocab.txt": "new", "1_Pooling/config.json": "{}"})
        self.old = seen_in(self.start)
        self.export(unbroken := self.copy(self.start, "unbroken"))
        self.new, self.unbroken = seen_in(unbroken), everything_in(unbroken)
        assert self.new["notes.md"] == b"mine" and "merges.txt" not in self.new

    def tuned(self, classes, files):
        shutil.rmtree(base := self.root / "base", ignore_errors=True)
        stock(base, "bert", "bare", num_hidden_layers=1)
        for name, text in files.items():
            (base / name).parent.mkdir(exist_ok=True)
            (base / name).write_text(text)
        block = uf.load(base, engine="torch", task="sequence", classes=classes)
        return uf.recipes.lora(block, "*.query", rank=classes)

    def copy(self, folder, name):
        return shutil.copytree(folder, self.root / str(name), symlinks=True)

    def export(self, folder):
        self.block.export(folder, self.form, overwrite=True)

    def killed(self):
        """The folder as it is before each operation, which is what a kill there would leave."""
        folder, left = self.copy(self.start, "killed"), []
        with before_each_file_operation(lambda: left.append(self.copy(folder, len(left)))):
            self.export(folder)
        assert len(left) > 15
        return left

    def assert_mended_by_another_run(self, folder):
        self.export(folder)
        assert everything_in(folder) == self.unbroken


@pytest.mark.parametrize("form, fresh", [("transformers", False), ("peft", True)])
def test_a_kill_leaves_the_old_files_or_the_new_ones(tmp_path, form, fresh):
    case = Case(tmp_path, form, fresh)
    left = case.killed()
    is_new = [[case.old, case.new].index(seen_in(folder)) for folder in left]
    assert is_new == sorted(is_new) and {*is_new} == {0, 1}
    for folder in left:
        case.assert_mended_by_another_run(folder)


def test_without_links_a_kill_leaves_no_weights_beside_other_files(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    case = Case(tmp_path, "transformers", fresh=False)
    for folder in case.killed():
        seen = seen_in(folder)
        assert seen in (case.old, case.new) or "model.safetensors" not in seen
        case.assert_mended_by_another_run(folder)


def test_an_interrupt_leaves_the_old_files_or_the_new_ones(tmp_path):
    case = Case(tmp_path, "transformers", fresh=False)
    for at in itertools.count():
        folder, calls = case.copy(case.start, at), itertools.count()

        def interrupt(calls=calls, at=at):
            if next(calls) == at:
                raise KeyboardInterrupt

        try:
            with before_each_file_operation(interrupt):
                case.export(folder)
        except KeyboardInterrupt:
            if seen_in(folder) != case.new:
                assert everything_in(folder) == everything_in(case.start)
            case.assert_mended_by_another_run(folder)
        else:
            break
    assert at > 15


def test_a_full_disk_is_named_and_changes_nothing(tmp_path, monkeypatch):
    def fill(handle):
        raise OSError(errno.ENOSPC, "No space left on device")

    case = Case(tmp_path, "transformers", fresh=False)
    before = everything_in(case.start)
    monkeypatch.setattr(os, "fsync", fill)
    for folder in (case.start, tmp_path / "new"):
        with pytest.raises(uf.CheckpointError, match="No space left"):
            case.export(folder)
    assert everything_in(case.start) == before and not (tmp_path / "new").exists()
