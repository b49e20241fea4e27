"""These tests need no engine: they run on the example NumPy backend alone."""

from importlib.metadata import EntryPoint

import numpy as np
import pytest
from unifreeze_numpy import Module

import unifreeze as uf


@pytest.fixture(autouse=True)
def only_the_numpy_backend(monkeypatch):
    point = EntryPoint("numpy", "unifreeze_numpy:backend", "unifreeze.backends")
    monkeypatch.setattr("unifreeze._engines.registered", lambda: {"numpy": point})


@pytest.fixture
def model():
    def linear(weight=None):
        return Module(
            "linear", weight=np.ones((4, 2)) if weight is None else weight, bias=np.ones(4)
        )

    def stage():
        names = ("weight", "bias", "running_mean", "running_var")
        norm = Module("norm", **{name: np.ones(2) for name in names})
        return Module(conv=Module("conv", weight=np.ones((2, 2, 1))), bn=norm, act=Module())

    table = np.ones((4, 2))
    return Module(
        embed=Module("embedding", weight=table, ids=np.arange(4)),
        layer1=stage(),
        layer10=stage(),
        attend=Module("attention", query=linear()),
        head=linear(table),
    )


@pytest.fixture
def block(model):
    return uf.wrap(model)
