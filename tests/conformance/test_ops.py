"""`uf.ops` in a Module on each engine, on each engine's bare arrays, and on NumPy's."""

import numpy as np
import pytest

import unifreeze as uf
from unifreeze import ops
from unifreeze.testing import OpsConformance
from unifreeze.testing._ops import cases, topk_cases


class TestTorch(OpsConformance):
    engine = "torch"


class TestJax(OpsConformance):
    engine = "jax"

    # Each seed is a long compilation. JAX shares its code with NumPy, which takes all five below.
    @pytest.mark.parametrize("seed", [0, 4])
    def test_every_operation_has_numpys_value_and_gradient(self, seed):
        super().test_every_operation_has_numpys_value_and_gradient(seed)


class TestMxnet(OpsConformance):
    engine = "mxnet"


def test_every_operation_has_a_case():
    public = {name for name in dir(ops) if name[0].isalpha()}  # pytest adds names with "@"
    tested = {name.split()[0] for name in cases(0) | topk_cases()} - {"operators", "slices"}
    assert tested == public - {"normal", "uniform"}  # which have a test of their own


@pytest.mark.parametrize("seed", range(5))
def test_numpy_arrays(seed):
    for name, case in (cases(seed) | topk_cases()).items():
        got, expected = case.ours(*case.operands), case.reference(*case.operands)
        assert np.shape(got) == np.shape(expected), name
        np.testing.assert_allclose(got, expected, 1e-4, 1e-5, err_msg=name)


def native(engine, array):
    if engine == "mxnet":
        return pytest.importorskip("mxnet").nd.array(np.atleast_1d(array), dtype=array.dtype)
    return pytest.importorskip({"torch": "torch", "jax": "jax.numpy"}[engine]).asarray(array)


def test_bare_arrays_as_a_loss_gets_them_also_beside_numpys(uf_engine):
    for name, case in (cases(1) | topk_cases()).items():
        # JAX compiles each small step of these, and its bare arrays are those of a Module.
        slow = uf_engine == "jax" and name.startswith(("pad ", "topk", "logsumexp "))
        if name not in ("operators", "slices") and not slow:
            first, *others = case.operands
            got = case.ours(native(uf_engine, first), *others)
            assert not isinstance(got, np.ndarray), name
            got = got.asnumpy() if uf_engine == "mxnet" else np.asarray(got)
            np.testing.assert_allclose(
                got, case.reference(*case.operands), 1e-4, 1e-5, err_msg=name
            )


def test_what_cannot_be_computed_is_refused_by_name(monkeypatch):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    with pytest.raises(uf.DataError, match="both torch and jax"):
        ops.add(torch.ones(1), jnp.ones(1))
    with pytest.raises(uf.EngineError, match=r"uf\.ops\.exp got a str"):
        ops.exp("x")
    with pytest.raises(uf.DataError, match="is no type"):
        ops.astype(np.ones(1), "single precision")
    monkeypatch.delattr(pytest.importorskip("unifreeze_torch").backend.arrays, "exp")
    with pytest.raises(uf.EngineError, match=r"The torch backend lacks uf\.ops\.exp"):
        ops.exp(torch.ones(1))
