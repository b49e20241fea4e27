"""No backward work and no memory that nothing needs, and the same gradients."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import unifreeze as uf
from support.fast import FLAGS, Net, compared, examples

IDS = torch.arange(24).view(3, 8) % 20


def llama(reentrant):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=6, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).train()
    block = uf.wrap(model).freeze().unfreeze("model.layers.4", "model.layers.5")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, block


def counts_of(step, block):
    return uf.bench.measure(step, block=block).rows[0].counts


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("cache", ["auto", "off"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_checkpointing_gets_the_plain_gradients_at_a_real_width(cache, reentrant):
    transformers = pytest.importorskip("transformers")
    ids = torch.arange(64).view(2, 32) % 20

    def run(context):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 1024, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes)
        model = transformers.LlamaForCausalLM(config).train()
        block = uf.recipes.lora(uf.wrap(model), ["*.q_proj", "*.v_proj"], rank=2)
        for value in block.parameters("*.lora_*"):
            nn.init.normal_(value.native)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.disable_input_require_grads()
        with context(block):
            model(ids, labels=ids, use_cache=False).loss.backward()
        return gradients(model)

    expected = run(nullcontext)
    assert len(expected) == 8
    torch.testing.assert_close(run(partial(uf.fast, cache=cache)), expected)


@FLAGS
@pytest.mark.parametrize(
    "listener", ["held", "retained", "hook", "leaf hook", "layer hook", "later hook", "input", None]
)
def test_a_gradient_that_someone_could_see_is_computed(listener):
    def run(context):
        seen, held = [], []

        def code(net, x):
            leaf = net.a(x) if listener == "input" else net.a(x).requires_grad_()
            middle = net.c(leaf)
            assert leaf.requires_grad
            held.extend(
                {"held": [leaf], "retained": [middle], "later hook": [middle]}.get(listener, [])
            )
            if listener == "retained":
                middle.retain_grad()
            if listener in ("hook", "leaf hook"):
                (middle if listener == "hook" else leaf).register_hook(seen.append)
            return middle

        net, x = Net(code), examples()[0].requires_grad_(listener == "input")
        held += [x] * (listener == "input")
        if listener == "layer hook":
            net.c.register_full_backward_hook(lambda layer, below, above: seen.append(below[0]))
        with context(uf.wrap(net)) as run:
            loss = net(x).sum()
            if listener == "later hook":
                held.pop().register_hook(seen.append)
            loss.backward()
        return seen + [each.grad for each in held], gradients(net), run

    (*expected, _), (*got, _) = run(nullcontext), run(uf.fast)
    torch.testing.assert_close(got, expected)
    assert len(got[0]) == bool(listener)


def test_a_custom_backward_pass_may_train_a_layer_that_the_graph_does_not_show():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.x, ctx.layer = x.detach().requires_grad_(), layer
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.layer(ctx.x).backward(grad)
            return ctx.x.grad, None

    def make():
        return Net(lambda net, x: Recomputed.apply(net.a(x).requires_grad_(), net.b))

    for way in ("fast", "fit"):
        compared(make, way=way)


def test_lean_layers_take_batched_gradients():
    model, block, x = biases_only()
    jacobian = partial(torch.autograd.functional.jacobian, model, x[:1], vectorize=True)
    with uf.fast(block) as run:
        lean = jacobian()
    torch.testing.assert_close(lean, jacobian())
    assert "keep no input" in run.plan


class Convolutional(nn.Module):
    def __init__(self, dims):
        super().__init__()
        torch.manual_seed(0)
        conv, norm = (getattr(nn, f"{kind}{dims}d") for kind in ("Conv", "BatchNorm"))
        self.first = conv(4, 8, 3, stride=2, padding=1)
        self.second = conv(8, 8, 3, padding="same", dilation=2, groups=2, bias=False)
        self.third = conv(8, 8, 3, padding=1, padding_mode="reflect")
        self.norms = nn.ModuleList([norm(8), norm(8, affine=False), norm(8)])
        for each in self.norms:
            each.running_var.uniform_(0.5, 2), each.running_mean.normal_()
        nn.init.normal_(self.norms[0].weight)

    def forward(self, x):
        x = self.norms[0](self.first(x)).relu_()
        y = F.relu(self.norms[1](self.second(x)), inplace=True)
        return torch.relu(self.norms[2](self.third(y)) + x).flatten(2).mean(2)


def biases_only(dims=2):
    model = Convolutional(dims)
    return model, uf.wrap(model).freeze().unfreeze("*.bias"), torch.randn(5, 4, *[8] * dims)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("way", ["plain", "autocast", "twice", "checkpointed", "channels-last"])
def test_lean_layers_give_torchs_gradients(dims, way):
    def run(context):
        model, block, x = biases_only(dims)
        if way != "autocast":  # so that rounding hides nothing
            model, x = model.double(), x.double()
        if way == "channels-last" and dims == 2:
            x = x.contiguous(memory_format=torch.channels_last)
        with context(block), torch.autocast("cpu", enabled=way == "autocast"):
            inner = (
                (lambda x: checkpoint(model, x, use_reentrant=False))
                if way == "checkpointed"
                else model
            )
            loss = inner(x.requires_grad_()).float().square().sum()
            if way == "twice":
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
        return gradients(model), x.grad

    tolerance = {"rtol": 0.03, "atol": 0.01} if way == "autocast" else {}
    torch.testing.assert_close(run(uf.fast), run(nullcontext), **tolerance)


@pytest.mark.parametrize("way", ["fast", "trainer"])
def test_frozen_layers_keep_a_byte_for_each_activation(way):
    model, block, x = biases_only()
    y, plain = torch.arange(5), copy.deepcopy(model)
    usual = counts_of(lambda: F.cross_entropy(plain(x), y).backward(), uf.wrap(plain))
    with uf.fast(block, cache="off") if way == "fast" else nullcontext():
        own = lambda: F.cross_entropy(model(x), y).backward()  # noqa: E731
        trainer = uf.Trainer(block)
        lean = counts_of(own if way == "fast" else lambda: trainer.step(x, y), block)
    elements = 5 * 8 * 4 * 4
    # Three masks, the input of the padding, and a few hundred bytes of scales and of the loss.
    assert 7 * elements < lean.activation_bytes < 7 * elements + 400 < usual.activation_bytes / 5
