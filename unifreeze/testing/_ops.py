"""The part of the conformance suite that holds `uf.ops` and `Module` to NumPy."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import unifreeze as uf
from unifreeze import nn, ops
from unifreeze.testing._fixtures import Suite, arrays_of

_UNARY = "abs negative exp expm1 square sin cos tanh sign floor ceil isnan isfinite"
_POSITIVE = "log log1p sqrt"
_BINARY = """add subtract multiply divide floor_divide remainder maximum minimum equal not_equal
    less less_equal greater greater_equal logical_and logical_or"""
_REDUCTIONS = "sum mean prod max min var std any all"
_EINSUMS: dict[str, list[tuple[int, ...]]] = {
    "...ij,...jk->...ki": [(2, 1, 2, 3), (3, 3, 2)],
    "bi,ij,bj->b": [(2, 3), (3, 2), (2, 2)],
    "i,i": [(3,), (3,)],
    "b...,Za": [(2, 3), (2, 2)],
    "iji,jk->i": [(2, 3, 2), (3, 2)],
    "ij,ij,->ji": [(2, 1), (2, 3), ()],
}
_erf = np.vectorize(math.erf)

Operand = NDArray[np.number[Any]]
Function = Callable[..., Operand]


@dataclass(frozen=True)
class Case:
    """Two functions of the same operands. Whole-numbered operands are constants."""

    ours: Function
    reference: Function
    operands: tuple[Operand, ...]


class OpsConformance(Suite):
    """Tests of a backend's `Arrays`. Derive a `Test...` class that sets `engine`."""

    @pytest.mark.parametrize("seed", range(5))
    def test_every_operation_has_numpys_value_and_gradient(self, seed: int) -> None:
        self._check(cases(seed))

    # What a backend may lack while it has all of the above has tests of its own.

    def test_topk_has_numpys_value_and_gradient_and_takes_the_first_of_equals(self) -> None:
        self._check(topk_cases())

    def test_infinities_and_large_numbers_give_what_pytorch_gives(self) -> None:
        inf = np.inf
        rows = np.array([[-2, -2], [-2, 0], [1, 1], [2, 0]], "float32")
        line = np.array([-2, -1, 0, 1, 2], "float32")
        drawn = [
            Case(lambda x: ops.logsumexp(_extreme(x), axis=-1), lambda x: x[:, 0], (rows,)),
            Case(lambda x: ops.softplus(_extreme(x)), lambda x: x, (line,)),
        ]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loss is")  # not finite, as it is meant to be
            outputs, gradients = self._run(drawn)
        np.testing.assert_allclose(outputs[0][0], [-inf, 0, 1e4 + np.log(2), inf], 1e-6)
        np.testing.assert_allclose(outputs[1][0], [0, 0, np.log(2), 1e4, inf], 1e-6)
        shares = np.array([[np.nan, np.nan], [0, 1], [0.5, 0.5], [np.nan, 0]])
        np.testing.assert_allclose(gradients[0][0], _factors((4,))[:, None] * shares, 0, 1e-3)
        np.testing.assert_allclose(gradients[1][0], _factors((5,)) * [0, 0, 0.5, 1, 1], 0, 1e-3)

    def test_a_module_knows_its_mode(self) -> None:
        block = uf.build(
            _Adding(lambda module, x: x + (3 if module.training else 2)), engine=self.engine
        )
        x = np.zeros((2, 1), "float32")
        trainer = uf.Trainer(block, loss="mse", optimizer=uf.optim.SGD(0.0))
        for _ in range(2):
            assert float(trainer.step(x, x)) == 9
            assert trainer.evaluate((x, x))["loss"] == 4
            assert block.predict(x).tolist() == [[2], [2]]

    def test_noise_is_fresh_and_follows_the_seed_also_after_a_resume(self, tmp_path: Path) -> None:
        def noise(module: nn.Module, x: Operand) -> Operand:
            return ops.stack([ops.normal(x[0]), ops.normal(x[1]), ops.uniform(x[2])])

        def loss(output: Operand, y: Operand) -> Operand:
            return ops.sum(ops.square(output + y * ops.normal(y))) / 2

        def step(block: uf.Block, trainer: uf.Trainer) -> Operand:
            """The noise of a step, read from its gradient."""
            block["shift"].assign(x)
            trainer.step(x, y)
            return -block["shift"].numpy()

        def start(seed: int) -> tuple[uf.Block, uf.Trainer]:
            block = uf.build(_Adding(noise, x.shape), engine=self.engine)
            return block, uf.Trainer(block, loss=loss, optimizer=uf.optim.SGD(1.0), seed=seed)

        x = np.zeros((3, 4000), "float32")
        y = x + np.array([[1], [0], [0]], "float32")  # the first row gets the loss's noise too
        block, trainer = start(seed=1)
        first = step(block, trainer)
        np.testing.assert_allclose(first.mean(1), [0, 0, 0.5], atol=0.1)
        np.testing.assert_allclose(first.var(1), [2, 1, 1 / 12], rtol=0.15)
        assert first[2].min() >= 0 and first[2].max() < 1
        trainer.save(tmp_path / "run")
        second = step(block, trainer)
        other, resumed = start(seed=2)
        draws = [*first, *second, *step(other, resumed), *block.predict(x), *block.predict(x)]
        draws[-6:] = draws[-6:] - np.tile(block["shift"].numpy(), (2, 1))
        assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.1
        resumed.restore(tmp_path / "run")
        np.testing.assert_array_equal(step(other, resumed), second)

    def test_the_cache_keeps_nothing_that_mixes_examples(self) -> None:
        def mixed(x: Operand) -> list[Operand]:
            return [
                ops.einsum("bi,ci->bi", x, x),
                x - ops.logsumexp(x, axis=0),
                ops.pad(x, [(1, 0), (0, 0)])[:-1],
                ops.pad(x, [(0, 1), (0, 0)], mode="edge")[1:],
                ops.topk(x, x.shape[0], axis=0)[0],
                x + ops.normal(x),
            ]

        x, y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")
        losses = []
        for cache in ("auto", "off"):
            block = (
                uf.build(_Branches(mixed, 6), engine=self.engine).freeze("first").freeze("second")
            )
            trainer = uf.Trainer(block, loss="mse", cache=cache)
            losses.append([each["loss"] for each in trainer.fit((x, y), epochs=4, batch_size=4)])
        np.testing.assert_allclose(losses[0], losses[1], 1e-5)

    def _check(self, named: dict[str, Case]) -> None:
        outputs, gradients = self._run(list(named.values()))
        for (name, case), output, found in zip(named.items(), outputs, gradients, strict=True):
            expected = _expected(case, case.operands)
            assert output.shape == (1, *expected.shape), name
            np.testing.assert_allclose(output[0], expected, 1e-4, 1e-5, err_msg=name)
            for at, operand in enumerate(case.operands):
                slope = _slope(case, at) if operand.dtype.kind == "f" else 0 * operand
                np.testing.assert_allclose(found[at], slope, 1e-3, 1e-4, err_msg=f"{name}, {at}")

    def _run(self, drawn: list[Case]) -> tuple[list[Operand], list[list[Operand]]]:
        """Each case's output, and the gradients of its operands."""
        block = uf.build(_All(drawn), engine=self.engine)
        x = np.zeros((1, 1))
        outputs = block.predict(x)["outputs"]
        uf.Trainer(block, loss=lambda out, y: out["total"], optimizer=uf.optim.SGD(1.0)).step(x, x)
        after = arrays_of(block)
        return outputs, [
            [x - after[f"operands.{number}.{at}"] for at, x in enumerate(case.operands)]
            for number, case in enumerate(drawn)
        ]


class _Adding(nn.Module):
    """A function of the module and its input, plus a weight of zeros."""

    def __init__(self, function: Function, shape: tuple[int, ...] = (1,)) -> None:
        self.function = function
        self.shift: Any = nn.Weight(shape)

    def forward(self, x: Operand) -> Operand:
        return self.function(self, x) + self.shift


class _Branches(nn.Module):
    """Several functions side by side between two layers, under a head."""

    def __init__(self, function: Callable[[Operand], list[Operand]], count: int) -> None:
        self.function = function
        self.first = nn.Linear(4, 4)
        self.second = [nn.Linear(4, 4) for _ in range(count)]
        self.heads = [nn.Linear(4, 4) for _ in range(count)]

    def forward(self, x: Operand) -> object:
        branches = zip(self.function(self.first(x)), self.second, self.heads, strict=True)
        return sum(head(second(h)) for h, second, head in branches)


class _All(nn.Module):
    """Every case in one model, since an engine may compile each model."""

    def __init__(self, drawn: list[Case]) -> None:
        self.functions = [case.ours for case in drawn]
        self.operands = [
            [nn.Weight(x.shape, x, constant=x.dtype.kind != "f") for x in case.operands]
            for case in drawn
        ]
        factors = (_factors(_expected(case, case.operands).shape) for case in drawn)
        self.factors: list[Any] = [nn.Weight(each.shape, each, constant=True) for each in factors]

    def forward(self, x: Operand) -> dict[str, object]:
        pairs = zip(self.functions, self.operands, strict=True)
        outputs = [ops.astype(function(*operands), "float32") for function, operands in pairs]
        sums = [ops.sum(ops.multiply(*pair)) for pair in zip(outputs, self.factors, strict=True)]
        return {"outputs": [ops.expand_dims(y, 0) for y in outputs], "total": sum(sums, x)}


def _extreme(x: Operand) -> Operand:
    """Turns 1 into 10,000 and 2 into infinity, with their signs, and passes the gradient on."""
    far = ops.where(x > 1, np.inf, ops.where(x < -1, -np.inf, x * 9999))
    return x + ops.stop_gradient(far)


def _expected(case: Case, operands: Sequence[Operand]) -> Operand:
    wide = (x.astype("float64") if x.dtype.kind == "f" else x for x in operands)
    return np.asarray(case.reference(*wide), "float64")


def _factors(shape: tuple[int, ...]) -> Operand:
    return np.random.default_rng(0).uniform(0.5, 1.5, shape)


def _slope(case: Case, at: int) -> Operand:
    """The gradient by one operand, from central differences."""
    slope = np.zeros(case.operands[at].shape)
    factors: Operand | None = None
    for index in np.ndindex(slope.shape):
        for sign in (1, -1):
            operands = list(case.operands)
            operands[at] = np.array(operands[at], "float64")
            operands[at][index] += sign * 1e-7
            result = _expected(case, operands)
            factors = _factors(result.shape) if factors is None else factors
            slope[index] += sign * (result * factors).sum() / 2e-7
    return slope


def cases(seed: int) -> dict[str, Case]:
    """Each of `uf.ops` beside NumPy's form, on random shapes. Names start with the operation's."""
    rng = np.random.default_rng(seed)
    shape = tuple(int(size) for size in rng.integers(1, 4, rng.integers(1, 5)))
    axis = int(rng.integers(-len(shape), len(shape)))
    keep = bool(rng.integers(2))
    axes = tuple(int(at) for at in rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)])
    order = tuple(int(at) for at in rng.permutation(len(shape)))
    found: dict[str, Case] = {}

    def draw(*sizes: int) -> Operand:
        return (rng.uniform(0.2, 2, sizes) * rng.choice([-1, 1], sizes)).astype("float32")

    def narrower(sizes: tuple[int, ...]) -> tuple[int, ...]:
        """A shape that broadcasts to this one."""
        kept = sizes[rng.integers(len(sizes) + 1) :]
        return tuple(size if rng.integers(3) else 1 for size in kept)

    def add(name: str, ours: Function, reference: Function, *operands: Operand) -> None:
        found[name] = Case(ours, reference, operands or (draw(*shape),))

    def alike(name: str, *operands: Operand, tag: str = "", **options: object) -> None:
        """One that NumPy has under the same name."""
        ours, reference = (partial(getattr(home, name), **options) for home in (ops, np))
        add(name + tag, ours, reference, *operands)

    for name in _UNARY.split():
        alike(name)
    for name in _POSITIVE.split():
        alike(name, abs(draw(*shape)))
    for name in _BINARY.split():
        alike(name, *(draw(*narrower(shape)) for _ in range(2)))
        ours, theirs = getattr(ops, name), getattr(np, name)
        add(f"{name} right", lambda x, f=ours: f(x, 0.7), lambda x, f=theirs: f(x, 0.7))
        add(f"{name} left", partial(ours, 0.7), partial(theirs, 0.7))
    for name in _REDUCTIONS.split():
        for tag, over in ((" all", None), (" one", axis), (" some", axes)):
            alike(name, tag=tag, axis=over, keepdims=keep)
    for name in ("argmax", "argmin"):
        alike(name, tag=" all", keepdims=keep)
        alike(name, axis=axis, keepdims=keep)
    for name in ("flip", "expand_dims"):
        alike(name, axis=axis)
    for name in ("tril", "triu"):
        alike(name, draw(*shape, 3), k=axis)
    for name in ("zeros_like", "ones_like"):
        alike(name)
    alike("full_like", fill_value=1.5)
    alike("logical_not", draw(*shape).clip(0).astype("int64"))
    alike("squeeze", draw(*shape, 1), axis=-1)
    alike("broadcast_to", draw(*narrower(shape)), shape=shape)
    alike("where", rng.integers(0, 2, narrower(shape)), draw(*shape), draw(*narrower(shape)))
    alike("take", draw(*shape), rng.integers(-shape[axis], shape[axis], 4), axis=axis)
    places = [4 if at == axis % len(shape) else size for at, size in enumerate(shape)]
    alike("take_along_axis", draw(*shape), rng.integers(0, shape[axis], places), axis=axis)
    alike("matmul", draw(*shape, 3), draw(*narrower(shape[:-1] or (1,)), 3, 2))
    alike("matmul", draw(*shape, 3), draw(3), tag=" right vector")
    alike("matmul", draw(3), draw(*shape[:-1], 3, 2), tag=" left vector")
    pair = draw(*shape), draw(*shape)
    add("pow", ops.pow, np.power, abs(draw(*shape)), draw(*narrower(shape)))
    add("clip", lambda x: ops.clip(x, -1.0, 0.5), lambda x: x.clip(-1, 0.5))
    add("astype", lambda x: ops.astype(x * 2, "int32"), lambda x: (x * 2).astype("int32"))
    add("var corrected", lambda x: ops.var(x, correction=1), lambda x: x.var(ddof=1), draw(2, 3))
    add("cumulative_sum", lambda x: ops.cumulative_sum(x, axis=axis), lambda x: x.cumsum(axis))
    add("reshape", lambda x: ops.reshape(x, (-1, shape[0])), lambda x: x.reshape(-1, shape[0]))
    add("permute_dims", lambda x: ops.permute_dims(x, order), lambda x: x.transpose(order))
    add("matrix_transpose", ops.matrix_transpose, lambda x: x.swapaxes(-1, -2), draw(*shape, 2))
    add("repeat", lambda x: ops.repeat(x, 2, axis=axis), lambda x: x.repeat(2, axis))
    add("concat", lambda *x: ops.concat(x, axis=axis), lambda *x: np.concatenate(x, axis), *pair)
    add("stack", lambda *x: ops.stack(x, axis=axis), lambda *x: np.stack(x, axis), *pair)
    add("arange", lambda x: ops.arange(3, like=x), lambda x: np.arange(3))
    hot = rng.integers(-1, 3, shape)
    add("one_hot", lambda x: ops.one_hot(x, 3), lambda x: x[..., None] == np.arange(3), hot)
    add("relu", ops.relu, lambda x: x.clip(0))
    add("sigmoid", ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)))
    add("silu", ops.silu, lambda x: x / (1 + np.exp(-x)))
    add("gelu", ops.gelu, lambda x: x * (1 + _erf(x / 2**0.5)) / 2)
    add("gelu tanh", lambda x: ops.gelu(x, approximate="tanh"), _tanh_gelu)
    add("softmax", lambda x: ops.softmax(x, axis=axis), lambda x: _softmax(x, axis))
    add("log_softmax", lambda x: ops.log_softmax(x, axis=axis), lambda x: np.log(_softmax(x, axis)))
    add("softplus", ops.softplus, lambda x: np.logaddexp(x, 0))
    for tag, over in ((" all", None), (" one", axis), (" some", axes)):
        ours = partial(ops.logsumexp, axis=over, keepdims=keep)
        add(f"logsumexp{tag}", ours, partial(_logsumexp, axis=over, keepdims=keep))
    widths = [(int(before), int(after)) for before, after in rng.integers(0, 4, (2, 2))]
    alike("pad", draw(2, 3), pad_width=widths, constant_values=1.5)
    for mode in ("edge", "reflect", "wrap"):
        alike("pad", draw(shape[0], 3), tag=f" {mode}", pad_width=widths, mode=mode)
    for equation, shapes in list(_EINSUMS.items())[seed // 3 % 2 :: 2]:
        ours, theirs = partial(ops.einsum, equation), partial(np.einsum, equation)
        add(f"einsum {equation}", ours, theirs, *(draw(*sizes) for sizes in shapes))
    add("stop_gradient", lambda x: x * ops.stop_gradient(x), lambda x: x * pair[0], pair[0])
    add("operators", _operators, _operators, draw(*shape, 3), draw(3, 3))
    add("slices", _slices, _slices, draw(*shape, 2, 5))
    parts = [draw(2, 2, 3, 2) for _ in range(3)]
    padding = np.array([[1, 1, 0], [1, 0, 1]])
    add("attention", lambda *x: ops.attention(*x, causal=True, scale=0.3), _causal, *parts)
    mask = 1 - np.eye(3, k=-2, dtype=int)
    add("attention masks", _all_masks, _all_masks_in_numpy, *parts, padding, mask)
    return found


def topk_cases() -> dict[str, Case]:
    """`topk` beside NumPy's stable sort. Rows are long, since short ones sort stably by chance."""
    rng = np.random.default_rng(0)
    found = {}
    for k, axis, largest in ((3, -1, True), (2, 0, False), (21, 1, False), (1, -2, True)):
        ours = partial(ops.topk, k=k, axis=axis, largest=largest)
        x = rng.integers(-2, 3, (2, 21)).astype("float32")
        order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)
        picked = partial(np.take_along_axis, indices=order, axis=axis)
        found[f"topk values {axis}"] = Case(lambda x, f=ours: f(x)[0], picked, (x,))
        found[f"topk indices {axis}"] = Case(lambda x, f=ours: f(x)[1], lambda x, o=order: o, (x,))
    return found


def _logsumexp(x: Operand, axis: int | tuple[int, ...] | None, keepdims: bool) -> Operand:
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def _operators(x: Any, square: Operand) -> Operand:
    mixed = (2 - x) * (x > 0) / (1 + x**2) - x @ square.T + abs(-x) % 0.7 + 2**x
    return mixed + ((x < 1) & ~(x <= -1) | (x >= 1.5)) * square[0]


def _slices(x: Operand) -> Operand:
    return x[..., 1, None, 1::2] * x[0, ..., -1:, :2] + x[..., : x.shape[-2] // 2, -1, None]


def _softmax(x: Operand, axis: int) -> Operand:
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _tanh_gelu(x: Operand) -> Operand:
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def _attend(q: Operand, k: Operand, v: Operand, allowed: Operand, scale: float) -> Operand:
    return _softmax(np.where(allowed, q @ k.swapaxes(2, 3) * scale, -np.inf), -1) @ v


def _causal(q: Operand, k: Operand, v: Operand) -> Operand:
    return _attend(q, k, v, np.tri(3), 0.3)


def _all_masks(q: Operand, k: Operand, v: Operand, padding: Operand, mask: Operand) -> Operand:
    joined = (ops.reshape(ops.permute_dims(x, (0, 2, 1, 3)), (2, 3, 4)) for x in (q, k, v))
    return ops.attention(*joined, heads=2, padding=padding, mask=mask, causal=True)


def _all_masks_in_numpy(
    q: Operand, k: Operand, v: Operand, padding: Operand, mask: Operand
) -> Operand:
    allowed = padding[:, None, None] * mask * np.tri(3)
    return _attend(q, k, v, allowed, 2**-0.5).swapaxes(1, 2).reshape(2, 3, 4)
