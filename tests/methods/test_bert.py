"""BERT encoders from `uf.load`, against transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from support import assert_close, values
from support.methods import MINILM, NO_DROPOUT, classifier, need_torch, tiny_bert, tokens
from unifreeze._models._bert import bert
from unifreeze._models._published import Published


@pytest.fixture(scope="module")
def transformers():
    need_torch()
    return pytest.importorskip("transformers")


def tensors(x):
    return {name: need_torch().tensor(array) for name, array in x.items()}


@pytest.fixture(scope="module")
def minilm(transformers):
    texts = ["A frozen layer keeps every bit of its weights.", "Short.", "Only the head trains."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    x = dict(tokenizer(texts, texts[::-1], padding=True, return_tensors="np"))
    model = transformers.AutoModel.from_pretrained(MINILM)
    paths = [name for name, _ in model.named_parameters() if not name.startswith("pooler.")]
    return x, model(**tensors(x)).last_hidden_state.detach().numpy(), paths


def test_minilm_matches_transformers_with_padding(uf_engine, minilm):
    x, expected, paths = minilm
    assert not x["attention_mask"].all() and x["token_type_ids"].any()
    block = uf.load(MINILM, engine=uf_engine)
    np.testing.assert_allclose(block.predict(**x), expected, rtol=0, atol=1e-4)
    assert list(block.get_trainable().items()) == [(path, False) for path in paths]


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_fine_tuned_classifier_has_transformers_logits_and_gradients(
    uf_engine, transformers, task, tmp_path
):
    torch = need_torch()
    torch.manual_seed(0)
    config = transformers.BertConfig.from_pretrained(tiny_bert(tmp_path), initializer_range=0.5)
    model = getattr(transformers, f"BertFor{task}")(config)
    model.save_pretrained(tmp_path / "tuned")
    block, (x, y) = uf.load(tmp_path / "tuned", engine=uf_engine), tokens()
    y = y if task == "SequenceClassification" else x["input_ids"] % 2
    output = model(**tensors(x), labels=torch.tensor(y))
    np.testing.assert_allclose(block.predict(**x), output.logits.detach(), atol=1e-5)
    output.loss.backward()
    uf.Trainer(block, optimizer=uf.optim.SGD(1)).step(x, y)
    stepped = {name: (p - p.grad).detach().numpy() for name, p in model.named_parameters()}
    assert_close(values(block), stepped, 1e-5)


def test_old_names_and_pretraining_heads_give_the_same_encoder(uf_engine, tmp_path):
    clean, old = tiny_bert(tmp_path / "clean"), tiny_bert(tmp_path / "old")
    arrays = {
        "bert." + path.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for path, array in load_file(clean / "model.safetensors").items()
    }
    for path in ("cls.predictions.bias", "bert.pooler.dense.bias", "bert.embeddings.position_ids"):
        arrays[path] = np.zeros(8, "float32")
    save_file(arrays, old / "model.safetensors")
    expected = values(uf.load(clean, engine=uf_engine))
    assert_close(
        values(uf.load(old, engine=uf_engine)), {f"bert.{p}": v for p, v in expected.items()}, 0
    )


def test_a_classifier_ignores_padding_by_name_and_by_position(uf_engine, tmp_path):
    block, (x, _) = classifier(uf.load(tiny_bert(tmp_path), engine=uf_engine), 8), tokens()
    alone = block.predict(x["input_ids"][1:2, :2])
    np.testing.assert_allclose(block.predict(**x)[1:2], alone, atol=1e-5)
    np.testing.assert_allclose(block.predict(*x.values())[1:2], alone, atol=1e-5)


def test_attention_dropout_acts_in_training_only(uf_engine, tmp_path):
    folder = tiny_bert(tmp_path, **NO_DROPOUT | {"attention_probs_dropout_prob": 0.5})
    block, data = classifier(uf.load(folder, engine=uf_engine), 8), tokens()
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0))
    calm = trainer.evaluate(data)["loss"]
    assert (
        len({round(float(loss), 5) for loss in (calm, trainer.step(*data), trainer.step(*data))})
        == 3
    )
    block.replace("base.encoder.layer.0.attention.self.dropout", uf.nn.Identity())
    assert float(trainer.step(*data)) == pytest.approx(calm, abs=1e-5)


def test_attention_is_a_kind(uf_engine, tmp_path):
    block = uf.load(tiny_bert(tmp_path), engine=uf_engine)
    assert block.parameters(uf.kind("attention")) == block.parameters("encoder.layer.0.attention")


def test_torch_fx_traces_a_classifier_with_lora(tmp_path):
    torch, (x, _) = need_torch(), tokens()
    block = uf.recipes.lora(classifier(uf.load(tiny_bert(tmp_path), engine="torch"), 8), "*.query")

    class Caller(torch.nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return self[0](input_ids=input_ids, attention_mask=attention_mask)

    traced = torch.fx.symbolic_trace(Caller(block.native))
    np.testing.assert_allclose(traced(**tensors(x)).detach(), block.predict(**x), atol=1e-6)


@pytest.mark.parametrize(
    "option",
    [{"is_decoder": True}, {"position_embedding_type": "relative_key"}, {"hidden_act": "mish"}],
)
def test_a_variant_that_would_compute_something_else_is_not_built(uf_engine, option, tmp_path):
    config = tiny_bert(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | option))
    if uf_engine == "torch":  # which leaves it to transformers' own class
        assert type(uf.load(tmp_path, engine="torch").native).__module__.startswith("transformers")
        return
    with pytest.raises(uf.CheckpointError, match='engine="torch"'):
        uf.load(tmp_path, engine=uf_engine)


@pytest.mark.filterwarnings("ignore:The 1-th input to HybridBlock is not used")
def test_token_types_are_still_taken_when_the_embeddings_were_replaced(uf_engine):
    sizes = {"hidden_size": 4, "num_attention_heads": 2, "intermediate_size": 6, "vocab_size": 9}
    config = {"model_type": "bert", "num_hidden_layers": 1, "max_position_embeddings": 6} | sizes
    spec = bert(Published(config, {"embeddings.word_embeddings.weight": (9, 4)})).spec
    net = uf.build(spec, engine=uf_engine).replace("embeddings", uf.nn.Embedding(9, 4))
    ids = np.array([[1, 2, 3]])
    np.testing.assert_allclose(
        net.predict(ids, token_type_ids=ids * 0), net.predict(ids), atol=1e-6
    )
