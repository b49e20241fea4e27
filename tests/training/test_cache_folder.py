"""A cache folder that is deleted, locked, read-only, full or shared costs a run only its hits."""

import gc
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values, vectors
from support.files import FIXTURES, some_engine
from unifreeze import nn
from unifreeze._cache import _sqlite, _storage
from unifreeze._cache._storage import FolderStorage

FILE = "features-v1.sqlite"
EXAMPLES, BATCHES = 64, 16
DATA = vectors(EXAMPLES)
ONE_MODEL_MB = 0.3  # an example's features take 4,000 bytes, so a second model's do not fit
CONNECT = sqlite3.connect


def model(engine, seed=0):
    layers = {"a": nn.Linear(5, 1000), "act": nn.Tanh(), "fc": nn.Linear(1000, 3)}
    return uf.build(nn.Sequential(**layers), engine=engine, seed=seed).freeze("a")


def trainer_for(net, cache):
    return uf.Trainer(net, optimizer=uf.optim.SGD(0.01), cache=cache)


def fit(trainer, epochs=1, **options):
    trainer.fit(DATA, epochs=epochs, batch_size=EXAMPLES // BATCHES, **options)


def hits_in_an_epoch(trainer, cache):
    before = cache.hits
    fit(trainer)
    return cache.hits - before


def assert_trained_as_without_a_cache(net, epochs):
    plain = model(net.engine)
    fit(trainer_for(plain, "off"), epochs)
    assert_close(values(net), values(plain), 1e-5)


@dataclass
class Disk:
    """Stands between the cache and SQLite, to count its faults and to bring some about."""

    read_only: bool = False  # permissions would not stop root
    full: bool = False
    faults: list = field(default_factory=list)  # for each, the seconds that it was ready to wait

    def connect(self, file, timeout, **options):
        disk = self

        class Counting(sqlite3.Connection):
            def execute(self, *arguments):
                return self.counted(super().execute, arguments)

            def executemany(self, *arguments):
                return self.counted(super().executemany, arguments)

            def executescript(self, *arguments):
                return self.counted(super().executescript, arguments)

            def counted(self, run, arguments):
                try:
                    return run(*arguments)
                except sqlite3.Error:
                    disk.faults.append(timeout)
                    raise

        address = file.as_uri() + ("?mode=ro" if self.read_only else "")
        connection = CONNECT(address, timeout=timeout, uri=True, factory=Counting, **options)
        if self.full:
            connection.execute("PRAGMA max_page_count = 1")  # which means the present size
        return connection

    def waits(self):
        return sum(seconds > 0 for seconds in self.faults)


@pytest.fixture
def disk(monkeypatch):
    gc.collect()  # or the caches of earlier tests might end, and write, during this one
    disk = Disk()
    monkeypatch.setattr(sqlite3, "connect", disk.connect)
    monkeypatch.setattr(_sqlite, "_BUSY_SECONDS", 0.02)
    return disk


@pytest.fixture
def clock(monkeypatch):
    """The time of the leases, in `now`."""
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr(_storage, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


LOCKS = {
    "exclusive": "BEGIN EXCLUSIVE",
    "writer": "BEGIN IMMEDIATE",
    "reader": "BEGIN; SELECT count(*) FROM sqlite_master",
}


@contextmanager
def locked(folder, lock):
    with closing(CONNECT(folder / FILE, isolation_level=None)) as other:
        other.executescript(LOCKS[lock])
        yield


def test_a_folder_that_is_deleted_before_a_fit_is_made_again(uf_engine, tmp_path):
    cache, net = uf.Cache(tmp_path / "scratch" / "cache"), model(uf_engine)
    shutil.rmtree(tmp_path / "scratch")
    fit(trainer_for(net, cache), epochs=2)
    assert (cache.hits, cache.misses) == (EXAMPLES, EXAMPLES)
    assert_trained_as_without_a_cache(net, epochs=2)


def test_a_folder_that_is_deleted_during_a_fit_is_filled_again(uf_engine, tmp_path):
    cache, net = uf.Cache(tmp_path / "cache"), model(uf_engine)
    trainer = trainer_for(net, cache)

    def delete_once(*_):
        if len(trainer.history) == 1:
            shutil.rmtree(tmp_path / "cache")

    fit(trainer, epochs=3, callbacks=[delete_once])
    assert (cache.hits, cache.misses) == (EXAMPLES, 2 * EXAMPLES)
    assert_trained_as_without_a_cache(net, epochs=3)


def test_only_a_write_brings_a_deleted_folder_back(tmp_path):
    cache = uf.Cache(tmp_path / "cache")
    fit(trainer_for(model(some_engine()), cache))
    shutil.rmtree(tmp_path / "cache")
    assert cache.nbytes == 0
    del cache
    gc.collect()
    assert not (tmp_path / "cache").exists()


def test_a_folder_that_cannot_be_made_again_is_named_once(uf_engine, tmp_path, caplog):
    cache, net = uf.Cache(tmp_path / "cache"), model(uf_engine)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("a file")
    fit(trainer_for(net, cache), epochs=2)
    assert len(caplog.records) == 1
    assert (tmp_path / "cache").read_text() == "a file"
    assert_trained_as_without_a_cache(net, epochs=2)


@pytest.mark.parametrize(
    "lock, uf_engine",
    list(zip(LOCKS, ("torch", "jax", "mxnet"), strict=True)),
    indirect=["uf_engine"],
)
def test_a_lock_is_waited_for_once_and_the_cache_works_after_it(
    lock, uf_engine, tmp_path, disk, caplog
):
    fit(trainer_for(model(uf_engine, seed=1), uf.Cache(tmp_path)))
    gc.collect()
    cache, net = uf.Cache(tmp_path), model(uf_engine)
    trainer = trainer_for(net, cache)
    with locked(tmp_path, lock):
        fit(trainer, epochs=2)
    assert disk.waits() == 1
    assert len(disk.faults) < BATCHES
    assert len(caplog.records) == 1
    hits = []
    fit(trainer, epochs=5, callbacks=[lambda *_: hits.append(cache.hits)])
    assert hits[-1] - hits[-2] == EXAMPLES
    assert_trained_as_without_a_cache(net, epochs=7)


def test_entries_hit_under_the_lock_of_a_writer(tmp_path, disk):
    fit(trainer_for(model(some_engine()), uf.Cache(tmp_path)))
    gc.collect()
    cache = uf.Cache(tmp_path)
    with locked(tmp_path, "writer"):
        assert hits_in_an_epoch(trainer_for(model(some_engine()), cache), cache) == EXAMPLES
    assert disk.waits() == 1


def test_a_write_waits_for_a_lock_that_soon_ends(tmp_path, caplog):
    shelf = FolderStorage(tmp_path)
    with closing(CONNECT(tmp_path / FILE, check_same_thread=False)) as other:
        other.execute("BEGIN EXCLUSIVE")
        release = threading.Timer(0.1, other.rollback)
        release.start()
        shelf.put(b"recipe", {b"example": b"features"})
        release.join()
    assert shelf.get(b"recipe", [b"example"]) == [b"features"]
    assert not caplog.records


RANK = """
import sys, time
from pathlib import Path
from unifreeze._cache._storage import FolderStorage
shelf = FolderStorage(Path(sys.argv[1]))
print(flush=True)
sys.stdin.readline()
for batch in range(50):
    shelf.put(b"recipe", {f"{sys.argv[2]} {batch}".encode(): bytes(50_000)})
    time.sleep(0.001)
"""


def test_ranks_that_write_at_once_lose_no_entry(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", RANK, tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)], **pipes) for rank in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
    for rank in ranks:
        rank.wait()
        rank.stdout.close()
    assert uf.Cache(tmp_path).nbytes == 3 * 50 * 50_000


@pytest.mark.parametrize("fault", ["read_only", "full"])
def test_a_folder_that_takes_nothing_more_gives_what_it_has(
    fault, uf_engine, tmp_path, disk, caplog
):
    half = DATA[0][: EXAMPLES // 2], DATA[1][: EXAMPLES // 2]
    trainer_for(model(uf_engine), uf.Cache(tmp_path)).fit(half, batch_size=EXAMPLES // BATCHES)
    gc.collect()
    setattr(disk, fault, True)
    cache, net = uf.Cache(tmp_path), model(uf_engine)
    fit(trainer_for(net, cache), epochs=4)
    assert cache.hits >= 4 * EXAMPLES // 2
    assert 0 < len(disk.faults) < BATCHES
    assert len(caplog.records) == 1
    assert_trained_as_without_a_cache(net, epochs=4)


def folder_of_release_0_2(tmp_path):
    """A copy of it, and the keys and the features of one of its entries."""
    folder = shutil.copytree(FIXTURES / "cache-v1", tmp_path / "cache")
    with closing(CONNECT(folder / FILE)) as table:
        return folder, *table.execute("SELECT recipe, example, features FROM entries").fetchone()


@pytest.mark.parametrize("read_only", [False, True])
def test_a_folder_without_leases_is_read(read_only, tmp_path, disk):
    folder, recipe, example, features = folder_of_release_0_2(tmp_path)
    disk.read_only = read_only
    shelf = FolderStorage(folder)
    assert recipe in shelf.droppable()
    assert shelf.get(recipe, [example]) == [features]


def test_a_folder_without_leases_gives_way(tmp_path):
    folder, recipe, example, _ = folder_of_release_0_2(tmp_path)
    shelf = FolderStorage(folder)
    shelf.drop(recipe)
    assert shelf.get(recipe, [example]) == [None]


def run_on(folder, engine, seed):
    cache = uf.Cache(folder, limit_mb=ONE_MODEL_MB)
    return trainer_for(model(engine, seed), cache), cache


def test_two_live_runs_on_a_full_folder_do_not_evict_each_other(uf_engine, tmp_path, clock):
    first, second = run_on(tmp_path, uf_engine, seed=0), run_on(tmp_path, uf_engine, seed=1)
    hits = []
    for _ in range(5):
        hits.append(hits_in_an_epoch(*first))
        hits_in_an_epoch(*second)
        clock.now += 600  # so the whole takes several times as long as a lease lasts
    assert hits == [0] + [EXAMPLES] * 4
    assert (tmp_path / FILE).stat().st_size < 1.1 * ONE_MODEL_MB * 1e6


def test_a_run_that_has_ended_gives_way_at_once(uf_engine, tmp_path):
    hits_in_an_epoch(*run_on(tmp_path, uf_engine, seed=0))
    gc.collect()
    second = run_on(tmp_path, uf_engine, seed=1)
    assert [hits_in_an_epoch(*second) for _ in range(2)] == [0, EXAMPLES]


@pytest.mark.parametrize("seconds", [3600, -3600], ids=["long ago", "by a wrong clock"])
def test_a_run_that_was_killed_or_lies_idle_gives_way(seconds, tmp_path, clock):
    first, second = run_on(tmp_path, some_engine(), seed=0), run_on(tmp_path, some_engine(), seed=1)
    hits_in_an_epoch(*first)
    clock.now += seconds
    assert [hits_in_an_epoch(*second) for _ in range(2)] == [0, EXAMPLES]


ENDING = """
import sys
from pathlib import Path
from unifreeze._cache._storage import FolderStorage
shelf = FolderStorage(Path(sys.argv[1]))
shelf.put(b"recipe", {b"example": b"features"})
"""


@pytest.mark.parametrize(
    ("end", "droppable"), [("", [b"recipe"]), ("import os; os._exit(0)", [])], ids=["exit", "kill"]
)
def test_a_process_that_exits_in_order_ends_its_leases(end, droppable, tmp_path):
    subprocess.run([sys.executable, "-c", ENDING + end, tmp_path], check=True)
    assert FolderStorage(tmp_path).droppable() == droppable


def test_entries_of_an_old_policy_give_way_once_every_rank_has_left_it(tmp_path):
    ranks = [run_on(tmp_path, some_engine(), seed=0) for _ in range(2)]
    nets = [model(some_engine(), seed=1) for _ in ranks]
    for rank in ranks:
        hits_in_an_epoch(*rank)
    ranks = [(trainer_for(net, cache), cache) for net, (_, cache) in zip(nets, ranks, strict=True)]
    hits = np.array([[hits_in_an_epoch(*rank) for rank in ranks] for _ in range(5)])
    assert hits[-1].tolist() == [EXAMPLES, EXAMPLES]
