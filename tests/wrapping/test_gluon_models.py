"""Wrapped Gluon blocks, and MXNet's own traps."""

import copy
import itertools

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values, vectors

pytest.importorskip("unifreeze_mxnet", exc_type=ImportError)
import mxnet as mx
from mxnet import autograd, gluon

from support.natives.on_mxnet import loop, make

X = mx.nd.array(vectors()[0])
LAYERS = {
    "Dense": (lambda: gluon.nn.Dense(3), (4, 2, 3)),
    "Dense over tokens": (lambda: gluon.nn.Dense(3, "tanh", flatten=False), (4, 2, 3)),
    "Conv1D": (lambda: gluon.nn.Conv1D(3, 2), (4, 2, 5)),
    "Conv2D": (lambda: gluon.nn.Conv2D(3, 2), (4, 2, 5, 5)),
    "Conv2DTranspose": (lambda: gluon.nn.Conv2DTranspose(3, 2), (4, 2, 5, 5)),
    "BatchNorm": (gluon.nn.BatchNorm, (4, 2, 5, 5)),
    "pinned BatchNorm": (lambda: gluon.nn.BatchNorm(use_global_stats=True), (4, 2, 5, 5)),
    "LayerNorm": (gluon.nn.LayerNorm, (4, 5)),
    "InstanceNorm": (lambda: gluon.nn.InstanceNorm(scale=True), (4, 2, 5)),
    "GroupNorm": (lambda: gluon.nn.GroupNorm(2), (4, 4, 5)),
    "PReLU": (gluon.nn.PReLU, (4, 5)),
    "LSTM": (lambda: gluon.rnn.LSTM(3), (4, 2, 5)),
    "GRUCell": (lambda: Unrolled(), (4, 5)),
}


class Unrolled(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.cell = gluon.rnn.GRUCell(5, input_size=5)

    def hybrid_forward(self, F, x):
        return self.cell(x, [x.tanh()])[0]


def backward(model, x=X):
    with autograd.record():
        output = model(x)
        loss = (output * mx.nd.arange(output.size).reshape(output.shape).cos()).sum()
    loss.backward()


@pytest.mark.parametrize("hybrid", [False, True], ids=["eager", "hybridized"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_mix_of_frozen_and_trainable_inputs_gets_the_unfrozen_gradients(name, hybrid):
    layer, shape = LAYERS[name][0](), LAYERS[name][1]
    layer.initialize(mx.init.Xavier() if name.startswith("Conv") else mx.init.Normal(0.5))
    layer.hybridize(hybrid)
    x = mx.nd.array(np.random.default_rng(0).normal(size=shape))
    x.attach_grad()
    backward(layer, x)
    block = uf.wrap(layer)
    expected = {path: block[path].native.grad().asnumpy() for path in block.get_trainable()}
    wanted = x.grad.asnumpy()
    for *flags, through in itertools.product([False, True], repeat=len(expected) + 1):
        if not any(flags) and not through:
            continue
        block.set_trainable(dict(zip(expected, flags, strict=True)))
        layer.collect_params().zero_grad()
        x = x.detach()
        if through:
            x.attach_grad()
        backward(layer, x)
        for path in itertools.compress(expected, flags):
            got = block[path].native.grad().asnumpy()
            np.testing.assert_allclose(got, expected[path], atol=1e-4, err_msg=f"{path} {flags}")
        if through:
            np.testing.assert_allclose(x.grad.asnumpy(), wanted, atol=1e-4)


def test_accumulating_gradients_survives_a_freeze():
    model = make("block")[0]
    model.head.weight.grad_req = "add"
    uf.wrap(model).freeze().unfreeze()
    assert (model.head.weight.grad_req, model.head.bias.grad_req) == ("add", "write")


def test_wrapping_adopts_the_flags_and_changes_nothing():
    model = make("block")[0]
    for layer in (model.layer1, model.bn):
        layer.collect_params().setattr("grad_req", "null")
    block = uf.wrap(model)
    assert [path for path, on in block.get_trainable().items() if on] == [
        *("layer10.weight", "layer10.bias", "head.weight", "head.bias")
    ]
    backward(model)
    assert not block["bn.running_mean"].numpy().any()  # the backward pass still stops short


def test_a_pinned_norm_takes_the_backward_pass_no_further_than_it_must():
    model = make("block")[0]
    block = uf.wrap(model).freeze().unfreeze("head", uf.role("statistic"))
    assert model.bn.beta.data().grad is not None
    block.freeze("bn")
    assert model.bn.beta.data().grad is None


def test_a_native_copy_keeps_its_state_and_trains_once_wrapped():
    model = make("block")[0]
    uf.wrap(model).freeze().unfreeze("head.bias")
    twin = uf.wrap(copy.deepcopy(model))
    before = values(twin)
    loop("block", twin, None)(*vectors())
    assert changed(twin, before) == {"head.bias"}


@pytest.mark.filterwarnings("ignore:Cannot decide type")
def test_a_frozen_model_exports_and_its_import_can_be_frozen_again(tmp_path):
    model = make("hybrid")[0]
    keys = list(model.collect_params())
    uf.wrap(model).freeze().unfreeze("head.bias")
    expected = model(X).asnumpy()
    assert list(model.collect_params()) == keys
    model.export(str(tmp_path / "net"))
    files = str(tmp_path / "net-symbol.json"), ["data"], str(tmp_path / "net-0000.params")
    imported = gluon.SymbolBlock.imports(*files)
    np.testing.assert_allclose(imported(X).asnumpy(), expected, atol=1e-6)
    block = uf.wrap(imported).freeze().unfreeze("layer1_bias", uf.role("statistic"))
    before = values(block)
    loop("symbol", block, None)(*vectors())
    assert changed(block, before) == {"layer1_bias", "bn_running_mean", "bn_running_var"}


def test_a_symbols_statistics_never_train_whatever_grad_req_says():
    model = make("symbol")[0]
    for parameter in model.collect_params().values():
        parameter._differentiable, parameter.grad_req = True, "write"
    block = uf.wrap(model)
    assert {p.path for p in block.parameters(uf.role("statistic"))} == {
        *("bn_running_mean", "bn_running_var")
    }
    assert model.params["bn_running_var"].grad_req == "null"
    assert [p.path for p in block.parameters(uf.role("norm_bias"))] == ["bn_beta"]


def test_a_symbol_says_why_it_takes_no_new_layers():
    with pytest.raises(uf.EngineError, match=r"fixed graph.*Sequential"):
        uf.wrap(make("symbol")[0]).replace("head", uf.nn.Linear(6, 2))


def test_replacing_a_layer_of_a_compiled_block_takes_effect():
    block = uf.wrap(make("hybrid")[0]).replace("head", gluon.nn.Conv1D(2, 1))
    block.replace("head", uf.nn.Linear(6, 2))
    assert block.native(X).shape == (8, 2)


def test_a_table_grows_inside_a_compiled_block():
    model = gluon.nn.HybridSequential()
    model.add(gluon.nn.Embedding(3, 2))
    model.initialize()
    model.hybridize()
    model(mx.nd.arange(3))
    table = uf.wrap(model)["0.weight"].grow(2)
    table.assign(np.arange(10).reshape(5, 2))
    assert model(mx.nd.array([4])).asnumpy().tolist() == [[8, 9]]


def test_a_built_trainer_follows_its_rate_and_a_new_layer():
    model = make("block")[0]
    block = uf.wrap(model)
    trainer = uf.optim.SGD(lr=0.1, momentum=0.9, groups={"head": {"lr": 1.0}}).build(block)
    backward(model)
    trainer.step(1)
    trainer.set_learning_rate(0.05)
    before = values(block.replace("head", uf.nn.Linear(6, 3)).freeze("layer1"))
    backward(model)
    gradient = model.head.weight.grad().asnumpy()
    assert uf.grad_norms(block)["grad/head/weight"] == pytest.approx(np.linalg.norm(gradient))
    assert "grad/layer1/weight" not in uf.grad_norms(block)
    trainer.step(2)
    moved = before["head.weight"] - block["head.weight"].numpy()
    np.testing.assert_allclose(moved, 0.5 * gradient / 2, atol=1e-6)
    assert not any(path.startswith("layer1.") for path in changed(block, before))


def test_a_trainer_mends_a_bias_that_a_helper_function_adds():
    def dense(F, x, weight, bias):
        return F.FullyConnected(x, weight, bias, num_hidden=3)

    class Own(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.weight = self.params.get("weight", shape=(3, 5), init="zeros")
            self.bias = self.params.get("bias", shape=(3,), init="zeros")

        def hybrid_forward(self, F, x, weight, bias):
            return dense(F, x, weight, bias)

    (model := Own()).initialize()
    block = uf.wrap(model).freeze("weight")
    uf.Trainer(block, loss="mse", optimizer=uf.optim.SGD(lr=1.0)).step(X, np.ones((8, 3)))
    np.testing.assert_allclose(block["bias"].numpy(), 2 / 3, atol=1e-6)


@pytest.mark.parametrize("own_loop", [False, True])
def test_statistics_are_read_after_the_backward_pass_that_moves_them(own_loop):
    block, (x, y) = uf.wrap(make()[0]), vectors()

    def backward(x, y):
        with autograd.record():
            loss = block.native(mx.nd.array(x)).sum()
        loss.backward()

    step = backward if own_loop else uf.Trainer(block).step
    x, y, mean = np.tile(x, (500, 1)), np.tile(y, 500), block["bn.running_mean"]
    for _ in range(30):
        step(x, y)
        at_once = mean.numpy() if own_loop else mean.native.data().asnumpy()
        mx.nd.waitall()
        np.testing.assert_array_equal(at_once, mean.numpy())


@pytest.mark.parametrize("sort", ["traced", "eager", "eager around a hybridized block", "built"])
def test_a_norm_that_is_called_twice_moves_in_the_order_of_its_calls(sort):
    class Siamese(gluon.HybridBlock if sort == "traced" else gluon.Block):
        def __init__(self, body):
            super().__init__()
            self.body, self.head = body, gluon.nn.Dense(3, in_units=5)

        def compare(self, x):
            first = self.body(x)
            return self.head(self.body(3 * x + 1) * first)

    if sort == "traced":
        Siamese.hybrid_forward = lambda self, F, x: self.compare(x)
    else:
        Siamese.forward = Siamese.compare
    if sort == "built":
        body = uf.build(uf.nn.BatchNorm1d(5), engine="mxnet").native
    else:
        body = gluon.nn.HybridSequential()
        body.add(gluon.nn.BatchNorm(in_channels=5))
        body.initialize()
        body.hybridize("hybridized" in sort)
    model = Siamese(body)
    model.head.initialize()
    trainer = uf.Trainer(uf.wrap(model))
    mean, variance = np.zeros(5), np.ones(5)
    for seed in range(2):
        x, y = vectors(seed=seed)
        trainer.step(x, y)
        for seen in (x, 3 * x + 1):
            mean = 0.9 * mean + 0.1 * seen.mean(0)
            variance = 0.9 * variance + 0.1 * seen.var(0, ddof=1 if sort == "built" else 0)
    norm = body if sort == "built" else body[0]
    np.testing.assert_allclose(norm.running_mean.data().asnumpy(), mean, atol=1e-5)
    np.testing.assert_allclose(norm.running_var.data().asnumpy(), variance, atol=1e-4)
