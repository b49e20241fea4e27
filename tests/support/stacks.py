"""One small model on NNX, Linen and Equinox, whose layers are stacked for `scan`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import unifreeze as uf

LAYERS, WIDTH, CLASSES = 4, 5, 3
KEY = jax.random.key(0)


def drawn(make):
    """The shapes that a function makes, filled by NumPy, which needs no compiling."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.split(KEY, leaf.shape) if leaf.shape else KEY
        return jax.device_put(rng.uniform(0.05, 0.4, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(fill, eqx.filter_eval_shape(make))


class NnxLayer(nnx.Module):
    def __init__(self, width, rate, norm, rngs):
        self.dense = nnx.Linear(width, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs) if norm else None
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        h = self.dense(x)
        return x + self.dropout(jnp.tanh(self.norm(h) if self.norm else h))


class NnxNet(nnx.Module):
    def __init__(self, rate=0.0, norm=False, reverse=False, axis=0, remat=False):
        rngs = nnx.Rngs(0)

        @nnx.split_rngs(splits=LAYERS)
        @nnx.vmap(out_axes=self._axes(axis))
        def stack(rngs):
            return NnxLayer(WIDTH, rate, norm, rngs)

        self.stem = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.layers = stack(rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)
        self.reverse, self.axis, self.remat = reverse, axis, remat

    def _axes(self, axis):
        return nnx.StateAxes({nnx.Param: axis, ...: 0})

    def __call__(self, x):
        x = self.stem(x)

        def call(x, layer):
            return layer(x)

        axes = {"in_axes": (nnx.Carry, self._axes(self.axis)), "out_axes": nnx.Carry}
        scan = nnx.scan(nnx.remat(call) if self.remat else call, reverse=self.reverse, **axes)
        return self.head(scan(x, self.layers))


class LinenLayer(linen.Module):
    rate: float
    norm: bool
    train: bool

    @linen.compact
    def __call__(self, x, _):
        h = linen.Dense(WIDTH, name="dense")(x)
        if self.norm:
            h = linen.BatchNorm(not self.train, momentum=0.5, name="norm")(h)
        return x + linen.Dropout(self.rate, deterministic=not self.train)(jnp.tanh(h)), None


class LinenNet(linen.Module):
    rate: float = 0.0
    norm: bool = False

    @linen.compact
    def __call__(self, x, train=False):
        stack = linen.scan(
            linen.remat(LinenLayer),
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True, "dropout": True},
            length=LAYERS,
        )
        x = linen.Dense(WIDTH, name="stem")(x)
        x, _ = stack(self.rate, self.norm, train, name="layers")(x, None)
        return linen.Dense(CLASSES, name="head")(x)


class EquinoxLayer(eqx.Module):
    dense: eqx.nn.Linear
    dropout: eqx.nn.Dropout


class EquinoxNet(eqx.Module):
    """Its key is carried through the scan, and the whole scan is under `checkpoint`."""

    stem: eqx.nn.Linear
    layers: EquinoxLayer
    head: eqx.nn.Linear

    def __init__(self, rate=0.0):
        def layer(key):
            return EquinoxLayer(eqx.nn.Linear(WIDTH, WIDTH, key=key), eqx.nn.Dropout(rate))

        self.stem = eqx.nn.Linear(WIDTH, WIDTH, key=KEY)
        self.layers = eqx.filter_vmap(layer)(jax.random.split(KEY, LAYERS))
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=KEY)

    def __call__(self, x, key=None):
        arrays, static = eqx.partition(self.layers, eqx.is_array)

        def step(carry, row):
            x, key = carry
            layer = eqx.combine(row, static)
            key, own = jax.random.split(key)
            return (x + layer.dropout(jnp.tanh(layer.dense(x)), key=own), key), None

        scan = jax.checkpoint(lambda carry, arrays: jax.lax.scan(step, carry, arrays))
        return self.head(scan((self.stem(x), key), arrays)[0][0])


def stacked(library, **options):
    """A frozen block with "stem", "layers" and "head"."""
    if library == "linen":
        module = LinenNet(**options)
        variables = drawn(lambda: module.init(KEY, np.zeros((1, WIDTH), "float32")))
        return uf.wrap(variables, forward=module).freeze()
    return uf.wrap(
        drawn(lambda: {"nnx": NnxNet, "equinox": EquinoxNet}[library](**options))
    ).freeze()
