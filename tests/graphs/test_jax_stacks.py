"""Layers that are stacked for `scan` count as blocks, and their frozen rows are a prefix."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
pytest.importorskip("flax")
pytest.importorskip("equinox")

import jax.numpy as jnp  # noqa: E402
from flax import linen, nnx  # noqa: E402

import unifreeze as uf  # noqa: E402
import unifreeze_jax  # noqa: E402
from support import assert_close, values, vectors  # noqa: E402
from support.stacks import CLASSES, KEY, LAYERS, WIDTH, NnxLayer, drawn, stacked  # noqa: E402

LIBRARIES = "nnx", "linen", "equinox"
TOP = uf.last_blocks(2)
X, Y = vectors(4)
RATE, EPOCHS = 0.1, 3


def fitted(block, epochs=EPOCHS, **options):
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(RATE), **options)
    history = trainer.fit((X, Y), epochs=epochs, batch_size=4, shuffle=False, progress=False)
    return [epoch["loss"] for epoch in history], str(trainer.plan)


def assert_cached(cache, plan, layers, adapters=0):
    """Each example missed once, and the prefix holds the stem and so many layers."""
    layer = WIDTH**2 + adapters
    share = (WIDTH**2 + layers * layer) / (WIDTH**2 + LAYERS * layer + WIDTH * CLASSES)
    assert (cache.hits, cache.misses) == (8, 4) and f"holds {share:.0%} of the work" in plan


def rows_of(block):
    return {p.path: p.trainable_rows or not p.frozen for p in block.parameters()}


def by_hand(start, library, rows, reverse=False, zeroed=()):
    """The losses and values of plain JAX code that runs the layers one by one.

    The layers in `zeroed` add nothing, as under a dropout that passes only zeros.
    """
    weight = "weight" if library == "equinox" else "kernel"

    def dense(x, matrix, bias):
        return x @ (matrix.T if library == "equinox" else matrix) + bias

    def loss(v):
        after = dict(v)
        x = dense(X, v[f"stem.{weight}"], v["stem.bias"])
        for row in range(LAYERS)[:: -1 if reverse else 1]:
            own = {path[7:]: a[row] for path, a in v.items() if path.startswith("layers.")}
            h = dense(x, own[f"dense.{weight}"], own["dense.bias"])
            if "norm.mean" in own:
                mean, var = (
                    (h.mean(0), h.var(0)) if row in rows else (own["norm.mean"], own["norm.var"])
                )
                for name, new in (("layers.norm.mean", mean), ("layers.norm.var", var)):
                    after[name] = after[name].at[row].set((v[name][row] + new) / 2)
                h = (h - mean) / jnp.sqrt(var + 1e-5) * own["norm.scale"] + own["norm.bias"]
            x = x + jnp.tanh(h) * (row not in zeroed)
        logits = jax.nn.log_softmax(dense(x, v[f"head.{weight}"], v["head.bias"]))
        return -logits[np.arange(len(Y)), Y].mean(), after

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    now, losses = dict(start), []
    for _ in range(EPOCHS):
        (value, after), grads = jax.device_get(step(now))
        losses.append(float(value))
        now = {path: np.array(array) for path, array in after.items()}
        for path in now:
            if not path.startswith("stem"):
                free = list(rows) if path.startswith("layers") else ...
                now[path][free] -= RATE * grads[path][free]
    return losses, now


def assert_frozen_rows_hold(block, start, rows):
    frozen = [row for row in range(LAYERS) if row not in rows]
    for path, now in values(block).items():
        if path.startswith("layers") and "lora" not in path:
            assert now[frozen].tobytes() == start[path][frozen].tobytes(), path


# Selecting


@pytest.mark.parametrize("library", LIBRARIES)
def test_last_blocks_picks_the_last_rows_and_what_follows(library):
    block = stacked(library, **({} if library == "equinox" else {"norm": True}))
    head = ["head"] if library == "linen" else []
    for path, rows in rows_of(block.unfreeze(TOP, *head)).items():
        assert rows == {"stem": False, "layers": [2, 3], "head": True}[path.split(".")[0]], path
    assert all(p.trainable_rows is None for p in block.unfreeze(uf.last_blocks(4)).parameters())
    with pytest.raises(uf.SelectionError, match="has 4 repeated blocks"):
        block.unfreeze(uf.last_blocks(5))


def test_rows_of_a_stack_combine_with_other_selectors():
    block = stacked("nnx")
    kernel, bias = "layers.dense.kernel", "layers.dense.bias"
    assert rows_of(block.unfreeze().freeze(~TOP))[kernel] == [2, 3]
    assert rows_of(block.freeze().unfreeze(TOP & ~uf.last_blocks(1)))[kernel] == [2]
    found = rows_of(block.freeze().unfreeze(uf.last_blocks(1), TOP & uf.role("bias")))
    assert (found[kernel], found[bias]) == ([3], [2, 3])
    block.freeze()["layers"].unfreeze(TOP)
    assert rows_of(block)[kernel] == [2, 3] and block["head.bias"].frozen


def test_what_cannot_take_some_layers_of_a_stack_is_refused():
    block = stacked("nnx")
    with pytest.raises(uf.SelectionError, match="rows= applies to whole values"):
        block.unfreeze(TOP, rows=[0], axis=0)
    with pytest.raises(uf.SelectionError, match="new= applies to whole values"):
        uf.wrap(block.native, was_loaded=True, new=TOP)
    with pytest.raises(uf.PolicyError, match="without dropout="):
        uf.recipes.lora(block, "layers.dense", dropout=0.1)
    faster = uf.optim.SGD(0.1, groups={TOP: {"lr": 1.0}})
    uf.Trainer(block.unfreeze(TOP), optimizer=faster)
    with pytest.raises(uf.SelectionError, match="an option of the optimizer"):
        uf.Trainer(block.unfreeze(), optimizer=faster)
    block.native.decoder = nnx.clone(block.native.layers)
    with pytest.raises(uf.SelectionError, match="several stacks"):
        block.freeze(TOP)


def test_linen_warns_that_its_head_cannot_be_placed():
    with pytest.warns(UserWarning, match='head, stem come after "layers"'):
        stacked("linen").unfreeze(TOP)


def test_stacked_experts_in_numbered_blocks_are_no_blocks():
    def experts():
        return nnx.Sequential(
            nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), stacked("nnx").native.layers
        )

    block = uf.wrap(nnx.Sequential(experts(), experts(), experts())).freeze().unfreeze(TOP)
    assert all(rows is (not path.startswith("layers.0")) for path, rows in rows_of(block).items())


# Training


@pytest.mark.parametrize(
    ("library", "options", "rows", "in_prefix"),
    [
        ("nnx", {"norm": True, "remat": True}, [2, 3], 2),
        ("linen", {"norm": True}, [2, 3], 2),
        ("equinox", {}, [1], 1),
        ("nnx", {"reverse": True}, [0, 1], 2),
        ("nnx", {"reverse": True, "norm": True}, [1, 3], 0),
    ],
)
def test_rows_train_as_in_plain_code(library, options, rows, in_prefix):
    block = stacked(library, **options).unfreeze("head").unfreeze("layers", rows=rows, axis=0)
    start, cache = values(block), uf.Cache()
    found, plan = fitted(block, cache=cache)
    losses, expected = by_hand(start, library, rows, options.get("reverse", False))
    assert found == pytest.approx(losses, abs=1e-5)
    assert_close(values(block), expected, 1e-5)
    assert_frozen_rows_hold(block, start, rows)
    assert_cached(cache, plan, in_prefix)


@pytest.mark.parametrize("library", ["nnx", "equinox"])  # keys by row, and a key that is carried
def test_each_layer_draws_what_it_draws_in_one_scan(library):
    """With every row trainable the scan stays whole, and a rate of 0 changes no value."""

    def losses(*selectors):
        block = stacked(library, rate=0.5).unfreeze(*selectors)
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.0))
        return [float(trainer.step(X, Y)) for _ in range(2)]

    divided = losses(TOP, "head")
    assert divided == pytest.approx(losses("layers"), abs=1e-6) and divided[0] != divided[1]


@pytest.mark.parametrize("library", LIBRARIES)
def test_frozen_dropout_goes_off_in_the_frozen_rows_only(library):
    block, cache = stacked(library, rate=0.999999).unfreeze(TOP, "head"), uf.Cache()
    losses, _ = by_hand(values(block), library, [2, 3], zeroed=[2, 3])
    found, plan = fitted(block, cache=cache, frozen_dropout=False)
    assert found == pytest.approx(losses, abs=1e-5)
    assert_cached(cache, plan, 2)


def test_a_write_to_a_frozen_row_is_followed_and_a_step_is_not_taken_for_one():
    block, cache = stacked("nnx").unfreeze(TOP), uf.Cache()
    trainer = uf.Trainer(block, cache=cache)
    trainer.fit((X, Y), epochs=2, batch_size=4, progress=False)
    trainer.fit((X, Y), batch_size=4, progress=False)
    assert (cache.hits, cache.misses) == (8, 4)
    bias = block.native.layers.dense.bias
    bias[...] = bias[...].at[0].add(1.0)
    trainer.fit((X, Y), batch_size=4, progress=False)
    assert (cache.hits, cache.misses) == (8, 8)


def test_layers_along_the_second_axis():
    block, cache = stacked("nnx", axis=1).unfreeze(TOP), uf.Cache()
    assert block["layers.dense.kernel"].trainable_axis == 1
    start = {p: a.swapaxes(0, 1) if "layers" in p else a for p, a in values(block).items()}
    losses, plan = fitted(block, cache=cache)
    assert losses == pytest.approx(by_hand(start, "nnx", [2, 3])[0], abs=1e-5)
    assert_cached(cache, plan, 2)


def test_a_scan_over_time_with_rows_of_its_weights_and_inputs():
    def forward(tree, x):
        def step(h, row):
            return jnp.tanh(h @ tree["cell"] + row[0][:, None] + row[1]), h

        last, every = jax.lax.scan(step, jnp.zeros((len(x), 3)), (x.T, tree["positions"]))
        return last + every.mean(0)

    start = drawn(lambda: {"cell": jnp.zeros((3, 3)), "positions": jnp.zeros((WIDTH, 3))})
    block = uf.wrap(start, forward=forward).freeze().unfreeze(rows=[-2], axis=0)
    fitted(block, epochs=1)

    def loss(tree):
        return -jax.nn.log_softmax(forward(tree, X))[np.arange(len(Y)), Y].mean()

    expected = {path: np.array(array) for path, array in start.items()}
    for path, grad in jax.device_get(jax.jit(jax.grad(loss))(start)).items():
        expected[path][-2] -= RATE * grad[-2]
    assert_close(values(block), expected, 1e-6)


def test_stacked_statistics_hold_in_an_own_loop():
    block = stacked("nnx", norm=True).unfreeze(TOP)
    start = values(block)
    nnx.jit(lambda model: model(X))(block.native)
    assert_frozen_rows_hold(block, start, [2, 3])
    assert (values(block)["layers.norm.mean"] != start["layers.norm.mean"])[2:].all()
    plain = stacked("nnx", norm=True).native
    assert len(jax.tree.leaves(uf.unwrap(block))) == len(jax.tree.leaves(plain))
    on_linen = stacked("linen", norm=True).unfreeze(TOP, "head")
    with pytest.raises(uf.EngineError, match="only a Trainer"):
        unifreeze_jax.pinned(lambda: None, on_linen)()


@pytest.mark.parametrize("how", ["update", "merge"])
def test_an_average_of_older_states_does_not_free_statistics(how):
    block = stacked("nnx", norm=True).unfreeze(TOP)
    model, start = block.native, values(block)
    old = jax.tree.map(
        lambda a: 0.9 * np.array(a) + 0.1 * np.array(a), nnx.state(model, nnx.BatchStat)
    )
    block.freeze().unfreeze(uf.last_blocks(1))
    if how == "update":
        nnx.update(model, old)
    else:
        graphdef, _, rest = nnx.split(model, nnx.BatchStat, ...)
        model = nnx.merge(graphdef, old, rest)
    nnx.jit(lambda model: model(X))(model)
    moved = np.abs(model.layers.norm.mean[...] - start["layers.norm.mean"]).max(1) > 1e-6
    assert moved.tolist() == [False, False, False, True]


def test_an_axis_that_shapes_do_not_tell_is_refused_unless_it_is_named():
    def block(box):
        dense = {"kernel": box(jnp.ones((3, 3, 3)), (None, "layers", None))}
        norm = {"scale": box(jnp.ones((3, 3)), (None, "layers"))}
        return uf.wrap({"layers": {"Dense_0": dense, "norm": norm}, "shift": jnp.ones(2)}).freeze()

    unnamed = block(lambda array, names: array)
    with pytest.raises(uf.SelectionError, match=r'"layers", rows=range\(-2, 0\), axis=0'):
        unnamed.unfreeze(TOP)
    unnamed.unfreeze("layers", rows=range(-2, 0), axis=1)
    for each in (unnamed, block(linen.Partitioned).unfreeze(TOP, "shift")):
        assert [(p.trainable_axis, p.trainable_rows) for p in each.parameters("layers")] == [
            (1, [1, 2])
        ] * 2


# LoRA


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_lora_adapts_the_last_rows_and_merges(library, tmp_path):
    def adapted():
        return uf.recipes.lora(stacked(library), "layers" & TOP, rank=2)

    start, block, cache = values(stacked(library)), adapted(), uf.Cache()
    trains = {path: rows for path, rows in rows_of(block).items() if rows}
    assert trains == {f"layers.dense.lora_{name}.weight": [2, 3] for name in "AB"}
    losses, plan = fitted(block, cache=cache)
    assert losses[0] == pytest.approx(by_hand(start, library, [])[0][0], abs=1e-5)
    assert losses[-1] < losses[0]
    assert_cached(cache, plan, 2, adapters=2 * 2 * WIDTH)
    block.save(tmp_path / "adapted.safetensors")
    again = adapted()
    again.load_weights(tmp_path / "adapted.safetensors")
    assert_close(values(again), values(block), 0)
    weight = "layers.dense." + ("kernel" if library == "nnx" else "weight")
    shown = np.array(getattr(block.native.layers.dense, weight.rpartition(".")[2])[...])
    before = block.predict(X)
    assert uf.recipes.merge(block).predict(X) == pytest.approx(before, abs=1e-5)
    assert block[weight].numpy() == pytest.approx(shown, abs=1e-6)
    assert_frozen_rows_hold(block, start, [2, 3])


# Counts


def counts_of(block):
    return uf.bench.measure(uf.Trainer(block).step, X, Y, block=block).rows[0].counts


def test_the_top_two_of_eight_cost_what_they_cost_unrolled():
    class Deep(nnx.Module):
        def __init__(self, is_stacked):
            def layer(key):
                return NnxLayer(64, 0.0, False, nnx.Rngs(key))

            keys = jax.random.split(KEY, 8)
            self.stem = nnx.Linear(WIDTH, 64, rngs=nnx.Rngs(0))
            self.layers = nnx.vmap(layer)(keys) if is_stacked else nnx.Sequential(*map(layer, keys))

        def __call__(self, x):
            x = self.stem(jnp.repeat(x[:, None], 32, 1))
            if isinstance(self.layers, nnx.Sequential):
                return self.layers(x).mean(1)
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers).mean(1)

    ours, unrolled = (
        counts_of(uf.wrap(drawn(lambda each=each: Deep(each))).freeze().unfreeze(TOP))
        for each in (True, False)
    )
    assert unrolled.work * 0.95 <= ours.work <= unrolled.work * 1.25
    assert ours.forward_work == unrolled.forward_work
    assert ours.gradient_bytes == unrolled.gradient_bytes and not ours.faults()


@pytest.mark.parametrize("unroll", [1, 4])
def test_work_counts_the_body_of_a_scan_for_each_row(unroll):
    block = uf.wrap({"w": jnp.ones((10, 32, 32))})

    def step(tree):
        return jax.lax.scan(lambda h, w: (h @ w, None), tree["w"][0], tree["w"], unroll=unroll)[0]

    work = uf.bench.measure(jax.jit(step), block.native, block=block).rows[0].counts.work
    assert work == pytest.approx(10 * 2 * 32**3, rel=0.01)
