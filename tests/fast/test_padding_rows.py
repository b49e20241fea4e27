"""What follows a linear map goes on with real tokens only, and gives the plain loop's results."""

import copy
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import unifreeze as uf
from support.padding import (  # noqa: F401
    ORDERS,
    SHARED,
    SKIPPED,
    VOCABULARY,
    batches,
    like_plain,
    no_thresholds,
)
from unifreeze_torch._prefix import _attention, _dropout

WIDTH = 24


class Net(nn.Module):
    """`code(self, y)` is given a result of the map `a`, and the masked mean of its own is taken."""

    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down, self.up = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.code = code

    def forward(self, input_ids, attention_mask):
        y = self.code(self, self.a(self.table(input_ids)))
        return (y * attention_mask[..., None]).sum(1)


def loss(model, inputs, order):
    return functional.cross_entropy(model(**inputs), order)


def block(net, y):
    adapted = net.b(y) + net.up(net.down(functional.dropout(y, 0.3))) * 2
    return net.norm(y + functional.dropout(functional.gelu(adapted), 0.2))


def written(write, net, y):
    before = y + 1
    write(y)
    return net.b(y) + y.sin() + before


def gate_without_gradient(net, y):
    with torch.no_grad():
        gate = net.b(y).sigmoid() + y
    return y * gate


def checkpointed(reentrant, net, y):
    return checkpoint(block, net, y.sin(), use_reentrant=reentrant).cos() + y


CHAINS = {
    "an adapted block": block,
    "gated": lambda net, y: functional.silu(net.b(y)) * y,
    "scaled by each row": lambda net, y: y * y.pow(2).mean(-1, keepdim=True).rsqrt() * net.b.bias,
    "by keyword": lambda net, y: torch.add(input=net.b.bias, other=y, alpha=2),
    "with noise": lambda net, y: y + torch.randn(y.shape),
    "with a constant for each position": lambda net, y: y + torch.arange(y.shape[1])[:, None],
    "compared": lambda net, y: y.masked_fill(y > 0, 0.5),
    "flattened": lambda net, y: block(net, net.b(y.flatten(0, 1))).view(y.shape),
    "dropout in another order of memory": lambda net, y: functional.dropout(
        torch.ones(y.shape[::-1]).permute(2, 1, 0) * y
    ),
    "written in place": partial(written, lambda y: y.mul_(2)),
    "an activation in place": partial(written, partial(functional.relu, inplace=True)),
    "dropout in place": partial(written, partial(functional.dropout, inplace=True)),
    "written after no dropout": partial(written, lambda y: functional.dropout(y, 0.0).mul_(2)),
    "a gate without gradient": gate_without_gradient,
    "checkpointed": partial(checkpointed, False),
    "checkpointed, reentrant": partial(checkpointed, True),
}


@pytest.mark.parametrize("name", CHAINS)
def test_losses_and_gradients_are_the_plain_loops(name):
    assert SKIPPED in like_plain(Net(CHAINS[name]), loss, batches(orders=ORDERS[:3]))


def test_dropout_gives_each_example_its_own_rows_of_a_shared_beginning():
    data = batches(beginning=[5, 9, 4, 11, 7], orders=ORDERS[:3])
    assert SHARED in like_plain(Net(block), loss, data)


class Attending(Net):
    """`code(keys)` makes the mask of attention from which keys are real."""

    def forward(self, input_ids, attention_mask):
        y = self.a(self.table(input_ids))
        x, other = (each.unflatten(2, (3, -1)).transpose(1, 2) for each in (y, self.b(y)))
        mask = self.code(attention_mask[:, None, None].bool())
        y = functional.scaled_dot_product_attention(x, other, x.sin(), mask, 0.3, scale=0.2)
        return functional.dropout(y).transpose(1, 2).flatten(2)[:, 0]


def positions(keys):
    return torch.arange(keys.shape[-1])


MASKS = {
    "keys": lambda keys: keys,
    "added": lambda keys: keys * 1e9 - 1e9,
    "a bias for each head": lambda keys: (torch.arange(3.0).view(3, 1, 1) * positions(keys)).where(
        keys, -torch.inf
    ),
    "masked queries see nothing": lambda keys: keys & keys.mT,
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_dropout_draws_the_plain_loops_numbers(mask):
    assert SKIPPED in like_plain(Attending(MASKS[mask]), loss, batches(orders=ORDERS[:3]))


def test_attention_with_dropout_weighs_a_short_text_at_a_width_near_its_own():
    weights = []

    class Weights(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "softmax" in func.__name__:
                weights.append(args[0].numel())
            return func(*args, **kwargs or {})

    model, ((inputs, _),) = Attending(MASKS["keys"]), batches(orders=[[3, 2, 5, 7]])
    with uf.fast(uf.wrap(model)):
        model(**inputs), model(**inputs)
        with Weights():
            model(**inputs)
    assert sum(weights) == 3 * (16**2 + 3 * 4**2)


def test_a_torch_whose_dropout_draws_otherwise_is_left_to_draw(monkeypatch):
    def dropout(input, p, training):
        return input * (torch.rand(input.shape) > p) / (1 - p)

    monkeypatch.setattr(functional, "_VF", SimpleNamespace(dropout=dropout))
    monkeypatch.setattr(_dropout, "_bits_agree", _dropout._bits_agree.__wrapped__)
    monkeypatch.setattr(_attention, "_agrees", _attention._agrees.__wrapped__)
    for model in (Net(block), Attending(MASKS["keys"])):
        assert SKIPPED in like_plain(model, loss, batches(orders=ORDERS[:2]))


def test_under_autocast():
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    assert SKIPPED in like_plain(Net(block), loss, batches(orders=ORDERS[:3]), autocast, 2e-2)


def test_second_derivatives():
    def penalty(model, inputs, order):
        first = torch.autograd.grad(loss(model, inputs, order), model.a.weight, create_graph=True)
        return first[0].square().sum() / 100

    assert SKIPPED in like_plain(Net(block), penalty, batches(orders=ORDERS[:2]))


def test_the_backward_pass_keeps_real_rows_only_even_for_small_maps(monkeypatch):
    monkeypatch.setattr("unifreeze_torch._prefix._padding._WORTH", {"cpu": 2})
    model, ((inputs, _),) = Net(block), batches(orders=[ORDERS[1] * 2])
    mask, kept = inputs["attention_mask"], []

    def keep(tensor):
        if tensor.is_floating_point() and tensor.ndim > 1:
            kept.append(tensor.shape[:-1].numel())
        return tensor

    with uf.fast(uf.wrap(model)):
        model(**inputs)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(**inputs)
    assert max(kept) == mask.sum() < mask.numel()


def test_no_rows_outlive_their_result_or_a_use_of_it_whole():
    made, alive = [], []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten.addmm.default:
                made.append(weakref.ref(result.untyped_storage()))
            return result

    def code(net, y):
        net.b(y * 2)
        normalized = functional.normalize(y, dim=-1)
        alive[:] = [each() is not None for each in made]
        return normalized

    model, (inputs, _) = Net(code), next(batches())
    with uf.fast(uf.wrap(model)) as run:
        model(**inputs)
        with Products():
            model(**inputs)
    assert alive == [False, False] and SKIPPED in run.plan


def test_a_hidden_state_that_is_returned_has_its_whole_gradient():
    class Returning(Net):
        def forward(self, input_ids, attention_mask):
            hidden = self.a(self.table(input_ids))
            return block(self, hidden)[:, 0], hidden

    def saliency(model):
        torch.manual_seed(0)
        output, hidden = model(**inputs)
        return torch.autograd.grad(output.sin().sum(), hidden)

    model, (inputs, _) = Returning(None), next(batches())
    expected = saliency(copy.deepcopy(model))
    with uf.fast(uf.wrap(model), skip_padding=True) as run:
        torch.testing.assert_close([saliency(model), saliency(model)], [expected, expected])
    assert SKIPPED in run.plan


@pytest.mark.parametrize("on", ["tensor", "node"])
def test_a_hook_on_a_hidden_state_is_given_its_whole_gradient(on):
    def code(net, y):
        later = block(net, y)
        if on == "tensor":
            y.register_hook(lambda gradient: -gradient)
        else:
            y.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
        return later

    assert "Padding is computed" in like_plain(Net(code), loss, batches(orders=ORDERS[:2]))
