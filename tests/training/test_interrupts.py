"""A run that is interrupted anywhere, and then resumed, is the unbroken run."""

import errno
import itertools
import signal
from pathlib import Path

import numpy as np
import pytest

import unifreeze as uf
from support import changed, mlp_spec, values, vectors
from support.methods import need_torch
from unifreeze._training import _resume

DATA, HELD_OUT = vectors(12), vectors(4, seed=1)
SCORES = [1, 3, 2, 2, 9]  # by the epoch. With a patience of 2, the run ends after the fourth.
ENGINE = uf.engines()[-1]


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


class Run:
    """It calls `act` when it passes a kind of point for the n-th time."""

    def __init__(self, engine, folder, point=None, act=ctrl_c):
        self.folder, self.point, self.act, self.passed = folder, point, act, []
        self.net = uf.build(mlp_spec(), engine=engine).freeze("a")
        self.trainer = uf.Trainer(
            self.net,
            optimizer=uf.optim.AdamW(self.rate),
            accumulate=2,
            metrics={"score": self.score},
            cache="off",
        )

    def reach(self, kind):
        self.passed.append(kind)
        if (kind, self.passed.count(kind)) == self.point:
            self.act()

    def rate(self, step):
        self.reach("step")
        return 0.05

    def score(self, outputs, y):
        self.reach("validation")
        return SCORES[len(self.trainer.history)]

    def save(self, metrics):
        self.reach("callback")
        self.trainer.save(self.folder)

    def release(self, metrics):
        if metrics["epoch"] == 2:
            self.net.unfreeze("a")

    def fit(self):
        self.trainer.fit(
            DATA,
            epochs=5 - len(self.trainer.history),
            batch_size=4,
            validation=HELD_OUT,
            callbacks=[self.save, self.release],
            monitor="val_score",
            mode="max",
            patience=2,
            keep_best=True,
            log=self.folder,
        )
        return self

    def resumed(self):
        run = Run(self.net.engine, self.folder)
        run.trainer.restore(self.folder)
        return run.fit()

    def assert_is(self, whole):
        assert not changed(self.net, values(whole.net))
        assert self.trainer.history == whole.trainer.history
        logs = [(run.folder / "metrics.csv").read_text() for run in (self, whole)]
        assert logs[0] == logs[1]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = Run(ENGINE, tmp_path_factory.mktemp("whole")).fit()
    assert len(run.trainer.history) == 4
    return run


STEPS = [("step", n) for n in (1, 4, 5, 6, 12)]  # within an update, after one, and an epoch's last
ENDS = [(kind, epoch) for kind in ("validation", "callback", "save") for epoch in (1, 2, 4)]


@pytest.mark.parametrize("new_trainer", [False, True], ids=["same", "restored"])
@pytest.mark.parametrize("point", STEPS + ENDS, ids=str)
def test_ctrl_c_anywhere(whole, tmp_path, monkeypatch, point, new_trainer):
    run, write = Run(ENGINE, tmp_path, point), _resume.write_snapshot
    monkeypatch.setattr(_resume, "write_snapshot", lambda *a: (run.reach("save"), write(*a)))
    with pytest.raises(KeyboardInterrupt):
        run.fit()
    run.point = None
    if new_trainer:
        run.trainer.save(tmp_path)
    (run.resumed() if new_trainer else run.fit()).assert_is(whole)


def test_ctrl_c_in_validation_on_every_engine(uf_engine, tmp_path):
    whole = Run(uf_engine, tmp_path / "whole").fit()
    run = Run(uf_engine, tmp_path / "run", ("validation", 2))
    with pytest.raises(KeyboardInterrupt):
        run.fit()
    run.trainer.save(run.folder)
    run.resumed().assert_is(whole)


@pytest.mark.parametrize("point", [("step", 8), ("validation", 3), ("callback", 3)], ids=str)
def test_a_crash_goes_back_to_the_save_and_its_later_callbacks(whole, tmp_path, point):
    run = Run(ENGINE, tmp_path, point, act=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.fit()
    run.resumed().assert_is(whole)


def test_the_save_of_the_epoch_that_ran_out_of_patience_trains_no_further(whole, tmp_path):
    Run(ENGINE, tmp_path).fit().resumed().assert_is(whole)


def test_an_epochs_row_that_came_after_the_save_is_not_logged_twice(whole, tmp_path):
    run = Run(ENGINE, tmp_path, ("validation", 2))
    with pytest.raises(KeyboardInterrupt):
        run.fit()
    run.trainer.save(tmp_path)
    run.point, run.act = ("callback", 2), lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run.fit()
    run.resumed().assert_is(whole)


class Filling:
    """A file on a disk that fills up in the middle of the n-th write."""

    def __init__(self, file, room):
        self.file, self.room = file, room

    def write(self, data):
        self.room -= 1
        self.file.write(data if self.room > 0 else data[:3])
        if self.room <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    def flush(self):
        self.file.flush()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.file.close()


@pytest.mark.parametrize("new_trainer", [False, True], ids=["same", "restored"])
@pytest.mark.parametrize("mode, room", [("a", 4), ("a", 6), ("wb", 7)])
def test_a_full_disk_is_named_and_loses_nothing(whole, tmp_path, mode, room, new_trainer):
    pytest.importorskip("tensorboard")
    run, opened = Run(ENGINE, tmp_path), Path.open

    def filling(path, how="r", *args, **options):
        file = opened(path, how, *args, **options)
        return Filling(file, room) if how == mode and path.parent == tmp_path else file

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", filling)
        with pytest.raises(uf.UnifreezeError, match=r"Cannot write the log.*No space left"):
            run.fit()
    if new_trainer:
        run.trainer.save(tmp_path)
    (run.resumed() if new_trainer else run.fit()).assert_is(whole)


def counting(seen, stop_at=None, **options):
    """A trainer whose targets are the numbers of the examples."""

    def loss(outputs, y):
        seen.append(y.tolist())
        if len(seen) == stop_at:
            ctrl_c()
        return outputs

    return uf.Trainer(uf.build(uf.nn.Linear(5, 1), engine="torch"), loss=loss, **options)


def loader(shuffle):
    torch = need_torch()
    examples = torch.utils.data.TensorDataset(torch.ones(16, 5), torch.arange(16))
    order = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(examples, 1, shuffle, generator=order)


def interrupted(data, after, folder):
    """The batches that have trained, and a trainer that is to go on."""
    seen = []
    with pytest.raises(KeyboardInterrupt):
        (first := counting(seen, after)).fit(data)
    first.save(folder)
    (second := counting(seen)).restore(folder)
    return seen, second


def test_an_epoch_over_a_shuffled_loader_starts_again_and_says_so(tmp_path):
    seen, trainer = interrupted(data := loader(shuffle=True), 5, tmp_path)
    with pytest.warns(UserWarning, match="Epoch 1 was interrupted after 5 batches, and starts"):
        trainer.fit(data)
    assert sorted(seen[5:]) == [[n] for n in range(16)]


@pytest.mark.parametrize("shuffle, after", [(False, 5), (True, 5), (True, 16)])
def test_a_loader_that_gives_the_same_order_trains_each_example_once(tmp_path, shuffle, after):
    seen, trainer = interrupted(data := loader(shuffle), after, tmp_path)
    trainer.fit(data if after == 16 else loader(shuffle))  # a new one has the same seed
    assert sorted(seen) == [[n] for n in range(16)]


def test_a_new_epoch_over_a_shuffled_loader_says_that_its_order_was_not_saved(tmp_path):
    _, trainer = interrupted(loader(shuffle=True), 16, tmp_path)
    with pytest.warns(UserWarning, match="from epoch 2 on its order is not") as said:
        trainer.fit(loader(shuffle=True), epochs=3)
    assert len(said) == 1
    _, trainer = interrupted(loader(shuffle=False), 16, tmp_path)
    trainer.fit(loader(shuffle=False), epochs=2)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_loss_that_raises_has_not_moved_the_statistics(error):
    torch = need_torch()

    def run(fails_at):
        torch.manual_seed(0)
        net = uf.wrap(torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3)))
        calls = itertools.count(1)

        def loss(outputs, y):
            if next(calls) == fails_at:
                raise error
            return torch.nn.functional.cross_entropy(outputs, y)

        trainer = uf.Trainer(net, loss=loss)
        if fails_at:
            with pytest.raises(error):
                trainer.fit(DATA, batch_size=4)
        trainer.fit(DATA, batch_size=4)
        return net

    assert not changed(run(fails_at=2), values(run(fails_at=None)))


@pytest.mark.parametrize("kept", [True, False], ids=["passed again", "left out"])
def test_a_callback_that_raised_gets_its_epoch_again(kept):
    trainer = uf.Trainer(uf.build(mlp_spec(), engine=ENGINE))
    saved, later, faults = [], [], [OSError()]

    def save(metrics):
        if metrics["epoch"] == 2 and faults:
            raise faults.pop()
        saved.append(metrics["epoch"])

    callbacks = [save, lambda metrics: later.append(metrics["epoch"])]
    with pytest.raises(OSError):
        trainer.fit(DATA, epochs=3, callbacks=callbacks)
    trainer.fit(DATA, callbacks=callbacks if kept else callbacks[1:])
    assert (saved, later) == ([1, 2, 3] if kept else [1], [1, 2, 3])


def test_batches_that_differ_only_after_the_first_are_noticed(tmp_path):
    batches = list(loader(shuffle=False))
    other = [batches[0], *batches[:0:-1]]
    seen, trainer = interrupted(iter(batches), 5, tmp_path)
    with pytest.raises(uf.DataError, match="new iterator"):
        trainer.fit(iter(other))
    seen, trainer = interrupted(batches, 5, tmp_path)
    with pytest.warns(UserWarning, match="starts again"):
        trainer.fit(other)
    assert sorted(seen[5:]) == [[n] for n in range(16)]


def test_an_iterator_that_was_read_ahead_loses_no_batch():
    seen, batches = [], iter(loader(shuffle=True))
    trainer = counting(seen, 5, accumulate=2)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches)
    trainer.fit(batches)
    assert sorted(seen) == [[n] for n in range(16)]


def test_keep_best_raises_where_the_best_epoch_no_longer_fits():
    net = uf.build(mlp_spec(), engine=ENGINE)
    trainer = uf.Trainer(net, metrics={"score": lambda outputs, y: len(trainer.history)})
    options = {"validation": DATA, "monitor": "val_score", "mode": "min", "keep_best": True}

    def widen(metrics):
        if metrics["epoch"] == 1:
            net.replace("fc", uf.nn.Linear(8, 4))

    with pytest.raises(uf.UnifreezeError, match=r'epoch 1, since "fc.weight" has been replaced'):
        trainer.fit(DATA, epochs=2, callbacks=widen, **options)
    kept = []
    trainer.fit(DATA, epochs=2, callbacks=lambda _: kept.append(values(net)), **options)
    assert not changed(net, kept[0]) and np.any(kept[0]["fc.bias"] != kept[1]["fc.bias"])
