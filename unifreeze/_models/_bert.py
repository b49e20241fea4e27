"""BERT encoders, in transformers' naming."""

from dataclasses import dataclass, replace
from typing import ClassVar

from unifreeze import nn, ops
from unifreeze._errors import CheckpointError, DataError
from unifreeze._models._architecture import (
    COUNT,
    Architecture,
    Config,
    activation,
    heads_of,
    refuse,
    require,
)
from unifreeze._models._embedding import embed, require_positions
from unifreeze._models._published import TASKS, Published
from unifreeze.backend import Children, Ops
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._containers import Chain, Container, register_wirings
from unifreeze.nn._module import register_modules, released_wiring
from unifreeze.ops._shapes import positions

TABLE = "embeddings.word_embeddings.weight"


class UnclearHead(CheckpointError):
    """A file's classifier fits more than one task."""


@dataclass(frozen=True)
class Bert(Chain):
    label = "Bert"

    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input_ids", "attention_mask", "token_type_ids", "inputs_embeds")

    def forward(self, ops: Ops, children: Children, /, *inputs: object, **named: object) -> object:
        declared = self.inputs(children)
        if len(inputs) > 3 or not (inputs or named.keys() - declared[1:3]):
            raise DataError("BERT takes input_ids, and then attention_mask and token_type_ids.")
        for place in range(1, len(inputs)):  # torch 2.6 cannot compile a zip of unequal lengths
            named[declared[place]] = inputs[place]
        return super().forward(ops, children, *inputs[:1], **named)


class BertEmbeddings(nn.Module):
    _shapeless = True

    def __init__(self, config: Config) -> None:
        width = config["hidden_size"]
        padding = config.get("pad_token_id", 0)
        self.word_embeddings = nn.Embedding(config["vocab_size"], width, padding)
        self.position_embeddings = nn.Embedding(config.get("max_position_embeddings", 512), width)
        self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), width)
        self.LayerNorm = _norm(config)
        self.dropout = _dropout(config)

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x, ids = embed(self.word_embeddings, input_ids, inputs_embeds)
        require_positions(inputs_embeds, self.position_embeddings)
        x = x + self.token_type_embeddings(ids * 0 if token_type_ids is None else token_type_ids)
        return self.dropout(self.LayerNorm(x + self.position_embeddings(positions(ids))))


class BertLayer(nn.Module):
    _shapeless = True

    def __init__(self, config: Config) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        act = activation(config.get("hidden_act", "gelu"))
        self.attention = BertAttention(config)
        self.intermediate = nn.Sequential(dense=nn.Linear(width, inner), intermediate_act_fn=act)
        self.output = BertOutput(config, inner)

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        x = self.attention(input, attention_mask=attention_mask)
        return self.output(self.intermediate(x), x)


class BertAttention(nn.Module):
    _shapeless = True
    _kind = "attention"

    def __init__(self, config: Config) -> None:
        self.self = BertSelfAttention(config)
        self.output = BertOutput(config, config["hidden_size"])

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.output(self.self(input, attention_mask=attention_mask), input)


class BertSelfAttention(nn.Module):
    _shapeless = True
    _stored: ClassVar = {"heads": COUNT}
    _kind = "attention"

    def __init__(self, config: Config, bias: bool = True) -> None:
        self.heads = config["num_attention_heads"]
        width = config["hidden_size"]
        self.query = self.key = self.value = nn.Linear(width, width, bias)
        self.dropout = nn.Dropout(config.get("attention_probs_dropout_prob", 0.1))

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        parts = self.query(input), self.key(input), self.value(input)
        return ops.attention(*parts, heads=self.heads, padding=attention_mask, dropout=self.dropout)


class BertOutput(nn.Module):
    _shapeless = True

    def __init__(self, config: Config, width: int) -> None:
        self.dense = nn.Linear(width, config["hidden_size"])
        self.LayerNorm = _norm(config)
        self.dropout = _dropout(config)

    def forward(self, input: Tensor, skipped: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(input)) + skipped)


register_wirings(Bert)
register_modules(BertEmbeddings, BertLayer, BertAttention, BertSelfAttention, BertOutput)
# Pickles of release 0.1 name these.
Embeddings = released_wiring("Embeddings", BertEmbeddings)
EncoderLayer = released_wiring("EncoderLayer", BertLayer)
Attention = released_wiring("Attention", BertAttention)
SelfAttention = released_wiring("SelfAttention", BertSelfAttention)
Output = released_wiring("Output", BertOutput)


def bert(file: Published) -> Architecture:
    """A classifier gives logits; any other checkpoint gives the last hidden state."""
    config = file.config
    width = file.config["hidden_size"]
    task, classes = file.head(sequence="classifier.weight", token="classifier.weight")
    pooled = file.has("pooler.") or file.has("bert.pooler.")
    if task and not (file.task or file.named_task()):
        task = _task_of_head(config, pooled)
    head: dict[str, nn.Spec] = {}
    if task:
        head = {"dropout": head_dropout(config), "classifier": nn.Linear(width, classes)}
    name = "Bert" + TASKS.get(task or "", "Model")
    if task != "sequence":
        body = encoder(config, BertEmbeddings(config))
        return file.model(name, "bert", body, head, spare=("cls.", "pooler."), table=TABLE)
    pooler = nn.Sequential(first=nn.Pool("first"), dense=nn.Linear(width, width), act=nn.Tanh())
    body = encoder(config, BertEmbeddings(config), pooler=pooler)
    model = file.model(name, "bert", body, head, spare=("cls.",), table=TABLE)
    if model.new and not pooled:
        return replace(model, new=(*model.new, "bert.pooler"))
    return model


def encoder(config: Config, embeddings: nn.Spec, **after: nn.Spec) -> nn.Spec:
    if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
        refuse("is a decoder or has relative positions")
    require(config, add_cross_attention=False)
    heads_of(config, "num_attention_heads", "hidden_size")
    layers = nn.Sequential(*(BertLayer(config) for _ in range(config["num_hidden_layers"])))
    return Container(
        Bert(), {"embeddings": embeddings, "encoder": nn.Sequential(layer=layers), **after}
    )


def head_dropout(config: Config) -> nn.Spec:
    rate = config.get("classifier_dropout")
    return _dropout(config) if rate is None else nn.Dropout(rate)


def _task_of_head(config: Config, pooled: bool) -> str:
    """The task of an unnamed head. Old token classifiers have a pooler too, so labels decide."""
    labels = config.get("id2label") or {}
    if not pooled or any(str(label).startswith(("B-", "I-")) for label in labels.values()):
        return "token"
    raise UnclearHead(
        "The config does not say whether this BERT classifies sequences or tokens, and its weights "
        'fit both. Pass task="sequence" or task="token".'
    )


def _norm(config: Config) -> nn.Spec:
    return nn.LayerNorm(config["hidden_size"], config.get("layer_norm_eps", 1e-12))


def _dropout(config: Config) -> nn.Spec:
    return nn.Dropout(config.get("hidden_dropout_prob", 0.1))
