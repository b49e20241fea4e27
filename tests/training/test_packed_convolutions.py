"""oneDNN's layout for a convolution's weight depends on the size of its input."""

import pytest

import unifreeze as uf
from support import conv_spec, images
from support.methods import run_self_checks

torch = pytest.importorskip("torch")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_weight_is_packed_for_the_input_that_it_meets(monkeypatch):
    run_self_checks()
    pack, convolve = torch.ops.mkldnn._reorder_convolution_weight, "_convolution_pointwise"
    kernel, packed, met = getattr(torch.ops.mkldnn, convolve), [], []

    def packing(*arguments):
        packed.append((pack(*arguments), tuple(arguments[-1])))
        return packed[-1][0]

    def convolving(x, weight, *rest):
        met.append((tuple(x.shape), next(size for held, size in packed if held is weight)))
        return kernel(x, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_convolution_weight", packing)
    monkeypatch.setattr(torch.ops.mkldnn, convolve, convolving)
    net = uf.build(conv_spec(), engine="torch").freeze("stem", "middle")
    uf.Trainer(net, cache="off").fit(images(35), batch_size=4)
    assert {shape[0] for shape, _ in met} == {4, 3}
    assert all(shape == size for shape, size in met)
    assert len(packed) == 2 * 2  # each layer for each size of batch, not in every step
