"""The digest that an accelerator takes of its own tensors."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from unifreeze_torch._prefix import _checksums  # noqa: E402
from unifreeze_torch._prefix._checksums import _ROW, checksums  # noqa: E402

pytestmark = pytest.mark.parametrize("uf_engine", ["torch"], indirect=True)
TYPES = ["uint8", "bfloat16", "float32", "int64", "complex64"]


def noise(count, dtype, device):
    """Any bits at all, so with NaNs of every kind."""
    dtype = getattr(torch, dtype)
    data = np.random.default_rng(0).integers(0, 256, count * dtype.itemsize, np.uint8)
    return torch.from_numpy(data).to(device).view(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
def test_the_sums_are_those_of_pythons_integers(uf_device, dtype, monkeypatch):
    monkeypatch.setattr(_checksums, "_ROWS_AT_ONCE", 2)
    tensor = noise(3 * _ROW + 8, dtype, uf_device)[1:]
    integers = tensor.view(torch.uint8).cpu().numpy().view(f"i{tensor.itemsize}").tolist()
    expected = [
        sum(map(int.__mul__, integers[start : start + _ROW], weights)) % 2**64
        for start in range(0, len(integers), _ROW)
        for weights in _checksums._weights().tolist()
    ]
    assert np.frombuffer(checksums([tensor])[0], np.uint64).tolist() == expected


def test_no_change_of_one_or_two_integers_can_cancel(uf_engine):
    first, second = _checksums._weights().tolist()
    assert all(weight % 2 for weight in first + second)
    ratios = {b * pow(a, -1, 2**32) % 2**32 for a, b in zip(first, second, strict=True)}
    assert len(ratios) == _ROW


@pytest.mark.parametrize("dtype", TYPES)
def test_every_flipped_bit_and_every_swap_is_seen(uf_device, dtype, monkeypatch):
    weights = _checksums._weights_on(torch.device(uf_device))
    monkeypatch.setattr(_checksums, "_weights_on", lambda device: weights)
    monkeypatch.setattr(_checksums, "_ROW", 4)
    versions = [tensor := noise(10, dtype, uf_device)]
    for bit in range(8 * tensor.nbytes):
        versions.append(tensor.clone())
        versions[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    for pair in torch.combinations(torch.arange(10)).tolist():
        versions.append(tensor.clone())
        elements = versions[-1].view(torch.uint8).view(10, -1)
        elements[pair] = elements[pair[::-1]]
    contents = {each.view(torch.uint8).cpu().numpy().tobytes() for each in versions}
    assert len(set(checksums(versions))) == len(contents) > 100


def test_tensors_of_any_form_get_together_what_their_copies_get_alone(uf_device):
    table = noise(24, "float32", uf_device).view(4, 6)
    tensors = [table[:0], table.T, table[1, 2], table[:1, 3], table > 0, table[0].expand(3, 6)]
    copies = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
    assert checksums(tensors) == [checksums([each])[0] for each in copies]


def test_the_memory_does_not_grow_with_the_tensor(uf_device):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result) and not func.is_view:
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    tensor = torch.zeros(200 * _ROW, device=uf_device)
    with Largest() as largest:
        (sums,) = checksums([tensor])
    assert largest.nbytes <= 2**25 and len(sums) == 200 * 16
