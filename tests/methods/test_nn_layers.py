"""Every `uf.nn` spec against the torch layer of its name."""

import itertools
import json

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values
from support.methods import copy_into, need_torch, torch_values
from unifreeze import nn

IMAGES = (3, 4, 7, 6)
CASES = [
    ("Linear", (5, 3), {}, (4, 2, 5)),
    ("Linear", (5, 3), {"bias": False}, (4, 5)),
    ("Conv2d", (4, 6, (3, 2)), {"stride": (2, 1), "padding": (1, 0), "groups": 2}, IMAGES),
    ("Conv2d", (4, 2, 3), {"padding": "same", "dilation": 2, "bias": False}, IMAGES),
    ("BatchNorm1d", (5,), {"eps": 0.01, "momentum": 0.3}, (6, 5)),
    ("BatchNorm1d", (2,), {"affine": False}, (4, 2, 5)),
    ("BatchNorm2d", (4,), {}, IMAGES),
    ("LayerNorm", (5,), {"eps": 0.01}, (4, 2, 5)),
    ("LayerNorm", ((2, 5),), {"bias": False}, (4, 2, 5)),
    ("LayerNorm", (5,), {"elementwise_affine": False}, (4, 5)),
    ("ReLU", (), {}, (4, 5)),
    ("GELU", (), {}, (4, 5)),
    ("GELU", (), {"approximate": "tanh"}, (4, 5)),
    ("Tanh", (), {}, (4, 5)),
    ("Identity", (), {}, (4, 5)),
    ("Dropout", (0.0,), {}, (4, 5)),
    ("Flatten", (), {}, IMAGES),
    ("Flatten", (1, 2), {}, IMAGES),
    ("MaxPool2d", (2,), {}, IMAGES),
    ("MaxPool2d", (3, (2, 1), 1), {}, IMAGES),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGES),
    ("AdaptiveAvgPool2d", ((3, 4),), {}, IMAGES),
    ("Conv1d", (4, 6, 3), {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}, (3, 4, 7)),
    ("Conv1d", (4, 2, 3), {"padding": "same", "bias": False}, (3, 4, 7)),
    ("GroupNorm", (2, 4), {"eps": 0.01}, IMAGES),
    ("GroupNorm", (2, 6), {"affine": False}, (4, 6)),
]
each_case = pytest.mark.parametrize(
    ("name", "args", "options", "shape"), CASES, ids=[f"{c[0]}{i}" for i, c in enumerate(CASES)]
)


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_same_step(block, reference, x):
    """A step of plain SGD at rate 1 shows the gradient of each trainable value."""
    torch = need_torch()
    with torch.no_grad():
        expected = reference.eval()(torch.tensor(x)).numpy()
    np.testing.assert_allclose(block.predict(x), expected, atol=2e-5)
    y = normal(expected.shape, 1)
    for path, on in block.get_trainable().items():
        reference.get_parameter(path).requires_grad_(on).grad = None
    torch.nn.functional.mse_loss(reference.train()(torch.tensor(x)), torch.tensor(y)).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    uf.Trainer(block, loss="mse", optimizer=uf.optim.SGD(1)).step(x, y)
    assert_close(values(block), {k: v.numpy() for k, v in reference.state_dict().items()}, 2e-5)


@each_case
def test_outputs_and_gradients_match_torch_in_every_mix_of_frozen_values(
    uf_engine, name, args, options, shape
):
    torch = need_torch()
    # The layer in front shows the gradient that passes through.
    front, spec = nn.Linear(shape[-1], shape[-1], bias=False), getattr(nn, name)(*args, **options)
    block = uf.build(nn.Sequential(front, spec), engine=uf_engine)
    reference = torch.nn.Sequential(
        torch.nn.Linear(shape[-1], shape[-1], bias=False), getattr(torch.nn, name)(*args, **options)
    )
    paths = list(block.get_trainable())
    for flags in itertools.product([True, False], repeat=len(paths)):
        if any(flags):
            for seed, path in enumerate(paths):
                block[path].assign(normal(block[path].shape, seed) / 2)
            block.set_trainable(dict(zip(paths, flags, strict=True)))
            assert_same_step(block, copy_into(reference, block), normal(shape))


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_an_embedding_matches_torch_and_its_padding_row_gets_no_gradient(uf_engine, padding):
    torch = need_torch()
    block = uf.build(nn.Embedding(5, 3, padding), engine=uf_engine)
    reference = copy_into(torch.nn.Embedding(5, 3, padding), block)
    assert_same_step(block, reference, np.array([[0, 2, 4], [2, 2, 1]]))
    assert padding is None or not torch_values(reference)["weight"][padding].any()


def test_a_pretrained_table_is_frozen_under_a_new_head(uf_engine):
    table = normal((5, 3))
    spec = nn.Sequential(nn.Embedding.from_pretrained(table), nn.Linear(3, 2))
    block = uf.build(spec, engine=uf_engine)
    assert block.get_trainable() == {"0.weight": False, "1.weight": True, "1.bias": True}
    np.testing.assert_array_equal(block[0].predict(np.array([4, 1])), table[[4, 1]])


def test_pool_takes_the_first_token_or_the_mean_under_the_mask(uf_engine):
    x, mask = normal((2, 3, 4)), np.array([[1, 1, 0], [1, 0, 0]])
    mean, first = (uf.build(nn.Pool(mode), engine=uf_engine) for mode in ("mean", "first"))
    np.testing.assert_allclose(mean.predict(x), x.mean(1), atol=1e-6)
    masked = mean.predict(x, attention_mask=mask)
    np.testing.assert_allclose(masked, [x[0, :2].mean(0), x[1, 0]], atol=1e-6)
    np.testing.assert_array_equal(first.predict(x), x[:, 0])


def test_residual_adds_its_input(uf_engine):
    x, block = normal((2, 4)), uf.build(nn.Residual(nn.Tanh()), engine=uf_engine)
    np.testing.assert_allclose(block.predict(x), x + np.tanh(x), atol=1e-6)


def test_a_model_that_ends_in_a_sum_gets_the_gradient_of_one_that_does_not(uf_engine):
    def stepped(**last):
        block = uf.build(nn.Sequential(fc=nn.Linear(4, 3), **last), engine=uf_engine)
        uf.recipes.lora(block, "fc", rank=2)
        uf.Trainer(block, optimizer=uf.optim.SGD(1)).step(normal((5, 4)), np.arange(5) % 3)
        return values(block)

    assert_close(stepped(), stepped(out=nn.Identity()), 1e-6)


def test_dropout_drops_its_share_in_training_and_nothing_at_inference(uf_engine):
    block = uf.build(nn.Sequential(nn.Linear(1, 4000), nn.Dropout(0.25)), engine=uf_engine)
    block["0.weight"].assign(np.zeros((4000, 1)))
    block["0.bias"].assign(np.ones(4000))
    x, y = np.ones((1, 1), "float32"), np.zeros((1, 4000), "float32")
    assert (block.predict(x) == 1).all()
    loss = float(uf.Trainer(block, loss="mse", optimizer=uf.optim.SGD(1)).step(x, y))
    kept = (block["0.bias"].numpy() != 1).mean()
    assert kept == pytest.approx(0.75, abs=0.04)
    assert loss == pytest.approx(kept / 0.75**2, rel=1e-4)


@each_case
def test_a_spec_comes_back_from_json(name, args, options, shape):
    layer = getattr(nn, name)(*args, **options)
    spec = nn.Sequential(z=nn.Residual(layer), a=nn.Pool("first"), m=nn.Embedding(3, 2, -1))
    assert nn.Spec.from_dict(json.loads(json.dumps(spec.to_dict(), sort_keys=True))) == spec


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"type": "Liner"}, "Nearest: Linear"),
        ({"type": "Linear", "in_features": 2}, "invalid Linear"),
        ({"type": "LoRA", "scale": "x"}, "invalid LoRA"),
        ({"type": "BertSelfAttention", "heads": 0}, "heads must be"),
        ([], 'with a "type"'),
    ],
)
def test_a_faulty_spec_is_refused(data, message):
    with pytest.raises(uf.CheckpointError, match=message):
        nn.Spec.from_dict(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups"),
        (lambda: nn.Conv2d(3, 4, 2, padding="same"), "padding"),
        (lambda: nn.Conv1d(3, 4, (3, 3)), "kernel_size must be a whole number, 1 or more, not"),
        (lambda: nn.GroupNorm(3, 4), "num_groups must be a divisor"),
        (lambda: nn.Dropout(1.5), "p must"),
        (lambda: nn.Embedding(3, 2, 3), "padding_idx"),
        (lambda: nn.Pool("max"), "mean"),
        (lambda: nn.Sequential(nn.ReLU(), a=nn.ReLU()), "all by name"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(uf.UnifreezeError, match=message):
        make()


def test_conv1d_and_group_norm_are_selected_saved_and_explained(uf_engine, tmp_path):
    spec = nn.Sequential(conv=nn.Conv1d(2, 4, 3), norm=nn.GroupNorm(2, 4))
    first, x = uf.build(spec, engine=uf.engines()[0], seed=3), normal((3, 2, 5))
    first.save(tmp_path / "model.safetensors")
    block = uf.load(tmp_path / "model.safetensors", engine=uf_engine)
    np.testing.assert_allclose(block.predict(x), first.predict(x), atol=1e-5)
    for kind in ("conv", "norm"):
        assert [p.path for p in block.parameters(uf.kind(kind))] == [
            f"{kind}.weight",
            f"{kind}.bias",
        ]
    with pytest.raises(uf.EngineError, match='LoRA cannot adapt "conv"'):
        uf.recipes.lora(block, "conv")
    block.freeze().unfreeze("conv.weight", rows=[1], axis="in")
    uf.Trainer(block, loss="mse").step(x, normal((3, 4, 3)))
    moved = block["conv.weight"].numpy() != first["conv.weight"].numpy()
    assert moved[:, 1].all() and not moved[:, 0].any()
    with pytest.raises(uf.DataError, match=r"takes \(batch, 2, length\)"):
        block.predict(x.swapaxes(1, 2))
    with pytest.raises(uf.DataError, match="shorter than its window"):
        block.predict(x[..., :2])
    with pytest.raises(uf.DataError, match=r"takes \(batch, 4, \.\.\.\)"):
        block["norm"].predict(normal((3, 2, 4)))
