"""Kind N: a frozen layer that writes to its own buffer while it runs."""

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values, vectors
from support.methods import need_torch

X, Y = vectors()


def on_torch(write="in place", checkpointed=False):
    torch = need_torch()

    class Quantiser(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codebook", torch.ones(5))
            self.register_buffer("scratch", torch.zeros(()), persistent=False)

        def forward(self, x):
            self.scratch += 1
            output, mean = x * self.codebook.clone(), x.detach().mean(0)
            if write == "rebinding":
                self.codebook = self.codebook.lerp(mean, 0.1)
            else:
                (self.codebook.data if write == "data" else self.codebook).lerp_(mean, 0.1)
            return output

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.vq, self.head = (
                torch.nn.Linear(5, 5),
                Quantiser(),
                torch.nn.Linear(5, 3),
            )

        def forward(self, x):
            if not checkpointed:
                return self.head(self.vq(self.first(x)))
            run = torch.utils.checkpoint.checkpoint
            return self.head(run(self.vq, self.first(x), use_reentrant=True))

    return Net()


def on_jax():
    nnx = pytest.importorskip("flax.nnx")

    class Quantiser(nnx.Module):
        def __init__(self):
            self.codebook = nnx.Variable(np.ones(5, "float32"))

        def __call__(self, x):
            old = self.codebook[...]
            self.codebook[...] = 0.9 * old + 0.1 * x.mean(0)
            return x * old

    class Net(nnx.Module):
        def __init__(self):
            self.vq, self.head = Quantiser(), nnx.Linear(5, 3, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(self.vq(x))

    return Net()


def on_mxnet():
    from support.natives.on_mxnet import autograd, gluon

    class Quantiser(gluon.Block):
        def __init__(self):
            super().__init__()
            self.codebook = self.params.get("codebook", shape=5, init="ones", differentiable=False)

        def forward(self, x):
            old = self.codebook.data().copy()
            with autograd.pause():
                self.codebook.set_data(0.9 * old + 0.1 * x.mean(0))
            return x * old

    class Net(gluon.Block):
        def __init__(self):
            super().__init__()
            self.vq, self.head = Quantiser(), gluon.nn.Dense(3, in_units=5)

        def forward(self, x):
            return self.head(self.vq(x))

    (net := Net()).initialize()
    return net


def test_a_frozen_buffer_holds_in_fit_evaluate_and_predict(uf_engine):
    block = uf.wrap(globals()[f"on_{uf_engine}"](), was_loaded=True, new="head")
    trainer = uf.Trainer(block)
    with uf.audit(block):
        trainer.fit((X, Y), epochs=2, batch_size=4, validation=(X, Y))
        assert np.array_equal(block.predict(X), block.predict(X))
    assert block["vq.codebook"].numpy().tolist() == [1] * 5
    block.unfreeze("vq.codebook")
    trainer.step(X, Y)
    assert block["vq.codebook"].numpy().tolist() != [1] * 5


@pytest.mark.parametrize("write", ["in place", "data", "rebinding"])
@pytest.mark.parametrize("sort", ["plain", "checkpointed", "compiled"])
def test_a_frozen_buffer_holds_inside_fast_and_is_reported_outside(write, sort):
    torch, model = need_torch(), on_torch(write, sort == "checkpointed")
    block = uf.wrap(model, was_loaded=True, new=["first", "head"])
    run = torch.compile(model, backend="eager") if sort == "compiled" else model
    before, held = values(block), model.vq.codebook
    with uf.fast(block):
        run(torch.tensor(X)).sum().backward()
    assert changed(block, before) == {"vq.scratch"} and model.vq.codebook is held
    block.freeze()
    with uf.audit(block, fail_on=()) as report, torch.no_grad():
        model.vq(torch.tensor(X))
    assert report.moved == ["vq.codebook"]


def test_a_norm_that_moves_in_any_mode_and_an_observer_hold_too():
    torch = need_torch()

    class Stubborn(torch.nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean += 1
            return super().forward(x)

    observer = torch.ao.quantization.MinMaxObserver()
    model = torch.nn.Sequential(Stubborn(5), observer, torch.nn.Linear(5, 3))
    block = uf.wrap(model, was_loaded=True, new="2")
    before = values(block)
    uf.Trainer(block).fit((X, Y), epochs=2)
    assert changed(block, before) == {"2.weight", "2.bias"}


def test_a_call_that_fails_puts_the_buffers_back():
    model = on_torch()
    block, held = uf.wrap(model, was_loaded=True), model.vq.codebook
    model.head = need_torch().nn.Linear(7, 3)
    with pytest.raises(RuntimeError):
        block.predict(X)
    assert model.vq.codebook is held and held.tolist() == [1] * 5
