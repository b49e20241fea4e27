"""A `Module`'s mode and noise, and the draws that a graph would keep as constants."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.random import rand

import unifreeze as uf
from support.methods import need_mxnet, need_torch
from unifreeze import nn, ops
from unifreeze.testing._fixtures import need_engine

X = np.zeros((4, 3), "float32")
UNNAMED = [np.random.rand]  # as SciPy holds the generator: under no name that could be replaced


class Code(nn.Module):
    def __init__(self, function, **layers):
        self.function = function
        vars(self).update(layers)

    def forward(self, x):
        return self.function(self, x)


def trainer_of(block, **options):
    return uf.Trainer(block, optimizer=uf.optim.SGD(0.0), **{"loss": "mse"} | options)


def with_head(function, engine):
    return uf.build(nn.Sequential(Code(function), nn.Linear(3, 3)), engine=engine)


@pytest.fixture(params=["jax", "mxnet"])
def graph_engine(request):
    need_engine(request.param, request.config)
    return request.param


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


@pytest.mark.parametrize(
    ("draw", "named"),
    [
        (lambda: np.random.normal(), "np.random.normal"),
        (lambda: random.random() < 2, "random.random"),
        (lambda: rand(), "np.random.rand"),
        (lambda: np.random.default_rng().normal(), r"an np.random.default_rng\(\) without a seed"),
    ],
)
def test_a_draw_that_would_be_a_constant_is_refused(graph_engine, other_thread, draw, named):
    before = np.random.normal, random.random, rand
    with pytest.raises(uf.EngineError, match=rf"Code.forward draws from {named}\..*uf.ops.normal"):
        trainer_of(with_head(lambda m, x: x + draw(), graph_engine)).step(X, X)
    assert (np.random.normal, random.random, rand) == before


def test_a_draw_by_no_known_name_shows_in_the_state(graph_engine, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # other tests leave idle threads
    with pytest.raises(uf.EngineError, match=r"global generator.*uf.ops.normal"):
        trainer_of(with_head(lambda m, x: x + UNNAMED[0](), graph_engine)).step(X, X)


def test_torchs_generator_and_one_that_a_module_holds_are_refused(graph_engine, monkeypatch):
    torch = need_torch()
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    with pytest.raises(uf.EngineError, match="draws from torch's global generator"):
        trainer_of(with_head(lambda m, x: x + torch.rand(1).item(), graph_engine)).step(X, X)
    rng = np.random.default_rng(0)
    holding = Code(lambda m, x: m.fc(x) + m.rng.normal(), rng=rng, fc=nn.Linear(3, 3))
    with pytest.raises(uf.EngineError, match='draws from the generator "rng"'):
        trainer_of(uf.build(holding, engine=graph_engine)).step(X, X)


def test_a_generator_that_a_forward_seeds_gives_a_constant(uf_engine, monkeypatch):
    torch = need_torch()
    monkeypatch.setattr(threading, "active_count", lambda: 1)

    def constant():
        drawn = torch.rand(1, generator=torch.Generator().manual_seed(0)).item()
        return drawn + np.random.default_rng(0).normal() + np.random.RandomState(0).rand()

    block = with_head(lambda m, x: x + float(constant()), uf_engine)
    expected = constant() * block["1.weight"].numpy().sum(1) + block["1.bias"].numpy()
    assert float(trainer_of(block).step(X, X)) == pytest.approx((expected**2).mean(), rel=1e-5)


def test_noise_in_validation_follows_the_seed_also_after_a_resume(uf_engine, tmp_path):
    def start(seed, cache):
        noisy = Code(lambda m, x: x + ops.normal(x) * ops.uniform(x))
        spec = nn.Sequential(nn.Linear(3, 3), noisy, nn.Linear(3, 3))
        block = uf.build(spec, engine=uf_engine).freeze("0")
        return trainer_of(block, loss=lambda out, y: out + ops.normal(y), seed=seed, cache=cache)

    options = {"batch_size": 2, "validation": (X, X)}
    trainer = start(seed=1, cache="auto")
    trainer.fit((X, X), **options)
    trainer.save(tmp_path / "run")
    (unbroken,) = trainer.fit((X, X), **options)
    val_loss = pytest.approx(unbroken["val_loss"])
    resumed = start(seed=2, cache="off")
    assert resumed.evaluate((X, X), batch_size=2)["loss"] != val_loss
    resumed.restore(tmp_path / "run")
    assert resumed.fit((X, X), **options) == [pytest.approx(unbroken)]
    # Each batch has noise of its own, and training draws what it would without validation.
    assert resumed.evaluate((X[:2], X[:2]))["loss"] != val_loss
    resumed.restore(tmp_path / "run")
    assert resumed.fit((X, X), batch_size=2)[0]["loss"] == pytest.approx(unbroken["loss"])


def test_the_draws_of_another_thread_and_of_a_loader_are_left_alone(uf_engine, other_thread):
    drawn = []

    def meanwhile(module, x):
        drawn.append(other_thread.submit(lambda: np.random.rand() + random.random()).result())
        return x

    class Loader:
        def __iter__(self):
            return ((np.random.rand(4, 3).astype("float32"), X) for _ in range(2))

    history = trainer_of(with_head(meanwhile, uf_engine)).fit(Loader(), epochs=2)
    assert len(set(drawn)) == len(drawn) > 0 and history[0]["loss"] != history[1]["loss"]


def test_a_draw_in_a_loss_is_fresh_or_refused(uf_engine):
    block = uf.build(nn.Linear(3, 3), engine=uf_engine)
    trainer = trainer_of(block, loss=lambda out, y: ops.sum(out) + np.random.rand())
    if uf_engine == "jax":
        with pytest.raises(uf.EngineError, match=r"The loss draws from np.random.rand"):
            trainer.step(X, X)
    else:
        assert float(trainer.step(X, X)) != float(trainer.step(X, X))


def test_noise_in_a_loss_alone_follows_the_seed(uf_engine):
    def losses():
        block = uf.build(nn.Linear(3, 3), engine=uf_engine)
        trainer = trainer_of(block, loss=lambda out, y: ops.sum(out + ops.uniform(y)))
        return [float(trainer.step(X, X)) for _ in range(2)]

    first = losses()
    assert losses() == first and first[0] != first[1]


@pytest.mark.parametrize("noise", [lambda x: ops.uniform(x) + 1, lambda x: 1.0])
def test_without_frozen_dropout_only_a_frozen_module_leaves_training_mode(uf_engine, noise):
    def noisy(module, x):
        return module.fc(x) + noise(x) if module.training else module.fc(x)

    def partly_frozen(module, x):
        return module.head(module.body(x) + (100 if module.training else 0) + 0 * ops.normal(x))

    spec = Code(partly_frozen, body=Code(noisy, fc=nn.Linear(3, 3)), head=nn.Linear(3, 3))
    block = uf.build(spec, engine=uf_engine).freeze("body")
    block["head.weight"].assign(np.eye(3))
    y = block.predict(X) + 100
    assert trainer_of(block).fit((X, y), epochs=1)[0]["loss"] > 0.99
    assert trainer_of(block, frozen_dropout=False).fit((X, y), epochs=1)[0]["loss"] < 1e-6


def test_noise_of_whole_numbers_is_float32_and_a_setting_may_be_named_training():
    for draw in (ops.normal, ops.uniform):
        assert draw(np.arange(3)).dtype == "float32"
        assert draw(np.ones(3, "float16")).dtype == "float16"
        assert draw(need_torch().arange(3)).dtype == need_torch().float32
    block = uf.build(Code(lambda m, x: x + m.training, training=5), engine="torch")
    assert (block.predict(X) == 5).all()


def test_on_jax_a_jitted_loop_of_ones_own_gets_fresh_noise_and_the_mode():
    jax, nnx = pytest.importorskip("jax"), pytest.importorskip("flax.nnx")
    spec = Code(lambda m, x: x + ops.normal(x) if m.training else x)
    model = uf.build(spec, engine="jax").native
    call = nnx.jit(lambda model: jax.vmap(model)(jax.numpy.asarray(X)))
    assert len(np.unique([call(model), call(model)])) == 2 * X.size
    model.eval()
    assert not call(model).any()
    with pytest.raises(uf.EngineError, match="inside a vmap"):
        trainer_of(with_head(lambda m, x: jax.vmap(ops.normal)(x), "jax")).step(X, X)


def test_in_an_equinox_model_each_example_gets_noise_of_its_own():
    jax, equinox = pytest.importorskip("jax"), pytest.importorskip("equinox")
    layers = [equinox.nn.Linear(3, 3, key=jax.random.key(0)), equinox.nn.Identity()]
    block = uf.wrap(equinox.nn.Sequential(layers))
    block.replace("layers.1", Code(lambda m, x: x + ops.normal(x)))
    spread = trainer_of(block, loss=lambda out, y: ops.var(out, axis=0))
    assert 0 < float(spread.step(X, X)) != float(spread.step(X, X))
    assert len(np.unique([block.predict(X), block.predict(X)])) == 2 * X.size


def test_on_mxnet_a_hybridized_block_around_a_module_with_a_mode_is_refused():
    mx = need_mxnet()
    outer = mx.gluon.nn.HybridSequential()
    outer.add(uf.build(Code(lambda m, x: x + m.training), engine="mxnet").native)
    outer.hybridize()
    with pytest.raises(uf.EngineError, match="one graph for both modes"):
        outer(mx.nd.array(X))
