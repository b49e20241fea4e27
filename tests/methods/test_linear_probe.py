"""`linear_probe` against scikit-learn, on the features that NumPy computes by hand."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, RidgeCV

import unifreeze as uf
from support import changed, values
from support.families import auto, stock
from support.files import some_engine
from unifreeze import nn
from unifreeze.recipes import _linear_fit, linear_probe

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 5)).astype("float32")
Y = (X[:, :3] + RNG.normal(size=(60, 3))).argmax(1)
LOGISTIC = {"C": 1 / _linear_fit._PENALTY, "tol": 1e-8}


def model(engine, outputs=3, bias=True):
    spec = nn.Sequential(body=nn.Linear(5, 6), act=nn.ReLU(), head=nn.Linear(6, outputs, bias))
    return uf.build(spec, engine=engine).freeze("body")


def standardised(net, centre=True):
    features = np.maximum(X @ net["body.weight"].numpy().T + net["body.bias"].numpy(), 0)
    variance = features.var(0) + _linear_fit._VARIANCE_FLOOR * features.var(0).mean()
    return (features - centre * features.mean(0)).astype("float64") / np.sqrt(variance)


def assert_fits(net, peer, centre=True):
    z = standardised(net, centre)
    expected = peer.fit(z, Y).predict_proba(z)
    np.testing.assert_allclose(softmax(net.predict(X), axis=1), expected, atol=5e-3)


def test_it_is_logistic_regression_and_changes_the_head_alone(uf_engine):
    net = model(uf_engine)
    before, flags = values(net), net.get_trainable()
    with uf.audit(net):
        assert linear_probe(net, (X, Y), batch_size=30) is net
    assert changed(net, before) == {"head.weight", "head.bias"}
    assert net.get_trainable() == flags
    assert_fits(net, LogisticRegression(**LOGISTIC))


def test_class_weights_a_loader_ignored_labels_and_a_layer_without_a_bias():
    counts = np.bincount(Y)
    loss = uf.losses.CrossEntropy(weight=1 / counts)
    batches = iter([(X[:25], Y[:25]), (X * 9, Y * 0 - 100), (X[25:], Y[25:])])
    net = linear_probe(model(some_engine(), bias=False), batches, loss=loss)
    peer = LogisticRegression(class_weight="balanced", fit_intercept=False, **LOGISTIC)
    assert_fits(net, peer, centre=False)


def test_several_labels_are_each_fitted_against_the_rest():
    y = np.column_stack([Y == 0, X[:, 4] > 0, Y >= 0])
    net = linear_probe(model(some_engine()), (X, y), loss="binary_cross_entropy")
    z, chances = standardised(net), expit(net.predict(X))
    for at in (0, 1):
        expected = LogisticRegression(**LOGISTIC).fit(z, y[:, at]).predict_proba(z)[:, 1]
        np.testing.assert_allclose(chances[:, at], expected, atol=5e-3)
    assert chances[:, 2].min() > 0.99


def test_a_regression_is_ridge_at_any_scale():
    y = 5000 + 300 * X[:, 0]
    net = linear_probe(model(some_engine(), outputs=1), (X, y), loss="mse")
    z = standardised(net)
    expected = RidgeCV(_linear_fit._RIDGE_PENALTIES).fit(z, y).predict(z)
    np.testing.assert_allclose(net.predict(X)[:, 0], expected, rtol=1e-4)


class HeadFirst(nn.Module):
    def __init__(self, width: int):
        self.head = nn.Linear(width, 3)
        self.body = nn.Linear(5, width)
        self.middle = nn.Linear(width, width)

    def forward(self, x):
        return self.head(self.middle(self.body(x)))


@pytest.mark.parametrize("width", [3, 6])  # at 3, every layer has the output's width
def test_the_head_is_the_layer_that_runs_last(width):
    net = uf.build(HeadFirst(width), engine=some_engine())
    features = net["middle"].predict(net["body"].predict(X))
    alone = linear_probe(uf.build(nn.Linear(width, 3), engine=some_engine()), (features, Y))
    before = values(net)
    linear_probe(net, (X, Y))
    assert changed(net, before) == {"head.weight", "head.bias"}
    np.testing.assert_allclose(net.predict(X), alone.predict(features), atol=1e-2)
    with pytest.raises(uf.PolicyError, match='write to "head"'):
        linear_probe(net.freeze(), (X, Y))


def test_flax_stores_its_kernel_the_other_way_round():
    nnx = pytest.importorskip("flax.nnx")
    net = uf.wrap(nnx.Sequential(nnx.Linear(5, 3, rngs=nnx.Rngs(0))))
    ours = uf.build(nn.Linear(5, 3), engine="jax")
    fitted = [linear_probe(each, (X, Y)).predict(X) for each in (net, ours)]
    np.testing.assert_allclose(*fitted, atol=1e-4)


@pytest.mark.parametrize("family", ["distilbert", "roberta"])
def test_a_new_dense_layer_of_transformers_passes_the_first_token_on(tmp_path, family):
    stock(tmp_path, family, "bare")
    native, info = auto("sequence").from_pretrained(
        tmp_path, num_labels=3, output_loading_info=True
    )
    net = uf.wrap(native, was_loaded=True, new=info)
    ids = [RNG.integers(2, 20, length).tolist() for length in RNG.integers(2, 7, 30)]
    texts = uf.data.Sequences(input_ids=ids, labels=Y[:30])
    linear_probe(net, texts, batch_size=8)
    assert sum(value.size for value in net.parameters() if value.trainable) == 3 * (16 + 1)
    body = uf.wrap(native.base_model)
    first = np.stack([body.predict(np.array([each]))["last_hidden_state"][0, 0] for each in ids])
    alone = linear_probe(uf.build(nn.Linear(16, 3), engine="torch"), (first, Y[:30]))
    ours, expected = net.predict(texts)["logits"], alone.predict(first)
    np.testing.assert_allclose(softmax(ours, axis=1), softmax(expected, axis=1), atol=0.03)


def test_what_it_cannot_fit_is_refused_and_changes_nothing():
    net = model(some_engine())
    squashed = uf.build(nn.Sequential(net=net, act=nn.Sigmoid()))
    before = values(net)
    for block, data, options, words in (
        (net, (X, Y + 1), {}, "a label is 3"),
        (net, (X, Y), {"loss": "model"}, "use a Trainer"),
        (net, (X, Y), {"loss": "mse"}, "a target for each output"),
        (net, (X, X[:, :3]), {"loss": "binary_cross_entropy"}, "from 0 to 1"),
        (net, (X * np.nan, Y), {}, "NaN"),
        (net, (X[:, None], Y), {}, "one vector for each example"),
        (net["act"], (X, Y), {}, "no linear layer"),
        (net["body"], (X, Y), {}, "frozen"),
        (squashed, (X, Y), {}, "not that of its last linear layer"),
    ):
        with pytest.raises(uf.UnifreezeError, match=words):
            linear_probe(block, data, **options)
    assert not changed(net, before)


def test_a_fit_keeps_of_its_prior_what_the_data_does_not_speak_of():
    prior = _linear_fit.Linear(np.full((3, 6), 2.0) * [[1], [0], [-1]], np.zeros(3))
    features = np.column_stack([X, np.zeros(60, "float32")])
    fitted = _linear_fit.fit_linear(features, Y, _linear_fit.Objective("cross_entropy"), prior)
    np.testing.assert_allclose(fitted.weight[:, 5], [2, 0, -2], atol=1e-6)
    assert (fitted(features).argmax(1) == Y).mean() > (prior(features).argmax(1) == Y).mean() + 0.1
