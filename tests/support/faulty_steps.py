"""A user's own step on each engine, with faults to plant in it.

The model is a frozen backbone of two layers, `stem` and `body`, then a `neck` and a `head` that
train. `make` gives the block, the step and its arguments.
"""

import numpy as np

import unifreeze as uf
from unifreeze import nn

BATCH, INPUTS, STEM, BODY, NECK, CLASSES = 8, 12, 32, 24, 16, 3
X = np.random.default_rng(0).normal(size=(BATCH, INPUTS)).astype("float32")
Y = np.arange(BATCH) % CLASSES


def model(engine, neck=NECK):
    backbone = nn.Sequential(
        stem=nn.Linear(INPUTS, STEM), act=nn.Tanh(), body=nn.Linear(STEM, BODY)
    )
    spec = nn.Sequential(
        backbone=backbone, neck=nn.Linear(BODY, neck), head=nn.Linear(neck, CLASSES)
    )
    return uf.build(spec, engine=engine).freeze("backbone")


def make(engine, fault=None):
    block = model(engine, 4 * NECK if fault == "wider layer" else NECK)
    if fault in ("wider policy", "stale optimizer"):
        block.unfreeze("backbone.body")
    x = np.concatenate([X, X]) if fault == "larger batch" else X
    step, args = globals()[f"_on_{engine}"](block, fault, x)
    if fault == "stale optimizer":
        step(*args)
        block.freeze("backbone.body")
    return block, step, args


def _forward(net, x, fault, repeat):
    """The loss of each example, and the backbone's features."""
    features = net.backbone(x)
    if fault == "twice":
        features = features + net.backbone(x * 2)
    if fault == "temporary":
        features = features + repeat(features)
    return net.head(net.neck(features)) ** 2, features


def _on_torch(block, fault, x):
    import torch

    net, history = block.native, []
    optimizer = torch.optim.Adam(net.parameters(), amsgrad=fault == "heavier optimizer")

    def step(x):
        optimizer.zero_grad()
        x = x.clone().requires_grad_(fault == "needless backward")
        losses, features = _forward(net, x, fault, lambda h: h.repeat(1000, 1).sort(0)[0][0])
        if fault == "second backward":
            losses.max().backward(retain_graph=True)
        losses.mean().backward()
        optimizer.step()
        if fault == "retained":
            history.append(features.detach())

    return step, (torch.tensor(x),)


def _on_mxnet(block, fault, x):
    from mxnet import autograd, gluon, nd

    net, history = block.native, []
    trainer = gluon.Trainer(
        net.collect_params(), "ftml" if fault == "heavier optimizer" else "adam"
    )

    def step(x):
        x = x.copy()
        if fault == "needless backward":
            x.attach_grad()
        with autograd.record():
            losses, features = _forward(net, x, fault, lambda h: h.tile((1000, 1)).sort(0)[:1])
        if fault == "second backward":
            losses.backward(retain_graph=True)
        losses.backward()
        trainer.step(len(x))
        if fault == "retained":
            history.append(features.detach())

    return step, (nd.array(x),)


def _on_jax(block, fault, x):
    import jax
    import jax.numpy as jnp
    import optax

    import unifreeze_jax as ufj

    history = []
    tx = (optax.amsgrad if fault == "heavier optimizer" else optax.adam)(1e-3)
    # The classic false freeze: every value is differentiated, and a factor of 0 discards some.
    whole = model("jax").unfreeze() if fault == "needless backward" else block
    trainable, frozen = ufj.partition(whole)

    @jax.jit
    def update(trainable, state, x):
        def forward(trainable):
            net = ufj.combine(trainable, frozen)
            return _forward(net, x, fault, lambda h: jnp.tile(h, (1000, 1)).sort(0)[0])

        losses, backward, features = jax.vjp(forward, trainable, has_aux=True)
        (grads,) = backward(jnp.ones_like(losses))
        if fault == "second backward":
            grads = jax.tree.map(jnp.add, grads, *backward(losses))
        if fault == "needless backward":
            grads["backbone"] = jax.tree.map(lambda grad: grad * 0, grads["backbone"])
        updates, state = tx.update(grads, state)
        return optax.apply_updates(trainable, updates), state, features

    def step(*args):
        results = update(*args)
        if fault == "retained":
            history.append(results[2])
        return results

    return step, (trainable, tx.init(trainable), x)
