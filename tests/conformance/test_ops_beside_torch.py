"""The operations that the core puts together, beside torch's own and under the cache."""

import numpy as np
import pytest

import unifreeze as uf
from support.methods import need_torch
from unifreeze import nn, ops
from unifreeze.testing._ops import _Adding, _Branches

INF, NAN = np.inf, np.nan
EDGES = np.array([[-INF] * 4, [-INF, 0, 0, 90], [1e4, -1e4, 25, 1e4], [INF, 1, -30, 1]], "float32")


class Shifted(nn.Module):
    """Gives each function its own weight of zeros, whose gradient is that of the input."""

    def __init__(self, functions):
        self.functions = functions
        self.shifts = [nn.Weight(EDGES.shape) for _ in functions]

    def forward(self, x):
        return [f(x + shift) for f, shift in zip(self.functions, self.shifts, strict=True)]


def test_values_and_gradients_are_torchs_at_the_edges(uf_engine):
    torch = need_torch()
    F = torch.nn.functional
    pairs = [
        (ops.softplus, F.softplus),
        (lambda x: ops.logsumexp(x, -1), lambda x: x.logsumexp(-1)),
        (lambda x: ops.logsumexp(x, -2, keepdims=True), lambda x: x.logsumexp(-2, True)),
        (
            lambda x: ops.pad(x, [(0, 1), (2, 0)], constant_values=-INF),
            lambda x: F.pad(x, (2, 0, 0, 1), value=-INF),
        ),
        (
            lambda x: ops.pad(x, [(0, 0), (3, 1)], mode="reflect"),
            lambda x: F.pad(x, (3, 1), "reflect"),
        ),
        (lambda x: ops.topk(x, 1)[0], lambda x: x.max(-1, True)[0]),  # which takes the first
        (lambda x: ops.einsum("ii->i", x), lambda x: torch.einsum("ii->i", x)),
    ]
    block = uf.build(Shifted([ours for ours, _ in pairs]), engine=uf_engine)
    outputs = block.predict(EDGES)
    trainer = uf.Trainer(
        block, loss=lambda out, y: sum(map(ops.sum, out)), optimizer=uf.optim.SGD(1.0)
    )
    with pytest.warns(UserWarning, match="The loss is nan"):
        trainer.step(EDGES, EDGES[:, :1].clip(0, 1))
    for at, (_, theirs) in enumerate(pairs):
        x = torch.tensor(EDGES, requires_grad=True)
        expected = theirs(x)
        expected.sum().backward()
        np.testing.assert_allclose(outputs[at], expected.detach(), 1e-6, err_msg=str(at))
        # Near 10,000, torch's own gradient of logsumexp is right to three digits.
        np.testing.assert_allclose(
            -block[f"shifts.{at}"].numpy(), x.grad, 1e-3, 1e-7, True, str(at)
        )


@pytest.mark.parametrize("largest", [True, False])
def test_topk_orders_nan_and_signed_zeros_as_torch_does(uf_engine, largest):
    x = np.tile(np.array([[0.0, INF, -NAN, -0.0, NAN, -INF, 1]], "float32"), 3)

    class Top(nn.Module):
        def forward(self, x):
            return ops.topk(x, 20, largest=largest)

    values, indices = uf.build(Top(), engine=uf_engine).predict(x)
    tensor = need_torch().tensor(x)
    np.testing.assert_array_equal(values, tensor.topk(20, largest=largest)[0])
    np.testing.assert_array_equal(indices, tensor.argsort(stable=True, descending=largest)[:, :20])


def test_a_prefix_that_keeps_examples_apart_is_cached_up_to_the_head(uf_engine):
    def apart(x):
        square = ops.einsum("...i,...j->...ij", x, x)
        return [
            ops.einsum("bij,bj->bi", square, x) + ops.einsum("bii->bi", square),
            x - ops.logsumexp(ops.softplus(x), axis=-1, keepdims=True),
            ops.pad(x[:, 1:], [(0, 0), (1, 0)]) + ops.pad(x[:, 2:], [(0, 0), (1, 1)], mode="wrap"),
            ops.topk(ops.concat([x, x], axis=1), 4)[0],
        ]

    class Layers(nn.Module):
        def __init__(self):
            self.conv, self.norm = nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4)

        def forward(self, x):
            return self.norm(self.conv(ops.reshape(x, (-1, 2, 2))))[..., 0]

    spec = nn.Sequential(
        layers=Layers(), branches=_Branches(apart, 4), last=nn.Linear(4, 4), head=nn.Linear(4, 4)
    )
    x, y = np.random.default_rng(0).normal(size=(2, 9, 4)).astype("float32")
    block = uf.build(spec, engine=uf_engine).freeze().unfreeze("head")
    trainer = uf.Trainer(
        block, loss="mse", optimizer=uf.optim.SGD(0.0), cache=(cache := uf.Cache())
    )
    history = trainer.fit((x, y), epochs=3, batch_size=3)
    expected = np.mean((block.predict(x) - y) ** 2)
    assert [each["loss"] for each in history] == pytest.approx([expected] * 3, rel=1e-4)
    assert (cache.hits, cache.misses) == (18, 9)
    assert '"head.weight" trains' in trainer.plan


@pytest.mark.parametrize("frozen", ["a", "b"])
def test_an_einsum_gives_one_operand_its_gradient_beside_a_frozen_one(uf_engine, frozen):
    class Product(nn.Module):
        def __init__(self):
            self.a, self.b = nn.Weight((2, 3), "normal", std=1), nn.Weight((3, 4), "normal", std=1)

        def forward(self, x):
            return ops.einsum("ij,jk,bk->bi", self.a, self.b, x)

    block = uf.build(Product(), engine=uf_engine).freeze(frozen)
    a, b, x = block["a"].numpy(), block["b"].numpy(), np.ones((1, 4), "int64")
    uf.Trainer(block, loss=lambda out, y: ops.sum(out), optimizer=uf.optim.SGD(1.0)).step(x, x)
    np.testing.assert_allclose(block["a"].numpy(), a - (frozen == "b") * b.sum(1), atol=1e-5)
    np.testing.assert_allclose(
        block["b"].numpy(), b - (frozen == "a") * a.sum(0)[:, None], atol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.einsum(x, x), "equation first"),
        (lambda x: ops.einsum("ij,jk", x), "names 2 arrays, and got 1"),
        (lambda x: ops.einsum("i", x), "an array with 2 axes"),
        (lambda x: ops.einsum("ij,jk", x, x), r"one size, but got \(2, 3\) and \(2, 3\)"),
        (lambda x: ops.einsum("ij->k", x), "each letter of the inputs once"),
        (lambda x: ops.einsum("i..", x), "Write letters"),
        (lambda x: ops.pad(x, (1, 2)), r"write \[\(0, 0\), \(1, 2\)\]"),
        (lambda x: ops.pad(x, [(0, 0), (-1, 0)]), "0 or more"),
        (lambda x: ops.pad(x, [(0, 0), (1, 0)], mode="circular"), "edge, reflect, wrap"),
        (lambda x: ops.topk(x, 4), "cannot take 4 elements along axis -1"),
        (lambda x: ops.pad(x, [(0, 0)] * 2, mode="edge", constant_values=1), "no use for"),
        (lambda x: ops.full_like(x, (1, 2, 3)), "takes one number"),
        (lambda x: ops.topk(x, 1, axis=None), "along axis None"),
        (lambda x: ops.topk(x, 0), "k must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(uf.DataError, match=message):
        call(np.ones((2, 3)))


def test_a_backend_of_release_0_2_is_refused_only_what_it_cannot_know(monkeypatch):
    torch, backend = need_torch(), pytest.importorskip("unifreeze_torch").backend
    from unifreeze_torch._build._group import _Members

    for name in ("einsum", "logsumexp", "topk", "normal", "uniform"):
        monkeypatch.delattr(type(backend.arrays), name)
    monkeypatch.delattr(backend.arrays, "softplus")
    monkeypatch.delattr(_Members, "training")
    x = torch.arange(6.0).reshape(2, 3)
    torch.testing.assert_close(ops.einsum("ij,kj", x, x), x @ x.T)
    torch.testing.assert_close(ops.softplus(x), x.exp().log1p())
    torch.testing.assert_close(ops.logsumexp(x, 1), x.logsumexp(1))
    with pytest.raises(uf.EngineError, match=r"lacks uf\.ops\.topk"):
        ops.topk(x, 1)
    with pytest.raises(uf.EngineError, match=r"lacks uf\.ops\.normal"):
        ops.normal(x)

    class Moody(nn.Module):
        def forward(self, x, asks):
            return x + (asks and self.training)

    model = uf.build(Moody(), engine="torch").native
    torch.testing.assert_close(model(x, False), x)
    with pytest.raises(uf.EngineError, match=r"self\.training"):
        model(x, True)


def test_truth_values_count_as_numbers(uf_engine):
    def counts(module, x):
        alone = ops.einsum("bi,bj->b", x > 0, x > 1)
        mixed = ops.einsum("bi,bj,bk->b", x > 0, x > 1, x)
        return ops.stack([alone, mixed, ops.softplus(x > 0)[:, 0]], axis=1)

    x = np.array([[1, 2, 3], [-1, 2, 1]], "float32")
    found = uf.build(_Adding(counts), engine=uf_engine).predict(x)
    np.testing.assert_allclose(found, [[6, 36, np.log1p(np.e)], [2, 4, np.log(2)]], 1e-5)


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        (nn.Conv1d(4, 8, 3), (4, 9), r"takes \(batch, 4, length\), but gets shape \(4, 9\)"),
        (nn.GroupNorm(2, 4, affine=False), (2, 6, 4), r"takes \(batch, 4, ...\), but gets"),
        (
            _Adding(lambda module, x: ops.pad(x, [(0, 0), (2, 1)], constant_values=(1, 2))),
            (1, 3),
            "one number as constant_values",
        ),
    ],
)
def test_what_one_engine_would_let_pass_is_refused_on_all(uf_engine, spec, shape, message):
    with pytest.raises(uf.DataError, match=message):
        uf.build(spec, engine=uf_engine).predict(np.ones(shape, "float32"))
