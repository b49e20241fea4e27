"""Data that every engine must take, or refuse, alike."""

import tracemalloc
from collections import namedtuple
from contextlib import nullcontext

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, conv_spec, images, mlp_spec, values, vectors
from support.methods import need_mxnet, need_torch
from support.natives import PLAIN, flavour, on  # noqa: F401
from unifreeze import nn, ops

X, Y = vectors(12)
IDS = np.random.default_rng(0).integers(0, 10, (4, 6))
NORMED = nn.Sequential(a=nn.Linear(5, 4), bn=nn.BatchNorm1d(4), fc=nn.Linear(4, 3))


def trained(engine, data, spec=None, **options):
    block = uf.build(spec or mlp_spec(), engine=engine)
    uf.Trainer(block, optimizer=uf.optim.SGD(0.1), **options).fit(data, epochs=2, batch_size=5)
    return values(block)


def ours(caught):
    return sum(issubclass(each.category, UserWarning) for each in caught)


def gpt2():
    transformers = need_torch() and pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = transformers.GPT2Config(vocab_size=10, **sizes, **rates)
    return uf.wrap(transformers.GPT2LMHeadModel(config))


def test_a_causal_model_is_not_taught_to_copy():
    block, text = gpt2(), {"input_ids": IDS, "labels": np.where(IDS > 7, -100, IDS)}
    before = values(block)
    with pytest.raises(uf.DataError, match='loss="causal_lm"'):
        uf.Trainer(block).fit(text)
    assert not changed(block, before)
    shifted, own = (uf.Trainer(block, loss=loss).evaluate(text) for loss in ("causal_lm", "model"))
    assert shifted["loss"] == pytest.approx(own["loss"]) and shifted["accuracy"] < 0.5


def test_any_other_model_gets_one_warning(uf_engine):
    trainer = uf.Trainer(uf.build(nn.Embedding(10, 10), engine=uf_engine))
    with pytest.warns(UserWarning, match="copy each token") as caught:
        trainer.step(IDS, IDS), trainer.step(IDS[:2], IDS[:2])
    assert ours(caught) == 1


def with_last(y, last):
    return np.concatenate([y[:-1], [last]])


BAD = {
    "class 3 is outside": ("cross_entropy", Y, with_last(Y, 3)),
    "whole class numbers": ("cross_entropy", Y, with_last(Y, 0.5)),
    "class 7 is outside": (uf.losses.CrossEntropy(label_smoothing=0.1), Y, with_last(Y, 7)),
    "from 0 to 1, not 2": (
        "binary_cross_entropy",
        np.ones((12, 3)),
        with_last(np.ones((12, 3)), [1, 2, 1]),
    ),
    "Target 11 is infinite": ("mse", X[:, :3], with_last(X[:, :3], [0, np.inf, 0])),
    "infinite or NaN": ("cross_entropy", Y, with_last(Y, np.nan)),
    "number the classes": ("cross_entropy", Y, np.array(["cat", "dog", "eel"])[Y]),
    "holds None": ("cross_entropy", Y, [None, *Y[1:]]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_label_anywhere_is_refused_before_anything_changes(uf_engine, message):
    (loss, good, bad), block = BAD[message], uf.build(NORMED, engine=uf_engine)
    trainer = uf.Trainer(block, loss=loss)
    trainer.step(X[:4], good[:4])
    before, options = values(block), {"batch_size": 4, "shuffle": False}
    for call in (
        lambda: trainer.fit((X, bad), **options),
        lambda: trainer.fit((X, good), validation=(X, bad), **options),
        lambda: trainer.step(X, bad),
    ):
        with pytest.raises(uf.DataError, match=message):
            call()
        assert not changed(block, before)


@pytest.mark.parametrize("other", ["arrays", "list", "loader", "same"])
def test_after_a_failed_fit_only_the_same_data_goes_on_where_it_stopped(uf_engine, other):
    class Loader:
        fails = True

        def __init__(self, first=0):
            self.first = first

        def __iter__(self):
            for at in range(8):
                if at == 5 and self.fails:
                    raise OSError
                yield X[self.first :][:2], Y[:2]

    steps, failing = set(), Loader()
    optimizer = uf.optim.SGD(lambda step: steps.add(step) or 0.1)
    trainer = uf.Trainer(uf.build(mlp_spec(), engine=uf_engine), optimizer=optimizer)
    with pytest.raises(OSError):
        trainer.fit(failing)
    Loader.fails = False
    data = {"arrays": (X[:8], Y[:8]), "list": [(X, Y)] * 8, "loader": Loader(1), "same": failing}
    with nullcontext() if other == "same" else pytest.warns(UserWarning, match="starts again"):
        trainer.fit(data[other], batch_size=1)
    assert len(steps) == (8 if other == "same" else 13)


def test_an_epoch_schedule_under_step_alone_is_refused(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine)
    trainer = uf.Trainer(block, schedule=uf.Schedule.unfreezing(["a"], start=1))
    with pytest.raises(uf.PolicyError, match='unit="step"'):
        trainer.step(X, Y)
    trainer.fit((X, Y), epochs=0), trainer.step(X, Y)  # between two fits it may be called


@pytest.mark.parametrize("call", ["fit", "step", "late"])
def test_a_loss_that_is_no_number_warns_with_its_step(uf_engine, call):
    x = X.copy()
    x[7, 0] = np.nan
    block = uf.build(mlp_spec(), engine=uf_engine)
    trainer = uf.Trainer(block)
    with pytest.warns(UserWarning, match="nan at step 3") as caught:
        if call == "fit":
            trainer.fit((x, Y), batch_size=2, shuffle=False, epochs=2)
        for step in range({"fit": 0, "step": 4, "late": 40}[call]):
            if call == "late" and step == 3:
                block["fc.bias"].assign(np.full(3, np.nan))
            trainer.step((x if call == "step" else X)[2 * step % 12 :][:2], Y[:2])
    assert ours(caught) == 1


class Examples:
    def __init__(self, make):
        self.make, self.reads = make, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, at):
        self.reads += 1
        return self.make(at)


@pytest.mark.parametrize("sort", ["pairs", "dicts", "torch", "h5py", "big-endian", "objects"])
def test_every_form_of_the_same_data_trains_alike(uf_engine, sort, tmp_path):
    if sort == "torch":
        torch = need_torch()
        data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    elif sort == "h5py":
        file = pytest.importorskip("h5py").File(tmp_path / "data.h5", "w")
        data = file.create_dataset("x", data=X.astype(">f4")), file.create_dataset("y", data=Y)
    else:
        data = {
            "pairs": Examples(lambda at: (X[at], int(Y[at]))),
            "dicts": Examples(lambda at: {"input": X[at].tolist(), "labels": Y[at]}),
            "big-endian": (X.astype(">f8"), Y.astype(">i2")),
            "objects": (X, Y.astype(object)),
        }[sort]
    assert_close(trained(uf_engine, data), trained(uf_engine, (X, Y)), 1e-6)
    assert getattr(data, "reads", 28) == 4 + 2 * 12  # four show that it does not augment
    block = uf.build(mlp_spec(), engine=uf_engine)
    outputs = (
        block.predict(data[0], batch_size=5) if isinstance(data, tuple) else block.predict(data)
    )
    np.testing.assert_allclose(outputs, block.predict(X), atol=1e-6)


def test_examples_of_several_sizes_or_with_text_are_refused():
    trainer = uf.Trainer(uf.build(mlp_spec(), engine=uf.engines()[0]))
    for make, message in (
        (lambda at: (X[at, : 5 - at % 2], 0), "Pad"),
        (lambda at: (X[0], "a"), "'a'"),
    ):
        with pytest.raises(uf.DataError, match=message):
            trainer.fit(Examples(make))


@pytest.mark.parametrize("first", [nn.Identity(), nn.BatchNorm2d(3), nn.MaxPool2d(1)], ids=repr)
def test_integer_images_train_as_their_floats_do(uf_engine, first):
    (x, y), spec = images(), nn.Sequential(first, conv_spec())
    pixels = abs(x * 3).astype("uint8")
    expected = trained(uf_engine, (pixels.astype("float32"), y), spec)
    assert_close(trained(uf_engine, (pixels, y), spec), expected, 1e-5)
    assert uf.build(spec, engine=uf_engine).predict(pixels).dtype == np.float32


@pytest.mark.parametrize("form", ["arrays", "set", "step"])
def test_labels_that_are_a_dict_for_each_example_reach_the_model(uf_engine, form):
    class Detector(nn.Module):
        def __init__(self):
            self.head = nn.Linear(5, 2)

        def forward(self, pixel_values, labels):
            found = self.head(pixel_values)
            gaps = [ops.sum((found[at] - each["boxes"]) ** 2) for at, each in enumerate(labels)]
            return {"loss": sum(gaps)}

    block = uf.build(Detector(), engine=uf_engine)
    labels = [{"boxes": X[: 1 + at % 3, :2]} for at in range(12)]
    found = X @ block["head.weight"].numpy().T + block["head.bias"].numpy()
    expected = sum(
        ((row - each["boxes"]) ** 2).sum() for row, each in zip(found, labels, strict=True)
    )
    trainer, data = uf.Trainer(block, loss="model"), {"pixel_values": X, "labels": labels}
    if form == "set":
        data = Examples(lambda at: {"pixel_values": X[at], "labels": labels[at]})
    loss = trainer.step(data) if form == "step" else trainer.fit(data)[0]["loss"]
    assert float(loss) == pytest.approx(expected, rel=1e-5)


def test_an_empty_batch_is_refused(uf_engine):
    block, empty = uf.build(NORMED, engine=uf_engine), (X[:0], Y[:0])
    trainer = uf.Trainer(block)
    calls = trainer.fit, trainer.evaluate, lambda _: trainer.step(*empty)
    for call in (*calls, lambda _: block.predict(X[:0])):
        with pytest.raises(uf.DataError, match="no example"):
            call([empty])


@on(PLAIN)
def test_a_last_example_joins_the_batch_before_it_under_a_live_norm(flavour):  # noqa: F811
    fitted, stepped = flavour.wrap(), flavour.wrap()
    uf.Trainer(fitted).fit((X[:9], Y[:9]), batch_size=4, shuffle=False)
    trainer = uf.Trainer(stepped)
    trainer.step(X[:4], Y[:4]), trainer.step(X[4:9], Y[4:9])
    with pytest.raises(uf.DataError, match="more than one number"):
        trainer.step(X[:1], Y[:1])
    assert not changed(stepped, values(fitted))


def test_one_image_that_a_norm_sees_as_one_pixel_is_refused(uf_engine):
    spec = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 6), nn.BatchNorm2d(3), nn.Flatten())
    block, (x, y) = uf.build(spec, engine=uf_engine), images()
    trainer = uf.Trainer(block)
    trainer.step(x, y)
    before = values(block)
    with pytest.raises(uf.DataError, match="more than one number"):
        trainer.step(x[:1], y[:1])
    assert not changed(block, before)


def test_adam_counts_no_step_for_a_value_without_a_gradient(uf_engine):
    class Sometimes(nn.Module):
        def __init__(self):
            self.a, self.late = nn.Linear(5, 3), nn.Weight((3,))

        def forward(self, x):
            return self.a(x) + self.late if x.shape[0] == 12 else self.a(x)

    block = uf.build(Sometimes(), engine=uf_engine)
    uf.Trainer(block, optimizer=uf.optim.Adam(0.01)).fit([(X[:4], Y[:4])] * 5 + [(X, Y)])
    np.testing.assert_allclose(abs(block["late"].numpy()), 0.01, rtol=1e-3)


def test_predict_joins_the_batches_of_a_loader_and_leaves_a_models_own_batch_size(uf_engine):
    class Own(nn.Module):
        def forward(self, x, batch_size):
            return {"scaled": x * batch_size}

    block = uf.build(mlp_spec(), engine=uf_engine)
    loader = ((X[at : at + 5], Y[at : at + 5]) for at in range(0, 12, 5))
    np.testing.assert_allclose(block.predict(loader), block.predict(X), atol=1e-6)
    own = uf.build(Own(), engine=uf_engine)
    np.testing.assert_allclose(own.predict(X, batch_size=3)["scaled"], 3 * X)
    with pytest.raises(uf.DataError, match="one length"):
        uf.build(nn.ReLU(), engine=uf_engine).predict(iter([X, X[:, :2]]))


def test_batched_predict_holds_its_result_once_and_little_else(uf_engine):
    block = uf.build(nn.Linear(100, 100), engine=uf_engine)
    x = np.ones((6400, 100), "float32")
    block.predict(x[:64])
    peaks = []
    for _ in range(2):  # one run may also pay for growing a table of the interpreter's
        tracemalloc.start()
        outputs = block.predict(x, batch_size=64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert outputs.shape == x.shape and min(peaks) < 1.2 * outputs.nbytes


def test_a_batch_may_be_one_example_without_its_axis(uf_engine):
    spec = nn.Sequential(a=nn.Linear(5, 4), fc=nn.Linear(4, 3))
    ones = [(x[None], y[None]) for x, y in zip(X, Y, strict=True)]
    bare = trained(uf_engine, list(zip(X, Y, strict=True)), spec)
    assert_close(bare, trained(uf_engine, ones, spec), 1e-6)


def test_mxnet_does_not_drop_the_imaginary_part():
    need_mxnet()
    block = uf.build(mlp_spec(), engine="mxnet")
    before = values(block)
    with pytest.raises(uf.DataError, match="complex"):
        uf.Trainer(block).fit((X * 1j, Y))
    assert not changed(block, before)


Pair = namedtuple("Pair", "a b")


def own_loss_over(engine, make, loss):
    """The loss over a set of examples, and the outputs."""
    block = uf.build(nn.Linear(5, 2), engine=engine)
    trainer = uf.Trainer(block, loss=loss, optimizer=uf.optim.SGD(0.0))
    return trainer.fit(Examples(make), batch_size=6)[0]["loss"], block.predict(X)


def test_the_nested_targets_of_a_set_reach_a_loss_as_a_nest_of_batches(uf_engine):
    a, b = X[:, :2], X[:, 2:4] + 5

    def example(at):
        listed = [a[at], {"b": b[at]}]
        return X[at], {"listed": listed, "pair": Pair([at, 1.0], ({"a": a[at]},))}

    def loss(out, y):
        first, second = y["listed"]
        return (out - first) ** 2 + out * second["b"] + y["pair"].a * y["pair"].b[0]["a"]

    found, out = own_loss_over(uf_engine, example, loss)
    numbers = np.stack([np.arange(12), np.ones(12)], 1)  # a list of numbers is one array
    assert found == pytest.approx(((out - a) ** 2 + out * b + numbers * a).mean(), rel=1e-5)
    found, out = own_loss_over(
        uf_engine, lambda at: (X[at], [a[at], b[at]]), lambda out, y: out * y[0] + y[1]
    )
    assert found == pytest.approx((out * a + b).mean(), rel=1e-5)


def test_lists_of_targets_that_differ_in_length_are_refused(uf_engine):
    with pytest.raises(uf.DataError, match=r"list of 1 parts, and example \d+ one of 2"):
        own_loss_over(uf_engine, lambda at: (X[at], [X[at]] * (1 + (at > 0))), lambda out, y: out)
