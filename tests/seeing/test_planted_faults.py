"""The audit around each engine's own loop: clean as it is, and failing with a fault planted."""

from contextlib import nullcontext

import pytest

import unifreeze as uf
from support import vectors

FAULTS = (None, "write", "drift", "lacking")


def torch_loop(fault):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = {"stem": nn.Linear(5, 4), "norm": nn.BatchNorm1d(4), "body": nn.Linear(4, 4)}
    model = nn.ModuleDict({**layers, "head": nn.Linear(4, 3)})
    block = uf.wrap(model, was_loaded=True, new=["body", "head"])
    x, y = map(torch.from_numpy, vectors())

    def train():
        optimizer = torch.optim.AdamW((model.head if fault == "lacking" else model).parameters())
        norm, hidden = model.train().norm, model.stem(x)
        if fault == "drift":
            hidden = nn.functional.batch_norm(
                hidden, norm.running_mean, norm.running_var, training=True
            )
        nn.functional.cross_entropy(model.head(model.body(norm(hidden))), y).backward()
        optimizer.step()
        if fault == "write":
            model.stem.bias.data[1] += 1e-6  # leaves the version counter as it was

    return block, train


def jax_loop(fault):
    import jax
    import optax
    from flax import linen as nn

    import unifreeze_jax as ufj

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False, name="norm")(nn.Dense(4, name="stem")(x))
            return nn.Dense(3, name="head")(nn.Dense(4, name="body")(x))

    module, (x, y) = Net(), vectors()
    variables = jax.jit(module.init)(jax.random.key(0), x)
    block = uf.wrap(variables, was_loaded=True, new="head")
    early = ufj.masked(optax.adamw(0.1), block)
    block.unfreeze("body")

    def train():
        tx = early if fault == "lacking" else ufj.masked(optax.adamw(0.1), block)
        apply = module.apply if fault == "drift" else ufj.pinned(module.apply, block)

        def loss_of(variables):
            logits, moved = apply(variables, x, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), moved

        @jax.jit
        def step(variables):
            grads, moved = jax.grad(loss_of, has_aux=True)(variables)
            updates, _ = tx.update(grads, tx.init(variables), variables)
            return optax.apply_updates(variables, updates) | moved

        with pytest.warns(match="will not train") if fault == "lacking" else nullcontext():
            variables = step(block.native)
        if fault == "write":
            variables["params"]["stem"]["bias"] += 1e-6
        if fault in ("write", "drift"):
            with pytest.raises(uf.FreezeViolation, match="not taken"):
                block.set_native(variables)
            # What set_native refuses can still come in by other ways.
            for path in ("stem.bias", "norm.mean", "norm.var"):
                layer, name = path.split(".")
                collection = "params" if layer == "stem" else "batch_stats"
                block[path].assign(variables[collection][layer][name])
        block.set_native(variables)

    return block, train


def mxnet_loop(fault):
    import mxnet as mx
    from mxnet import autograd, gluon

    model = gluon.Block()
    model.stem, model.norm = gluon.nn.Dense(4, in_units=5), gluon.nn.BatchNorm(in_channels=4)
    model.body, model.head = gluon.nn.Dense(4, in_units=4), gluon.nn.Dense(3, in_units=4)
    model.initialize()
    block = uf.wrap(model, was_loaded=True, new=["body", "head"])
    x, y = map(mx.nd.array, vectors())

    def train():
        held = model.head if fault == "lacking" else model
        trainer = gluon.Trainer(held.collect_params(), "adam", {"wd": 0.1})
        with autograd.record():
            hidden = model.stem(x)
            if fault == "drift":
                hidden.attach_grad()  # the statistics move in the backward pass
                arrays = [value.data() for value in model.norm.collect_params().values()]
                hidden = mx.nd.BatchNorm(hidden, *arrays)
            loss = gluon.loss.SoftmaxCELoss()(model.head(model.body(model.norm(hidden))), y)
        loss.backward()
        trainer.step(len(x))
        if fault == "write":
            model.stem.bias.data()[1] += 1e-6

    return block, train


LOOPS = {"torch": torch_loop, "jax": jax_loop, "mxnet": mxnet_loop}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_audit_finds_exactly_what_was_planted(uf_engine, fault):
    block, train = LOOPS[uf_engine](fault)
    statistics = [p.path for p in block["norm"].parameters() if p.path.endswith(("mean", "var"))]
    moved = {"write": ["stem.bias"], "drift": statistics}.get(fault, [])
    stuck = [p.path for p in block["body"].parameters()] if fault == "lacking" else []
    message = ""
    try:
        with uf.audit(block, fail_on=("moved", "stuck")) as report:
            train()
    except uf.FreezeViolation as violation:
        message = str(violation)
    assert (report.moved, report.stuck) == (moved, stuck)
    assert bool(message) == bool(fault)
    assert all(path in message for path in moved + stuck)
