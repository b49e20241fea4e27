"""A weight that is quantised or offloaded is refused by path where it would have to train."""

import numpy as np
import pytest

import unifreeze as uf
from support.methods import need_mxnet, need_nnx, need_torch, trainable
from unifreeze import nn
from unifreeze.recipes import lora, merge, norm_tuning


def quantised(form):
    """A linear layer as each family of quantisers leaves it."""
    torch = need_torch()
    layer, numbers = torch.nn.Linear(4, 4), torch.zeros(8, 1, dtype=torch.uint8)

    class Wrapper(torch.Tensor):
        def __tensor_flatten__(self):
            return ["numbers"], None

    if form == "bitsandbytes":
        layer.weight = torch.nn.Parameter(numbers, requires_grad=False)
    elif form == "gptq":
        layer = torch.nn.Module()
        layer.register_buffer("qweight", numbers.int())
    elif form == "torchao":
        layer.weight = torch.nn.Parameter(torch.zeros(4, 4).as_subclass(Wrapper), False)
        layer.weight.numbers = numbers
    else:
        layer = torch.ao.nn.quantized.dynamic.Linear(4, 4)
    return layer


@pytest.mark.parametrize("form", ["bitsandbytes", "gptq", "torchao", "torch"])
@pytest.mark.filterwarnings("ignore:.*quantiz.*")
def test_a_release_that_covers_a_quantised_weight_is_refused(form):
    layers = need_torch().nn
    body = layers.Sequential(quantised(form), layers.LayerNorm(4))
    block = uf.wrap(layers.Sequential(body, layers.Linear(4, 2)), was_loaded=True)
    for selectors in (["0"], [], ["1", "0"]):
        with pytest.raises(uf.PolicyError, match=r"weights of 0\.0\b.* are quantised"):
            block.unfreeze(*selectors)
    assert not trainable(block)
    assert trainable(block.unfreeze("1")) == {"1.weight", "1.bias"}
    assert trainable(block.freeze().unfreeze(uf.kind("norm"))) == {"0.1.weight", "0.1.bias"}
    assert trainable(norm_tuning(block)) == {"0.1.weight", "0.1.bias"}


def test_a_trainer_does_not_lift_the_default_from_the_norms_alone():
    layers = need_torch().nn
    block = uf.wrap(layers.Sequential(quantised("gptq"), layers.LayerNorm(4)), was_loaded=True)
    with pytest.raises(uf.PolicyError, match="weights of 0 are quantised"):
        uf.Trainer(block).step(np.ones((2, 4), "float32"), np.array([0, 1]))
    assert not trainable(block)


def test_whole_numbers_that_are_no_weights_do_not_stand_in_the_way():
    torch = need_torch()
    layer = torch.nn.Linear(4, 4)
    layer.register_buffer("mask", torch.ones(4, 4, dtype=torch.uint8))
    assert trainable(uf.wrap(layer, was_loaded=True).unfreeze()) == {"weight", "bias"}


def test_jax_a_kernel_of_whole_numbers_is_refused():
    nnx, jax = need_nnx(), pytest.importorskip("jax")
    layer, numbers = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jax.numpy.zeros((4, 4), "int8")
    layer.kernel = nnx.Param(numbers)
    for model in (nnx.Dict(fc=layer), {"fc": {"kernel": numbers, "bias": layer.bias[...]}}):
        with pytest.raises(uf.PolicyError, match="weights of fc are quantised"):
            uf.wrap(model, was_loaded=True).unfreeze("fc")


def test_a_gluon_weight_of_whole_numbers_is_refused():
    mx = need_mxnet()
    model = mx.gluon.nn.HybridSequential()
    model.add(mx.gluon.nn.Dense(4, in_units=4, dtype="int8", weight_initializer="zeros"))
    model.initialize()
    with pytest.raises(uf.PolicyError, match="weights of 0 are quantised"):
        uf.wrap(model, was_loaded=True).unfreeze("0")


def test_an_offloaded_layer_takes_no_new_values_and_its_neighbours_do(tmp_path):
    torch, accelerate = need_torch(), pytest.importorskip("accelerate")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    accelerate.dispatch_model(
        model, {"0": "cpu", "1": "disk"}, main_device="cpu", offload_dir=str(tmp_path)
    )
    block, x = uf.wrap(model, was_loaded=True), np.ones((2, 4), "float32")
    base = block.predict(x)
    for call in (lambda: lora(block, ["0", "1"]), lambda: block.replace("1", nn.Linear(4, 3))):
        with pytest.raises(uf.EngineError, match=r'"1\.weight" is offloaded'):
            call()
    assert block.was_loaded
    np.testing.assert_array_equal(lora(block, "0").predict(x), base)
    model[0].base_layer.to("meta")
    with pytest.raises(uf.EngineError, match=r'"0\.base_layer\.weight" is offloaded'):
        merge(block)
