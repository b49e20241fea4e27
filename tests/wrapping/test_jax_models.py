"""Wrapped NNX modules and pytrees, and the helpers for one's own JAX loop."""

import copy
import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import changed, mlp_spec, values, vectors

ufj = pytest.importorskip("unifreeze_jax", exc_type=ImportError)
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402
from flax import linen, nnx  # noqa: E402

from support.natives.on_jax import LinenNet, NnxNet, loop, make, make_tied  # noqa: E402

X, Y = vectors()


def wrapped(sort):
    native, forward = make(sort)
    return uf.wrap(native, forward=forward)


def test_order_is_definition_order_also_in_a_copy_made_before_wrapping():
    block = uf.wrap(nnx.clone(NnxNet()))
    assert list(block.children()) == ["layer1", "bn", "layer10", "head"]
    assert block.freeze(uf.through("bn"))["layer1.kernel"].frozen


def test_layers_in_lists_and_dicts_train_with_their_own_arrays():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.parts = nnx.data(
                {"z": nnx.Linear(5, 4, rngs=rngs), "a": nnx.Linear(4, 4, rngs=rngs)}
            )
            self.rest = nnx.Sequential(
                nnx.relu, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)
            )

        def __call__(self, x):
            return self.rest(self.parts["a"](self.parts["z"](x)))

    block = uf.wrap(Net(nnx.Rngs(0))).freeze("parts.a")
    assert block["rest.layers"][2].path == "rest.layers.2"
    before = values(block)
    uf.Trainer(block).step(X, Y)
    assert {path.rpartition(".")[0] for path in changed(block, before)} == {
        *("parts.z", "rest.layers.2")
    }


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, nnx.clone, lambda m: nnx.merge(*nnx.split(m))]
)
def test_a_native_copy_keeps_its_pins_and_its_state_keys(duplicate):
    model = NnxNet()
    uf.wrap(model).freeze("bn")
    twin = duplicate(model)
    assert jax.tree.structure(nnx.state(twin)) == jax.tree.structure(nnx.state(NnxNet()))
    twin.train()
    assert twin.bn.use_running_average and isinstance(twin.bn, nnx.BatchNorm)
    np.testing.assert_allclose(twin.bn(np.ones((2, 6)), use_running_average=False), 1, atol=1e-4)
    uf.wrap(twin).unfreeze("bn").native(X)
    assert twin.bn.mean[...].any() and uf.wrap(model)["bn.mean"].frozen


def test_a_pinned_model_pickles():
    block = uf.build(uf.nn.Sequential(uf.nn.BatchNorm1d(5)), engine="jax").freeze()
    twin = pickle.loads(pickle.dumps(block.native))
    twin.train()
    np.testing.assert_allclose(twin(X), X, atol=1e-4)


def test_a_compiled_nnx_function_follows_a_pin_and_overwrites_no_choice():
    model = NnxNet()
    block, call = uf.wrap(model), nnx.jit(lambda model: model(X))
    call(model)
    before = values(block.freeze("bn"))
    call(model)
    assert not changed(block, before) and block["bn.mean"].frozen
    call(block.unfreeze().native)
    assert changed(block, before) == {"bn.mean", "bn.var"}


def test_an_nnx_norm_that_knows_no_flag_keeps_its_statistics():
    class Counting(nnx.Module):
        def __init__(self):
            self.seen = nnx.BatchStat(jnp.zeros(()))

        def __call__(self, x):
            self.seen[...] += 1
            return x

    block = uf.wrap(Counting()).freeze()
    block.native(X)
    assert block["seen"].numpy() == 0


def test_a_linen_norm_that_knows_no_flag_keeps_its_statistics():
    class Counting(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.variable("batch_stats", "seen", jnp.zeros, ()).value += 1
            return x * self.param("scale", linen.initializers.ones, ())

    variables = Counting().init(jax.random.key(0), X)
    apply = ufj.pinned(Counting().apply, uf.wrap(variables).freeze("seen"))
    assert apply(variables, X, mutable=["batch_stats"])[1] == {"batch_stats": {"seen": 1}}


def test_pinned_takes_the_flag_in_the_call_and_refuses_a_compiled_function():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.BatchNorm()(x, False)

    variables = Net().init(jax.random.key(0), X)
    block = uf.wrap(variables, forward=Net()).freeze()
    np.testing.assert_allclose(ufj.pinned(Net().apply, block)(variables, X), X, atol=1e-4)
    with pytest.raises(uf.EngineError, match="compiled already"):
        ufj.pinned(jax.jit(Net().apply), block)


def test_a_linen_path_covers_all_collections_and_has_no_order():
    block = wrapped("linen")
    assert {p.path: p.role for p in block.parameters("bn")} == {
        **{"bn.scale": "norm_weight", "bn.bias": "norm_bias"},
        **{"bn.mean": "statistic", "bn.var": "statistic"},
    }
    for by_position in (
        lambda: block[0],
        lambda: block[:2],
        lambda: block.freeze(uf.through("bn")),
    ):
        with pytest.raises(uf.SelectionError, match="order"):
            by_position()


def test_a_trainer_leaves_the_users_arrays_alive_and_hands_back_their_structure():
    variables = linen.FrozenDict(make("linen")[0])
    block, kept = uf.wrap(variables, forward=LinenNet()), jax.tree.map(np.array, variables)
    trainer = uf.Trainer(block)
    trainer.step(X, Y)
    best = block.native
    trainer.step(X, Y)
    assert jax.tree.structure(best) == jax.tree.structure(variables)
    assert jax.tree.all(jax.tree.map(np.array_equal, variables, kept))
    np.testing.assert_allclose(block.predict(X), LinenNet().apply(block.native, X), atol=1e-6)
    assert np.isfinite(best["params"]["head"]["bias"]).all()


def test_boxed_linen_values_are_found():
    init = linen.with_partitioning(linen.initializers.ones, (None, "model"))
    module = linen.Dense(3, kernel_init=init)
    block = uf.wrap(module.init(jax.random.key(0), X), forward=module).freeze("bias")
    assert {p.path: p.role for p in block.parameters()} == {"bias": "bias", "kernel": "weight"}
    assert jax.tree.leaves(ufj.mask(block)) == [False, True]


def test_mask_has_the_trees_shape_and_suits_optax():
    block = wrapped("linen").freeze("layer1", "layer10").unfreeze("layer10.bias")
    assert ufj.mask(block) == {
        "batch_stats": {"bn": {"mean": False, "var": False}},
        "params": {
            "bn": {"bias": True, "scale": True},
            "head": {"bias": True, "kernel": True},
            "layer1": {"bias": False, "kernel": False},
            "layer10": {"bias": True, "kernel": False},
        },
    }
    block = wrapped("nnx").freeze().unfreeze("head.bias")
    params = nnx.state(block.native, nnx.Param)
    picked = jax.tree.map(lambda on, leaf: on and leaf.shape, ufj.mask(block), params)
    assert [shape for shape in jax.tree.leaves(picked) if shape] == [3]


def test_nnx_filter_leaves_out_released_statistics():
    block = wrapped("nnx").freeze().unfreeze("bn")
    assert set(nnx.state(block.native, ufj.nnx_filter(block))["bn"]) == {"scale", "bias"}


def test_an_nnx_partition_passes_through_jit_with_its_ties_and_rows():
    block = uf.wrap(make_tied("nnx")[0]).freeze().unfreeze("out", rows=[2, 5])
    trainable, frozen = ufj.partition(block)
    assert [leaf.shape for leaf in jax.tree.leaves(trainable)] == [(2, 4)]
    ids = np.arange(7)
    grads = jax.jit(jax.grad(lambda *parts: ufj.combine(*parts)(ids).sum()))(trainable, frozen)
    whole = nnx.grad(lambda model: model(ids).sum())(block.native)["embed"]["embedding"][...]
    np.testing.assert_allclose(jax.tree.leaves(grads)[0], np.asarray(whole)[[2, 5]], atol=1e-5)
    assert uf.grad_norms(block, grads)["grad/total"] == pytest.approx(
        np.linalg.norm(np.asarray(whole)[[2, 5]]), rel=1e-5
    )


def test_masked_keeps_every_bit_and_no_state_and_clips_over_the_trainable():
    tree = {"fixed": jnp.array([-0.0, 1.0]), "free": jnp.ones(1), "count": jnp.array([3])}
    block = uf.wrap(tree).freeze("fixed")
    tx = ufj.masked(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0, 0.9)), block)
    state = tx.init(tree)
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(1,)]
    grads = jax.grad(lambda t: 100 * t["fixed"].sum() + 2 * t["free"].sum(), allow_int=True)(tree)
    before = values(block)
    block.set_native(optax.apply_updates(tree, tx.update(grads, state, tree)[0]))
    assert changed(block, before) == {"free"} and block["free"].numpy() == 0


def test_masked_gives_both_places_of_a_tie_the_sum_of_their_gradients():
    shared = jnp.ones(1)
    tree = {"a": shared, "b": shared}
    tx = ufj.masked(optax.sgd(1.0), uf.wrap(tree))
    updates = tx.update({"a": jnp.array([1.0]), "b": jnp.array([2.0])}, tx.init(tree))[0]
    assert updates == {"a": -3, "b": -3}


def test_carry_state_keeps_moments_and_a_late_value_starts_its_own_count():
    block = uf.wrap({"early": jnp.zeros(1), "late": jnp.zeros(1)}).freeze("late")
    tx, tree = uf.optim.Adam(lr=0.1).build(block), block.native
    state, ones = tx.init(tree), jax.tree.map(jnp.ones_like, tree)
    for _ in range(20):
        state = tx.update(ones, state, tree)[1]
    tx = uf.optim.Adam(lr=0.1).build(block.unfreeze())
    grads = {"early": jnp.zeros(1), "late": jnp.ones(1)}
    updates = tx.update(grads, ufj.carry_state(state, tx.init(tree)), tree)[0]
    first, second = 0.9 * (1 - 0.9**20) / (1 - 0.9**21), 0.999 * (1 - 0.999**20) / (1 - 0.999**21)
    assert updates["early"][0] == pytest.approx(-0.1 * first / second**0.5, rel=1e-5)
    assert updates["late"][0] == pytest.approx(-0.1, rel=1e-5)


def test_all_views_of_a_tree_see_set_native_and_a_wrong_tree_changes_nothing():
    block = wrapped("pytree")
    head, before = block["head"], values(block)
    wrong = block.native | {"head": {"w": jnp.ones(2), "b": jnp.ones(3)}}
    for tree in (wrong, {"head": block.native["head"]}):
        with pytest.raises(uf.EngineError, match="another"):
            block.set_native(tree)
    assert not changed(block, before)
    block.set_native(jax.tree.map(lambda leaf: leaf + 1, block.native))
    assert head["b"].numpy().tolist() == [1, 1, 1] == head.native["b"].tolist()


def test_assigning_copies_the_callers_array():
    block, array = uf.wrap({"w": jnp.zeros(4096)}), np.zeros(4096 + 16, "float32")
    aligned = array[(-array.ctypes.data % 64) // 4 :][:4096]  # JAX shares only aligned memory
    block["w"].assign(aligned)
    jax.block_until_ready(block.native)
    aligned += 1
    assert not block["w"].numpy().any()


@pytest.mark.parametrize("sort", ["linen", "pytree"])
def test_a_tree_refuses_new_layers_but_takes_a_head_after_it(sort):
    base = wrapped(sort).freeze().unfreeze("head")
    with pytest.raises(uf.EngineError, match=r"arrays, not layers.*Sequential"):
        base.replace("head", uf.nn.Linear(6, 3))
    before = values(base)
    uf.Trainer(uf.build(uf.nn.Sequential(base=base, top=uf.nn.Linear(3, 3)))).step(X, Y)
    assert {path.split(".")[0] for path in changed(base, before)} == {"head"}


def test_the_helpers_refuse_a_model_in_which_nothing_trains():
    block = wrapped("pytree").freeze()
    for helper in (ufj.partition, uf.optim.SGD().build, lambda b: ufj.masked(optax.sgd(1.0), b)):
        with pytest.raises(uf.NothingToTrainError, match="unfreeze"):
            helper(block)


def test_a_built_model_trains_in_a_compiled_nnx_loop():
    block = uf.build(mlp_spec(), engine="jax").freeze("b")
    before = values(block)
    loop("nnx", block, None)(X, Y)
    assert changed(block, before) == {"a.weight", "a.bias", "fc.weight", "fc.bias"}
