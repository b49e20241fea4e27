"""A frozen layer that writes to its own buffer while it runs."""

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values, vectors
from support.methods import need_mxnet, need_torch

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


def growing(persistent=True):
    torch = need_torch()

    class Positions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 2
            self.register_buffer("table", torch.arange(2.0), persistent=persistent)

        def forward(self, x):
            if x.shape[1] > self.length:
                self.length, self.table = x.shape[1], torch.arange(float(x.shape[1]))
            return x + self.table[: x.shape[1]]

    return torch.nn.Sequential(Positions(), torch.nn.Linear(5, 3))


@pytest.mark.parametrize("way", ["fast", "step", "predict"])
def test_a_frozen_table_that_grows_raises_by_name_and_both_ways_out_work(way):
    def run(block):
        if way == "fast":
            with uf.fast(block):
                block.native(need_torch().tensor(X))
        elif way == "step":
            uf.Trainer(block).step(X, Y)
        else:
            block.predict(X)
        return block.native[0].length, len(block.native[0].table)

    block = uf.wrap(growing(), was_loaded=True, new="1")
    with pytest.raises(uf.FreezeViolation, match=r'unfreeze\("0.table"\).*persistent=False'):
        run(block)
    assert (block.native[0].length, len(block.native[0].table)) == (2, 2)
    assert run(block.unfreeze("0.table")) == (5, 5)
    assert run(uf.wrap(growing(persistent=False), was_loaded=True, new="1")) == (5, 5)


def centred():
    torch = need_torch()

    class Centred(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(5, 5), torch.nn.Linear(5, 3)
            self.body.register_buffer("scale", torch.ones(()))
            self.register_buffer("centre", torch.zeros(5))

        def forward(self, x):
            self.centre += 0.1 * (x.mean(0) - self.centre)
            return self.head(self.body(x - self.centre) * self.body.scale)

    return Centred()


@pytest.mark.parametrize("way", ["wrap", "replace", "load_weights"])
def test_a_running_centre_above_a_new_head_moves_unless_it_is_frozen_by_name(way, tmp_path):
    torch, model = need_torch(), centred()
    if way == "wrap":
        block = uf.wrap(model, was_loaded=True, new="head")
    elif way == "replace":
        block = uf.wrap(model, was_loaded=True)
        assert block["centre"].frozen
        block.replace("head", uf.nn.Linear(5, 3))
    else:
        stored = {path: each for path, each in model.state_dict().items() if "head" not in path}
        torch.save(stored, tmp_path / "body.pt")
        (block := uf.wrap(model)).load_weights(tmp_path / "body.pt", strict=False)
    assert block["body.scale"].frozen
    with uf.audit(block):
        uf.Trainer(block).step(X, Y)
        uf.Trainer(block.freeze("centre")).step(X, Y)
    np.testing.assert_allclose(model.centre, 0.1 * X.mean(0), atol=1e-6)


def test_large_whole_numbers_are_audited_and_not_copied():
    torch, model, seen = need_torch(), centred(), []
    model.body.register_buffer("packed", packed := torch.zeros(2**20 + 1, dtype=torch.uint8))
    model.body.register_buffer("count", count := torch.zeros(2, dtype=torch.uint8))
    model.body.register_forward_pre_hook(lambda body, _: seen.extend([body.packed, body.count]))
    block = uf.wrap(model, was_loaded=True)
    with uf.audit(block, fail_on=()) as report:
        block.predict(X)
        packed[0] = 1
    assert seen[0] is packed and seen[1] is not count and report.moved == ["body.packed"]


@pytest.mark.parametrize("write", ["in place", "data", "rebinding"])
def test_the_plan_of_fast_names_the_buffers_whose_writes_were_undone(write):
    torch, model = need_torch(), on_torch(write)
    model.vq.register_buffer("untouched", torch.tensor([np.nan]))
    with uf.fast(uf.wrap(model).freeze("vq")) as run:
        model(torch.tensor(X))
    undone = [line for line in run.plan.splitlines() if "undone" in line]
    assert undone == ['"vq.codebook" is frozen, so what the model wrote to it was undone.']


def test_the_plan_of_a_trainer_names_them_too(uf_engine):
    block = uf.wrap(globals()[f"on_{uf_engine}"]()).freeze("vq")
    trainer = uf.Trainer(block)
    trainer.fit((X, Y), epochs=1)
    assert trainer.plan.count('"vq.codebook" is frozen, so what the model wrote') == 1
    block.unfreeze("vq")
    trainer.fit((X, Y), epochs=1)
    assert "undone" not in trainer.plan


def gluon_with_buffers(work, **arrays):
    """A loaded Gluon layer under a new head. It holds the arrays, and calls `work` on itself."""
    mx = need_mxnet()

    class Holder(mx.gluon.Block):
        def __init__(self):
            super().__init__()
            for name, array in arrays.items():
                constant = mx.nd.array(array, dtype=array.dtype)
                setattr(self, name, self.params.get_constant(name, constant))

        def forward(self, x):
            with mx.autograd.pause():
                work(self)
            return x

    net = mx.gluon.nn.Sequential()
    net.add(Holder(), mx.gluon.nn.Dense(3, in_units=5))
    net.initialize()
    return uf.wrap(net, was_loaded=True, new="1")


@pytest.mark.parametrize("way", ["step", "predict"])
def test_on_mxnet_a_frozen_table_that_grows_raises_by_name_until_it_is_released(way):
    def grow(layer):
        mx = need_mxnet()
        if layer.table.shape != (5,):
            layer.table._shape = (5,)  # Gluon has no public way to change a shape
            layer.table._init_impl(mx.nd.arange(5), [mx.cpu()])

    def run(block):
        return uf.Trainer(block).step(X, Y) if way == "step" else block.predict(X)

    block = gluon_with_buffers(grow, table=np.arange(2, dtype="float32"))
    before = values(block)
    with pytest.raises(uf.FreezeViolation, match=r'shape of "\w+_table".*unfreeze'):
        run(block)
    assert block.native[0].table.shape == (2,) and not changed(block, before)
    run(block.unfreeze("0.table"))
    assert block["0.table"].numpy().tolist() == [0, 1, 2, 3, 4]


def test_on_mxnet_large_whole_numbers_are_audited_and_not_copied():
    def write(layer):
        for buffer in (layer.packed, layer.count, layer.floats):
            buffer.data()[0] = 1

    block = gluon_with_buffers(
        write,
        packed=np.zeros(2**20 + 1, "uint8"),
        count=np.zeros(2**20, "uint8"),
        floats=np.zeros(2**20, "float32"),
    )
    with uf.audit(block, fail_on=()) as report:
        block.predict(X)
    assert report.moved == ["0.packed"]
