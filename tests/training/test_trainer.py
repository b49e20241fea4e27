import os
import signal

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, mlp_spec, values, vectors
from unifreeze import nn


@pytest.fixture
def net(uf_engine):
    return uf.build(mlp_spec(), engine=uf_engine)


def test_cross_entropy_ignores_minus_100_at_any_batch_size(net):
    x, y = np.random.default_rng(0).normal(size=(5, 2, 5)), np.full((5, 2), -100)
    y[:3, 0], y[2, 1] = [0, 1, 2], 1
    logits = net.predict(x)[y >= 0]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(4), y[y >= 0]]
    expected = {"loss": losses.mean(), "accuracy": (logits.argmax(1) == y[y >= 0]).mean()}
    trainer = uf.Trainer(net)
    assert trainer.evaluate((x, y), batch_size=3) == pytest.approx(expected, abs=1e-5)
    assert float(trainer.step(x, y)) == pytest.approx(expected["loss"], abs=1e-5)
    assert float(trainer.step(x, np.full((5, 2), -100))) == 0


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy"])
def test_a_flat_target_meets_a_column_of_outputs_without_broadcasting(uf_engine, loss):
    net = uf.build(nn.Linear(5, 1), engine=uf_engine)
    x, y = vectors()[0], np.arange(8) % 2
    out, bias = net.predict(x)[:, 0], net["bias"].numpy()
    expected = (out - y) ** 2 if loss == "mse" else np.log1p(np.exp(out)) - out * y
    slope = 2 * (out - y) if loss == "mse" else 1 / (1 + np.exp(-out)) - y
    trainer = uf.Trainer(net, loss=loss, optimizer=uf.optim.SGD(1.0))
    assert ("accuracy" in trainer.evaluate((x, y))) == (loss != "mse")
    assert float(trainer.step(x, y)) == pytest.approx(expected.mean(), abs=1e-5)
    assert net["bias"].numpy() == pytest.approx(bias - slope.mean(), abs=1e-5)


def test_a_loss_may_be_a_function_in_the_engines_operations(net):
    twin, data = uf.build(mlp_spec(), engine=net.engine), (vectors()[0], np.ones((8, 3)))
    uf.Trainer(net.freeze("a"), loss=lambda out, y: (out - y) ** 2).fit(data, epochs=2)
    uf.Trainer(twin.freeze("a"), loss="mse").fit(data, epochs=2)
    assert_close(values(net), values(twin), 1e-6)


def test_fit_reports_each_epoch_to_the_callbacks_and_runs_on_across_calls(net, capsys):
    seen, trainer = [], uf.Trainer(net, optimizer=uf.optim.Adam(0.05))
    history = trainer.fit(vectors(), epochs=3, validation=vectors(), callbacks=[seen.append])
    assert seen == history
    assert history[-1]["val_loss"] == pytest.approx(trainer.evaluate(vectors())["loss"])
    assert history[-1]["loss"] < history[0]["loss"]
    assert not capsys.readouterr().err
    assert trainer.fit(vectors(), progress=True)[0]["epoch"] == 4
    assert "epoch 4/4" in capsys.readouterr().err


def test_lists_of_batches_and_data_loaders_train_like_arrays(uf_engine):
    torch = pytest.importorskip("torch")
    x, y = vectors()
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    results = []
    for data in (
        (x, y),
        (x.astype("float64").tolist(), y.tolist()),
        [(x[:4], y[:4]), (x[4:], y[4:])],
        torch.utils.data.DataLoader(dataset, batch_size=4),
    ):
        net = uf.build(mlp_spec(), engine=uf_engine)
        uf.Trainer(net).fit(data, batch_size=4, shuffle=False)
        results.append(values(net))
        assert_close(results[-1], results[0], 1e-7)


def test_dropout_and_order_derive_from_the_seed_and_the_step(uf_engine):
    def losses(seed, shuffle):
        net = uf.build(nn.Sequential(nn.Dropout(0.5), nn.Linear(5, 3)), engine=uf_engine)
        trainer = uf.Trainer(net, optimizer=uf.optim.SGD(0.0), seed=seed)
        return [epoch["loss"] for epoch in trainer.fit(vectors(), epochs=2, shuffle=shuffle)]

    assert losses(1, True) == losses(1, True)
    assert len({*losses(1, False), *losses(2, False)}) == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda x, y: (x, y[:3]), "different numbers of examples"),
        (lambda x, y: (x, y + 1), "class 3 is outside"),
        (lambda x, y: (x, y - 1), "class -1 is outside"),
        (lambda x, y: (x, np.eye(3)[y]), "argmax"),
        (lambda x, y: (x, y + 0.5), "whole class numbers"),
        (lambda x, y: (x[:0], y[:0]), "no example"),
        (lambda x, y: x, r"\(x, y\) pair"),
        (lambda x, y: iter([(x, y)]), "only once"),
        (lambda x, y: [], "no batch"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(net, data, message):
    before = values(net)
    with pytest.raises(uf.DataError, match=message):
        uf.Trainer(net).fit(data(*vectors()), epochs=2)
    assert not changed(net, before)


def test_a_bad_class_in_a_later_step_changes_nothing(uf_engine):
    net = uf.build(nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)), engine=uf_engine)
    trainer, (x, y) = uf.Trainer(net), vectors()
    trainer.step(x, y)
    before = values(net)
    with pytest.raises(uf.DataError):
        trainer.step(x, y + 5)
    assert not changed(net, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "crossentropy"}, "Nearest: cross_entropy"),
        ({"optimizer": uf.optim.SGD}, r"SGD\(lr"),
        ({"optimizer": "adam"}, r"uf\.optim"),
        ({"cache": True}, '"auto"'),
        ({"clip_norm": 0}, "above 0"),
        ({"device": "tpu:7"}, "no device"),
    ],
)
def test_bad_options_fail_when_the_trainer_is_made(net, options, message):
    with pytest.raises(uf.UnifreezeError, match=message):
        uf.Trainer(net, **options)


def test_a_native_optimizer_trains_and_keeps_its_momentum_across_a_change_of_policy(net):
    if net.engine == "jax":
        native = pytest.importorskip("optax").sgd(0.1, momentum=0.9)
    elif net.engine == "torch":
        native = lambda params: pytest.importorskip("torch").optim.SGD(params, 0.1, momentum=0.9)  # noqa: E731
    else:
        options = {"learning_rate": 0.1, "momentum": 0.9}
        native = lambda params: pytest.importorskip("mxnet").gluon.Trainer(params, "sgd", options)  # noqa: E731
    twin = uf.build(mlp_spec(), engine=net.engine, device="cpu")
    for block, optimizer in ((net, native), (twin, uf.optim.SGD(0.1, momentum=0.9))):
        trainer = uf.Trainer(block.freeze("a"), optimizer=optimizer)
        trainer.fit(vectors(), batch_size=4)
        block.unfreeze("a").freeze("b")
        trainer.fit(vectors(), batch_size=4)
    assert_close(values(net), values(twin), 1e-6)


def test_optax_adam_restarts_with_a_warning_when_more_trains():
    optax = pytest.importorskip("optax")
    net = uf.build(mlp_spec(), engine="jax").freeze("a")
    trainer = uf.Trainer(net, optimizer=optax.adam(0.01))
    trainer.step(*vectors())
    before = values(net.unfreeze())
    with pytest.warns(UserWarning, match="restarts"):
        trainer.step(*vectors())
    assert abs(net["a.bias"].numpy() - before["a.bias"]) == pytest.approx(0.01, rel=1e-3)


def test_jax_donates_only_arrays_that_nobody_else_holds():
    pytest.importorskip("jax")
    import weakref

    net = uf.build(mlp_spec(), engine="jax")
    trainer = uf.Trainer(net)
    for _ in range(2):
        kept = net["fc.weight"].native[...]
        copy = np.array(kept)
        trainer.step(*vectors())
        np.testing.assert_array_equal(kept, copy)
    unheld = weakref.ref(net["b.weight"].native[...])
    address = unheld().unsafe_buffer_pointer()
    trainer.step(*vectors())
    assert net["b.weight"].native[...].unsafe_buffer_pointer() == address


def test_torch_trains_16_bit_values_whole_and_leaves_modes_and_random_state():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(5, 40)).bfloat16().eval()
    block, state = uf.wrap(model), torch.get_rng_state()
    before = block["1.weight"].numpy()
    uf.Trainer(block, optimizer=uf.optim.SGD(1.0, weight_decay=100)).step(*vectors())
    assert (block["1.weight"].numpy() != before).all()
    assert not model[0].training
    assert torch.equal(torch.get_rng_state(), state)


def test_ctrl_c_waits_for_the_step_and_fit_goes_on_where_it_stopped(net):
    def rate(step, interrupt):
        if interrupt and step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return 0.1

    twin = uf.build(mlp_spec(), engine=net.engine)
    trainer = uf.Trainer(net, optimizer=uf.optim.SGD(lambda step: rate(step, True)))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(vectors(), batch_size=2)
    trainer.fit(vectors(), batch_size=2)
    uf.Trainer(twin, optimizer=uf.optim.SGD(0.1)).fit(vectors(), batch_size=2)
    assert not changed(net, values(twin))


def test_mxnet_is_imported_without_lasting_changes_to_numpy():
    pytest.importorskip("unifreeze_mxnet", exc_type=ImportError)
    assert "bool" not in vars(np)


def test_on_mxnet_a_frozen_term_of_a_sum_does_not_spoil_the_gradient_of_the_other():
    pytest.importorskip("unifreeze_mxnet", exc_type=ImportError)
    from mxnet import gluon

    class Sum(gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            return F.mean(self.fixed(x) + self.trained(x), axis=1)

    model = Sum()
    model.fixed, model.trained = (gluon.nn.Dense(3, flatten=False, in_units=3) for _ in range(2))
    model.initialize()
    net = uf.wrap(model).freeze("fixed")
    x, y = np.random.default_rng(0).normal(size=(2, 4, 3)), np.ones((2, 3))
    slope = 2 * (net.predict(x) - y) / y.size
    uf.Trainer(net, loss="mse", optimizer=uf.optim.SGD(1.0)).step(x, y)
    assert net["trained.bias"].numpy() == pytest.approx(-slope.sum(0), abs=1e-5)


def test_hooks_on_built_torch_layers_see_every_call():
    torch = pytest.importorskip("torch")
    net, calls = uf.build(nn.Sequential(mlp_spec()), engine="torch"), []
    net["0"].native.register_forward_pre_hook(lambda *args: calls.append("group"))
    net["0.b"].native.register_forward_hook(lambda *args: calls.append("layer"))
    net.predict(vectors()[0])
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: calls.append("any")):
        net.predict(vectors()[0])
    assert (calls.count("group"), calls.count("layer"), calls.count("any")) == (2, 2, 6)
