"""What training the biases keeps, beside what training everything keeps."""

import contextlib

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values
from unifreeze import nn

BIASES = uf.Policy().freeze().unfreeze("*.bias")
DATA = np.random.default_rng(0).normal(size=(8, 3, 49, 50)).astype("f"), np.arange(8) % 3


def make(engine):
    def unit(channels, norm=True, **options):
        conv = nn.Conv2d(channels, 16, 3, **options)
        return nn.Sequential(conv=conv, **{"bn": nn.BatchNorm2d(16)} if norm else {}, act=nn.ReLU())

    spec = nn.Sequential(
        first=unit(3, padding=1),
        skip=nn.Residual(unit(16, padding=2, dilation=2, groups=2, bias=False)),
        bare=unit(16, norm=False),
        strided=unit(16, stride=2, bias=False),
        pool=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        fc=nn.Linear(16, 3),
    )
    net, rng = uf.build(spec, engine=engine), np.random.default_rng(0)
    for p in net.parameters("*.running_*", uf.role("norm_weight")):
        p.assign(rng.uniform(0.5, 1.5, p.shape))
    return net


def test_only_what_the_backward_pass_needs_is_kept(uf_engine):
    policies = {"all": uf.Policy().unfreeze(), "biases": BIASES}
    rows = uf.bench.compare(lambda: make(uf_engine), DATA, policies, timing=False).rows
    everything, biases = (row.counts for row in rows)
    share = 1 if uf_engine == "mxnet" else 0.2  # its operators keep their inputs in any case
    assert biases.activation_bytes <= share * everything.activation_bytes
    assert biases.forward_work == everything.forward_work


def test_a_gated_product_keeps_two_arrays_and_gives_the_same_gradients():
    torch = pytest.importorskip("torch")

    class Gated(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.silu(super().forward(x)) * (x + 1)

    block, found = uf.wrap(Gated(256, 256)).freeze(), []
    x = torch.randn(256, 256, requires_grad=True)
    for context in (uf.fast(block, cache="off"), contextlib.nullcontext()):
        kept = set()

        def keep(tensor, kept=kept):
            kept.add(tensor.data_ptr())
            return tensor

        with context, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            y = block.native(x)
        count, (first,) = len(kept), torch.autograd.grad(y.sum(), x, create_graph=True)
        found.append((count, first, *torch.autograd.grad(first.square().sum(), x)))
    assert found[0][0] == found[1][0] - 1 and found[0][1].equal(found[1][1])
    torch.testing.assert_close(found[0][2], found[1][2])


def test_the_values_are_those_of_a_plain_torch_loop(uf_engine):
    torch = pytest.importorskip("torch")
    expected, net = (make(engine).apply_policy(BIASES) for engine in ("torch", uf_engine))
    optimizer = torch.optim.SGD(expected.native.parameters(), 1.0)
    trainer, (x, y) = uf.Trainer(net, optimizer=uf.optim.SGD(1.0)), map(torch.from_numpy, DATA)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(expected.native(x), y).backward()
        optimizer.step(), trainer.step(*DATA)
    assert_close(values(net), values(expected), 1e-5)
    assert ("keep no input" in trainer.plan) == (uf_engine == "torch")
