"""Training some rows of a value, against plain torch with those rows as parameters of their own."""

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, conv_spec, images, values
from support.methods import need_mxnet, need_nnx, need_torch, stepper
from unifreeze import nn

both_loops = pytest.mark.parametrize("loop", ["trainer", "own"])
OPTIMIZERS = {
    "AdamW": {"lr": 0.05, "weight_decay": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
}
TABLE = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


def tied_model(engine):
    """Each engine's own model, whose output layer is its embedding, and that table's path."""
    if engine == "torch":
        layers = need_torch().nn
        model = layers.Sequential(layers.Embedding(6, 4), layers.Linear(4, 6, bias=False))
        model[1].weight = model[0].weight
    elif engine == "mxnet":
        layers = need_mxnet().gluon.nn
        model, embed = layers.HybridSequential(), layers.Embedding(6, 4)
        model.add(embed, layers.Dense(6, use_bias=False, flatten=False, params=embed.params))
        model.initialize()
        model.hybridize()
    else:
        nnx = need_nnx()

        class Tied(nnx.Module):
            def __init__(self):
                self.embed = nnx.Embed(6, 4, rngs=nnx.Rngs(0))

            def __call__(self, ids):
                return self.embed.attend(self.embed(ids))

        model = Tied()
    block = uf.wrap(model, was_loaded=True)
    [table] = block.parameters()
    table.assign(TABLE)
    return block, table


def lookup_model(engine):
    block = uf.build(nn.Embedding.from_pretrained(TABLE), engine=engine)
    return block, block["weight"]


class RowsInTorch:
    """Each row is a parameter, which torch's optimizer passes over while it has no gradient."""

    def __init__(self, table, name, tied=False):
        self.torch, self.tied = need_torch(), tied
        self.rows = [self.torch.tensor(row, requires_grad=True) for row in table]
        self.optimizer = getattr(self.torch.optim, name)(self.rows, **OPTIMIZERS[name])

    def add(self, rows):
        new = [self.torch.tensor(row, requires_grad=True) for row in rows]
        self.rows = self.rows + new
        self.optimizer.add_param_group({"params": new})

    def step(self, x, y, free):
        torch = self.torch
        self.optimizer.zero_grad()
        table = torch.stack(self.rows)
        logits = table[x] @ table.T if self.tied else table[x]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y))
        loss.backward()
        for index, row in enumerate(self.rows):
            if index not in free:
                row.grad = None
                self.optimizer.state.pop(row, None)
        self.optimizer.step()
        return loss.item()

    def table(self):
        return self.torch.stack(self.rows).detach().numpy()


def assert_steps_alike(training, table, reference, free, x, y, steps=3):
    frozen = [row for row in range(table.shape[0]) if row not in free]
    before = table.numpy()
    for _ in range(steps):
        assert float(training.step(x, y)) == pytest.approx(reference.step(x, y, free), abs=1e-5)
    np.testing.assert_allclose(table.numpy(), reference.table(), atol=1e-5)
    assert table.numpy()[frozen].tobytes() == before[frozen].tobytes()


@both_loops
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_the_chosen_rows_move_under_decay_and_momentum(uf_engine, loop, name):
    block, table = lookup_model(uf_engine)
    table.unfreeze(rows=[1, 4, 5])  # the last is never looked up, and still decays
    training = stepper(loop, block, getattr(uf.optim, name)(**OPTIMIZERS[name]))
    x, y = np.array([0, 1, 1, 4, 2]), np.array([0, 1, 2, 3, 0])
    assert_steps_alike(training, table, RowsInTorch(TABLE, name), {1, 4, 5}, x, y)


@both_loops
def test_new_tokens_of_a_tied_table_learn_from_both_uses_and_old_rows_hold(uf_engine, loop):
    """Row 6 is only an input and row 7 only a target."""
    block, table = tied_model(uf_engine)
    aliases = table.aliases
    table.grow(3)
    assert (table.trainable_rows, table.aliases) == ([6, 7, 8], aliases)
    np.testing.assert_allclose(table.numpy()[6:], [TABLE.mean(0)] * 3, atol=1e-6)
    reference = RowsInTorch(table.numpy(), "AdamW", tied=True)
    training = stepper(loop, block, uf.optim.AdamW(**OPTIMIZERS["AdamW"]))
    with uf.audit(block, fail_on=("moved", "stuck")):
        x, y = np.array([6, 0, 8, 3]), np.array([1, 7, 8, 2])
        assert_steps_alike(training, table, reference, {6, 7, 8}, x, y)
    assert table.numpy()[:6].tobytes() == TABLE.tobytes()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("make", [lookup_model, tied_model])
def test_moments_follow_rows_and_new_rows_count_their_own_steps(uf_engine, name, make):
    block, table = make(uf_engine)
    reference = RowsInTorch(TABLE, name, tied=make is tied_model)
    trainer = uf.Trainer(block, optimizer=getattr(uf.optim, name)(**OPTIMIZERS[name]))
    x, y = np.arange(6), np.array([0, 1, 2, 3, 0, 1])
    for free in ({1, 4}, {0, 4}, set(range(6)), {0, 1}):
        table.freeze().unfreeze(rows=free)
        assert_steps_alike(trainer, table, reference, free, x, y, steps=2)
    table.grow(2)
    reference.add(table.numpy()[6:])
    assert_steps_alike(trainer, table, reference, {0, 1, 6, 7}, x + 2, y, steps=2)


@both_loops
def test_a_table_that_trains_whole_can_grow_in_mid_run(uf_engine, loop):
    block, table = lookup_model(uf_engine)
    table.unfreeze()
    training, y = stepper(loop, block, uf.optim.AdamW(0.1)), np.array([0, 1])
    training.step(np.array([0, 1]), y)
    before = table.grow(2).numpy()
    training.step(np.array([0, 7]), y)
    assert table.trainable_rows is None
    assert (abs(table.numpy() - before)[[0, 7]] > 0.01).all()


def test_the_trainers_state_is_as_large_as_the_trainable_rows(uf_engine):
    block = uf.build(nn.Embedding(500, 4), engine=uf_engine).freeze().unfreeze(rows=[3, 7])
    trainer = uf.Trainer(block)
    trainer.step(np.array([3, 9]), np.array([0, 1]))
    [saved] = trainer._train_state.optimizer_state.export()
    assert [array.shape for array in saved.state.values() if array.ndim] == [(2, 4), (2, 4)]


@both_loops
def test_rows_of_any_tensor_get_the_step_that_the_whole_would(uf_engine, loop):
    block, whole = (uf.build(conv_spec(), engine=uf_engine) for _ in range(2))
    paths = ["stem.conv.weight", "middle.bn.bias", "fc.weight", "hidden.bias"]
    block.freeze(paths, rows=slice(0, 2))
    before = values(block)
    for model in (block, whole):
        stepper(loop, model, uf.optim.SGD(0.1, weight_decay=0.1)).step(*images())
    expected = values(whole)
    for path in paths:
        assert block[path].numpy()[:2].tobytes() == before[path][:2].tobytes()
        expected[path][:2] = before[path][:2]
    assert_close(values(block), expected, 1e-6)


@pytest.mark.parametrize("rows", [[1, 6], [-7], [True, False], [], [0.5], slice(9, 12)])
def test_rows_that_do_not_fit_are_an_error_that_changes_nothing(uf_engine, rows):
    block = uf.build(nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 6)), engine=uf_engine)
    with pytest.raises(uf.SelectionError):
        block.freeze("0", "1", rows=rows)
    assert all(flag is True for flag in block.get_trainable().values())


def test_a_grown_model_saves_and_loads_with_its_rows(uf_engine, tmp_path):
    block, table = lookup_model(uf_engine)
    table.grow(2)
    block.save(tmp_path / "grown.safetensors")
    again = uf.load(tmp_path / "grown.safetensors", engine=uf_engine, trainable="saved")
    assert again.get_trainable() == {"weight": [6, 7]}
    np.testing.assert_array_equal(again.predict(np.array([7])), table.numpy()[7:])


def test_a_grown_head_gives_more_classes(uf_engine):
    block = uf.build(conv_spec(), engine=uf_engine).freeze()
    x, y = images()
    before = block.predict(x)
    for value in block.parameters("fc"):
        value.grow(2)
    uf.Trainer(block).step(x, y + 2)
    assert block.predict(x).shape == (8, 5)
    np.testing.assert_allclose(block.predict(x)[:, :3], before, atol=1e-6)


def test_a_weight_that_grew_without_its_bias_is_named(uf_engine):
    block = uf.build(conv_spec(), engine=uf_engine).freeze()
    block["fc.weight"].grow(2)
    with pytest.raises(uf.DataError, match=r'"fc" has a weight .* Grow both'):
        block.predict(images()[0])


@pytest.mark.parametrize("how", ["grow", "resize_token_embeddings"])
def test_a_stock_gpt2_takes_new_tokens_and_keeps_its_keys_and_its_tie(how):
    torch, transformers = need_torch(), pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=10, **sizes))
    block, keys = uf.wrap(model, was_loaded=True), list(model.state_dict())
    old = block["lm_head.weight"].numpy()
    if how == "grow":
        block["transformer.wte.weight"].grow(3)
    else:
        model.resize_token_embeddings(13, mean_resizing=False)
        block.unfreeze("transformer.wte", rows=range(10, 13))
    assert {k: v for k, v in block.get_trainable().items() if v} == {
        "transformer.wte.weight": [10, 11, 12]
    }
    before, ids = block["lm_head.weight"].numpy(), torch.tensor([[1, 10, 11, 12]])
    uf.Trainer(block, loss="model").step({"input_ids": ids, "labels": ids})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    after = block["lm_head.weight"].numpy()
    assert after[:10].tobytes() == old.tobytes() and (after != before)[10:].all()
    assert model.lm_head.weight is model.transformer.wte.weight
    assert list(model.state_dict()) == keys
