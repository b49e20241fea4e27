"""The frozen prefix of users' own models is found without changing them, or left alone."""

import copy
import random

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values, vectors


def fit_both_ways(make, data, cache="auto", **options):
    """The plan with the cache, after checking that it gives the values of a fit without."""
    results = []
    for mode in ("off", cache):
        block = make()
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=mode, **options)
        trainer.fit(data, epochs=3, batch_size=4)
        results.append(values(block))
    assert_close(*results, 1e-5)
    return trainer.plan


def torch_model(between):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.fc = (torch.nn.Linear(5, n) for n in (5, 5, 3))

        def forward(self, x):
            return self.fc(between(self, self.a(x).tanh()))

    torch.manual_seed(0)
    random.seed(0)
    return uf.wrap(Net()).freeze("a")


def in_place(net, x):
    x[:, 0] = 1
    out = net.b(x)
    out[:, 1:3] += x[:, :2]
    return out.view(x.shape[0], -1)


def reversed_gradient(net, x):
    import torch

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: -grad)

    return Reverse.apply(net.b(x))


@pytest.mark.parametrize(
    ("between", "words"),
    [
        (in_place, "cached"),
        (lambda net, x: net.b(x.t().contiguous().t() + x.sum(1, keepdim=True)), "cached"),
        (lambda net, x: net.b(x - x.mean(0)), "another output in another batch"),
        (lambda net, x: net.b(x if x.sum() > 0 else -x), "cannot trace"),
        (lambda net, x: net.b(x * random.random()), "random numbers outside torch"),
        (reversed_gradient, "other results"),
    ],
)
def test_torch_code_is_cached_only_where_results_stay(between, words):
    if words == "random numbers outside torch":  # tracing it draws one, so two runs differ
        trainer = uf.Trainer(torch_model(between))
        trainer.fit(vectors(9), epochs=2, batch_size=4)
        assert words in trainer.plan
    else:
        assert words in fit_both_ways(lambda: torch_model(between), vectors(9))


def test_a_torch_hook_sees_every_batch():
    block, calls = torch_model(lambda net, x: x), []
    block.native.a.register_forward_hook(lambda *args: calls.append(1))
    uf.Trainer(block).fit(vectors(8), epochs=3, batch_size=4)
    assert len(calls) == 6


@pytest.mark.parametrize("loss", ["model", "cross_entropy"])
def test_stock_bert_is_cached_below_its_last_layer(loss):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    config = transformers.BertConfig(num_hidden_layers=2, **sizes)
    model = transformers.BertForSequenceClassification(config)
    for layer in (model.dropout, *model.bert.encoder.layer[1].modules()):
        layer.p = 0.0
    quiet = copy.deepcopy(model)
    for layer in quiet.modules():
        layer.p = 0.0
    rng = np.random.default_rng(0)
    mask = np.arange(6) < rng.integers(2, 7, (9, 1))
    data = {"input_ids": rng.integers(0, 9, (9, 6)), "attention_mask": mask.astype(int)}
    data["labels"] = np.arange(9) % 2
    results = []
    for native, cache in ((quiet, "off"), (model, "inference")):
        block = uf.wrap(native, was_loaded=True, new="classifier").unfreeze("bert.encoder.layer.1")
        trainer = uf.Trainer(block, loss=loss, optimizer=uf.optim.SGD(0.5), cache=cache)
        trainer.fit(data, epochs=3, batch_size=4)
        results.append(values(block))
    assert "cached" in trainer.plan
    assert_close(*results, 1e-5)


def test_an_exported_convolution_is_folded_and_its_weights_stay():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bn = torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.BatchNorm2d(2)
            self.fc = torch.nn.Linear(32, 3)
            self.bn.running_var.fill_(3)

        def forward(self, x):
            out = self.bn(self.conv(x))
            out += x
            return self.fc(out.relu_().view(x.size(0), -1))

    def make():
        torch.manual_seed(0)
        return uf.wrap(Net(), was_loaded=True, new="fc")

    x = np.random.default_rng(0).normal(size=(9, 2, 4, 4))
    trainer = uf.Trainer(stepped := make(), optimizer=uf.optim.SGD(0.1))
    for rows in [slice(0, 4), slice(4, 8), slice(8, 9)] * 2:
        trainer.step(x[rows], (np.arange(9) % 3)[rows])
    trainer = uf.Trainer(fitted := make(), optimizer=uf.optim.SGD(0.1))
    trainer.fit((x, np.arange(9) % 3), epochs=2, batch_size=4, shuffle=False)
    assert "folded" in trainer.plan
    assert_close(values(fitted), values(stepped), 1e-5)


def test_nnx_and_linen_models_are_cached():
    flax = pytest.importorskip("flax")
    import jax
    from flax import nnx

    class Linen(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x, train):
            x = flax.linen.BatchNorm(use_running_average=not train)(flax.linen.Dense(4)(x))
            return flax.linen.Dense(3, name="fc")(x)

    def linen():
        variables = Linen().init(jax.random.key(0), vectors()[0], train=False)
        return uf.wrap(variables, forward=Linen(), was_loaded=True, new="fc")

    def module():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(5, 4, rngs=rngs), nnx.relu, nnx.Linear(4, 3, rngs=rngs)
        return uf.wrap(nnx.Sequential(*layers), was_loaded=True, new="layers.2")

    assert "cached" in fit_both_ways(linen, vectors(9))
    assert "cached" in fit_both_ways(module, vectors(9))


@pytest.mark.parametrize(
    ("base", "words"), [("HybridBlock", "cached"), ("Block", "not a HybridBlock")]
)
def test_gluon_models_are_cached_where_they_hybridize(base, words):
    pytest.importorskip("unifreeze_mxnet", exc_type=ImportError)
    import mxnet as mx

    def run(self, x):
        return self.fc(self.a(x))

    method = {"forward": run} if base == "Block" else {"hybrid_forward": lambda s, F, x: run(s, x)}

    def make():
        net = type("Net", (getattr(mx.gluon, base),), method)()
        net.a, net.fc = mx.gluon.nn.Dense(4, "tanh", in_units=5), mx.gluon.nn.Dense(3, in_units=4)
        mx.random.seed(0)
        net.initialize()
        return uf.wrap(net, was_loaded=True, new="fc")

    assert words in fit_both_ways(make, vectors(9))


def test_a_later_jax_fit_traces_nothing_anew_unless_a_setting_has_changed():
    nnx = pytest.importorskip("flax.nnx")
    traces = []

    class Net(nnx.Module):
        def __init__(self):
            self.a, self.fc = (nnx.Linear(5, n, rngs=nnx.Rngs(0)) for n in (5, 3))
            self.bounds = (-1.0, 1.0)

        def __call__(self, x):
            traces.append(self.bounds)
            return self.fc(self.a(x).clip(*self.bounds))

    results = []
    for cache in ("off", "auto"):
        block = uf.wrap(Net()).freeze("a")
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache)
        trainer.fit(vectors(), epochs=2)
        traces.clear()
        block["a.kernel"].assign(block["a.kernel"].numpy() * 2)
        trainer.fit(vectors(seed=1), epochs=2)
        assert not traces
        block.native.bounds = (0.0, 0.5)
        trainer.fit(vectors(), epochs=2)
        assert set(traces) == {(0.0, 0.5)}
        results.append(values(block))
    assert "cached" in trainer.plan
    assert_close(*results, 1e-6)
