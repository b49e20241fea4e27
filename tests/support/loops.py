"""One small model in each engine's own loop, with the faults that a regression test must catch.

It takes 8 images of 3 x 12 x 12: a frozen convolution to 4 channels, a tanh, a mean, and a head
with 3 classes. `make` gives the block, the step and its arguments.
"""

import numpy as np

import unifreeze as uf

BATCH, PIXELS, CHANNELS, CLASSES = 8, 12, 4, 3
TEMPORARY = (6000, 10_000)  # 240 MB
X = np.random.default_rng(0).normal(size=(BATCH, 3, PIXELS, PIXELS)).astype("float32")
Y = np.arange(BATCH) % CLASSES
LOOPS = ["torch", "jax-nnx", "jax-pytree", "mxnet-eager", "mxnet-hybrid", "mxnet-static"]


def model(loop, fault=None):
    """A block whose head alone trains."""
    engine, _, sort = loop.partition("-")
    native, forward = globals()[f"_{engine}_model"](sort, fault)
    return uf.wrap(native, forward=forward, was_loaded=True, new="head")


def make(loop, fault=None):
    block = model(loop, fault)
    if fault == "unfrozen":
        block.unfreeze()
    engine, _, sort = loop.partition("-")
    return block, *globals()[f"_{engine}_step"](sort, block, fault)


def _features(fault, body, enlarge, scratch, x):
    features = body(enlarge(x) if fault == "pixels" else x)
    if fault == "twice":
        features = (features + body(x * 2)) / 2
    return features + scratch(x) if fault == "temporary" else features


def _torch_model(sort, fault):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, CHANNELS, 3, padding=1)
            self.head = torch.nn.Linear(CHANNELS, CLASSES)

        def forward(self, x):
            features = _features(
                fault,
                lambda x: self.conv(x).tanh().mean((2, 3)),
                lambda x: torch.nn.functional.interpolate(x, scale_factor=3),
                lambda x: torch.zeros(TEMPORARY).max(),
                x,
            )
            return self.head(features)

    return Net(), None


def _torch_step(sort, block, fault):
    import torch

    optimizer = torch.optim.Adam(block.native.parameters())

    def step(x, y):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(block.native(x), y).backward()
        optimizer.step()

    return step, (torch.tensor(X), torch.tensor(Y))


def _jax_model(sort, fault):
    import jax
    import jax.numpy as jnp
    from flax import nnx

    def scratch(x):
        """XLA fuses a plain temporary away, but not one that a loop of unknown length writes."""
        turns, zeros = 1 + (x.sum() > 0), jnp.zeros(TEMPORARY)
        return jax.lax.fori_loop(0, turns, lambda i, a: a.at[i, i].set(1), zeros)[turns, 0]

    def features(kernel, x):
        return _features(
            fault,
            lambda x: jnp.tanh(jax.lax.conv(x, kernel, (1, 1), "SAME")).mean((2, 3)),
            lambda x: x.repeat(3, 2).repeat(3, 3),
            scratch,
            x,
        )

    class Net(nnx.Module):
        def __init__(self):
            self.conv = nnx.Param(jnp.full((CHANNELS, 3, 3, 3), 0.1))
            self.head = nnx.Linear(CHANNELS, CLASSES, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(features(self.conv[...], x))

    def forward(tree, x):
        return features(tree["conv"], x) @ tree["head"]["kernel"] + tree["head"]["bias"]

    head = {"kernel": jnp.ones((CHANNELS, CLASSES)), "bias": jnp.zeros(CLASSES)}
    _jax_model.forward = forward
    if sort == "nnx":
        return Net(), None
    return {"conv": jnp.full((CHANNELS, 3, 3, 3), 0.1), "head": head}, forward


def _jax_step(sort, block, fault):
    import jax
    import optax
    from flax import nnx

    import unifreeze_jax as ufj

    def loss(logits, y):
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    tx, forward = optax.adam(1e-3), _jax_model.forward
    if sort == "nnx":

        @nnx.jit
        def step(model, optimizer, x, y):
            wrt = nnx.DiffState(0, optimizer.wrt)
            optimizer.update(model, nnx.grad(lambda m: loss(m(x), y), argnums=wrt)(model))

        return step, (
            block.native,
            nnx.Optimizer(block.native, tx, wrt=ufj.nnx_filter(block)),
            X,
            Y,
        )
    trainable, frozen = ufj.partition(block)

    def step(trainable, state, x, y):
        grads = jax.grad(lambda t: loss(forward(ufj.combine(t, frozen), x), y))(trainable)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(trainable, updates), state

    return jax.jit(step, donate_argnums=(0, 1)), (trainable, tx.init(trainable), X, Y)


def _mxnet_model(sort, fault):
    import unifreeze_mxnet  # noqa: F401

    # isort: split
    from mxnet import gluon

    class Net(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.conv = gluon.nn.Conv2D(CHANNELS, 3, padding=1, in_channels=3)
            self.head = gluon.nn.Dense(CLASSES, in_units=CHANNELS)

        def hybrid_forward(self, F, x):
            features = _features(
                fault,
                lambda x: self.conv(x).tanh().mean(axis=(2, 3)),
                lambda x: x.repeat(3, axis=2).repeat(3, axis=3),
                lambda x: F.zeros(TEMPORARY).slice_axis(0, 0, BATCH).slice_axis(1, 0, CHANNELS),
                x,
            )
            return self.head(features)

    net = Net()
    net.initialize()
    net.hybridize(sort != "eager", static_alloc=sort == "static")
    return net, None


def _mxnet_step(sort, block, fault):
    from mxnet import autograd, gluon, nd

    trainer = gluon.Trainer(block.native.collect_params(), "adam")
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()

    def step(x, y):
        with autograd.record():
            loss = loss_of(block.native(x), y)
        loss.backward()
        trainer.step(len(x))

    return step, (nd.array(X), nd.array(Y))
