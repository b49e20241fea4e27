"""What a trainer is given is used, or refused: packed texts, nests of targets, settings."""

import copy

import numpy as np
import pytest

import unifreeze as uf
from support import vectors
from support.methods import need_torch
from unifreeze import nn, ops


@pytest.mark.parametrize("inside", [False, True], ids=["wrapped", "inside a module"])
def test_packed_texts_stay_apart_in_a_wrapped_causal_model(inside):
    torch, transformers = need_torch(), pytest.importorskip("transformers")

    class Outer(torch.nn.Module):
        def forward(self, input_ids, position_ids):
            return self.model(input_ids, position_ids=position_ids).logits

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=10, num_hidden_layers=1, **sizes)
    config.initializer_range = 0.5
    (outer := Outer()).model = model = transformers.LlamaForCausalLM(config)
    texts = torch.tensor([[1, 2, 3], [4, 5, 6]])
    alone = model(texts, labels=texts).loss.item()
    packed = {
        "input_ids": np.array([[1, 2, 3, 4, 5, 6]]),
        "position_ids": np.array([[0, 1, 2, 0, 1, 2]]),
        "labels": np.array([[1, 2, 3, -100, 5, 6]]),
    }
    net = uf.wrap(outer if inside else model).freeze("*embed_tokens")
    trainer = uf.Trainer(net, loss="causal_lm", optimizer=uf.optim.SGD(0.0))
    losses = [epoch["loss"] for epoch in trainer.fit(packed, epochs=2)]
    losses += [trainer.evaluate(packed)["loss"], float(trainer.step(packed))]
    assert losses == pytest.approx([alone] * 4, rel=1e-5)
    assert model(texts).past_key_values is not None  # generation keeps its cache


PACKED = {
    "input_ids": np.array([[1, 2, 3, 4, 5, 6]]),
    "position_ids": np.array([[0, 1, 2, 0, 1, 2]]),
}


def tiny(name):
    need_torch()
    cls = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return cls(cls.config_class(vocab_size=10, num_hidden_layers=1, initializer_range=0.5, **sizes))


def test_packed_texts_stay_apart_for_the_metrics_of_a_model_without_logits():
    model = tiny("LlamaModel")
    alone = model(need_torch().tensor([[4, 5, 6]])).last_hidden_state.sum().item()
    trainer = uf.Trainer(
        uf.wrap(model),
        loss=lambda outputs, y: outputs.last_hidden_state.sum(),
        metrics={"second": lambda outputs, y: outputs["last_hidden_state"][:, 3:].sum()},
    )
    assert trainer.evaluate((PACKED, np.zeros(1)))["second"] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(
    "name, more, words",
    [
        ("BloomForCausalLM", {}, "BloomForCausalLM ignores them"),
        ("LlamaForCausalLM", {"attention_mask": np.ones((1, 6), int)}, "Leave the mask out"),
    ],
)
def test_packed_texts_are_refused_where_they_would_see_each_other(name, more, words):
    trainer = uf.Trainer(uf.wrap(tiny(name)), loss="causal_lm")
    for call in (trainer.fit, trainer.evaluate, trainer.step):
        with pytest.raises(uf.DataError, match=words):
            call(PACKED | more | {"labels": PACKED["input_ids"]})


def test_the_positions_of_padding_start_no_packed_text():
    padded = {
        "position_ids": np.array([[1, 1, 0, 1, 2, 0]]),
        "attention_mask": np.array([[0, 0, 1, 1, 1, 0]]),
        "labels": np.array([[-100, -100, -100, 4, 5, -100]]),
    }
    trainer = uf.Trainer(uf.wrap(tiny("LlamaForCausalLM")), loss="causal_lm")
    assert float(trainer.step(PACKED | padded)) > 0


X, _ = vectors(6)
Y1, Y2 = X[:, :3] * 2, np.arange(6.0)


class Net(nn.Module):
    def __init__(self, scale=1.0):
        self.a, self.fc, self.scale = nn.Linear(5, 4), nn.Linear(4, 3), scale

    def forward(self, x, labels=None):
        return self.fc(self.a(x)) * self.scale


def loss(outputs, y):
    first, second = leaves(y)
    return ops.sum((outputs - first) ** 2, axis=-1) * second


def leaves(nest):
    if hasattr(nest, "shape"):
        return [nest]
    parts = [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else nest
    return [leaf for part in parts for leaf in leaves(part)]


NESTS = {
    "named inputs and a tuple": ({"x": X}, (Y1, Y2)),
    "named inputs and a list": ({"x": X}, [Y1, Y2]),
    "two tuples": ((X,), (Y1, Y2)),
    "a list of numbers in a dict": (X, {"a": Y1, "b": Y2.tolist()}),
    "a deeper nest": ({"x": X}, (Y1, {"b": (Y2,)})),
    "two batches": [(X[:3], (Y1[:3], Y2[:3])), (X[3:], (Y1[3:], Y2[3:]))],
    "labels": {"x": X, "labels": (Y1, Y2)},
}


@pytest.mark.parametrize("name", NESTS)
def test_targets_may_be_any_nest_of_arrays(uf_engine, name):
    net = uf.build(Net(), engine=uf_engine).freeze("a")
    expected = np.mean(((net.predict(X) - Y1) ** 2).sum(-1) * Y2)
    trainer = uf.Trainer(net, loss=loss, optimizer=uf.optim.SGD(0.0))
    history = trainer.fit(NESTS[name], epochs=2, batch_size=3, validation=NESTS[name])
    losses = [epoch[key] for epoch in history for key in ("loss", "val_loss")]
    assert losses == pytest.approx([expected] * 4, rel=1e-5)


def test_targets_that_could_be_misread_are_refused():
    net = uf.build(Net(), engine=uf.engines()[0])
    with pytest.raises(uf.DataError, match="inputs and targets, or two batches"):
        uf.Trainer(net, loss=loss).fit(((X, Y2), (Y1, Y2)))
    with pytest.raises(uf.DataError, match="one array, not a tuple"):
        uf.Trainer(net, loss="mse").fit(({"x": X}, (Y1, Y2)))


def test_a_setting_that_would_be_ignored_is_refused(uf_engine):
    spec, held = Net(), Net()
    spec.scale = 2.0
    net, _ = uf.build(spec, engine=uf_engine), nn.Sequential(held)
    for taken in (spec, held, net, net.native):
        with pytest.raises(uf.UnifreezeError, match='new "scale" would be ignored'):
            taken.scale = 3.0
    (other := copy.copy(spec)).scale = 4.0
    np.testing.assert_allclose(uf.build(other, engine=uf_engine).predict(X), 2 * net.predict(X))
