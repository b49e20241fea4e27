"""`uf.Cache` on every engine: found by content, within its limit, and safe on the disk."""

import copy
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

import forked
import unifreeze as uf
from support import assert_close, changed, mlp_spec, values, vectors
from unifreeze import _machine, nn
from unifreeze._cache import _kinds
from unifreeze._cache._session import CacheSession

DATA, ENTRY = vectors(10), 8 * 4


def probe(engine, classes=3):
    layers = {"a": nn.Linear(5, 8), "act": nn.Tanh(), "fc": nn.Linear(8, classes)}
    return uf.build(nn.Sequential(**layers), engine=engine).freeze("a")


def trainer_for(net, cache, **options):
    return uf.Trainer(net, optimizer=uf.optim.SGD(0.1), cache=cache, **options)


def batches(order, size, data=DATA):
    return [(data[0][rows], data[1][rows]) for rows in np.split(order, range(size, 10, size))]


def test_any_iterable_hits_in_any_order_and_size_of_batch(uf_engine):
    cache, nets = uf.Cache(), [probe(uf_engine) for _ in range(2)]
    for net, given in zip(nets, (cache, "off"), strict=True):
        trainer = trainer_for(net, given)
        for seed, size in enumerate((4, 4, 3)):
            trainer.fit(iter(batches(np.random.default_rng(seed).permutation(10), size)))
    assert_close(*map(values, nets), 1e-6)
    assert (cache.hits, cache.misses) == (20, 10)
    cache.clear()
    assert (cache.hits, cache.misses, cache.nbytes) == (0, 0, 0)


def test_auto_keeps_its_cache_from_one_fit_to_the_next(uf_engine):
    trainer = trainer_for(probe(uf_engine), "auto")
    trainer.fit(DATA, batch_size=5)
    assert "0 examples hit and 10 missed" in trainer.plan
    trainer.fit(DATA, batch_size=5)
    assert "10 examples hit and 0 missed" in trainer.plan


def test_another_head_shares_the_entries_and_another_weight_or_example_does_not(uf_engine):
    cache, other = uf.Cache(), probe(uf_engine, classes=4)
    trainer_for(net := probe(uf_engine), cache).fit(DATA)
    for path in ("a.weight", "a.bias"):
        other[path].assign(net[path].numpy())
    (trainer := trainer_for(other, cache)).fit(DATA)
    assert (cache.hits, cache.misses) == (10, 10)
    x = DATA[0].copy()
    x[3, 4] = np.nextafter(x[3, 4], np.float32(9))
    trainer.fit((x, DATA[1]))
    assert (cache.hits, cache.misses) == (19, 11)
    other["a.bias"].assign(other["a.bias"].numpy()[::-1])
    trainer.fit(DATA)
    assert (cache.hits, cache.misses) == (19, 21)


def test_fast_serves_a_trainers_steps(uf_engine):
    net, plain = probe(uf_engine), trainer_for(expected := probe(uf_engine), "auto")
    trainer = trainer_for(net, "auto")
    with uf.fast(net) as run:
        for batch in batches(np.arange(10), 5) * 3:
            trainer.step(*batch), plain.step(*batch)
    trainer.step(*batch), plain.step(*batch)
    assert_close(values(net), values(expected), 1e-6)
    assert "20 examples hit and 10 missed" in run.plan and "cached" not in plain.plan


def test_a_cache_of_the_users_serves_steps_and_evaluations(uf_engine):
    trainer = trainer_for(net := probe(uf_engine), cache := uf.Cache())
    trainer.step(*DATA), trainer.step(*DATA)
    assert (cache.hits, cache.misses) == (10, 10)
    assert trainer.evaluate(DATA) == pytest.approx(trainer_for(net, "off").evaluate(DATA))
    assert cache.hits == 20


def test_a_freeze_of_another_model_disturbs_nothing(uf_engine):
    trainer, other = trainer_for(probe(uf_engine), cache := uf.Cache()), probe(uf_engine)
    trainer.step(*DATA)
    work = trainer._train_state.work
    for _ in range(5):
        other.freeze("fc"), trainer.step(*DATA)
    assert cache.hits == 50 and trainer._train_state.work is work


def test_fast_says_that_it_leaves_a_hand_written_loop_alone(uf_engine):
    with uf.fast(net := probe(uf_engine)) as run:
        net.predict(DATA[0])
    assert ("leaves a hand-written loop" in run.plan) == (uf_engine != "torch")


def test_frozen_dropout_is_an_option_of_its_own(uf_engine):
    def trained(rate, cache, **options):
        layers = {"a": nn.Linear(5, 8), "drop": nn.Dropout(rate), "b": nn.Linear(8, 8)}
        net = uf.build(nn.Sequential(**layers, fc=nn.Linear(8, 3)), engine=uf_engine)
        trainer = trainer_for(net.freeze("a", "b"), cache, **options)
        trainer.fit(DATA, epochs=2), trainer.step(*DATA)
        return values(net)

    for cache in ("off", uf.Cache()):
        assert_close(trained(0.5, cache, frozen_dropout=False), trained(0, "off"), 1e-6)


def test_training_and_validation_share_one_limit(uf_engine):
    limit = 12 * (ENTRY + 128) + 300 * (uf_engine != "torch")  # a verdict on the graph is kept too
    cache, nets = uf.Cache(limit_mb=limit / 1e6), [probe(uf_engine) for _ in range(2)]
    for net, given in zip(nets, ("off", cache), strict=True):
        trainer = trainer_for(net, given)
        trainer.fit(DATA, epochs=3, batch_size=5, validation=vectors(10, seed=1))
    assert_close(*map(values, nets), 1e-6)
    assert 10 * ENTRY < cache.nbytes < limit and 20 <= cache.hits <= 26
    assert "limit_mb" in trainer.plan


def test_auto_stores_little_of_an_iterable_until_it_hits(uf_engine, monkeypatch):
    monkeypatch.setattr(_kinds, "_ON_TRUST", 5 * (ENTRY + 128))
    trainer, loader = trainer_for(probe(uf_engine), "auto"), batches(np.arange(10), 5)
    trainer.fit(loader)
    assert "until an example comes again" in trainer.plan
    trainer.fit(loader), trainer.fit(loader)
    assert "10 examples hit and 0 missed" in trainer.plan
    (trainer := trainer_for(probe(uf_engine), "auto")).fit(DATA, epochs=2)
    assert "10 examples hit and 10 missed" in trainer.plan


def test_entries_of_an_old_policy_give_way_to_those_of_the_new(uf_engine):
    net = uf.build(mlp_spec(), engine=uf_engine).freeze("a", "b")
    trainer = trainer_for(net, uf.Cache(limit_mb=12 * (ENTRY + 128) / 1e6))
    trainer.fit(DATA)
    net.unfreeze("b")
    trainer.fit(DATA, epochs=5), trainer.fit(DATA)
    assert "10 examples hit" in trainer.plan


def test_memory_is_divided_among_processes_and_keeps_to_a_container(tmp_path, monkeypatch):
    monkeypatch.setattr(_machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(_machine, "_MEMBERSHIPS", tmp_path / "groups")
    (tmp_path / "job/step").mkdir(parents=True), (tmp_path / "memory").mkdir()
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("8000\n")
    (tmp_path / "memory/memory.limit_in_bytes").write_text("4000\n")
    for groups, size in (("0::/job/step\n", 8000), ("4:memory:/docker/a\n3:cpu:/\n", 4000)):
        (tmp_path / "groups").write_text(groups)
        assert uf.Cache()._limit(processes=2) == size / 4 / 2
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert uf.Cache(limit_mb=8)._limit(processes=16) == 2e6


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda folder: uf.Cache(limit_mb=-1), "megabytes"),
        (lambda folder: uf.Cache(limit_mb=float("nan")), "megabytes"),
        (lambda folder: uf.Cache(5), "path"),
        (lambda folder: uf.Cache(folder / "file" / "cache"), "another folder"),
        (lambda folder: uf.fast("model").__enter__(), "uf.wrap"),
        (lambda folder: uf.fast(probe("torch"), cache="disk").__enter__(), "uf.Cache"),
        (lambda folder: uf.Trainer(probe("torch"), frozen_dropout="no"), "True or False"),
    ],
)
def test_bad_options_are_named(call, words, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(uf.UnifreezeError, match=words):
        call(tmp_path)


LATER_RUN = """
import sys, unifreeze as uf, numpy as np
engine, folder = sys.argv[1:]
net, data = uf.load(f"{folder}/net.safetensors", engine=engine), np.load(f"{folder}/data.npz")
net.replace("fc", uf.nn.Linear(8, 5))
cache = uf.Cache(f"{folder}/cache")
uf.Trainer(net, cache=cache, seed=5).fit((data["x"], data["y"]), batch_size=4)
print(cache.hits, cache.misses)
"""


def test_a_second_process_on_the_same_folder_has_no_miss(uf_engine, tmp_path):
    trainer_for(net := probe(uf_engine), uf.Cache(tmp_path / "cache")).fit(DATA, batch_size=4)
    net.save(tmp_path / "net.safetensors"), np.savez(tmp_path / "data.npz", x=DATA[0], y=DATA[1])
    assert forked.output_of(LATER_RUN, uf_engine, tmp_path, folder=tmp_path).split() == ["10", "0"]


def flip_an_entry(file):
    with closing(sqlite3.connect(file)) as table, table:
        table.execute("UPDATE entries SET features = zeroblob(length(features)) WHERE rowid = 3")


@pytest.mark.parametrize(
    "damage",
    [
        flip_an_entry,
        lambda file: file.write_bytes(file.read_bytes()[:5000]),
        lambda file: file.write_bytes(b"not a database" * 99),
        lambda file: file.write_bytes(file.read_bytes().replace(b"checksum", b"chicksum")),
        lambda file: file.unlink(),
    ],
)
def test_a_damaged_folder_misses_and_mends(damage, tmp_path):
    trainer_for(expected := probe("torch"), uf.Cache(tmp_path)).fit(DATA, epochs=2)
    damage(*tmp_path.iterdir())
    trainer_for(net := probe("torch"), cache := uf.Cache(tmp_path)).fit(DATA, epochs=2)
    assert not changed(net, values(expected))
    assert cache.misses == (1 if damage is flip_an_entry else 10)
    assert copy.deepcopy(cache).nbytes == 10 * ENTRY


WRITER = """
import itertools, sys, unifreeze as uf
from unifreeze._cache._session import CacheSession
session = CacheSession(uf.Cache(sys.argv[1]), False, True, 1)
for start in itertools.count(0, 8):
    keys = [b"%d" % n for n in range(start, start + 8)]
    session.put(b"recipe", keys, [key.ljust(8) * 5000 for key in keys])
    print(flush=True) if start == 80 else None
"""


def test_two_writers_that_are_killed_leave_only_right_entries(tmp_path):
    command = [sys.executable, "-c", WRITER, str(tmp_path)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as one,
        subprocess.Popen(command, stdout=subprocess.PIPE) as two,
    ):
        try:
            one.stdout.readline(), two.stdout.readline(), time.sleep(0.05)
        finally:
            one.kill(), two.kill()
    session, keys = (
        CacheSession(uf.Cache(tmp_path), False, True, 1),
        [b"%d" % n for n in range(5000)],
    )
    found = {
        k: e for k, e in zip(keys, session.peek(b"recipe", keys), strict=True) if e is not None
    }
    assert len(found) >= 88 and all(entry == key.ljust(8) * 5000 for key, entry in found.items())
    session.put(b"other", [b"key"], [b"entry"])
    assert session.peek(b"other", [b"key"]) == [b"entry"]


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [([10, 6000, 6000, 3000], [10, 6000, 3000]), ([20_000, 10, 20], [10, 20])],
)
def test_entries_of_one_graph_may_differ_in_size(sizes, kept):
    cache = uf.Cache(limit_mb=0.01)
    session = CacheSession(cache, False, True, 1)
    keys = [bytes([place]) for place in range(len(sizes))]
    session.put(b"graph", keys, [bytes(size) for size in sizes])
    assert [len(entry) for entry in session.peek(b"graph", keys) if entry] == kept
    assert cache.nbytes == sum(kept)
