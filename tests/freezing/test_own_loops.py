"""In the user's own loop a frozen value or row holds, or the call that would move it raises."""

import copy
import pickle

import numpy as np
import pytest

import forked
import unifreeze as uf
from support import changed, values, vectors
from support.methods import need_mxnet, need_torch

X, Y = vectors()


def moved_rows(before, after):
    return np.flatnonzero((before != after).reshape(len(before), -1).any(1)).tolist()


def torch_net():
    torch = need_torch()
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 3))


def torch_steps(model, optimizer, count=3):
    for _ in range(count):
        optimizer.zero_grad()
        model(need_torch().tensor(X)).square().mean().backward()
        optimizer.step()


def careless(write):
    """An optimizer that takes a missing gradient for zeros, and decays."""
    torch = need_torch()

    class Careless(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            if write == "after its base":
                super().step()
            for tensor in self.param_groups[0]["params"]:
                new = 0.9 * tensor - 0.1 * (0 if tensor.grad is None else tensor.grad)
                if write == "new memory":
                    tensor.data = new
                else:
                    tensor.data.copy_(new)

    return Careless


@pytest.mark.parametrize("write", ["in place", "new memory", "after its base"])
@pytest.mark.parametrize("copied", [False, True])
def test_values_and_rows_hold_under_a_torch_optimizer_that_decays_everything(write, copied):
    torch, model = need_torch(), torch_net()
    uf.wrap(model).freeze("0").freeze("1", rows=[0])
    model = copy.deepcopy(model) if copied else model
    before, foreign = copy.deepcopy(model.state_dict()), torch.ones(1)
    torch.optim.SGD([foreign])  # so that the step of the base class calls the hooks too
    torch_steps(model, careless(write)([*model.parameters(), foreign], lr=0.1))
    moved = {path: moved_rows(before[path], now) for path, now in model.state_dict().items()}
    assert moved == {"0.weight": [], "0.bias": [], "1.weight": [1, 2], "1.bias": [1, 2]}
    assert foreign.item() == pytest.approx(0.9**3)  # no wrapped model holds it


def test_a_stock_optimizer_copies_no_frozen_value_unless_it_was_given_a_gradient(monkeypatch):
    torch, model = need_torch(), torch_net()
    block = uf.wrap(model).freeze("0")
    before, optimizer = values(block), torch.optim.SGD(model.parameters(), 0.1)
    copies, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda t: copies.append(t.shape) or clone(t))
    torch_steps(model, optimizer)
    assert not copies
    model[0].bias.grad = torch.ones(4)
    optimizer.step()
    assert copies == [(4,)] and changed(block, before) == {"1.weight", "1.bias"}


def test_a_large_copy_at_each_step_is_warned_of(monkeypatch):
    model = torch_net()
    uf.wrap(model).freeze("0")
    monkeypatch.setattr("unifreeze_torch._view._guards._LARGE_COPY", 50)
    with pytest.warns(UserWarning, match="Careless.*only the trainable ones"):
        torch_steps(model, careless("in place")(model.parameters()), 1)


def test_frozen_rows_hold_in_a_compiled_step():
    torch, model = need_torch(), torch_net()
    before = values(block := uf.wrap(model).freeze("1", rows=[0]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5)
    model(torch.tensor(X)).sum().backward()
    torch.compile(optimizer.step, backend="eager")()
    assert moved_rows(before["1.weight"], block["1.weight"].numpy()) == [1, 2]


def schedule_free():
    """As the package of that name: it steps at one point, and evaluates at another."""
    torch = need_torch()

    class ScheduleFree(torch.optim.Optimizer):
        def __init__(self, tensors):
            super().__init__(tensors, {})

        @torch.no_grad()
        def step(self):
            for tensor in self.param_groups[0]["params"]:
                if tensor.grad is not None:
                    z = self.state[tensor].setdefault("z", tensor.clone())
                    z -= 0.1 * (tensor.grad + tensor)
                    tensor.lerp_(z, 0.5)

        @torch.no_grad()
        def eval(self, weight=-1.0):
            for tensor, state in self.state.items():
                tensor.lerp_(state["z"], weight)

        def train(self):
            self.eval(0.5)

    return ScheduleFree


def test_rows_and_a_late_freeze_hold_when_a_schedule_free_optimizer_changes_its_mode():
    model = torch_net()
    block = uf.wrap(model).freeze("1", rows=[0])
    start, optimizer = values(block), schedule_free()(model.parameters())
    torch_steps(model, optimizer)
    resumed = schedule_free()(model.parameters())  # of a class that has never stepped
    resumed.load_state_dict(optimizer.state_dict())
    block.freeze("0")
    for switch in (optimizer.eval, optimizer.train, resumed.eval):
        before = values(block)
        switch()
        assert changed(block, before) == {"1.weight", "1.bias"}
        assert moved_rows(start["1.weight"], block["1.weight"].numpy()) == [1, 2]


@pytest.mark.parametrize("name", ["ScheduleFreeWrapper", "ScheduleFreeWrapperReference"])
def test_rows_and_a_late_freeze_hold_under_a_schedule_free_torch_wrapper(name):
    torch, model = need_torch(), torch_net()
    start = values(block := uf.wrap(model).freeze("1", rows=[0]))
    wrapper = getattr(pytest.importorskip("schedulefree"), name)
    optimizer = wrapper(torch.optim.SGD(model.parameters(), 0.1), weight_decay_at_y=0.1)
    optimizer.train()
    torch_steps(model, optimizer)
    before = values(block.freeze("0"))
    optimizer.eval()
    assert changed(block, before) == {"1.weight", "1.bias"}
    assert moved_rows(start["1.weight"], block["1.weight"].numpy()) == [1, 2]


@pytest.mark.parametrize("by_name", [False, True])
def test_values_and_rows_hold_when_the_closure_of_a_torch_optimizer_raises(by_name):
    torch, model, calls = need_torch(), torch_net(), []
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=4)

    def closure():
        calls.append(None)
        if len(calls) == 7:  # the third of the second step
            raise KeyboardInterrupt
        optimizer.zero_grad()
        loss = model(torch.tensor(X)).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    before = values(block := uf.wrap(model).freeze("0").freeze("1", rows=[0]))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert changed(block, before) == {"1.weight", "1.bias"}
    assert moved_rows(before["1.weight"], block["1.weight"].numpy()) == [1, 2]


def test_a_frozen_model_in_a_new_process_has_all_of_its_guards(tmp_path):
    model = torch_net()
    uf.wrap(model).freeze("0")
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    script = """
import pickle, sys, torch
from torch.utils.checkpoint import checkpoint
model = pickle.load(open(sys.argv[1], "rb"))
checkpoint(model[1], model[0](torch.ones(5)), use_reentrant=True).sum().backward()
rebuilt = torch.nn.Linear(5, 4)
rebuilt.load_state_dict(model[0].state_dict())
model[0] = rebuilt
print(model[1].bias.grad.tolist(), rebuilt.weight.requires_grad)
"""
    output = forked.output_of(script, tmp_path / "model", folder=tmp_path)
    assert output.strip() == "[1.0, 1.0, 1.0] False"


@pytest.fixture
def jax():
    pytest.importorskip("unifreeze_jax", exc_type=ImportError)
    return pytest.importorskip("jax")


def nnx_net():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(6, 4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)

        def __call__(self):
            return (self.head(self.embed(np.arange(6))) ** 2).sum()

    return Net(nnx.Rngs(0))


def nnx_step(model, optimizer):
    from flax import nnx

    differentiate = nnx.grad(lambda model: model(), argnums=nnx.DiffState(0, optimizer.wrt))
    optimizer.update(model, differentiate(model))


@pytest.mark.parametrize("wrt", ["filter", "all"])
def test_frozen_rows_hold_under_a_plain_nnx_optimizer_and_take_no_part_in_clipping(jax, wrt):
    import optax
    from flax import nnx

    import unifreeze_jax as ufj

    model = nnx_net()
    grad = np.asarray(nnx.grad(lambda model: model())(model)["embed"]["embedding"][...])[3]
    block = uf.wrap(model).freeze().unfreeze("embed", rows=[3])
    before = values(block)
    tx = optax.chain(optax.clip_by_global_norm(1e-2), optax.add_decayed_weights(0.1), optax.sgd(1))
    chosen = ufj.nnx_filter(block) if wrt == "filter" else nnx.Param
    nnx.jit(nnx_step)(model, nnx.Optimizer(model, tx, wrt=chosen))
    old, new = before["embed.embedding"], block["embed.embedding"].numpy()
    assert changed(block, before) == {"embed.embedding"} and moved_rows(old, new) == [3]
    expected = 0.9 * old[3] - 1e-2 * grad / np.linalg.norm(grad)
    np.testing.assert_allclose(new[3], expected, atol=1e-6)


def test_a_freeze_after_an_nnx_step_was_compiled_holds(jax):
    import optax
    from flax import nnx

    import unifreeze_jax as ufj

    block, step = uf.wrap(nnx_net()), nnx.jit(nnx_step)
    optimizer = nnx.Optimizer(block.native, optax.adamw(0.1), wrt=ufj.nnx_filter(block))
    step(block.native, optimizer)
    before = values(block.freeze("embed"))
    step(block.native, optimizer)
    assert changed(block, before) == {"head.kernel", "head.bias"}
    with pytest.raises(uf.NothingToTrainError, match="Every value"):
        step(block.freeze().native, optimizer)


def test_a_step_of_cached_partial_raises_once_the_policy_has_changed(jax):
    import optax
    from flax import nnx

    block, step = uf.wrap(model := nnx_net()), nnx.jit(nnx_step)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    bound = nnx.cached_partial(step, model, optimizer)
    infer = nnx.cached_partial(nnx.jit(lambda model: model()), model)
    bound()
    before = values(block.freeze("embed"))
    with pytest.raises(uf.PolicyError, match="cached_partial again"):
        bound()
    infer()
    nnx.cached_partial(step, model, optimizer)()
    assert changed(block, before) == {"head.kernel", "head.bias"}


def test_a_transformation_raises_once_something_that_it_trains_is_frozen(jax):
    import optax

    import unifreeze_jax as ufj

    tree = {name: jax.numpy.ones(3) for name in "abc"}
    block = uf.wrap(tree).freeze("c")
    made = ufj.masked(optax.sgd(1.0), block), uf.optim.SGD().build(block)
    block.unfreeze("c")  # another optimizer may train it, so this only warns
    for tx in made:
        with pytest.warns(UserWarning, match="became trainable in c after.*carry_state"):
            assert not tx.update(tree, tx.init(tree), tree)[0]["c"].any()
    block.freeze("a", rows=[1])
    for tx in made:
        with pytest.raises(uf.PolicyError, match=r'"a".*frozen after'):
            tx.update(tree, tx.init(tree), tree)
    with pytest.raises(uf.PolicyError, match='"a" trains in some rows only'):
        ufj.mask(block)


def test_pinned_follows_a_later_freeze(jax):
    from flax import linen

    import unifreeze_jax as ufj

    norm = linen.BatchNorm(use_running_average=False)
    block = uf.wrap(norm.init(jax.random.key(0), X), forward=norm)
    apply = ufj.pinned(norm.apply, block)
    np.testing.assert_allclose(apply(block.freeze().native, X), X, atol=1e-4)


def test_set_native_refuses_a_tree_in_which_something_frozen_has_moved(jax):
    jnp = jax.numpy
    tree = {"free": jnp.ones(2), "fixed": jnp.array([np.nan, 1e-40]), "rows": jnp.ones((2, 2))}
    block = uf.wrap(tree).freeze("fixed").freeze("rows", rows=[0], axis=1)
    before = values(block)
    for name in ("fixed", "rows"):
        with pytest.raises(uf.FreezeViolation, match=f'"{name}"'):
            block.set_native(tree | {"free": jnp.zeros(2), name: tree[name] + 1})
    assert not changed(block, before)
    flushed = jax.tree.map(lambda leaf: leaf + jnp.full_like(leaf, -0.0), tree)
    block.set_native(flushed | {"rows": tree["rows"].at[:, 1].set(5)})
    assert changed(block, before) == {"rows"}
    block.set_native(jax.tree.map(lambda leaf: leaf.astype("bfloat16"), block.native))
    with block.temporarily(uf.Policy().unfreeze()):
        block.set_native(block.native | {"fixed": jnp.ones(2)})
    assert block["fixed"].numpy().tolist() == [1, 1]


def test_channels_of_stacked_norms_are_refused_until_their_statistics_are_left_out(jax):
    from flax import nnx

    block = uf.wrap(nnx.vmap(lambda _: nnx.BatchNorm(5, rngs=nnx.Rngs(0)))(np.arange(3)))
    with pytest.raises(uf.SelectionError, match='"mean" is a statistic that cannot change in some'):
        block.freeze(rows=[0], axis=1)
    assert not any(value.frozen or value.trainable_rows for value in block.parameters())
    block.freeze(uf.role("statistic")).freeze(rows=[0], axis=1)
    assert block["scale"].trainable_rows == [1, 2, 3, 4] and block["mean"].frozen
    with pytest.raises(uf.SelectionError, match="statistic"):
        block.unfreeze(rows=[0], axis=1)


def gluon_step(net, trainer, how):
    mx = need_mxnet()
    contexts = net.weight.list_ctx()
    with mx.autograd.record():
        losses = [net(mx.nd.array(X, context)).square().sum() for context in contexts]
    mx.autograd.backward(losses)
    if how == "update":
        trainer.allreduce_grads()
    getattr(trainer, how)(len(X))


@pytest.mark.parametrize(("how", "devices"), [("step", 1), ("update", 2)])
@pytest.mark.parametrize("axis", [0, 1])
def test_frozen_rows_hold_under_a_plain_gluon_trainer(how, devices, axis):
    mx = need_mxnet()
    net, twin = (mx.gluon.nn.Dense(3, in_units=5) for _ in range(2))
    start = np.random.default_rng(0).normal(size=(3, 5)).astype("float32")
    for model in (net, twin):
        model.initialize(ctx=[mx.cpu(at) for at in range(devices)])
        model.weight.set_data(mx.nd.array(start))
        trainer = mx.gluon.Trainer(
            model.collect_params(), "sgd", {"wd": 0.5}, update_on_kvstore=False
        )
        if model is net:
            uf.wrap(net).freeze("weight", rows=[1], axis=axis)
        gluon_step(model, trainer, how)
    expected = twin.weight.list_data()[0].asnumpy()
    expected.swapaxes(0, axis)[1] = start.swapaxes(0, axis)[1]
    for array in net.weight.list_data():
        np.testing.assert_array_equal(array.asnumpy(), expected)


def test_frozen_rows_are_refused_where_gluon_updates_on_the_kvstore():
    mx = need_mxnet()
    net = mx.gluon.nn.Dense(3, in_units=5)
    net.initialize(ctx=[mx.cpu(0), mx.cpu(1)])
    before = values(block := uf.wrap(net).freeze(rows=[1]))
    with pytest.raises(uf.EngineError, match="update_on_kvstore=False"):
        gluon_step(net, mx.gluon.Trainer(net.collect_params(), "sgd"), "step")
    assert not changed(block, before)


def shifted(x, by):
    x += by
    return x


class Shifts(uf.nn.Module):
    def forward(self, x, by):
        return shifted(x, by)


class Queries(uf.nn.Module):
    def __init__(self):
        self.query, self.shifts, self.head = uf.nn.Weight((8, 5), 1.0), Shifts(), uf.nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.shifts(self.query, x))


class Rows(Queries):
    def forward(self, x):
        first = self.query[:8]
        first += x
        return self.head(first)


@pytest.mark.parametrize("module", [Queries, Rows])
def test_adding_in_place_to_a_weight_in_a_module_makes_a_new_array(uf_engine, module):
    block = uf.build(module(), engine=uf_engine)
    expected = (1 + X) @ block["head.weight"].numpy().T + block["head.bias"].numpy()
    np.testing.assert_allclose(block.predict(X), expected, atol=1e-5)
    uf.Trainer(block.freeze("query")).step(X, Y)
    assert (block["query"].numpy() == 1).all()
    uf.Trainer(block.unfreeze()).step(X, Y)
    assert (block["query"].numpy() != 1).all()
