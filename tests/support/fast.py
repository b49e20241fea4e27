"""One torch model, trained by a plain eager loop and by each way of skipping frozen work."""

import contextlib
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import unifreeze as uf

SIZE, BATCH, EPOCHS = 10, 4, 3
# For a model that asks for the gradient of an activation on purpose.
FLAGS = pytest.mark.filterwarnings("ignore:The model asks for the gradient of an activation")
WAYS = ("fast", "fit", "loader")


def examples(*shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(SIZE, *shape or [6], generator=generator), torch.arange(SIZE) % 3


def orders(epochs=EPOCHS):
    """The order in which a `Trainer` with the seed 0 takes arrays."""
    return [np.random.default_rng([0, epoch + 1]).permutation(SIZE) for epoch in range(epochs)]


class Net(nn.Module):
    """`a` and `c` are frozen, `b` and `head` train, and `code(self, x)` comes before the head."""

    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        self.a, self.b, self.c, self.head = (nn.Linear(6, n) for n in (6, 6, 6, 3))
        self.a.requires_grad_(False), self.c.requires_grad_(False)
        self.register_buffer("level", torch.ones(6), persistent=False)
        self.code, self.calls, self.aux = code, 0, 0
        self.generator = torch.Generator().manual_seed(2)

    def forward(self, x):
        self.calls += 1
        return self.head(self.code(self, x))


def loss_for(model):
    def loss(output, y):
        aux = getattr(model, "aux", 0)
        return nn.functional.cross_entropy(output, y) + (aux.mean() if torch.is_tensor(aux) else 0)

    return loss


def own_loop(model, data, context=contextlib.nullcontext, between=None, call=None):
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), loss_for(model)
    for order in orders():
        for at in range(0, SIZE, BATCH):
            optimizer.zero_grad()
            with context():
                rows = order[at : at + BATCH]
                value = loss((model if call is None else call)(data[0][rows]), data[1][rows])
            value.backward()
            optimizer.step()
        if between:
            between(model)


class Loader:
    def __init__(self, data):
        self.data, self.orders = data, iter(orders())

    def __iter__(self):
        order = next(self.orders)
        for rows in np.split(order, range(BATCH, SIZE, BATCH)):
            yield self.data[0][rows], self.data[1][rows]


def train(model, data, way, cache, between=None, **options):
    """Trains as `own_loop` does, and gives the plan."""
    block = uf.wrap(model)
    if way == "fast":
        with uf.fast(block, cache=cache, **options) as run:
            own_loop(model, data, between=between)
        return run.plan
    optimizer, callbacks = uf.optim.SGD(0.1), [lambda _: between(model)] * bool(between)
    trainer = uf.Trainer(block, loss=loss_for(model), optimizer=optimizer, cache=cache, **options)
    if way == "fit":
        trainer.fit(data, epochs=EPOCHS, batch_size=BATCH, callbacks=callbacks)
    for loader in [Loader(data)] * EPOCHS if way == "loader" else ():
        trainer.fit(loader, callbacks=callbacks)
    return trainer.plan


def assert_same(model, expected, atol=2e-6):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-5, atol=atol)
    torch.testing.assert_close(list(model.buffers()), list(expected.buffers()))


def hits_in(plan):
    return sum(int(count) for count in re.findall(r"(\d+) examples hit", plan))


def compared(make, data=None, way="fast", between=None, cache=None):
    """The cache and the plan of a run that has ended with the values of a plain loop."""
    data = data or examples()
    own_loop(expected := make(), data, between=between)
    plan = train(model := make(), data, way, cache := cache or uf.Cache(), between)
    assert_same(model, expected)
    return cache, plan
