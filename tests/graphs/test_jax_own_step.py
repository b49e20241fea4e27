"""`unifreeze_jax.fast` gives what the user's own step gives, and runs the frozen layers once."""

from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")
pytest.importorskip("flax")
eqx = pytest.importorskip("equinox")

import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402
from flax import linen, nnx  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402

import unifreeze as uf  # noqa: E402
import unifreeze_jax as ufj  # noqa: E402
from unifreeze_jax._own_loop._cut_step import CutStep  # noqa: E402

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(10, 5)).astype("float32"), RNG.integers(0, 3, 10)
KEY = jax.random.key(0)


def batches(size=10, epochs=3):
    """Shuffled batches of 4, with a short last one if the size leaves one."""
    for epoch in range(epochs):
        order = np.random.default_rng(epoch).permutation(size)
        yield from ((X[rows], Y[rows]) for rows in np.split(order, range(4, size, 4)))


def loss_of(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if hasattr(one, "dtype"):
            assert jax.typeof(one) == jax.typeof(other)
            if jnp.issubdtype(one.dtype, jax.dtypes.prng_key):
                one, other = jax.random.key_data(one), jax.random.key_data(other)
            np.testing.assert_allclose(one, other, atol=1e-5)
        else:
            assert one == other


def drawn(shapes):
    """A tree of these shapes, filled by NumPy, which needs no compiling."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: jnp.asarray(rng.uniform(0.1, 0.6, a.shape).astype("f")), shapes)


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch on which a prefix has run."""
    sizes, features = [], CutStep.features

    def counted(self, batch):
        sizes.append(batch.size)
        return features(self, batch)

    monkeypatch.setattr(CutStep, "features", counted)
    return sizes


# NNX


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.a, self.norm = nnx.Linear(5, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs)
        self.b, self.drop = nnx.Linear(5, 5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.b(nnx.relu(self.norm(self.a(x)))))))


def test_an_nnx_step_updates_in_place_and_follows_the_policy(computed):
    tx = optax.sgd(0.1, momentum=0.9)

    @nnx.jit
    def step(model, optimizer, metric, batch):
        loss, grads = nnx.value_and_grad(lambda m: loss_of(m(batch["x"]), batch["y"]))(model)
        optimizer.update(model, grads)
        metric.update(values=loss)
        return loss

    def run(speed_up):
        block = uf.wrap(model := Net(), was_loaded=True, new="head")
        objects = model, nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.metrics.Average()
        own, kernel = speed_up(step, block), model.a.kernel
        losses = [own(*objects, {"x": x, "y": y}) for x, y in batches(8)]
        block.unfreeze("b")
        losses += [own(*objects, {"x": x, "y": y}) for x, y in batches(8)]
        assert model.a.kernel is kernel
        return own, (losses, nnx.state(objects))

    fast, ours = run(partial(ufj.fast, batch="batch"))
    assert_same(ours, run(lambda step, block: step)[1])
    assert computed == [4] * 2 * (2 + 1)  # for each policy one epoch, and the check of first hits
    assert 'where "b.kernel" trains' in fast.plan and "32 examples hit and 16 missed" in fast.plan


@pytest.mark.parametrize("bare", [False, True], ids=["variables", "bare array"])
def test_an_nnx_step_sees_what_changes_between_its_calls(bare):
    @nnx.jit
    def step(model, x):
        model.calls[...] += 1
        if bare:
            model.total += 1
        return model(x)

    def run(speed_up):
        model = Net()
        model.calls = nnx.Variable(jnp.zeros(()))
        if bare:
            model.total = jnp.zeros(())
        own = speed_up(step, uf.wrap(model, was_loaded=True, new="head"))
        outputs = [own(model, X)]
        model.calls = nnx.Variable(model.calls[...])
        outputs.append(own(model, X))
        model.a.bias[...] += 1
        outputs.append(own(model, X))
        model.eval()
        return own, (outputs, own(model, X), nnx.state(model))

    fast, ours = run(partial(ufj.fast, batch=1))
    assert_same(ours, run(lambda step, block: step)[1])
    assert "10 examples hit and 30 missed" in fast.plan  # only the second call


def test_an_nnx_step_that_changes_its_modules_runs_as_it_is_written():
    @nnx.jit
    def step(model, x):
        model.sow(nnx.Intermediate, "logits", model(x))

    fast = ufj.fast(step, uf.wrap(model := Net(), was_loaded=True, new="head"), batch=1)
    fast(model, X)
    assert len(model.logits) == 1 and "changes the attributes of its modules" in fast.plan


# Linen


class Layers(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(5, name="a")(x)
        x = linen.relu(linen.BatchNorm(not train, name="norm")(x))
        x = linen.Dropout(0.5, deterministic=not train)(linen.Dense(5, name="b")(x))
        return linen.Dense(3, name="head")(x)


def linen_block():
    variables = drawn(jax.eval_shape(lambda: Layers().init(KEY, X, False)))
    return uf.wrap(variables, was_loaded=True, new="head")


def test_a_train_state_with_masked_updates_donation_a_key_and_a_short_batch(computed):
    block = linen_block()
    apply, tx = ufj.pinned(Layers().apply, block), ufj.masked(optax.sgd(0.1), block)

    @partial(jax.jit, static_argnames="train", donate_argnums=0)
    def step(state, x, y, count, train):
        def objective(params):
            rngs = {"dropout": jax.random.fold_in(KEY, count)}
            variables = block.native | {"params": params}
            return loss_of(apply(variables, x, train, rngs=rngs), y)

        loss, grads = jax.value_and_grad(objective)(state.params)
        return state.apply_gradients(grads=grads), loss

    def run(step):
        params = jax.tree.map(np.array, block.native["params"])  # other arrays than the block's
        state = first = TrainState.create(apply_fn=apply, params=jax.device_put(params), tx=tx)
        losses = []
        for count, (x, y) in enumerate(batches()):
            state, loss = step(state, x, y, count, train=True)
            losses.append(loss)
        assert first.params["head"]["kernel"].is_deleted()
        return first, state, losses

    fast = ufj.fast(step, block, batch=(1, 2))
    first, *ours = run(fast)
    assert_same(ours, list(run(step)[1:]))
    assert ours[0].params["a"]["kernel"] is first.params["a"]["kernel"]
    assert computed == [4, 4, 2, 4]
    assert [len(routes.by_form) for routes in fast._routes.values()] == [2]  # the sizes of batch


def test_a_partition_trains_and_evaluates_on_one_cache_and_follows_a_frozen_array(computed):
    block, cache = linen_block(), uf.Cache()

    def objective(trainable, frozen, x, y):
        return loss_of(
            jax.jit(Layers().apply, static_argnums=2)(ufj.combine(trainable, frozen), x, False), y
        )

    train, score = jax.jit(jax.value_and_grad(objective)), jax.jit(objective)
    fast_train, fast_score = (ufj.fast(f, block, batch=2, cache=cache) for f in (train, score))
    trainable, frozen = jax.device_put(jax.tree.map(np.array, ufj.partition(block)))
    assert_same(fast_train(trainable, frozen, X, Y), train(trainable, frozen, X, Y))
    assert_same(fast_score(trainable, frozen, x=X, y=Y[::-1]), score(trainable, frozen, X, Y[::-1]))
    assert (cache.hits, cache.misses) == (10, 10)
    assert fast_train.plan.startswith("Training") and fast_score.plan.startswith("Evaluation")

    frozen = jax.tree.map(lambda array: np.array(array) * 2, frozen)
    for _ in range(2):
        assert_same(fast_score(trainable, frozen, X, Y), score(trainable, frozen, X, Y))
        frozen.arrays[0] += 1  # in place, as NumPy allows
    assert (cache.hits, cache.misses) == (10, 30)


def test_a_norm_that_is_not_pinned_ends_the_prefix():
    block = linen_block()

    @jax.jit
    def step(variables, x):
        return Layers().apply(variables, x, True, rngs={"dropout": KEY}, mutable="batch_stats")

    fast = ufj.fast(step, block, batch=1)
    for x in (X[:4], X[2:6]):
        assert_same(fast(block.native, x), step(block.native, x))
    assert "at a norm whose statistics move" in fast.plan and "2 examples hit" in fast.plan


# Equinox


def test_an_equinox_step_with_leaves_that_are_no_arrays(computed):
    def run(speed_up):
        model = eqx.nn.MLP(5, 3, 5, 2, key=KEY)
        block = uf.wrap(model, was_loaded=True, new="layers.2")
        tx = ufj.masked(optax.sgd(0.1), block)

        @eqx.filter_jit(donate="all")
        def step(model, state, batch, scale):
            def objective(model):
                assert isinstance(scale, float)
                return scale * loss_of(jax.vmap(model)(batch[0]), batch[1])

            loss, grads = eqx.filter_value_and_grad(objective)(model)
            updates, state = tx.update(grads, state)
            return eqx.apply_updates(model, updates), state, loss, "done"

        own, state = speed_up(step, block), tx.init(eqx.filter(model, eqx.is_array))
        for batch in batches(8):
            model, state, *others = own(model, state, batch, 0.5)
        return model, others

    assert_same(run(partial(ufj.fast, batch=2)), run(lambda step, block: step))
    assert computed == [4, 4, 4]


# Plain trees


def tree_block():
    shapes = {"a": np.ones((5, 5)), "b": np.ones((5, 5)), "head": np.ones((5, 3))}
    return uf.wrap(drawn(shapes)).freeze("a", "b")


def forward(params, x):
    return jnp.tanh(jnp.tanh(x @ params["a"]) @ params["b"]) @ params["head"]


def norm_of_all_gradients(params, x):
    grads = jax.grad(lambda params: forward(params, x).sum())(params)
    return sum((grad**2).sum() for grad in grads.values())


def with_noise(params, x):
    return forward(params, x + jax.random.normal(KEY, x.shape))


ONE_DEVICE = jax.sharding.SingleDeviceSharding(jax.devices()[0])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (jax.jit(norm_of_all_gradients), "uses the gradients of frozen values"),
        (jax.jit(lambda params, x: forward(params, x - x.mean(0))), "may mix examples"),
        (jax.jit(lambda params, x: forward(params, x.repeat(2, 0))), "one row for each example"),
        (jax.jit(with_noise), "no frozen layer comes first"),
        (jax.jit(forward, out_shardings=ONE_DEVICE), "its jit has shardings"),
    ],
)
def test_what_cannot_be_cached_runs_as_it_is_written(step, reason, computed):
    block = tree_block()
    fast = ufj.fast(step, block, batch=1)
    for x in (X[:4], X[2:6]):
        assert_same(fast(block.native, x), step(block.native, x))
    assert reason in fast.plan and not computed


def test_it_steps_aside_under_a_transformation_and_when_it_is_off(computed, monkeypatch):
    block, step = tree_block(), jax.jit(forward)
    fast = ufj.fast(step, block, batch=1)
    assert_same(jax.jit(fast)(block.native, X), step(block.native, X))
    assert "inside another transformation" in fast.plan
    monkeypatch.setenv("UNIFREEZE_FAST", "off")
    off = ufj.fast(step, block, batch=1)
    assert_same(off(block.native, X), step(block.native, X))
    assert "UNIFREEZE_FAST=off" in off.plan and not computed


def test_a_frozen_array_that_keeps_changing_leaves_the_prefix():
    block, step, cache = tree_block(), jax.jit(forward), uf.Cache()
    fast, params = ufj.fast(step, block, batch=1, cache=cache), block.native
    for _ in range(7):
        params = params | {"b": params["b"] * 0.9}
        assert_same(fast(params, X), step(params, X))
    assert cache.hits == 30 and "leaves out args[0]['b']" in fast.plan


@pytest.mark.parametrize("trains", [True, False])
def test_a_checkpoint_around_the_whole_model_is_cached(trains):
    def objective(params, x):
        return (jax.checkpoint(forward)(params, x) ** 2).sum()

    step = jax.jit((lambda *args: jax.grad(objective)(*args)["head"]) if trains else objective)
    block, cache = tree_block(), uf.Cache()
    fast = ufj.fast(step, block, batch=1, cache=cache)
    for x in (X[:4], X[2:6]):
        assert_same(fast(block.native, x), step(block.native, x))
    assert cache.hits == 2 and "holds 77% of the work" in fast.plan


def test_another_argument_is_a_constant_until_it_changes():
    step = jax.jit(lambda params, x, mean, scale: forward(params, (x - mean) * scale))
    block, cache = tree_block(), uf.Cache()
    fast = ufj.fast(step, block, batch=1, cache=cache)
    for scale in (1.0, 1.0, 2.0):
        assert_same(fast(block.native, X, X[0], scale), step(block.native, X, X[0], scale))
    assert cache.hits == 10 and "leaves out args[3]" in fast.plan and "freeze" not in fast.plan


def test_a_moving_teacher_costs_the_student_one_step():
    step = jax.jit(lambda params, teacher, x: forward(params, x) - forward(teacher, x))
    block, cache = tree_block(), uf.Cache()
    fast = ufj.fast(step, block, batch="x", cache=cache)
    for scale in (0.9, 0.8, 0.7):
        teacher = {name: np.asarray(array) * scale for name, array in block.native.items()}
        assert_same(fast(block.native, teacher, X), step(block.native, teacher, X))
    assert cache.hits == 10 and "freeze" not in fast.plan


def test_closed_over_values_shared_inputs_and_effects(computed):
    block, seen = tree_block(), []

    @jax.jit
    def step(head, batch):
        logits = forward(block.native | {"head": head}, batch["x"] * batch["scale"])
        jax.debug.callback(seen.append, logits.sum())
        return logits

    fast, head = ufj.fast(step, block, batch=1), block.native["head"]
    for scale in (1.0, 2.0, 1.0):
        batch = {"scale": scale, "x": X}
        assert_same(fast(head, batch), step(head, batch))
    jax.effects_barrier()
    assert len(computed) == 2 and len(seen) == 6


def test_uf_fast_points_to_it():
    with uf.fast(tree_block()) as run:
        assert "unifreeze_jax.fast(step" in run.plan


def test_mistakes_are_named():
    block, step = tree_block(), jax.jit(forward)
    with pytest.raises(uf.UnifreezeError, match="Jit the step"):
        ufj.fast(forward, block, batch=1)
    with pytest.raises(uf.UnifreezeError, match=r"Call uf\.wrap"):
        ufj.fast(step, block.native, batch=1)
    with pytest.raises(uf.UnifreezeError, match="batch takes the position or the name"):
        ufj.fast(step, block, batch=X)
    with pytest.raises(uf.UnifreezeError, match="cannot switch off the dropout"):
        ufj.fast(step, block, batch=1, cache="inference")
    with pytest.raises(uf.UnifreezeError, match="the argument 2, which this call"):
        ufj.fast(step, block, batch=2)(block.native, X)
    with pytest.raises(TypeError, match="contracting dimensions"):  # the step's own error
        ufj.fast(step, block, batch=1)(block.native, X[:, :4])
