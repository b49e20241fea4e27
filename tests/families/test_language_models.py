"""The loss "causal_lm" on loaded models, which never make all their logits."""

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values
from support.families import inputs, run, stock
from support.methods import need_torch
from unifreeze import nn
from unifreeze.losses import _causal

X = inputs("llama")
LABELS = np.where(X["attention_mask"], X["input_ids"], -100)
LABELS[:, :3] = -100  # a prompt


@pytest.mark.parametrize(
    "tied, trained, rows",
    [(True, "lm_head", [2, 9, 15]), (False, "lm_head", None), (False, "model.layers.1", None)],
)
def test_loss_gradients_and_accuracy_are_those_of_the_logits(
    uf_engine, tmp_path, tied, trained, rows
):
    torch, model = need_torch(), stock(tmp_path, "llama", "causal", tie_word_embeddings=tied)
    output = model(**{name: torch.tensor(x) for name, x in (X | {"labels": LABELS}).items()})
    output.loss.backward()
    block = uf.load(tmp_path, engine=uf_engine).unfreeze(trained, rows=rows)
    before, trainer = values(block), uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.SGD(1))
    likeliest = np.roll(output.logits.argmax(-1).numpy(), 1, axis=1)
    half = np.where(np.arange(7) % 2, likeliest, (likeliest + 1) % 20)
    assert trainer.evaluate((X, half))["accuracy"] == 0.5
    assert trainer.evaluate((X, LABELS))["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert float(trainer.step(X, LABELS)) == pytest.approx(output.loss.item(), rel=1e-5)
    for value in block.parameters():
        expected = model.get_parameter(value.path).grad.numpy() * value.trainable
        expected[np.setdiff1d(range(20), rows) if value.trainable_rows else []] = 0
        np.testing.assert_allclose(before[value.path] - value.numpy(), expected, 1e-3, 1e-5)


def test_a_step_keeps_less_than_the_logits(uf_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("unifreeze.losses._causal._PART", 2**16)
    stock(tmp_path, "llama", "causal", vocab_size=4096, num_hidden_layers=1)
    ids = np.random.default_rng(0).integers(0, 4096, (16, 16))
    block = uf.load(tmp_path, engine=uf_engine).unfreeze("model.layers")
    step, logits = uf.Trainer(block, loss="causal_lm").step, ids.size * 4096 * 4
    counts = uf.bench.measure(step, ids, ids, block=block).to_dict()["rows"][0]["counts"]
    assert counts["activation_bytes"] < logits / 2
    assert counts["peak_tensor_bytes"] < logits


def labelled(ids, count):
    """Labels for so many last tokens of each text."""
    return np.where(np.arange(ids.shape[1]) >= ids.shape[1] - count, ids, -100)


def test_a_step_spares_the_products_of_ignored_labels(uf_engine, tmp_path):
    width = stock(tmp_path, "gpt2", "causal", vocab_size=512, n_layer=1).config.n_embd
    ids = np.random.default_rng(0).integers(0, 512, (2, 16))
    block = uf.load(tmp_path, engine=uf_engine).unfreeze("transformer.ln_f")
    step = uf.Trainer(block, loss="causal_lm").step

    def flops(count):
        result = uf.bench.measure(step, ids, labelled(ids, count), block=block)
        return result.to_dict()["rows"][0]["counts"]["forward_work"]

    # A token takes two products with the matrix: one for its logits, and one for its gradient.
    assert flops(8) - flops(2) == 12 * 2 * (2 * width * 512)


def test_evaluation_makes_logits_for_labelled_tokens_in_few_sizes(uf_engine, tmp_path, monkeypatch):
    stock(tmp_path, "gpt2", "causal", n_layer=1)
    ids, made, sweep = np.random.default_rng(0).integers(0, 20, (1, 16)), [], _causal._sweep

    def noting(hidden, *args, **options):
        made.append(hidden.shape[0])
        return sweep(hidden, *args, **options)

    monkeypatch.setattr(_causal, "_sweep", noting)
    block = uf.load(tmp_path, engine=uf_engine)
    trainer, logits = uf.Trainer(block, loss="causal_lm"), block.predict(ids)[0, :-1]
    each = np.log(np.exp(logits).sum(-1)) - logits[np.arange(15), ids[0, 1:]]
    for count in range(9):
        loss = trainer.evaluate((ids, labelled(ids, count)))["loss"]
        assert loss == pytest.approx(each[15 - count :].sum() / max(count, 1), rel=1e-5)
    # JAX runs this code only when it compiles.
    assert made == ([2, 4, 8] if uf_engine == "jax" else [1, *range(1, 9)])


def test_whoever_wants_the_logits_gets_them(tmp_path):
    expected = run(stock(tmp_path, "llama", "causal"), X).detach().numpy()
    block, seen = uf.load(tmp_path, engine="torch").unfreeze("model.norm"), []
    metrics = {"gap": lambda logits, y: abs(logits - expected)[LABELS > 0].max()}
    trainer = uf.Trainer(block, loss="causal_lm", metrics=metrics)
    assert trainer.evaluate((X, LABELS))["gap"] < 1e-5
    block["lm_head"].native.register_forward_hook(lambda *call: seen.append(call[2].shape))
    trainer.step(X, LABELS)
    assert seen == [(3, 7, 20)] and block.predict(**X).shape == (3, 7, 20)


def test_an_adapted_head_and_a_model_inside_another_train_alike(uf_engine, tmp_path):
    stock(tmp_path, "gpt2", "causal", n_layer=1)
    trained = []
    for wrap in (lambda block: block, lambda block: uf.build(nn.Sequential(block, nn.Identity()))):
        block = uf.load(tmp_path, engine=uf_engine).unfreeze("transformer.ln_f")
        trainer = uf.Trainer(wrap(block), loss="causal_lm", optimizer=uf.optim.SGD(0.1))
        trainer.fit((X, LABELS), epochs=2, validation=(X, LABELS))
        uf.recipes.lora(block, "lm_head")
        trainer.fit((X, LABELS))
        trained.append(values(block))
    assert_close(*trained, 1e-5)
    assert trained[0]["lm_head.lora_B.weight"].any()
