"""A selector or a recipe reaches every layer that it means, or names those that it cannot."""

import copy
import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import conv_spec, values
from support.methods import need_torch
from unifreeze import recipes

X = np.random.default_rng(0).normal(size=(4, 3, 6)).astype("float32")


def adapted(block):
    return sorted(p.path.removesuffix(".lora_A.weight") for p in block.parameters("*.lora_A"))


def encoder():
    torch = need_torch()
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(6, 2, 5, dropout=0, batch_first=True)
    return uf.wrap(layer, was_loaded=True)


@pytest.mark.parametrize(
    "targets", [uf.kind("attention"), "self_attn", uf.kind("linear") & "self_attn"], ids=repr
)
def test_all_four_projections_of_torchs_attention_are_adapted(targets):
    assert adapted(recipes.lora(encoder(), targets)) == [
        f"self_attn.{name}_proj" for name in ("k", "out", "q", "v")
    ]


@pytest.mark.parametrize("width", [6, 4])
def test_fused_adapters_compute_what_separate_layers_would(width):
    torch = need_torch()
    attention = torch.nn.MultiheadAttention(6, 2, kdim=width, vdim=width, batch_first=True)
    block = recipes.lora(uf.wrap(torch.nn.Sequential(attention)), "0", rank=2, alpha=6)
    for value in block.parameters("*.lora_B"):
        value.assign(np.random.default_rng(1).normal(size=value.shape))
    x, own = torch.tensor(X), dict(attention.named_parameters())
    bases = (
        own["in_proj_weight"].chunk(3) if width == 6 else [own[f"{n}_proj_weight"] for n in "qkv"]
    )

    def projected(name, weight, x):
        return (
            x @ weight.T + 3 * x @ own[f"{name}.lora_A.weight"].T @ own[f"{name}.lora_B.weight"].T
        )

    inputs = x, x[..., :width], x[..., :width]
    heads = [
        projected(f"{name}_proj", *pair).unflatten(-1, (2, 3)).transpose(1, 2)
        for name, *pair in zip("qkv", bases, inputs, strict=True)
    ]
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    expected = projected("out_proj", own["out_proj.base_layer.weight"], mixed)
    adapters = [p.native for p in block.parameters("*.lora_*")]
    got, wanted = (
        torch.autograd.grad(y.sum(), adapters) for y in (attention(*inputs)[0], expected)
    )
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    twins = [copy.deepcopy(attention), pickle.loads(pickle.dumps(attention))]
    for layer in (*twins, recipes.merge(block).native[0]):
        torch.testing.assert_close(layer(*inputs)[0], expected, atol=1e-4, rtol=1e-4)
    assert type(attention) is torch.nn.MultiheadAttention and list(attention._modules) == [
        "out_proj"
    ]


def test_a_second_lora_on_attention_is_refused_and_changes_nothing():
    block = recipes.lora(encoder(), "self_attn.in_proj_weight")
    paths = list(values(block))
    with pytest.raises(uf.PolicyError, match=r'"self_attn.q_proj" has LoRA already'):
        recipes.lora(block, ["linear1", "self_attn"])
    assert list(values(block)) == paths and len(adapted(block)) == 3


def test_matrices_that_lora_cannot_adapt_are_named(uf_engine):
    with pytest.warns(UserWarning, match="get no adapter: stem.conv.weight, middle.conv.weight"):
        block = recipes.lora(uf.build(conv_spec(), engine=uf_engine), "*")
    assert adapted(block) == ["fc", "hidden"]


def test_bitfit_trains_the_biases_of_a_recurrent_layer():
    layers = need_torch().nn
    block = recipes.bitfit(uf.wrap(layers.ModuleList([layers.LSTM(2, 2), layers.GRUCell(2, 2)])))
    assert all(("bias" in path) == flag for path, flag in block.get_trainable().items())


def test_layers_of_unknown_kinds_that_a_role_seems_to_mean_are_named():
    torch = need_torch()

    class MyNorm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.bias = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))

    model = torch.nn.Sequential(torch.nn.LayerNorm(2), MyNorm())
    block = uf.wrap(model, was_loaded=True)
    for call, paths in (
        (recipes.bitfit, "1.bias"),
        (recipes.norm_tuning, "1.gain, 1.bias"),
        (lambda block: block.freeze(uf.kind("norm")), "1.gain, 1.bias"),
    ):
        with pytest.warns(UserWarning, match=f"passes over {paths}, since"):
            call(block)
    block.unfreeze(uf.kind("norm"), "1")
    assert recipes.norm_tuning(uf.wrap(model, kinds={MyNorm: "norm"}))["1.gain"].trainable


def test_options_or_rows_that_cannot_apply_are_named():
    torch = need_torch()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].register_buffer("codes", torch.ones(2))
    block = uf.wrap(model)
    with pytest.raises(uf.SelectionError, match=r'"0.codes" is a buffer that cannot change'):
        block.freeze("0", rows=[0])
    with pytest.warns(UserWarning, match="picks nothing learnable"):
        uf.optim.SGD(groups={"1.running_mean": {"lr": 0.0}}).options(block)
