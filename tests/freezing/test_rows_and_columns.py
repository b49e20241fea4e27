"""Rows and columns are a layer's outputs and inputs, on whichever axis it stores them."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import unifreeze as uf
from support import changed, mlp_spec, values, vectors
from support.methods import need_torch
from support.natives import FLAVOURS, on
from unifreeze import nn

X, Y = vectors()
SGD = uf.optim.SGD(0.1, momentum=0.9, weight_decay=0.1)
SPLIT = ["torch-module", "jax-nnx", "jax-linen", "mxnet-hybrid", "mxnet-symbol"]


def moved_rows(before, after, axis=0):
    """Along an axis, the rows in which any bit differs."""
    differs = np.moveaxis(before.view("uint32") != after.view("uint32"), axis, 0)
    return np.flatnonzero(differs.reshape(len(differs), -1).any(1)).tolist()


@on([name for name in FLAVOURS if name not in ("torch-parallel", "torch-compiled")])
@pytest.mark.parametrize("how", ["trainer", "built"])
def test_one_class_trains_alone(flavour, how):
    block = flavour.wrap(was_loaded=True).unfreeze(flavour.at("head"), rows=[2], axis="out")
    logits = block.predict(X)
    with uf.audit(block, fail_on=("moved", "stuck")):
        flavour.stepper(block, how)(3)
    assert moved_rows(logits, block.predict(X), 1) == [2]
    assert block.summary().to_dict()["trainable"] == 6 + 1


@on(["torch-module", "jax-nnx", "jax-equinox", "jax-pytree", "mxnet-hybrid"])
@pytest.mark.parametrize("how", ["trainer", "built"])
def test_one_input_trains_alone_and_leaves_the_bias(flavour, how):
    block = flavour.wrap(was_loaded=True).unfreeze("layer1", rows=[3], axis="in")
    without = X * [1, 1, 1, 0, 1]
    before = block.predict(without), block.predict(X)
    flavour.stepper(block, how)(3)
    assert np.array_equal(block.predict(without), before[0])
    assert not np.array_equal(block.predict(X), before[1])


def test_columns_train_as_masked_plain_torch_does(uf_engine):
    torch = need_torch()
    block, plain = (uf.build(mlp_spec(), engine=engine) for engine in (uf_engine, "torch"))
    block.freeze().unfreeze("b.weight", rows=[1, 6], axis=1)
    trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(0.05, weight_decay=0.1), clip_norm=0.01)
    model, mask = plain.native, torch.zeros(8, dtype=bool).index_fill(0, torch.tensor([1, 6]), 1)
    optimizer, start = torch.optim.AdamW([model.b.weight], 0.05, weight_decay=0.1), values(plain)
    for _ in range(3):
        trainer.step(X, Y)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.tensor(X)), torch.tensor(Y)).backward()
        model.b.weight.grad *= mask
        torch.nn.utils.clip_grad_norm_([model.b.weight], 0.01)
        optimizer.step()
        model.b.weight.data[:, ~mask] = torch.tensor(start["b.weight"])[:, ~mask]
    np.testing.assert_allclose(block["b.weight"].numpy(), plain["b.weight"].numpy(), atol=1e-5)
    assert moved_rows(start["b.weight"], block["b.weight"].numpy(), 1) == [1, 6]


def test_only_the_queries_of_gpt2_change_under_any_optimizer():
    torch, transformers = need_torch(), pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=10, **sizes))
    block, path = uf.wrap(model, was_loaded=True), "transformer.h.0.attn.c_attn"
    with pytest.raises(uf.SelectionError, match=r'first axis of.*c_attn.weight.*axis="out"'):
        block.unfreeze(path, rows=range(8))
    block.unfreeze(path, rows=range(8), axis="out")
    before, ids = values(block), torch.tensor([[1, 2, 3, 4]])
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    model(ids, labels=ids).loss.backward()
    assert not model.get_parameter(f"{path}.weight").grad[:, 8:].any()
    optimizer.step()
    assert changed(block, before) == {f"{path}.weight", f"{path}.bias"}
    for name in changed(block, before):
        assert moved_rows(before[name], block[name].numpy(), -1) == list(range(8))


def test_torch_layers_that_store_their_units_elsewhere():
    layers = need_torch().nn
    model = layers.Sequential(
        layers.ConvTranspose2d(4, 4, 1), layers.Conv2d(4, 4, 1, groups=2), layers.Embedding(4, 4)
    )
    block = uf.wrap(model).freeze(rows=[1], axis="out")
    assert [p.trainable_axis for p in block.parameters()] == [1, 0, 0, 0, 1]
    with pytest.raises(uf.SelectionError, match=r'"1.weight".*input units of a Conv2d'):
        block.freeze("1", rows=[1], axis="in")


def test_jax_layers_that_store_their_units_elsewhere():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    block = uf.wrap(
        nnx.Sequential(
            nnx.Conv(4, 4, (3, 3), rngs=rngs),
            nnx.ConvTranspose(4, 4, (3, 3), transpose_kernel=True, rngs=rngs),
            nnx.LinearGeneral(4, (2, 2), rngs=rngs),
        )
    )
    block.freeze("layers.[01]", rows=[1], axis="out")
    assert [block[f"layers.{n}.kernel"].trainable_axis for n in (0, 1)] == [3, 2]
    with pytest.raises(uf.SelectionError, match="output units of a LinearGeneral"):
        block.freeze("layers.2", rows=[1], axis="out")


def statistics(block):
    return [p for p in block.parameters(uf.role("statistic")) if p.shape]


@on(SPLIT)
def test_statistics_follow_their_rows(flavour):
    live, pinned, split = (flavour.wrap() for _ in range(3))
    pinned.freeze(flavour.at("bn")), split.freeze(flavour.at("bn"), rows=[0, 4])
    for block in (live, pinned, split):
        with uf.audit(block):
            flavour.stepper(block, "trainer", SGD)(1)
    for free, fixed, mixed in zip(*map(statistics, (live, pinned, split)), strict=True):
        assert mixed.trainable_rows == [1, 2, 3, 5] and not mixed.trainable
        assert moved_rows(fixed.numpy(), mixed.numpy()) == [1, 2, 3, 5]
        np.testing.assert_allclose(mixed.numpy()[1:4], free.numpy()[1:4], atol=1e-6)


@on(["torch-module", "jax-nnx", "jax-linen"])
def test_statistics_follow_their_rows_in_a_users_loop_and_in_a_copy(flavour):
    block = flavour.wrap(was_loaded=True).unfreeze("bn", rows=[2])
    block = copy.deepcopy(block) if flavour.engine == "jax" else pickle.loads(pickle.dumps(block))
    before = values(block)
    flavour.stepper(block, "native")(2)
    assert [moved_rows(before[p.path], p.numpy()) for p in statistics(block)] == [[2], [2]]


def test_a_frozen_channel_is_normalised_as_by_a_pinned_norm(uf_engine):
    block = uf.build(nn.Sequential(bn=nn.BatchNorm2d(3)), engine=uf_engine).freeze(rows=[1])
    x = np.random.default_rng(0).normal(3, 2, size=(4, 3, 2, 2)).astype("float32")
    expected = (x - x.mean((0, 2, 3), keepdims=True)) / x.std((0, 2, 3), keepdims=True)
    expected[:, 1] = x[:, 1]
    assert float(uf.Trainer(block, loss="mse").step(x, expected)) < 1e-8
    variances = 0.9 + 0.1 * x.var((0, 2, 3), ddof=1)
    np.testing.assert_allclose(block["bn.running_var"].numpy()[::2], variances[::2], 1e-5)
    assert block["bn.num_batches_tracked"].numpy() == 1


@on(["mxnet-block"])
def test_an_eager_step_refuses_split_statistics_until_they_are_pinned(flavour):
    block = flavour.wrap().freeze("bn", rows=[0])
    before = values(block)
    step = flavour.stepper(block, "trainer")
    with pytest.raises(uf.EngineError, match=r'"bn.running_mean".*some rows.*not a HybridBlock'):
        step()
    assert not changed(block, before)
    block.freeze(uf.role("statistic"))
    step()
    assert changed(block, before).isdisjoint(p.path for p in statistics(block))
    assert moved_rows(before["bn.beta"], block["bn.beta"].numpy()) == [1, 2, 3, 4, 5]


@on(["mxnet-block", "mxnet-hybrid", "mxnet-symbol"])
@pytest.mark.parametrize("how", ["native", "built"])
def test_a_gluon_loop_refuses_split_statistics_until_they_are_whole(flavour, how):
    block = flavour.wrap()
    step = flavour.stepper(block, how)
    block.freeze(flavour.at("bn"), rows=[0])
    before = values(block)
    with pytest.raises(uf.EngineError, match=r'"bn_.*some rows.*a loop of your own'):
        step()
    assert not changed(block, before)
    block.unfreeze(uf.role("statistic"))
    step()
    assert changed(block, before) >= {p.path for p in statistics(block)}


@on(["mxnet-block", "mxnet-hybrid", "mxnet-symbol"])
def test_after_unwrap_a_gluon_norm_that_had_frozen_rows_moves_as_a_plain_one(flavour):
    plain = flavour.wrap()
    unwrapped = uf.wrap(uf.unwrap(flavour.wrap().freeze(flavour.at("bn"), rows=[0])))
    for block in (plain, unwrapped):
        flavour.stepper(block, "native")(2)
    assert not changed(unwrapped, values(plain))


@on(["jax-equinox"])
def test_statistics_that_cannot_be_split_are_refused_until_they_are_pinned(flavour):
    block = flavour.wrap()
    before = values(block)
    with pytest.raises(uf.SelectionError, match="statistic that cannot change in some rows"):
        block.freeze("bn", rows=[0])
    flavour.stepper(block.freeze(uf.role("statistic")).freeze("bn", rows=[0]), "trainer")(1)
    assert changed(block, before).isdisjoint(p.path for p in statistics(block))


def test_rows_need_an_axis_unless_they_are_outputs_or_tokens_or_come_from_a_file(tmp_path):
    torch = need_torch()
    layers = {
        "up": torch.nn.ConvTranspose1d(4, 6, 1, bias=False),
        "table": torch.nn.Embedding(5, 2),
    }
    block = uf.wrap(torch.nn.ModuleDict(layers)).freeze().unfreeze("table", rows=[4])
    policy = uf.Policy().unfreeze("up", rows=[1])
    for call in (lambda: block.apply_policy(policy), lambda: block["up.weight"].grow(1)):
        with pytest.raises(uf.SelectionError, match=r'first axis of "up.weight"'):
            call()
    (tmp_path / "policy.toml").write_text('version = 1\n[[rule]]\nunfreeze = "up"\nrows = [1]')
    with pytest.warns(UserWarning, match="goes on meaning the first"):
        block.apply_policy(uf.Policy.load(tmp_path / "policy.toml"))
    assert block.get_trainable() == {"up.weight": [1], "table.weight": [4]}


def test_an_axis_is_kept_in_flags_policies_files_runs_and_the_summary(uf_engine, tmp_path):
    uf.build(mlp_spec(), engine=uf_engine).save(tmp_path / "base")
    policy = uf.Policy().unfreeze("b", rows=[1, 6], axis="in")
    for name in ("policy.toml", "policy.json"):
        policy.save(tmp_path / name)
        assert uf.Policy.load(tmp_path / name) == policy != uf.Policy().unfreeze("b", rows=[1, 6])
    whole, stopped, resumed = (uf.load(tmp_path / "base", engine=uf_engine) for _ in range(3))
    flags = whole.apply_policy(policy).get_trainable()
    assert flags["b.weight"] == {"rows": [1, 6], "axis": 1} and flags["b.bias"] is False
    assert stopped.set_trainable(flags).get_trainable() == flags
    assert "1, 6 of the 8 along axis 1 in b.weight" in whole.summary().to_dict()["notes"][0]
    trainer = partial(uf.Trainer, optimizer=SGD, cache="off")
    trainer(whole).fit((X, Y), epochs=2)
    (first := trainer(stopped)).fit((X, Y))
    first.save(tmp_path / "run")
    (second := trainer(resumed)).restore(tmp_path / "run")
    second.fit((X, Y))
    resumed.save(tmp_path / "delta", delta=True)
    opened = uf.load(tmp_path / "delta", engine=uf_engine, trainable="saved")
    assert opened.get_trainable() == flags and not changed(opened, values(whole))


def test_a_delta_holds_columns_that_trained_and_were_frozen_again(tmp_path):
    need_torch()
    first, second = (uf.build(mlp_spec(), engine="torch").native for _ in range(2))
    block = uf.wrap(first, was_loaded=True).unfreeze("b.weight", rows=[7], axis=1)
    uf.Trainer(block).step(X, Y)
    block.freeze().save(tmp_path / "delta", delta=True)
    (other := uf.wrap(second)).load_weights(tmp_path / "delta")
    assert not changed(other, values(block))


def test_the_audit_tells_frozen_columns_from_free_ones(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine).freeze().unfreeze("a.weight", rows=[2], axis=1)
    for column, moved in ((2, []), (3, ["a.weight"])):
        with uf.audit(block, fail_on=()) as report:
            block["a.weight"].assign(block["a.weight"].numpy() + np.eye(5)[column])
        assert report.moved == moved


@on(["torch-module", "jax-nnx", "jax-pytree", "mxnet-hybrid"])
def test_a_class_is_added_along_the_output_axis(flavour):
    block = flavour.wrap(was_loaded=True)
    logits = block.predict(X)
    for value in sorted(block.parameters("head"), key=lambda value: -value.size):
        value.grow(1, axis="out")
    uf.Trainer(block).step(X, np.full(len(X), 3))
    np.testing.assert_allclose(block.predict(X)[:, :3], logits, atol=1e-6)
    assert 0 < block.predict(X)[:, 3].mean() - logits.mean() < 0.01


@pytest.mark.parametrize(
    "options, message",
    [
        ({"axis": 1}, "Give rows too"),
        ({"rows": [0], "axis": "output"}, 'whole number, "out" or "in"'),
        ({"rows": [0], "axis": True}, "not True"),
        ({"rows": [0], "axis": 1}, r'"a.bias" has the shape \(8,\), so it has no axis 1'),
        ({"rows": [5], "axis": "in"}, "Row 5 is out of range"),
        ({"rows": [0], "axis": "in"}, "along axis 0, and cannot also have rows along axis 1"),
    ],
)
def test_a_wrong_axis_is_refused_and_changes_nothing(options, message):
    block = uf.build(mlp_spec(), engine=uf.engines()[0]).freeze("b", rows=[1])
    flags = block.get_trainable()
    with pytest.raises(uf.SelectionError, match=message):
        block.freeze("a", "b", **options)
    assert block.get_trainable() == flags


def test_stacked_and_transposed_layers_of_equinox_and_linen():
    jax, eqx, linen = map(pytest.importorskip, ("jax", "equinox", "flax.linen"))
    keys = jax.random.split(jax.random.key(0), 2)
    stacked = uf.wrap(eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 5, key=key))(keys))
    assert [p.trainable_axis for p in stacked.freeze(rows=[0], axis="out").parameters()] == [1, 1]
    turned = linen.ConvTranspose(5, (2, 2), transpose_kernel=True)
    block = uf.wrap(turned.init(keys[0], np.ones((1, 4, 4, 3))), forward=turned)
    assert block.freeze(rows=[0], axis="out")["kernel"].trainable_axis == 2
    general = linen.DenseGeneral((2, 3), use_bias=False)
    with pytest.raises(uf.SelectionError, match="No one axis"):
        uf.wrap(general.init(keys[0], X), forward=general).freeze(rows=[0], axis="out")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", ["replace", "assign"])
def test_rows_hold_in_the_step_in_which_an_optimizer_takes_in_their_value(change, dtype):
    torch = need_torch()
    kind = getattr(torch, dtype)
    model = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Linear(6, 3)).to(kind)
    block = uf.wrap(model).freeze("1", rows=[0, 2])
    optimizer = SGD.build(block)
    if change == "replace":
        block.replace("1", torch.nn.Linear(6, 3).to(kind)).freeze("1", rows=[0, 2])
    else:
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    before = model[1].weight.detach().float().numpy().copy()
    model(torch.tensor(X, dtype=kind)).sum().backward()
    optimizer.step()
    assert moved_rows(before, model[1].weight.detach().float().numpy()) == [1]
