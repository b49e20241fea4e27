"""A `Sequential` in the place of a native layer, which its parent calls as before."""

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values
from support.architectures import BY_NAME, opened_base
from unifreeze import nn

IDS = np.array([[0, 5, 6, 2], [0, 7, 2, 1]])
TEXTS = {"input_ids": IDS, "attention_mask": (IDS != 1).astype(int)}


def add_bottleneck(block, path):
    narrow = nn.Sequential(down=nn.Linear(16, 2), act=nn.GELU(), up=nn.Linear(2, 16))
    block.replace(path, nn.Sequential(layer=block[path], adapter=nn.Residual(narrow)))
    for value in block.parameters(f"{path}.adapter.layer.up"):
        value.assign(np.zeros(value.shape))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("ElectraForSequenceClassification", "electra.encoder.layer.0"),
        ("BartForConditionalGeneration", "model.decoder.layers.0"),
        ("MPNetModel", "encoder.layer.0"),  # which returns a tuple
        ("ModernBertForMaskedLM", "model.layers.0"),  # whose parent reads its attention_type
    ],
)
def test_a_bottleneck_starts_as_the_stock_model_and_trains_alone(name, path, tmp_path):
    opened_base(BY_NAME[name], tmp_path)
    block = uf.load(tmp_path, engine="torch", native=True)
    stock = block.predict(**TEXTS)[0]
    add_bottleneck(block, path)
    add_bottleneck(block, path)  # a second one, around the first
    np.testing.assert_array_equal(block.predict(**TEXTS)[0], stock)
    before = values(block)
    uf.Trainer(block, loss=lambda outputs, y: outputs[0].square().mean()).step(TEXTS, np.zeros(2))
    moved = changed(block, before)
    assert f"{path}.adapter.layer.up.weight" in moved and all(".adapter." in p for p in moved)


def test_a_mistyped_input_of_a_whole_model_is_still_refused(tmp_path):
    opened_base(BY_NAME["MPNetModel"], tmp_path)
    block = uf.build(nn.Sequential(encoder=uf.load(tmp_path, engine="torch"), pool=nn.Pool()))
    with pytest.raises(uf.DataError, match="Nearest: attention_mask"):
        block.predict(input_ids=IDS, attention_msk=IDS != 1)


def test_an_nnx_layer_gets_its_kwargs_too():
    nnx = pytest.importorskip("flax.nnx")

    class Scaled(nnx.Module):
        def __call__(self, x, **options):
            return x * options["by"]

    block = uf.build(nn.Sequential(Scaled(), nn.Residual(nn.Identity())), engine="jax")
    assert (block.predict(np.ones((1, 2)), by=np.full((1, 1), 3.0)) == 6).all()
