"""Accumulation, metrics, stopping, logs, rates and small saves."""

import csv

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, mlp_spec, pretrained, values, vectors
from support.methods import need_torch
from unifreeze import nn, ops

X, Y = vectors(20)
UNEVEN = np.where(np.isin(np.arange(20), [0, 1, 2, 3, 4, 6, 17]), -100, Y)
ADAM = uf.optim.AdamW(0.05, eps=1e-4)
LOSSES = {
    "cross_entropy": ("cross_entropy", UNEVEN),
    "weights": (uf.losses.CrossEntropy([0.2, 1, 3], 0.1), UNEVEN),
    "soft": (uf.losses.CrossEntropy([0.2, 1, 3], 0.1), ops.softmax(X[:, :3])),
    "mse": ("mse", X[:, :3]),
    "function": (lambda out, y: ops.sum(ops.abs(out - y), axis=-1), X[:, :3]),
}


def net(engine):
    return uf.build(mlp_spec(), engine=engine)


@pytest.mark.parametrize("name", LOSSES)
def test_accumulated_batches_give_the_joined_batchs_update(uf_engine, name):
    (loss, y), blocks = LOSSES[name], [net(uf_engine).freeze("b", rows=[1]) for _ in range(3)]
    stages = uf.Schedule({0: uf.Policy().freeze("a"), 1: uf.Policy().unfreeze("a")}, unit="step")
    if name != "cross_entropy":  # no loss bears on a schedule, and JAX compiles each stage anew
        stages = None
    optimizer = uf.optim.AdamW(uf.optim.linear_decay(0.05, 9), eps=1e-4)
    joined, fitted, stepped = (
        uf.Trainer(b, loss=loss, optimizer=optimizer, clip_norm=0.3, schedule=stages, accumulate=n)
        for b, n in zip(blocks, (1, 4, 4), strict=True)
    )
    joined.fit((X, y), batch_size=12, shuffle=False, epochs=2)
    fitted.fit((X, y), batch_size=3, shuffle=False, epochs=2)  # the second update has 3, 3 and 2
    for rows in np.split(np.arange(20), [3, 6, 9, 12, 14, 16, 18]) * 2:
        stepped.step(X[rows], y[rows])
    for block in blocks[1:]:
        assert_close(values(block), values(blocks[0]), 1e-5)
    assert fitted.grad_norms() == pytest.approx(joined.grad_norms(), abs=1e-5)


def test_a_run_saved_between_two_batches_of_one_update_resumes(uf_engine, tmp_path):
    whole, first, second = (net(uf_engine) for _ in range(3))
    trainers = [uf.Trainer(block, optimizer=ADAM, accumulate=3) for block in (whole, first, second)]
    for at in range(6):
        trainers[0].step(X[at::6], UNEVEN[at::6])
        trainers[1 + (at > 3)].step(X[at::6], UNEVEN[at::6])
        if at == 3:
            trainers[1].save(tmp_path), trainers[2].restore(tmp_path)
    assert not changed(second, values(whole))


@pytest.mark.parametrize("y", [UNEVEN, ops.softmax(X[:, :3])], ids=["classes", "soft"])
@pytest.mark.parametrize("weight, smoothing", [(None, 0.0), ([0.2, 1, 3], 0.0), ([0.2, 1, 3], 0.2)])
def test_cross_entropy_is_torchs(uf_engine, y, weight, smoothing):
    torch, block = need_torch(), net(uf_engine)
    options = {"weight": weight and torch.tensor(weight), "label_smoothing": smoothing}
    expected = torch.nn.functional.cross_entropy(
        *map(torch.tensor, (block.predict(X), y)), **options
    ).item()
    trainer = uf.Trainer(block, loss=uf.losses.CrossEntropy(weight, smoothing))
    assert trainer.evaluate((X, y), batch_size=10)["loss"] == pytest.approx(expected, rel=1e-5)
    assert float(trainer.step(X, y)) == pytest.approx(expected, rel=1e-5)


def test_metrics_see_the_whole_set(uf_engine):
    from sklearn.metrics import f1_score

    def f1(outputs, y):
        return f1_score(y, outputs.argmax(1), average="macro")

    block = net(uf_engine).freeze("a")
    trainer = uf.Trainer(block, metrics={"f1": f1, "count": lambda outputs, y: len(outputs)})
    [epoch] = trainer.fit((X, Y), batch_size=6, validation=(X, Y))
    assert (epoch["val_f1"], epoch["val_count"]) == (f1(block.predict(X), Y), 20)
    assert trainer.evaluate([(X[:5], Y[:5]), (X[5:], Y[5:])])["f1"] == epoch["val_f1"]


def test_metrics_get_several_outputs_and_sequences_of_several_lengths(uf_engine):
    class Both(nn.Module):
        def __init__(self):
            self.embed = nn.Embedding(4, 3)

        def forward(self, ids):
            return self.embed(ids), ids * 2

    seen, ids = [], np.ones((2, 3), int)
    trainer = uf.Trainer(
        uf.build(Both(), engine=uf_engine),
        loss=lambda outputs, y: outputs[0],
        metrics={"any": lambda *given: seen.append(given) or 0},
    )
    trainer.evaluate([(ids[:, :2], ids[:, :2]), (ids, ids)])
    [((vectors, doubled), y)] = seen
    assert vectors.shape == (4, 3, 3) and doubled[0].tolist() == [2, 2, 0]
    assert y.tolist() == [[1, 1, -100]] * 2 + [[1, 1, 1]] * 2


def scripted(block, scores, **options):
    """A trainer whose metric goes through these scores, by the epoch."""
    metrics = {"score": lambda outputs, y: scores[len(trainer.history)]}
    trainer = uf.Trainer(block, optimizer=ADAM, metrics=metrics, **options)
    return trainer


SCORES = [1, 3, np.nan, 2, 3, 9]
FOLLOW = {"validation": (X, Y), "monitor": "val_score", "mode": "max", "keep_best": True}


def test_patience_stops_and_the_best_values_come_back_even_those_released_later(uf_engine):
    spec = nn.Sequential(body=mlp_spec(), bn=nn.BatchNorm1d(3))
    block, seen = uf.build(spec, engine=uf_engine).freeze("body").unfreeze("body.b", rows=[1]), []
    stages = uf.Schedule({3: uf.Policy().unfreeze("body.b", "body.fc")})
    trainer = scripted(block, SCORES, schedule=stages)

    def look(epoch):
        seen.append(values(block))
        if epoch["epoch"] == 2:  # only what can change is copied
            copies = trainer._train_state.best.copies
            assert sum(copy.array.size for copy in copies.values()) == 9 + 4 * 3 + 1

    history = trainer.fit((X, Y), epochs=6, patience=3, callbacks=look, **FOLLOW)
    assert len(history) == 5 and not changed(block, seen[1])
    assert changed(block, seen[4]) >= {"body.fc.weight", "body.b.weight", "bn.running_mean"}


def test_stopping_the_best_the_history_and_the_log_hold_through_a_resume(uf_engine, tmp_path):
    whole, first, second = (net(uf_engine) for _ in range(3))
    options = {"patience": 3, "batch_size": 10, **FOLLOW}
    (never := scripted(whole, SCORES)).fit((X, Y), epochs=6, log=tmp_path / "whole", **options)
    stopped, resumed = scripted(first, SCORES), scripted(second, SCORES)

    def crash(epoch):
        if epoch["epoch"] == 3:
            stopped.save(tmp_path)
        if epoch["epoch"] == 4:
            raise OSError

    with pytest.raises(OSError):
        stopped.fit((X, Y), epochs=6, log=tmp_path / "parts", callbacks=crash, **options)
    assert len(stopped.history) == 4
    resumed.restore(tmp_path)
    assert len(resumed.fit((X, Y), epochs=3, log=tmp_path / "parts", **options)) == 2
    assert not changed(second, values(whole)) and repr(resumed.history) == repr(never.history)
    logs = [(tmp_path / name / "metrics.csv").read_text() for name in ("whole", "parts")]
    assert logs[0] == logs[1]


def test_a_run_that_was_saved_as_it_stopped_ends_there_when_resumed(tmp_path):
    need_torch()
    first, resumed = uf.Trainer(net("torch")), uf.Trainer(net("torch"))
    first.fit((X, Y), epochs=5, callbacks=[lambda _: first.stop(), lambda _: first.save(tmp_path)])
    resumed.restore(tmp_path)
    assert resumed.fit((X, Y), epochs=4) == [] and resumed.history == first.history
    assert len(resumed.fit((X, Y), epochs=2)) == 2


def test_stop_ends_this_fit_only(uf_engine):
    trainer = uf.Trainer(net(uf_engine))
    assert len(trainer.fit((X, Y), epochs=5, callbacks=lambda epoch: trainer.stop())) == 1
    assert len(trainer.fit((X, Y), epochs=2)) == 2 and len(trainer.history) == 3


@pytest.mark.parametrize(
    "options, message",
    [
        ({"patience": 2}, "no metric 'val_loss'.*Pass validation="),
        ({"keep_best": True, "monitor": "val_scor", "validation": (X, Y)}, "Nearest: val_score"),
        ({"patience": 2, "monitor": "val_score", "validation": (X, Y)}, "which way"),
        ({"patience": -1, "monitor": "loss"}, "patience must be"),
        ({"log": __file__}, "Cannot write the log"),
    ],
)
def test_wrong_options_are_refused_before_any_step(options, message):
    block = net(uf.engines()[0])
    before = values(block)
    with pytest.raises(uf.UnifreezeError, match=message):
        scripted(block, SCORES).fit((X, Y), **options)
    assert not changed(block, before)


def test_the_log_has_each_update_and_each_epoch_and_keeps_another_runs(tmp_path):
    rate = uf.optim.cosine_decay(0.1, 4, warmup=1)
    for _ in range(2):
        trainer = uf.Trainer(net(uf.engines()[0]), optimizer=uf.optim.SGD(rate), accumulate=2)
        history = trainer.fit((X, Y), epochs=2, batch_size=5, validation=(X, Y), log=tmp_path)
    text = (tmp_path / "metrics.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    assert [row["step"] + row["epoch"] for row in rows] == ["11", "21", "21", "32", "42", "42"]
    assert [float(row["lr"]) for row in rows if row["lr"]] == pytest.approx([0, 0.1, 0.075, 0.025])
    assert np.mean([float(row["loss"]) for row in rows[:2]]) == pytest.approx(history[0]["loss"])
    assert float(rows[-1]["val_accuracy"]) == history[1]["val_accuracy"]
    assert (tmp_path / "metrics.1.csv").read_text() == text
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    scalars = events.EventAccumulator(str(tmp_path)).Reload().Scalars("val_loss")
    assert [(each.step, each.value) for each in scalars] == [
        (2 * epoch["epoch"], pytest.approx(epoch["val_loss"])) for epoch in history
    ]


@pytest.mark.parametrize("shape", ["cosine", "linear"])
def test_rates_are_transformers_and_trace(shape):
    torch, theirs = need_torch(), pytest.importorskip("transformers")
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    scheduler = getattr(theirs, f"get_{shape}_schedule_with_warmup")(optimizer, 3, 10)
    rate = getattr(uf.optim, f"{shape}_decay")(0.3, 10, warmup=3)
    expected = [0.3 * scheduler.lr_lambdas[0](step) for step in range(11)]
    assert [rate(step) for step in range(13)] == pytest.approx([*expected, 0, 0])
    jax = pytest.importorskip("jax")
    np.testing.assert_allclose(jax.jit(jax.vmap(rate))(np.arange(11)), expected, atol=1e-7)
    with pytest.raises(uf.PolicyError, match="include the warmup"):
        uf.optim.linear_decay(0.1, 3, warmup=3)


def test_a_small_save_leaves_out_the_base_and_resumes_exactly(uf_engine, tmp_path):
    spec = nn.Sequential(a=nn.Linear(5, 300), b=nn.Linear(300, 300), fc=nn.Linear(300, 3))
    whole, first, second = (
        uf.Trainer(uf.recipes.lora(pretrained(spec, uf_engine, tmp_path), "a", rank=1), cache="off")
        for _ in range(3)
    )
    whole.fit((X, Y), epochs=2), first.fit((X, Y)), first.save(tmp_path / "run", delta=True)
    assert (tmp_path / "run" / "trainer.safetensors").stat().st_size < 12_000
    second.restore(tmp_path / "run")
    assert second.fit((X, Y)) == whole.history[1:]
    blocks = [uf.Block(trainer._train_state.place) for trainer in (whole, second)]
    assert not changed(blocks[0], values(blocks[1]))
    blocks[1]["b.bias"].assign(np.zeros(300))
    with pytest.raises(uf.CheckpointError, match="another base"):
        second.restore(tmp_path / "run")


def test_a_loss_follows_the_numbers_that_it_reads(uf_engine):
    def annealed(outputs, y):
        return weight * uf.losses.CrossEntropy()(ops.multiply(outputs, scales), y)

    block, weight, scales = net(uf_engine).freeze("a"), 1.0, np.ones(3, "float32")
    trainer = uf.Trainer(block, loss=annealed, optimizer=uf.optim.SGD(0.0))
    first, weight = trainer.fit((X, Y), epochs=2)[0]["loss"], 10.0
    assert trainer.fit((X, Y))[0]["loss"] == pytest.approx(10 * first, rel=1e-5)
    assert trainer.evaluate((X, Y))["loss"] == pytest.approx(10 * first, rel=1e-5)
    scales = np.zeros(3, "float32")
    assert float(trainer.step(X, Y)) == pytest.approx(10 * np.log(3), rel=1e-5)


def test_the_best_does_not_carry_over_to_an_edited_model(uf_engine):
    block, options = net(uf_engine).freeze("a"), {"validation": (X, Y), "keep_best": True}
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.5))
    trainer.fit((X, Y), epochs=3, **options)
    block["a.weight"].assign(-block["a.weight"].numpy())
    best = min(epoch["val_loss"] for epoch in trainer.fit((X, (Y + 1) % 3), epochs=3, **options))
    assert trainer.evaluate((X, Y))["loss"] == pytest.approx(best, rel=1e-5)


def test_smoothing_refuses_a_class_without_weight():
    with pytest.raises(uf.UnifreezeError, match="label -100"):
        uf.losses.CrossEntropy([1, 5, 0], 0.1)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_epochs_loss_is_the_mean_over_the_targets_that_count(uf_engine, accumulate):
    block = uf.build(uf.nn.Linear(4, 3), engine=uf_engine)
    data = np.eye(4, dtype="float32"), np.array([0, -100, 1, 2])
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(1e-9), accumulate=accumulate)
    [epoch] = trainer.fit(data, batch_size=2, shuffle=False, validation=data)
    assert epoch["loss"] == pytest.approx(epoch["val_loss"], rel=1e-5)
