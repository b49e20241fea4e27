"""The part of the conformance suite that holds `uf.ops` and `Module` to NumPy."""

from typing import Any

import numpy as np
import pytest

import unifreeze as uf
from unifreeze import nn, ops
from unifreeze.testing._operations import Case, cases
from unifreeze.testing._suite import Suite


class OpsConformance(Suite):
    """Tests of a backend's `Arrays`. Derive a `Test...` class that sets `engine`."""

    @pytest.mark.parametrize("seed", range(5))
    def test_every_operation_has_numpys_value_and_gradient(self, seed: int) -> None:
        drawn = list(cases(seed).items())
        block, x = uf.build(_All([case for _, case in drawn]), engine=self.engine), np.zeros((1, 1))
        outputs = block.predict(x)["outputs"]
        before = {value.path: value.numpy() for value in block.parameters()}
        uf.Trainer(block, loss=lambda out, y: out["total"], optimizer=uf.optim.SGD(1.0)).step(x, x)
        for number, (name, case) in enumerate(drawn):
            expected = _expected(case, case.operands)
            assert outputs[number].shape == (1, *expected.shape), name
            np.testing.assert_allclose(outputs[number][0], expected, 1e-4, 1e-5, err_msg=name)
            for at, operand in enumerate(case.operands):
                path = f"operands.{number}.{at}"
                gradient = before[path] - block[path].numpy()
                slope = _slope(case, at) if operand.dtype.kind == "f" else 0 * operand
                np.testing.assert_allclose(gradient, slope, 1e-3, 1e-4, err_msg=f"{name}, {at}")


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

    def forward(self, x: Any) -> Any:
        pairs = zip(self.functions, self.operands, strict=True)
        outputs = [ops.astype(function(*operands), "float32") for function, operands in pairs]
        sums = [ops.sum(ops.multiply(*pair)) for pair in zip(outputs, self.factors, strict=True)]
        return {"outputs": [ops.expand_dims(y, 0) for y in outputs], "total": sum(sums, x)}


def _expected(case: Case, operands: Any) -> Any:
    wide = (x.astype("float64") if x.dtype.kind == "f" else x for x in operands)
    return np.asarray(case.reference(*wide), "float64")


def _factors(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).uniform(0.5, 1.5, shape)


def _slope(case: Case, at: int) -> Any:
    """By central differences."""
    slope, factors = np.zeros(case.operands[at].shape), None
    for index in np.ndindex(slope.shape):
        for sign in (1, -1):
            operands = list(case.operands)
            operands[at] = np.array(operands[at], "float64")
            operands[at][index] += sign * 1e-7
            result = _expected(case, operands)
            factors = _factors(result.shape) if factors is None else factors
            slope[index] += sign * (result * factors).sum() / 2e-7
    return slope
