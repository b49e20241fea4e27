"""Inputs that do not fit a built model give an error that names the layer and the fix."""

import numpy as np
import pytest

import unifreeze as uf
from support import changed, conv_spec, images, values
from support.methods import classifier, tiny_bert, tokens
from unifreeze import nn

WAYS = {
    "predict": lambda block, x, y: block.predict(**x) if isinstance(x, dict) else block.predict(x),
    "step": lambda block, x, y: uf.Trainer(block).step(x, y),
    "fit": lambda block, x, y: uf.Trainer(block).fit((x, y), epochs=2, batch_size=2, shuffle=False),
    "evaluate": lambda block, x, y: uf.Trainer(block).evaluate((x, y), batch_size=2),
}
each_way = pytest.mark.parametrize("way", WAYS)


def assert_refused(way, block, data, message):
    before = values(block)
    with pytest.raises(uf.DataError, match=message):
        WAYS[way](block, *data)
    assert not changed(block, before)


@each_way
def test_channels_last_images_are_named(uf_engine, way):
    x, y = images()
    block, data = uf.build(conv_spec(), engine=uf_engine), (x.transpose(0, 2, 3, 1), y)
    assert_refused(way, block, data, r'"stem.conv" \(Conv2d\).*transpose\(0, 3, 1, 2\)')


@each_way
def test_an_image_without_its_batch_axis_is_refused(uf_engine, way):
    """torch's own layer takes it, and so would take two grey images for one's channels."""
    block = uf.build(nn.Sequential(conv=nn.Conv2d(2, 2, 1), flat=nn.Flatten()), engine=uf_engine)
    data = np.ones((2, 3, 3), "float32"), np.arange(2)
    assert_refused(way, block, data, r'"conv" \(Conv2d\).*gets \(2, 3, 3\).*x\[None\]')


@each_way
def test_a_head_of_the_wrong_width_is_named_with_the_right_one(uf_engine, way):
    block = uf.build(conv_spec(), engine=uf_engine).freeze().replace("fc", nn.Linear(5, 3))
    assert_refused(way, block, images(), r'"fc" \(Linear\) takes 5 .*uf.nn.Linear\(8, 3\)')


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm2d(4), r'"1" \(BatchNorm2d\).*Give it 4 channels'),
        (nn.Conv2d(2, 2, 5), "smaller than its window"),
        (nn.Residual(nn.Conv2d(2, 3, 1)), '"1" cannot add'),
    ],
)
def test_a_layer_that_does_not_fit_the_one_before_is_named(uf_engine, layer, message):
    block = uf.build(nn.Sequential(nn.Conv2d(3, 2, 3, stride=2), layer), engine=uf_engine)
    assert_refused("step", block, images(), message)


@each_way
@pytest.mark.parametrize("index", [20, -1])
def test_a_token_out_of_range_is_refused_before_any_step(uf_engine, way, index, tmp_path):
    block = classifier(uf.load(tiny_bert(tmp_path), engine=uf_engine), 8)
    x, y = tokens()
    x["input_ids"][-1, 0] = index
    assert_refused(way, block, (x, y), f"word_embeddings.*20 rows, so the index {index} is out")


@pytest.mark.parametrize("way", ["step", "iterable"])
def test_later_batches_are_checked_too_and_against_the_present_table(uf_engine, way):
    spec = nn.Sequential(embed=nn.Embedding(9, 4), pool=nn.Pool(), fc=nn.Linear(4, 2))
    trainer = uf.Trainer(block := uf.build(spec, engine=uf_engine))

    def train(*ids):
        batch = np.array([ids]), np.array([0])
        return trainer.step(*batch) if way == "step" else trainer.fit([batch])

    train(1, 8)
    for index in (9, -1, 9):
        with pytest.raises(uf.DataError, match=f"the index {index} is out"):
            train(1, index)
    block.replace("embed", nn.Embedding(5, 4))
    with pytest.raises(uf.DataError, match="the index 8 is out"):
        train(1, 8)


@pytest.mark.parametrize("masked", [-1e9, -np.inf, np.finfo("float32").min])
def test_an_additive_mask_is_refused(uf_engine, masked, tmp_path):
    block = classifier(uf.load(tiny_bert(tmp_path), engine=uf_engine), 8)
    x, y = tokens()
    additive = np.zeros(x["input_ids"].shape, "float32")
    additive[:, -1] = masked
    assert_refused("step", block, (x | {"attention_mask": additive}, y), "added to the scores")
    with pytest.raises(uf.DataError, match="added to the scores"):
        block.predict(x["input_ids"], additive)


def test_sequences_that_are_too_long_or_wrongly_masked_are_refused(uf_engine, tmp_path):
    block = classifier(uf.load(tiny_bert(tmp_path), engine=uf_engine), 8)
    assert_refused("step", block, tokens(length=11), "10 positions.*11 tokens.*max_length=10")
    x, y = tokens()
    short = x | {"attention_mask": x["attention_mask"][:, :3]}
    assert_refused("step", block, (short, y), r"attention_mask of shape \(4, 7\)")
    assert_refused("step", block, (x["input_ids"][0], y), r"shape \(batch, tokens\)")
    assert_refused("step", block, (x | {"mask": y}, y), "Nearest: attention_mask")
