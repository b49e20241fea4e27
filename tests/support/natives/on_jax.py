from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import unifreeze_jax as ufj


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layer1 = nnx.Linear(5, 6, rngs=rngs)
        self.bn = nnx.BatchNorm(6, momentum=0.9, rngs=rngs)
        self.layer10 = nnx.Linear(6, 6, rngs=rngs)
        self.head = nnx.Linear(6, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.layer10(self.bn(jnp.tanh(self.layer1(x))))))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = jnp.tanh(linen.Dense(6, name="layer1")(x))
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9, name="bn")(x)
        return linen.Dense(3, name="head")(jnp.tanh(linen.Dense(6, name="layer10")(x)))


def pytree_forward(tree, x):
    def dense(name, x):
        return x @ tree[name]["w"] + tree[name]["b"]

    x = jnp.tanh(dense("layer1", x)) * tree["bn"]["scale"] + tree["bn"]["bias"]
    return dense("head", jnp.tanh(dense("layer10", x)))


@cache
def _linen_variables():
    return LinenNet().init(jax.random.key(0), np.ones((1, 5), "float32"))


def make(sort):
    if sort == "nnx":
        return NnxNet(), None
    if sort == "linen":
        return jax.tree.map(jnp.array, _linen_variables()), LinenNet()
    if sort == "equinox":
        from support.natives.on_equinox import make_pair

        return make_pair(), None
    rng = np.random.default_rng(0)
    sizes = {"layer1": (5, 6), "layer10": (6, 6), "head": (6, 3)}
    tree = {n: {"w": rng.normal(size=s) / 2, "b": np.zeros(s[1])} for n, s in sizes.items()}
    tree["bn"] = {"scale": np.ones(6), "bias": np.zeros(6)}
    return jax.tree.map(lambda a: jnp.array(a.astype("float32")), tree), pytree_forward


class NnxTied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(7, 4, rngs=rngs)
        self.mid = nnx.Linear(4, 4, rngs=rngs)
        self.out = nnx.Embed(7, 4, rngs=rngs)
        self.out.embedding = self.embed.embedding

    def __call__(self, ids):
        return self.out.attend(self.mid(self.embed(ids)))


def tied_forward(tree, ids):
    return (tree["embed"]["w"][ids] @ tree["mid"]["w"] + tree["mid"]["b"]) @ tree["out"]["w"].T


def make_tied(sort):
    if sort == "nnx":
        return NnxTied(), None
    if sort == "equinox":
        from support.natives.on_equinox import Tied

        return Tied(), None
    table = jnp.array(np.random.default_rng(0).normal(size=(7, 4)).astype("float32"))
    mid = {"w": jnp.ones((4, 4)), "b": jnp.zeros(4)}
    return {"embed": {"w": table}, "mid": mid, "out": {"w": table}}, tied_forward


def make_odd(sort):
    model, forward = make(sort)
    if sort == "nnx":
        model.count, model.spare = nnx.Param(jnp.array([3])), nnx.Param(jnp.ones(2))
        return model, None
    return model | {"count": jnp.array([3]), "spare": jnp.ones(2)}, forward


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def loop(sort, block, ours):
    """The helpers are snapshots, so it makes them again whenever the policy has changed."""
    held = {}

    def step(x, y):
        policy = [(p.path, p.frozen, p.trainable_rows) for p in block.parameters()]
        if policy != held.get("policy"):
            native = optax.adamw(0.05, weight_decay=0.1)
            tx = ours.build(block) if ours else ufj.masked(native, block)
            maker = {"nnx": _nnx_step, "linen": _linen_step}.get(sort, _partition_step)
            fresh, held["step"] = maker(block, tx)
            state = ufj.carry_state(held["state"], fresh) if "state" in held else fresh
            held.update(policy=policy, state=state)
        loss, held["state"] = held["step"](held["state"], x, y)
        return loss

    return step


def _nnx_step(block, tx):
    model, wrt = block.native, ufj.nnx_filter(block)
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)

    @nnx.jit
    def compiled(model, optimizer, x, y):
        objective = nnx.value_and_grad(
            lambda model: cross_entropy(model(x), y), argnums=nnx.DiffState(0, wrt)
        )
        loss, grads = objective(model)
        optimizer.update(model, grads)
        return loss

    def step(state, x, y):
        nnx.update(optimizer, state)
        model.train()
        return compiled(model, optimizer, x, y), nnx.state(optimizer)

    return nnx.state(optimizer), step


def _linen_step(block, tx):
    apply = ufj.pinned(LinenNet().apply, block)

    @jax.jit
    def compiled(variables, state, x, y):
        def objective(params):
            inputs = variables | {"params": params}
            logits, moved = apply(inputs, x, train=True, mutable=["batch_stats"])
            return cross_entropy(logits, y), moved

        (loss, moved), grads = jax.value_and_grad(objective, has_aux=True)(variables["params"])
        updates, state = tx.update(grads, state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **moved}, state, loss

    def step(state, x, y):
        variables, state, loss = compiled(block.native, state, x, y)
        block.set_native(variables)
        return loss, state

    return tx.init(block.native["params"]), step


def _partition_step(block, tx):
    paired = isinstance(block.native, tuple)

    def objective(trainable, frozen, x, y):
        tree = ufj.combine(trainable, frozen)
        if isinstance(tree, dict):
            forward = tied_forward if "embed" in tree else pytree_forward
            return cross_entropy(forward(tree, x), y), None
        if not paired:
            return cross_entropy(jax.vmap(tree)(x), y), None
        logits, moved = jax.vmap(tree[0], (0, None), (0, None), axis_name="batch")(x, tree[1])
        return cross_entropy(logits, y), moved

    @jax.jit
    def compiled(trainable, frozen, state, x, y):
        (loss, moved), grads = jax.value_and_grad(objective, has_aux=True)(trainable, frozen, x, y)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), moved, state, loss

    def step(state, x, y):
        trainable, frozen = ufj.partition(block)
        trainable, moved, state, loss = compiled(trainable, frozen, state, x, y)
        tree = ufj.combine(trainable, frozen)
        block.set_native((tree[0], moved) if paired else tree)
        return loss, state

    return tx.init(ufj.partition(block)[0]), step
