"""BERT encoders, in transformers' naming."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from unifreeze import nn, ops
from unifreeze._errors import CheckpointError, DataError, require_whole
from unifreeze._models._architecture import Architecture, Shapes, activation
from unifreeze.backend import Children, Ops
from unifreeze.nn._containers import Chain, Container, register_wirings
from unifreeze.nn._module import register_modules, released_wiring
from unifreeze.ops._shapes import positions

Config = Mapping[str, Any]
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class Bert(Chain):
    label = "Bert"

    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input_ids", "attention_mask", "token_type_ids")

    def forward(self, ops: Ops, children: Children, /, *inputs: Any, **named: Any) -> Any:
        declared = self.inputs(children)
        if len(inputs) > len(declared) or not (inputs or named.keys() - declared[1:]):
            raise DataError("BERT takes input_ids, and then attention_mask and token_type_ids.")
        named |= dict(zip(declared[1:], inputs[1:], strict=False))
        return super().forward(ops, children, *inputs[:1], **named)


class BertEmbeddings(nn.Module):
    _stored: ClassVar = {}

    def __init__(self, config: Config) -> None:
        width, padding = config["hidden_size"], config.get("pad_token_id", 0)
        self.word_embeddings = nn.Embedding(config["vocab_size"], width, padding)
        self.position_embeddings = nn.Embedding(config.get("max_position_embeddings", 512), width)
        self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), width)
        self.LayerNorm, self.dropout = _norm(config), _dropout(config)

    def forward(self, input_ids: Any, token_type_ids: Any = None) -> Any:
        types = input_ids * 0 if token_type_ids is None else token_type_ids
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(types)
        return self.dropout(self.LayerNorm(x + self.position_embeddings(positions(input_ids))))


class BertLayer(nn.Module):
    _stored: ClassVar = {}

    def __init__(self, config: Config) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        act = activation(config.get("hidden_act", "gelu"))
        self.attention = BertAttention(config)
        self.intermediate = nn.Sequential(dense=nn.Linear(width, inner), intermediate_act_fn=act)
        self.output = BertOutput(config, inner)

    def forward(self, input: Any, attention_mask: Any = None) -> Any:
        x = self.attention(input, attention_mask=attention_mask)
        return self.output(self.intermediate(x), x)


class BertAttention(nn.Module):
    _stored: ClassVar = {}
    _kind = "attention"

    def __init__(self, config: Config) -> None:
        self.self = BertSelfAttention(config)
        self.output = BertOutput(config, config["hidden_size"])

    def forward(self, input: Any, attention_mask: Any = None) -> Any:
        return self.output(self.self(input, attention_mask=attention_mask), input)


class BertSelfAttention(nn.Module):
    _stored: ClassVar = {
        "heads": ("a number of attention heads", lambda n: type(n) is int and n > 0)
    }
    _kind = "attention"

    def __init__(self, config: Config) -> None:
        self.heads, width = config["num_attention_heads"], config["hidden_size"]
        self.query = self.key = self.value = nn.Linear(width, width)
        self.dropout = nn.Dropout(config.get("attention_probs_dropout_prob", 0.1))

    def forward(self, input: Any, attention_mask: Any = None) -> Any:
        parts = self.query(input), self.key(input), self.value(input)
        return ops.attention(*parts, heads=self.heads, padding=attention_mask, dropout=self.dropout)


class BertOutput(nn.Module):
    _stored: ClassVar = {}

    def __init__(self, config: Config, width: int) -> None:
        self.dense = nn.Linear(width, config["hidden_size"])
        self.LayerNorm, self.dropout = _norm(config), _dropout(config)

    def forward(self, input: Any, skipped: Any) -> Any:
        return self.LayerNorm(self.dropout(self.dense(input)) + skipped)


register_wirings(Bert)
register_modules(BertEmbeddings, BertLayer, BertAttention, BertSelfAttention, BertOutput)
Embeddings = released_wiring("Embeddings", BertEmbeddings)
EncoderLayer = released_wiring("EncoderLayer", BertLayer)
Attention = released_wiring("Attention", BertAttention)
SelfAttention = released_wiring("SelfAttention", BertSelfAttention)
Output = released_wiring("Output", BertOutput)


def bert(config: Config, shapes: Shapes) -> Architecture | None:
    """A classifier gives logits; any other checkpoint gives the last hidden state."""
    if config.get("model_type") != "bert":
        return None
    if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
        raise CheckpointError(
            "This BERT is a decoder or has relative positions, which uf.load cannot build. "
            "Load it with transformers and call uf.wrap(model, was_loaded=True)."
        )
    width = config["hidden_size"]
    require_whole("num_attention_heads", config["num_attention_heads"], 1, CheckpointError)
    if width % config["num_attention_heads"]:
        raise ValueError("num_attention_heads does not divide hidden_size")
    layers = [BertLayer(config) for _ in range(config["num_hidden_layers"])]
    body: dict[str, nn.Spec] = {
        "embeddings": BertEmbeddings(config),
        "encoder": nn.Sequential(layer=nn.Sequential(*layers)),
    }
    head: dict[str, nn.Spec] = {}
    if "classifier.weight" in shapes:
        rate = config.get("classifier_dropout")
        head["dropout"] = _dropout(config) if rate is None else nn.Dropout(rate)
        head["classifier"] = nn.Linear(width, shapes["classifier.weight"][0])
        if "BertForTokenClassification" not in (config.get("architectures") or ()):
            dense = nn.Linear(width, width)
            body["pooler"] = nn.Sequential(first=nn.Pool("first"), dense=dense, act=nn.Tanh())
    spec: nn.Spec = Container(Bert(), body)
    if any(path.startswith("bert.") for path in shapes):
        spec = nn.Sequential(bert=spec, **head)
    # The hidden state does not pass through these, so they could never get a gradient.
    spare = ("cls.",) if "pooler" in body else ("cls.", "pooler.", "bert.pooler.")
    return Architecture(
        spec,
        stored_as={
            path.removesuffix(old) + new: path
            for path in shapes
            for old, new in _OLD_NAMES.items()
            if path.endswith(old)
        },
        unused=frozenset(p for p in shapes if p.startswith(spare) or p.endswith(".position_ids")),
    )


def _norm(config: Config) -> nn.Spec:
    return nn.LayerNorm(config["hidden_size"], config.get("layer_norm_eps", 1e-12))


def _dropout(config: Config) -> nn.Spec:
    return nn.Dropout(config.get("hidden_dropout_prob", 0.1))
