import pytest


@pytest.fixture(autouse=True)
def full_precision(request, monkeypatch):
    """A GPU rounds the operands of products to 10 bits by default, and these tests compare."""
    engine = request.getfixturevalue("uf_engine") if "uf_device" in request.fixturenames else None
    if engine == "torch":
        monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    if engine != "jax":
        yield
        return
    with pytest.importorskip("jax").default_matmul_precision("highest"):
        yield
