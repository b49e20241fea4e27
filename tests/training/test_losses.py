"""A loss with parts, targets that are nests, and classes on another axis than the last."""

import csv

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, images, mlp_spec, values, vectors
from support.methods import need_torch
from unifreeze import nn, ops

X, Y = vectors(10)
NEST = {"classes": Y, "more": [(X[:, :3],), X[:, 0]]}


def with_parts(outputs, y):
    fit = uf.losses.CrossEntropy()(outputs, y["classes"])
    gap = ops.square(outputs - y["more"][0][0])
    return {"loss": fit + 0.5 * ops.mean(gap), "gap": gap, "fit": fit, "weight": 0.5}


def by_hand(logits, rows):
    logs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    fit = -logs[rows, Y[rows]].mean()
    gap = np.square(logits - X[:, :3])[rows].mean()
    return {"loss": fit + gap / 2, "fit": fit, "gap": gap, "weight": 0.5}


def logged(folder):
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [{name: float(x) for name, x in row.items() if x} for row in rows]


def test_parts_are_means_in_the_history_the_log_and_the_progress(uf_engine, tmp_path, capsys):
    net = uf.build(mlp_spec(), engine=uf_engine).freeze("a")
    logits = net.predict(X)
    trainer = uf.Trainer(net, loss=with_parts, optimizer=uf.optim.SGD(0.0), accumulate=2)
    options = {"batch_size": 4, "shuffle": False, "progress": True, "log": tmp_path}
    watch = {"monitor": "val_gap", "mode": "min", "keep_best": True}
    (epoch,) = trainer.fit((X, NEST), validation=(X, NEST), **options, **watch)
    whole = by_hand(logits, np.arange(10))
    scores = {f"val_{name}": x for name, x in whole.items()}
    assert list(epoch) == ["epoch", *whole, *scores]
    assert_close(epoch, {"epoch": 1} | whole | scores, 1e-5)
    assert_close(trainer.evaluate((X, NEST), batch_size=4), whole, 1e-5)
    assert f"gap {whole['gap']:.4f}" in capsys.readouterr().err
    first, second, last = logged(tmp_path)
    assert_close(first, {"step": 1, "epoch": 1, "lr": 0} | by_hand(logits, np.arange(8)), 1e-5)
    assert second["gap"] == pytest.approx(by_hand(logits, np.arange(8, 10))["gap"])
    means = {f"epoch_{name}": x for name, x in whole.items()}
    assert_close(last, {"step": 2, "epoch": 1} | means | scores, 1e-5)


def test_only_the_loss_trains_and_its_parts_last_through_a_resume(tmp_path):
    def start(loss=with_parts):
        net = uf.build(mlp_spec(), engine="torch")
        return net, uf.Trainer(net, loss=loss, accumulate=2)

    calls = iter(range(9))

    def failing(outputs, y):
        if next(calls) == 3:  # within the second update
            raise OSError
        return with_parts(outputs, y)

    data, options = (X, NEST), {"batch_size": 2}
    plain, trainer = start(lambda outputs, y: with_parts(outputs, y)["loss"])
    trainer.fit(data, **options)
    expected = start()[1].fit(data, log=tmp_path / "whole", **options)
    _, trainer = start(failing)
    with pytest.raises(OSError):
        trainer.fit(data, log=tmp_path / "broken", **options)
    trainer.save(tmp_path / "run")
    net, trainer = start()
    trainer.restore(tmp_path / "run")
    assert trainer.fit(data, log=tmp_path / "broken", **options) == expected
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")
    assert_close(values(net), values(plain), 0)


@pytest.mark.parametrize(
    "given, said",
    [
        (lambda x: {"total": x}, 'no array under "loss"'),
        (lambda x: {"loss": x, "note": "text"}, "a str under 'note'"),
        (lambda x: {"loss": x, "lr": x}, 'own use for "lr"'),
        (lambda x: {"loss": x, "mine": x}, "names a metric and a part"),
        (lambda x: {"loss": x, "size": x}, "no metric 'sise' to monitor. Nearest: size"),
    ],
)
def test_a_dict_that_cannot_be_logged_is_refused_at_the_first_step(given, said):
    net = uf.build(mlp_spec(), engine="torch")
    calls = []

    def loss(outputs, y):
        calls.append(y)
        return given(outputs)

    trainer = uf.Trainer(net, loss=loss, metrics={"mine": lambda outputs, y: 0})
    with pytest.raises(uf.UnifreezeError, match=said):
        trainer.fit((X, Y), batch_size=2, monitor="sise", mode="min", keep_best=True)
    assert len(calls) == 1


def test_sequences_pad_each_array_of_a_nest_of_labels():
    ids = [[5, 6, 7], [8], [9, 5]]
    labels = {"class": [0, 1, 0], "more": (ids, np.eye(3, 4))}
    net = uf.build(nn.Sequential(nn.Embedding(10, 2), nn.Pool()), engine="torch")
    seen = []
    trainer = uf.Trainer(net, loss=lambda outputs, y: seen.append(y) or outputs)
    texts = uf.data.Sequences(input_ids=ids, labels=labels)
    for data in texts[[0, 1, 2]], (uf.data.Sequences(input_ids=ids), labels):
        trainer.fit(data, shuffle=False)
        by_token, vectors = seen[-1]["more"]
        assert by_token.tolist() == [[5, 6, 7], [8, -100, -100], [9, 5, -100]]
        assert seen[-1]["class"].tolist() == [0, 1, 0] and np.array_equal(vectors, np.eye(3, 4))
    assert net.predict(texts).shape == (3, 2)
    with pytest.raises(uf.DataError, match="as one array"):
        uf.Trainer(net).fit(texts)


@pytest.mark.parametrize("soft", [False, True])
def test_classes_on_the_second_axis_train_as_in_torch(uf_engine, soft):
    torch = need_torch()
    x, rng = images(5)[0], np.random.default_rng(0)
    y = rng.integers(0, 4, (5, 6, 6))
    y[0, :5] = -100
    if soft:
        y = ops.softmax(rng.normal(size=(5, 4, 6, 6)).astype("float32"), axis=1)
    net, theirs = (uf.build(nn.Conv2d(3, 4, 1), engine=each) for each in (uf_engine, "torch"))
    weight = [1.0, 2.0, 0.5, 3.0]
    logits = theirs.native(torch.tensor(x))
    options = {"weight": torch.tensor(weight), "label_smoothing": 0.1}
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(y), **options)
    expected.backward()
    loss = uf.losses.CrossEntropy(weight, 0.1, axis=1)
    trainer = uf.Trainer(net, loss=loss, optimizer=uf.optim.SGD(1.0), accumulate=2)
    classes = y.argmax(1) if soft else y
    hits = (logits.argmax(1).numpy() == classes)[classes >= 0].mean()
    assert trainer.evaluate((x, y)) == pytest.approx({"loss": expected.item(), "accuracy": hits})
    trainer.fit((x, y), batch_size=3)
    stepped = {name: (p - p.grad).detach() for name, p in theirs.native.named_parameters()}
    assert_close(values(net), stepped, 1e-5)


def test_a_class_axis_that_does_not_fit_is_refused_with_the_one_that_does():
    net = uf.build(nn.Conv2d(3, 4, 1), engine="torch")
    x, y = images(2)[0], np.zeros((2, 6, 6), int)
    for loss, labels, said in [
        ("cross_entropy", y, r"CrossEntropy\(axis=1\)"),
        (uf.losses.CrossEntropy(axis=1), y + 4, "class 4 is outside the model's 4.*label -100"),
        (uf.losses.CrossEntropy(axis=4), y, "no classes on axis 4"),
    ]:
        with pytest.raises(uf.DataError, match=said):
            uf.Trainer(net, loss=loss).fit((x, labels))
    with pytest.raises(uf.UnifreezeError, match="Axis 0 holds the examples"):
        uf.losses.CrossEntropy(axis=0)
