"""One small model as each sort of user would write it, with that user's own training loop.

It takes `support.vectors()`: layer1, tanh, bn, layer10, tanh, head.
"""

import importlib

import pytest

import unifreeze as uf
from support import values, vectors
from unifreeze.testing._fixtures import need_engine

_HOMES = {
    "torch": ["module", "parallel", "compiled"],
    "jax": ["nnx", "linen", "equinox", "pytree"],
    "mxnet": ["block", "hybrid", "symbol"],
}
FLAVOURS = [f"{engine}-{sort}" for engine, sorts in _HOMES.items() for sort in sorts]
PLAIN = ["torch-module", "jax-nnx", "mxnet-hybrid"]


class Flavour:
    def __init__(self, name):
        self.name = name
        self.engine, self.sort = name.split("-")
        if self.sort == "equinox":
            pytest.importorskip("equinox")
        self.home = importlib.import_module(f"support.natives.on_{self.engine}")

    def wrap(self, **options):
        native, forward = self.home.make(self.sort)
        return uf.wrap(native, forward=forward, **options)

    def at(self, *layers):
        """Selectors for layers. A symbol has none, only values that are named after them."""
        return [f"{layer}_*" if self.sort == "symbol" else layer for layer in layers]

    def paths(self, block, *layers):
        """The paths in some layers, found without the library's selectors."""
        heads = tuple(layer + ("_" if self.sort == "symbol" else ".") for layer in layers)
        return {path for path in values(block) if path.startswith(heads)}

    def step(self, block, how, optimizer=None):
        """A step on `(x, y)`: by a "trainer", a "built" optimizer or a "native" one."""
        optimizer = optimizer or uf.optim.AdamW(lr=0.05, weight_decay=0.1)
        if how == "trainer":
            return uf.Trainer(block, optimizer=optimizer).step
        return self.home.loop(self.sort, block, optimizer if how == "built" else None)

    def stepper(self, block, how, optimizer=None):
        """A function that takes some such steps on `vectors`, and gives their losses."""
        step = self.step(block, how, optimizer)
        return lambda count=1: [float(step(*vectors(seed=seed))) for seed in range(count)]


def on(names=FLAVOURS):
    """Runs a test that takes `flavour` for each of these."""
    return pytest.mark.parametrize("flavour", names, indirect=True)


@pytest.fixture
def flavour(request):
    need_engine(request.param.split("-")[0], request.config)
    return Flavour(request.param)
