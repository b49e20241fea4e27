"""Data that is new in every epoch: what the cache keeps of it, and `Views`, which fixes a few."""

import pickle
import random
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values, vectors
from unifreeze import nn
from unifreeze._cache import _cost_model, _kinds
from unifreeze._cache._kinds import Kind
from unifreeze._cache._session import CacheSession

ENTRY, ROOM = 8 * 4, 8 * 4 + 128  # an example's features, and what they take in the cache
(X, Y), HELD_OUT = vectors(24), vectors(8, seed=1)
VALIDATION = [HELD_OUT]  # an iterable, of which nobody knows beforehand that it comes again


class Noisy:
    """Adds noise from one of the global generators."""

    def __init__(self, source="numpy"):
        self.source = source

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + np.float32(draw(self.source)), Y[row]


def draw(source):
    if source == "torch":
        return sys.modules["torch"].rand(()).item()
    if source == "mxnet":
        return sys.modules["mxnet"].nd.random.uniform().asscalar()
    return {"random": random.random, "numpy": np.random.random}[source]()


def reseed(source):
    if source == "torch":
        sys.modules["torch"].manual_seed(1)
    elif source == "mxnet":
        sys.modules["mxnet"].random.seed(1)
    else:
        {"random": random.seed, "numpy": np.random.seed}[source](1)


class Loader:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for rows in np.split(np.arange(len(X)), 3):
            yield tuple(map(np.stack, zip(*(self.dataset[row] for row in rows), strict=True)))


def probe(engine):
    layers = {"a": nn.Linear(5, 8), "act": nn.Tanh(), "fc": nn.Linear(8, 3)}
    return uf.build(nn.Sequential(**layers), engine=engine).freeze("a")


def counts(plan):
    """The hits and misses of training, and then of evaluation."""
    return [tuple(map(int, pair)) for pair in re.findall(r"(\d+) examples hit and (\d+)", plan)]


def held(plan):
    return int(re.search(r"holds (\d+) kB", plan)[1]) * 1000


def own_loop(block, training, epochs, validation=VALIDATION, **options):
    import torch

    with uf.fast(block, **options) as run:
        for _ in range(epochs):
            for x, _ in training:
                block.native(torch.tensor(x)).sum().backward()
            with torch.no_grad():
                for x, _ in validation:
                    block.native(torch.tensor(x))
    return run.plan


@pytest.fixture(autouse=True)
def little_trust(monkeypatch):
    monkeypatch.setattr(_kinds, "_ON_TRUST", 10 * ROOM)
    reseed("numpy")


def test_validation_hits_and_vouches_for_no_augmented_data(uf_engine):
    trainer = uf.Trainer(probe(uf_engine))
    trainer.fit(Noisy(), epochs=4, batch_size=8, validation=VALIDATION)
    assert counts(trainer.plan) == [(0, 96), (24, 8)]
    assert 17 * ENTRY <= trainer._runners.caching.cache.nbytes <= 19 * ENTRY
    assert "no more for training until" in trainer.plan and "uf.data.Views" in trainer.plan


def test_so_it_is_in_a_loop_of_ones_own():
    plan = own_loop(probe("torch"), Loader(Noisy()), epochs=4)
    assert counts(plan) == [(0, 96), (24, 8)] and held(plan) == 1000 and "uf.data.Views" in plan


def test_so_it_is_under_a_callback():
    lightning = pytest.importorskip("lightning")
    import torch

    from unifreeze_torch.lightning import FreezeCallback

    block = probe("torch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = block.native

        def training_step(self, batch):
            return self.model(batch[0]).sum()

        def validation_step(self, batch):
            self.model(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback = FreezeCallback(block)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"accelerator": "cpu", "num_sanity_val_steps": 0, **dict.fromkeys(quiet, False)}
    sets = Noisy(), list(zip(*HELD_OUT, strict=True))
    with warnings.catch_warnings(action="ignore"):  # its advice on so small a run
        trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], **options)
        trainer.fit(Module(), *(torch.utils.data.DataLoader(each, 8) for each in sets))
    assert counts(callback.plan) == [(0, 48), (8, 8)]
    assert "no more for training" in callback.plan and "uf.data.Views" in callback.plan


def test_validation_takes_the_room_of_entries_that_never_hit(uf_engine):
    trainer = uf.Trainer(probe(uf_engine), cache=uf.Cache(limit_mb=12 * ROOM / 1e6))
    trainer.fit(Loader(Noisy()), epochs=4, validation=VALIDATION)
    assert counts(trainer.plan) == [(0, 96), (24, 8)]


def test_data_that_comes_again_only_after_much_other_data_ends_up_cached(uf_engine):
    trainer = uf.Trainer(probe(uf_engine))
    trainer.fit(Loader(Noisy()))  # which uses up all the trust
    fixed = Loader(list(zip(X, Y, strict=True)))
    trainer.fit(fixed, epochs=2)
    assert "Views" not in trainer.plan
    trainer.fit(fixed)
    assert counts(trainer.plan) == [(24, 0)]


def test_a_data_set_that_does_not_augment_is_stored_whole_at_once():
    class Steady(Noisy):
        def __getitem__(self, row):
            return X[row], Y[row]

    trainer = uf.Trainer(probe("torch"))
    trainer.fit(Steady(), epochs=2, batch_size=8, validation=vectors(16, seed=1))
    assert counts(trainer.plan) == [(24, 24), (16, 16)]


def test_the_kinds_find_each_others_entries():
    assert counts(own_loop(probe("torch"), VALIDATION, epochs=1)) == [(0, 8), (8, 0)]


def test_views_are_not_advised_after_one_epoch():
    trainer = uf.Trainer(block := probe("torch"))
    trainer.fit(Noisy(), validation=VALIDATION)
    assert "Views" not in trainer.plan + own_loop(block, Loader(Noisy()), epochs=1)


def test_caching_pauses_for_augmented_data_alone(monkeypatch):
    record = _cost_model.CostModel.record
    monkeypatch.setattr(_cost_model, "_FEWEST_CALLS", 4)
    monkeypatch.setattr(
        _cost_model.CostModel, "record", lambda costs, a, b, *rest: record(costs, 1e4, 1e5, *rest)
    )
    plan = own_loop(probe("torch"), Loader(Noisy()), epochs=4)
    assert counts(plan) == [(0, 32), (24, 8)] and "No example of training has come again" in plan


def look_up(session, kind, names, graph=b"graph", size=ENTRY):
    """The hits among some examples, in batches of four."""
    hits = 0
    for start in range(0, len(names), 4):
        keys = [b"%d" % name for name in names[start : start + 4]]
        found = session.get_or_compute(
            graph, keys, lambda missing: [bytes(size)] * len(missing), lambda _: True, kind
        )
        session.count(len(keys) - len(found.misses), len(found.misses))
        hits += len(keys) - len(found.misses)
    return hits


def fresh(epoch, count):
    return range(1000 + epoch * count, 1000 + (epoch + 1) * count)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("graph", [b"graph", b"another"])
def test_long_epochs_of_new_examples_never_push_validation_out(on_disk, graph, tmp_path):
    cache = uf.Cache(tmp_path if on_disk else None, limit_mb=0.4)
    session, hits = CacheSession(cache, False, False, 1), []
    for epoch in range(3):
        look_up(session, Kind.TRAINING, fresh(epoch, 60), size=20_000)
        hits.append(look_up(session, Kind.EVALUATION, range(8), graph, size=20_000))
    assert hits == [0, 8, 8] and cache.nbytes <= 0.4e6


def test_fixed_training_data_gets_its_room_back_from_evaluation_that_stays_new():
    session = CacheSession(uf.Cache(limit_mb=13 * ROOM / 1e6), False, False, 1)
    for epoch in range(4):
        hits = look_up(session, Kind.TRAINING, range(12))
        look_up(session, Kind.EVALUATION, fresh(epoch, 40))
    assert hits == 12


def test_crops_that_meet_by_chance_earn_no_room(monkeypatch):
    monkeypatch.setattr(_kinds, "_ON_TRUST", 200 * ROOM)
    session, hits = CacheSession(cache := uf.Cache(), True, False, 1), 0
    for _ in range(10):
        crops = 162 * np.arange(400) + np.random.randint(162, size=400)
        hits += look_up(session, Kind.TRAINING, crops)
    assert hits > 0 and cache.nbytes == 200 * ENTRY


def test_fixed_batches_among_new_ones_of_the_same_kind_end_up_cached():
    session = CacheSession(cache := uf.Cache(), True, False, 1)
    for epoch in range(3):
        look_up(session, Kind.TRAINING, fresh(epoch, 100))
        hits = look_up(session, Kind.TRAINING, range(8))
    assert hits == 8 and cache.nbytes == (10 + 8) * ENTRY


@pytest.mark.parametrize("source", ["random", "numpy", "torch", "mxnet"])
def test_views_are_fixed_versions_in_an_order_that_follows_the_users_seed(source):
    if source in ("torch", "mxnet"):
        pytest.importorskip(f"unifreeze_{source}", exc_type=ImportError)

    def read(views, row=3):
        if source == "mxnet":
            views[0]  # the first read checks the data set, and MXNet's state cannot be put back
        reseed(source)
        return [views[row][0][0] - X[row, 0] for _ in range(14)]

    views = uf.data.Views(Noisy(source), 2)
    assert len(set(first := read(views))) == 2
    assert read(pickle.loads(pickle.dumps(views)), 3 - len(X)) == first
    assert read(uf.data.Views(Noisy(source), 2)) == first
    for other in (read(views, row=4), read(uf.data.Views(Noisy(source), 2, seed=1))):
        assert not np.isclose(np.subtract.outer(first, other), 0, atol=1e-5).any()


def test_a_read_takes_one_number_and_leaves_the_generators_otherwise_alone():
    import torch

    class Failing(Noisy):
        def __getitem__(self, row):
            return super().__getitem__(row) if row == 0 else 1 / 0

    def next_numbers(work):
        for source in ("random", "numpy", "torch"):
            reseed(source)
        with suppress(ZeroDivisionError):
            work()
        return random.random(), np.random.random(), torch.rand(()).item()

    expected = next_numbers(lambda: np.random.randint(2**31 - 1))
    views = uf.data.Views(Failing(), 4)
    assert next_numbers(lambda: views[0]) == expected
    assert next_numbers(lambda: views[1]) == expected


def test_threads_read_the_same_views():
    views = uf.data.Views(Noisy(), 1)
    with ThreadPoolExecutor(4) as pool:
        read = list(pool.map(views.__getitem__, range(len(X))))
    np.testing.assert_equal(read, list(views))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_loaders_workers_give_the_same_views_in_another_order_each_epoch():
    import torch

    views = uf.data.Views(Noisy("torch"), 2)
    reseed("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset(views, [5] * 24), 12)
    expected = {x.item() for batch, _ in loader for x in batch[:, 0]}
    loader = torch.utils.data.DataLoader(loader.dataset, 12, num_workers=2, timeout=60)
    first, second = ([x.item() for batch, _ in loader for x in batch[:, 0]] for _ in range(2))
    assert first != second and set(first) == set(second) == expected and len(expected) == 2


def test_a_trainer_takes_the_views_in_turn_and_computes_each_once(uf_engine, monkeypatch):
    monkeypatch.setattr(_cost_model, "_FEWEST_CALLS", 1)  # no pause may come of the first epochs
    monkeypatch.setattr(_cost_model, "_FEWEST_SECONDS", 0)
    monkeypatch.setattr(_cost_model, "_SHARE", 0)
    trainer, views = uf.Trainer(probe(uf_engine)), uf.data.Views(Noisy(), 3)
    trainer.fit(views, epochs=2, batch_size=8)
    assert counts(trainer.plan) == [(0, 48)] and "Views" not in trainer.plan
    trainer.fit(views, epochs=4, batch_size=8)
    assert counts(trainer.plan) == [(72, 24)]


def test_a_loader_of_views_trains_as_without_a_cache(uf_engine):
    def trained(cache):
        reseed("numpy")
        trainer = uf.Trainer(net := probe(uf_engine), optimizer=uf.optim.SGD(0.1), cache=cache)
        trainer.fit(Loader(uf.data.Views(Noisy(), 2)), epochs=6)
        return values(net), trainer.plan

    got, plan = trained("auto")
    assert_close(got, trained("off")[0], 1e-6)
    ((hits, misses),) = counts(plan)
    assert misses < hits and "Views" not in plan


def test_a_generator_of_the_data_sets_own_is_reported():
    class Own(Noisy):
        rng = np.random.default_rng(0)

        def __getitem__(self, row):
            return {"image": self.rng.normal(size=3), "name": "cat"}

    with pytest.warns(UserWarning, match="global generator"):
        uf.data.Views(Own(), 4)[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((Loader(Noisy()), 4), "not a Loader"),
        (((X, Y), 4), "not a tuple"),
        ((Noisy(), 0), "n must be a whole number"),
        ((Noisy(), 4, -1), "seed must be"),
    ],
)
def test_bad_views_are_named(arguments, words):
    with pytest.raises(uf.UnifreezeError, match=words):
        uf.data.Views(*arguments)


def test_evaluation_and_prediction_keep_to_the_first_view():
    class Few(Noisy):
        def __len__(self):
            return 3

    views, block = uf.data.Views(Few(), 4), probe("torch")
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.0))
    history = trainer.fit(views, epochs=3, validation=views)
    scores = [epoch["val_loss"] for epoch in history] + [trainer.evaluate(views)["loss"]]
    assert scores == pytest.approx([history[0]["loss"]] * 4)
    assert history[1]["loss"] != pytest.approx(history[0]["loss"])
    assert np.array_equal(block.predict(views), block.predict(views))
