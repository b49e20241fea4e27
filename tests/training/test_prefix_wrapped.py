"""The frozen prefix of users' own models is found without changing them, or left alone."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, mlp_spec, values, vectors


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
    if base == "Block":
        with pytest.warns(UserWarning, match="keeps its dropout"):
            uf.Trainer(make(), frozen_dropout=False).step(*vectors())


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


def custom(engine, code, hybridized=False):
    """A frozen `a` and a head, with `code(net, x, the engine's operations)` before the head."""
    if engine not in uf.engines():
        pytest.skip(f"{engine} does not work here")
    if engine == "jax":
        import jax
        from flax import nnx

        class Net(nnx.Module):
            def __init__(self):
                self.a, self.fc = (nnx.Linear(5, n, rngs=nnx.Rngs(0)) for n in (5, 3))

            def __call__(self, x):
                return self.fc(code(self, x, jax.numpy))

        net = Net()
    else:
        import mxnet as mx

        class Net(mx.gluon.HybridBlock):
            def __init__(self):
                super().__init__()
                self.a, self.fc = (mx.gluon.nn.Dense(n, in_units=5) for n in (5, 3))

            def hybrid_forward(self, F, x):
                return self.fc(code(self, x, F))

        mx.random.seed(0)
        (net := Net()).initialize()
        net.hybridize(hybridized)
    net.config, net.calls = SimpleNamespace(scale=0.5), 0
    return uf.wrap(net).freeze("a")


def inside_jit(net, x, jnp):
    import jax

    return net.a(jax.jit(lambda x: x / jnp.abs(x).max())(x))


MIXING = [
    ("jax", lambda net, x, jnp: net.a(x / jnp.abs(x).max())),
    ("jax", lambda net, x, jnp: net.a(x / jnp.maximum(x.max(), 1.4))),
    ("jax", lambda net, x, jnp: net.a(x / len(x))),
    ("jax", lambda net, x, jnp: net.a(x) + jnp.arange(len(x))[:, None]),
    ("jax", lambda net, x, jnp: net.a(jnp.roll(x, 1, 0))),
    ("jax", lambda net, x, jnp: (h := net.a(x)) - h.mean(0)),
    ("jax", inside_jit),
    ("mxnet", lambda net, x, F: net.a(F.broadcast_div(x, x.abs().max()))),
    ("mxnet", lambda net, x, F: net.a(F.broadcast_div(x, F.ones_like(x).sum(0, keepdims=True)))),
    ("mxnet", lambda net, x, F: net.a(F.softmax(x, axis=0))),
    ("mxnet", lambda net, x, F: net.a(F.reverse(x, 0))),
]


@pytest.mark.parametrize(("engine", "code"), MIXING)
def test_a_graph_that_mixes_examples_gives_the_values_of_a_fit_without_the_cache(engine, code):
    x, y = vectors(10)
    x[:, 0] = 1.3  # so that the first batch's maximum does not tell
    fit_both_ways(lambda: custom(engine, code), (np.clip(x, -1.3, 1.3 + y[:, None] // 2), y))


class Flipping:
    """An array that flips whole batches at random."""

    def __init__(self, array):
        self.array, self.shape, self.rng = array, array.shape, np.random.default_rng(0)

    def __getitem__(self, rows):
        return self.array[rows][:, :: self.rng.choice([1, -1])]


def test_an_array_may_give_other_examples_at_each_read(uf_engine):
    (x, y), results = vectors(10), []
    for cache in ("off", "auto"):
        net = uf.build(mlp_spec(), engine=uf_engine).freeze("a")
        uf.Trainer(net, cache=cache).fit((Flipping(x), y), epochs=4, batch_size=4)
        results.append(values(net))
    assert_close(*results, 1e-6)


@pytest.mark.parametrize("cache", ["auto", "off"])
@pytest.mark.parametrize("engine", ["jax", "mxnet"])
@pytest.mark.parametrize("by", ["callback", "fits", "steps"])
def test_a_changed_setting_is_followed(engine, cache, by):
    def double(metrics=None):
        block.native.config.scale *= 2

    (x, y), block = vectors(), custom(engine, lambda net, x, _: net.a(x) * net.config.scale)
    expected = custom(engine, lambda net, x, _: net.a(x) * scale)
    for scale in (0.5, 1.0):  # noqa: B007
        uf.Trainer(expected, optimizer=uf.optim.SGD(0.1)).step(x, y)
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache)
    if by == "callback":
        trainer.fit((x, y), epochs=2, callbacks=[double])
    for _ in range(2 * (by != "callback")):
        trainer.fit((x, y)) if by == "fits" else trainer.step(x, y)
        double()
    assert_close(values(block), values(expected), 1e-6)


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("ramp", [False, True])
def test_gluon_code_runs_as_often_as_gluon_would_run_it(hybridized, ramp):
    def counting(net, x, F):
        net.calls += 1
        return net.a(x * (net.calls / 9 if ramp else 0.1 if net.calls <= 4 else 1))

    expected, block = (custom("mxnet", counting, hybridized) for _ in range(2))
    import mxnet as mx

    x, y = vectors(8)
    optimizer = mx.gluon.Trainer(expected.native.collect_params(), "sgd", {"learning_rate": 0.1})
    for rows in [slice(0, 4), slice(4, 8)] * 4:
        with mx.autograd.record():
            output = expected.native(mx.nd.array(x[rows]))
            loss = mx.gluon.loss.SoftmaxCELoss()(output, mx.nd.array(y[rows]))
        loss.backward(), optimizer.step(4)
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1))
    trainer.fit((x, y), epochs=4, batch_size=4, shuffle=False)
    assert block.native.calls == expected.native.calls
    assert_close(values(block), values(expected), 1e-6)


def test_gluon_code_may_write_to_a_frozen_value():
    def shrinking(net, x, F):
        net.a.weight.data()[:] *= 0.9
        return net.a(x)

    x, y = vectors(4)
    data = np.tile(x, (3, 1)), np.tile(y, 3)  # so that examples come again within an epoch
    fit_both_ways(lambda: custom("mxnet", shrinking), data)


def test_jax_follows_an_array_in_a_config():
    block = custom("jax", lambda net, x, _: net.a(x) * net.config.scale)
    block.native.config.scale = np.ones(5, "f")
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.0))
    first = trainer.fit(vectors())[0]["loss"]
    block.native.config.scale *= 0
    assert first != trainer.fit(vectors())[0]["loss"] == pytest.approx(np.log(3))


def test_gluon_code_that_asks_for_recording_or_passes_out_is_obeyed():
    def hybrid_forward(self, F, x):
        F.relu(h := self.a(x), out=h)
        return self.fc(h)

    def recording(net, x, F):
        import mxnet as mx

        return F.relu(net.a(x)) * mx.autograd.is_recording()

    blocks = [custom("mxnet", code) for code in (lambda n, x, F: F.relu(n.a(x)), recording, None)]
    type(blocks[2].native).hybrid_forward = hybrid_forward
    losses = [float(uf.Trainer(block).step(*vectors())) for block in blocks]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-7)


def test_a_frozen_value_that_a_loader_changes_is_followed(uf_engine):
    def loader(net):
        for _ in range(6):
            yield vectors()
            native = net["a.bias"].native
            if uf_engine == "jax":
                native[...] = native[...] + 1
            else:
                (native.data if uf_engine == "torch" else native.data()).__iadd__(1)

    fitted, stepped = (uf.build(mlp_spec(), engine=uf_engine).freeze("a") for _ in range(2))
    uf.Trainer(fitted, optimizer=uf.optim.SGD(0.1)).fit(loader(fitted))
    trainer = uf.Trainer(stepped, optimizer=uf.optim.SGD(0.1))
    for batch in loader(stepped):
        trainer.step(*batch)
    assert_close(values(fitted), values(stepped), 1e-6)


@pytest.mark.parametrize("engine", ["jax", "mxnet"])
def test_inference_covers_stochastic_depth_in_a_graph(engine):
    def make(rate):
        block = custom(engine, lambda net, x, _: x + net.path(net.a(x)))
        block.native.path = (jax_drop_path if engine == "jax" else gluon_drop_path)(rate)
        return block

    results = []
    for rate, cache in ((0.0, "off"), (0.5, "inference"), (0.5, "auto")):
        uf.Trainer(block := make(rate), cache=cache).fit(vectors(), epochs=2)
        results.append(block["fc.bias"].numpy())
    assert abs(results[0] - results[1]).max() < 1e-7 < abs(results[0] - results[2]).max()


def jax_drop_path(rate):
    import jax
    from flax import nnx

    class DropPath(nnx.Module):
        def __init__(self):
            self.rngs, self.deterministic = nnx.Rngs(1), False

        def __call__(self, x):
            if self.deterministic:
                return x
            return x * jax.random.bernoulli(self.rngs(), 1 - rate, (len(x), 1))

    return DropPath()


def gluon_drop_path(rate):
    import mxnet as mx

    class DropPath(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            if not mx.autograd.is_training():
                return x
            return F.broadcast_mul(x, F.random.uniform_like(x.sum(1, keepdims=True)) >= rate)

    return DropPath()
