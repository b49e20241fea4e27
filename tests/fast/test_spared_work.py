"""Work that a cached step spares itself, which must change no result."""

import copy
import resource

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import unifreeze as uf
from support.fast import BATCH, EPOCHS, SIZE, Net, examples, orders
from support.padding import LENGTHS, VOCABULARY, batches, like_plain, no_thresholds  # noqa: F401

WIDTH = 8


def stock(*layers):
    """Some of torch's own layers after a frozen one, and a head that trains."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(6, 6), *(make() for make in layers))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(6, 3))


def block():
    return nn.Sequential(nn.Linear(6, 6), nn.LeakyReLU(0.5, inplace=True), nn.LayerNorm(6))


def fit_like_plain(model, between=None, **options):
    """Holds a fit, whose last batch is short, to a plain loop. `between` follows each epoch."""
    x, y = examples()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain[1].parameters(), 0.1)
    for order in orders():
        for rows in torch.tensor(order).split(BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(plain(x[rows]), y[rows]).backward()
            optimizer.step()
        if between:
            between(plain)
    callbacks = [lambda _: between(model)] if between else []
    trainer = uf.Trainer(uf.wrap(model), optimizer=uf.optim.SGD(0.1), cache=uf.Cache())
    data = x.numpy(), y.numpy()
    history = trainer.fit(data, epochs=EPOCHS, batch_size=BATCH, callbacks=callbacks, **options)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    return plain, history


def calls_of(cls, monkeypatch):
    """The layers of a class that are called from now on."""
    called, forward = [], cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x: called.append(self) or forward(self, x))
    return called


def test_a_fit_of_stock_layers_calls_a_frozen_one_once_for_each_shape(monkeypatch):
    model, called = stock(block), calls_of(nn.LayerNorm, monkeypatch)
    fit_like_plain(model)
    assert called.count(model[0][1][2]) == 2


def test_a_fit_calls_every_layer_at_every_step_if_one_is_the_users(monkeypatch):
    class Own(nn.Identity):
        pass

    model, called = stock(block, Own), calls_of(nn.LayerNorm, monkeypatch)
    fit_like_plain(model)
    assert called.count(model[0][1][2]) == EPOCHS * -(-SIZE // BATCH)


LAYERS = {
    "writes to its input": lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Tanh()),
    "views its input": lambda: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Flatten()),
    "gives its input": nn.Identity,
    "is used twice": lambda: nn.Sequential(*[block()] * 2),
    "has a gate": lambda: nn.Sequential(nn.Linear(6, 12), nn.GLU()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stock_layer_that_is_called_once_gives_what_it_would_give(name):
    fit_like_plain(stock(LAYERS[name], block))


CHANGES = {
    "setting": lambda model: setattr(model[0][1][1], "negative_slope", -1.0),
    "value": lambda model: model[0][1][0].weight.data.mul_(-2),
    "layer": lambda model: model[0][1].__setitem__(1, nn.Tanh()),
    "hook": lambda model: model[0][1][1].register_forward_hook(lambda _, x, y: y.sin()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_stock_layer_is_called_again_once_a_callback_could_have_changed_it(name):
    fit_like_plain(stock(block), CHANGES[name])


def test_a_stock_layer_is_called_anew_in_another_mode():
    x, y = examples()
    model = stock(lambda: nn.Sequential(nn.Linear(6, 6), nn.Dropout(1.0)))
    plain, history = fit_like_plain(model, validation=(x.numpy(), y.numpy()))
    expected = functional.cross_entropy(plain.eval()(x), y).item()
    assert history[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


class Encoder(nn.Module):
    """Attention between two frozen maps. `read(hidden, mask, head)` gives the scores."""

    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
        self.a, self.b = (nn.Linear(WIDTH, WIDTH).requires_grad_(False) for _ in range(2))
        self.head = nn.Linear(WIDTH, 3)
        self.read = read

    def forward(self, input_ids, attention_mask):
        h = self.a(self.table(input_ids))
        x, keys = h.unsqueeze(1), attention_mask[:, None, None].bool()
        attended = functional.scaled_dot_product_attention(x, x, x, keys).squeeze(1)
        return self.read((self.b(attended) + h).tanh(), attention_mask, self.head)


def first(h, mask, head):
    return head(h[:, 0])


def mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


READS = {
    "first": first,
    "first, and later all": lambda h, mask, head: head(h[:, 0]) * head(mean(h, mask)),
    "all, and later first": lambda h, mask, head: head(mean(h, mask)) * head(h[:, 0]),
    "both at once": lambda h, mask, head: head(h[:, 0] * mean(h, mask)),
    "first in all": lambda h, mask, head: head(mean(h.sin()[:, :1] * h, mask)),
}


@pytest.mark.parametrize("name", READS)
def test_work_on_the_first_position_alone_leaves_the_others_to_be_read(name):
    def loss(model, inputs, order):
        return functional.cross_entropy(model(**inputs), order % 3)

    cache = uf.Cache()
    like_plain(Encoder(READS[name]), loss, batches(), cache=cache)
    assert cache.hits == len(LENGTHS)


def test_a_last_layer_runs_on_the_first_position_alone_if_the_head_reads_no_other():
    rows = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.addmm.default:
                rows.append(len(args[1]))
            return func(*args, **kwargs or {})

    model = Encoder(first)
    (trial, _), (inputs, _), *_ = batches()
    ids, mask = inputs.values()
    with uf.fast(uf.wrap(model)):
        for each in (trial, inputs):  # each width has its operations tried once
            model(**each)
        with Products():
            model(ids.where(mask == 0, ids % 7 + 2), mask)
    assert rows == [mask.sum(), len(ids), len(ids)]


def test_python_maps_no_memory_for_each_call_at_some_depth_of_a_model():
    calls, faults = 500, []

    def descend(depth):
        for _ in range(calls if depth else 0):
            descend(0)
        if depth:
            descend(depth - 1)

    def code(net, x):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        descend(200)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return net.a(x)

    model = Net(code)
    with uf.fast(uf.wrap(model)):
        model(examples()[0])
    assert faults[0] < calls / 2
