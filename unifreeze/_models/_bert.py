"""BERT encoders, in transformers' naming."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unifreeze import nn
from unifreeze._errors import CheckpointError, DataError, require_whole
from unifreeze._models._architecture import Architecture, Shapes, activation
from unifreeze.backend import Children, Ops, Wiring
from unifreeze.nn._containers import Chain, Container, register_wirings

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


@dataclass(frozen=True)
class Embeddings(Wiring):
    label = "BertEmbeddings"

    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input_ids", "token_type_ids")

    def forward(
        self, ops: Ops, children: Children, /, input_ids: Any, token_type_ids: Any = None
    ) -> Any:
        types = ops.scale(input_ids, 0) if token_type_ids is None else token_type_ids
        x = children.call("word_embeddings", input_ids)
        x = ops.add(x, children.call("token_type_embeddings", types))
        x = ops.add(x, children.call("position_embeddings", ops.positions(input_ids)))
        return children.call("dropout", children.call("LayerNorm", x))


class _Masked(Wiring):
    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input", "attention_mask")


@dataclass(frozen=True)
class EncoderLayer(_Masked):
    label = "BertLayer"

    def forward(self, ops: Ops, children: Children, /, input: Any, **named: Any) -> Any:
        x = children.call("attention", input, **named)
        return children.call("output", children.call("intermediate", x), x)


@dataclass(frozen=True)
class Attention(_Masked):
    label = "BertAttention"
    kind = "attention"

    def forward(self, ops: Ops, children: Children, /, input: Any, **named: Any) -> Any:
        return children.call("output", children.call("self", input, **named), input)


@dataclass(frozen=True)
class SelfAttention(_Masked):
    heads: int
    label = "BertSelfAttention"
    kind = "attention"

    def __post_init__(self) -> None:
        require_whole("The number of attention heads", self.heads, 1, CheckpointError)

    def forward(
        self, ops: Ops, children: Children, /, input: Any, attention_mask: Any = None
    ) -> Any:
        query, key, value = (children.call(name, input) for name in ("query", "key", "value"))
        return ops.attend(query, key, value, attention_mask, self.heads, children.native("dropout"))


@dataclass(frozen=True)
class Output(Wiring):
    label = "BertOutput"

    def inputs(self, children: Children) -> tuple[str, ...]:
        return ("input", "skipped")

    def forward(self, ops: Ops, children: Children, /, input: Any, skipped: Any) -> Any:
        x = children.call("dropout", children.call("dense", input))
        return children.call("LayerNorm", ops.add(x, skipped))


register_wirings(Bert, Embeddings, EncoderLayer, Attention, SelfAttention, Output)


def bert(config: Mapping[str, Any], shapes: Shapes) -> Architecture | None:
    """A classifier gives logits; any other checkpoint gives the last hidden state."""
    if config.get("model_type") != "bert":
        return None
    if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
        raise CheckpointError(
            "This BERT is a decoder or has relative positions, which uf.load cannot build. "
            "Load it with transformers and call uf.wrap(model, was_loaded=True)."
        )
    width = config["hidden_size"]
    if width % config["num_attention_heads"]:
        raise ValueError("num_attention_heads does not divide hidden_size")
    layers = [_layer(config) for _ in range(config["num_hidden_layers"])]
    body = {
        "embeddings": _embeddings(config),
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


def _embeddings(config: Mapping[str, Any]) -> nn.Spec:
    width = config["hidden_size"]
    parts = {
        "word_embeddings": nn.Embedding(config["vocab_size"], width, config.get("pad_token_id", 0)),
        "position_embeddings": nn.Embedding(config.get("max_position_embeddings", 512), width),
        "token_type_embeddings": nn.Embedding(config.get("type_vocab_size", 2), width),
        "LayerNorm": _norm(config),
        "dropout": _dropout(config),
    }
    return Container(Embeddings(), parts)


def _layer(config: Mapping[str, Any]) -> nn.Spec:
    width, inner = config["hidden_size"], config["intermediate_size"]
    maps: dict[str, nn.Spec] = {n: nn.Linear(width, width) for n in ("query", "key", "value")}
    maps["dropout"] = nn.Dropout(config.get("attention_probs_dropout_prob", 0.1))
    attend = Container(SelfAttention(config["num_attention_heads"]), maps)
    act = activation(config.get("hidden_act", "gelu"))
    parts = {
        "attention": Container(Attention(), {"self": attend, "output": _output(config, width)}),
        "intermediate": nn.Sequential(dense=nn.Linear(width, inner), intermediate_act_fn=act),
        "output": _output(config, inner),
    }
    return Container(EncoderLayer(), parts)


def _output(config: Mapping[str, Any], width: int) -> nn.Spec:
    dense = nn.Linear(width, config["hidden_size"])
    parts = {"dense": dense, "LayerNorm": _norm(config), "dropout": _dropout(config)}
    return Container(Output(), parts)


def _norm(config: Mapping[str, Any]) -> nn.Spec:
    return nn.LayerNorm(config["hidden_size"], config.get("layer_norm_eps", 1e-12))


def _dropout(config: Mapping[str, Any]) -> nn.Spec:
    return nn.Dropout(config.get("hidden_dropout_prob", 0.1))
