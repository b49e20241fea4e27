"""A save that dies leaves the previous checkpoint whole."""

import errno
import os
import signal

import pytest

import unifreeze as uf
from support.files import bits, mlp, output_of, some_engine

resource = pytest.importorskip("resource")

# A child is forked for each moment, and kills itself before that call into the system.
KILL_AT_EVERY_MOMENT = """
import itertools, os, resource, signal, sys
from pathlib import Path
import numpy as np
from unifreeze._checkpoint._manifest import Manifest
from unifreeze._checkpoint._saving import Snapshot, write_snapshot

folders = (Path(sys.argv[1]) / str(number) for number in itertools.count())

def save(number, path):
    write_snapshot(Snapshot({"w": np.full(5000, number)}, Manifest(None, {}, {}, ())), path)

def outcome(prepare):
    path = next(folders) / "net.safetensors"
    save(1, path)
    old = path.read_bytes()
    if not (child := os.fork()):
        prepare()
        save(2, path)
        sys.setprofile(None)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    data = path.read_bytes()
    whole = len(data) == len(old) and data.endswith(np.full(5000, 2).tobytes())
    print(os.waitstatus_to_exitcode(status), "old" if data == old else "new" if whole else "torn")
    return status

def kill_at(moment):
    calls = itertools.count()
    def watch(frame, event, function):
        acts = event == "c_call" and function.__module__ in ("posix", "io", "_io")
        if acts and function is not os.fspath and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)

def kill_after_bytes(count):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, count))

for count in (0, 100, 20000):
    outcome(lambda: kill_after_bytes(count))
for moment in itertools.count():
    if not outcome(lambda: kill_at(moment)):
        break
"""


def test_a_process_killed_at_any_moment_leaves_a_whole_file(tmp_path):
    lines = output_of(KILL_AT_EVERY_MOMENT, tmp_path).splitlines()
    assert lines[:3] == [f"{-signal.SIGXFSZ} old"] * 3
    assert set(lines[3:-1]) == {"-9 old", "-9 new"}
    assert lines[-1] == "0 new"


def save_block(net, folder):
    net.save(folder / "model.safetensors")


def save_trainer(net, folder):
    uf.Trainer(net).save(folder)


@pytest.mark.parametrize("save", [save_block, save_trainer])
@pytest.mark.parametrize("fails_in", ["write", "sync"])
def test_a_full_disk_leaves_the_previous_file_and_no_other(tmp_path, monkeypatch, save, fails_in):
    def no_space(handle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first, second = mlp(some_engine()), mlp(some_engine(), seed=1)
    save(first, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        if fails_in == "write":
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        else:
            monkeypatch.setattr(os, "fsync", no_space)
        with pytest.raises(uf.CheckpointError, match="Nothing there was changed"):
            save(second, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(tmp_path.iterdir())) == 1
    assert bits(uf.load(tmp_path, engine=some_engine())) == bits(first)


def test_a_later_save_clears_old_drafts_but_not_one_being_written(tmp_path):
    old, fresh = (tmp_path / f".net.safetensors.{name}.unifreeze-draft" for name in "ab")
    old.mkdir()
    fresh.mkdir()
    os.utime(old, (0, 0))
    mlp(some_engine()).save(tmp_path / "net.safetensors")
    assert not old.exists() and fresh.exists()
