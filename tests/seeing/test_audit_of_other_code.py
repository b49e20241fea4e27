"""The default audit, on torch models that other libraries have changed."""

import logging

import numpy as np
import pytest

import unifreeze as uf

torch = pytest.importorskip("torch")


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))


@pytest.mark.parametrize("explicit", [True, False])
def test_a_freeze_that_other_code_lifts_fails(explicit):
    model = two_layers()
    block = uf.wrap(model).freeze("0") if explicit else uf.wrap(model, was_loaded=True)
    with pytest.raises(uf.FreezeViolation, match=r"other code: 0\.bias\."), uf.audit(block):
        model[0].bias.requires_grad = True


@pytest.mark.parametrize("rows", [None, [1]])
def test_so_does_a_release_that_it_has_undone_until_a_call_settles_that(rows):
    uf.wrap(model := two_layers(), was_loaded=True).unfreeze("1.bias", rows=rows)
    block = uf.wrap(model.requires_grad_(False))
    with pytest.raises(uf.FreezeViolation, match=r"other code: 1\.bias\."), uf.audit(block):
        pass
    assert "undid unfreeze" in block["1.bias"].reason
    with uf.audit(block.freeze("1.bias")):
        pass


def test_a_flag_that_is_put_back_is_no_fault():
    block = uf.wrap(model := two_layers(), was_loaded=True).unfreeze("1")
    with uf.audit(block):
        model[1].requires_grad_(False).requires_grad_(True)
        model[1].bias.data += 1


class Packed(torch.Tensor):
    """Integers and a scale, as torchao keeps a weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is not torch.ops.aten.detach.default:
            raise NotImplementedError(operator)
        return cls(args[0].codes, args[0].scale)


def packed():
    model = two_layers()
    weight = Packed(torch.ones(2, 2, dtype=torch.int8), torch.tensor(0.5))
    model[0].weight = torch.nn.Parameter(weight, requires_grad=False)
    return uf.wrap(model, was_loaded=True, new="1")


@pytest.mark.parametrize("part", ["codes", "scale"])
def test_a_packed_weight_is_watched_in_all_its_parts(part):
    block = packed()
    with uf.audit(block):
        block.native[1].bias.data += 1
    with pytest.raises(uf.FreezeViolation, match=r"0\.weight"), uf.audit(block):
        getattr(block.native[0].weight, part).add_(1)


def test_a_packed_weight_is_read_dequantised_or_refused(monkeypatch):
    with pytest.raises(uf.EngineError, match="Packed"):
        packed()["0.weight"].numpy()
    monkeypatch.setattr(Packed, "dequantize", lambda self: self.codes * self.scale)
    np.testing.assert_array_equal(packed()["0.weight"].numpy(), np.full((2, 2), 0.5))


def test_an_offloaded_layer_is_named_as_unchecked(caplog):
    model = two_layers()
    model[0].to("meta")
    with caplog.at_level(logging.WARNING), uf.audit(uf.wrap(model).freeze("0")):
        model[1].bias.data += 1
    assert "could not check 0.weight, 0.bias" in caplog.text
