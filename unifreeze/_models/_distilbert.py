"""DistilBERT: BERT's layers under other names, without token types or a pooler."""

from typing import ClassVar

from unifreeze import nn, ops
from unifreeze._models._architecture import (
    COUNT,
    Architecture,
    Config,
    activation,
    heads_of,
    require_sequences,
    with_aliases,
)
from unifreeze._models._bert import TABLE
from unifreeze._models._embedding import call_with, embed, require_positions
from unifreeze._models._published import TASKS, Published
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules
from unifreeze.ops._shapes import positions

_EPS = 1e-12


class DistilBert(nn.Module):
    def __init__(self, config: Config) -> None:
        layers = [DistilBertLayer(config) for _ in range(config["n_layers"])]
        self.embeddings = DistilBertEmbeddings(config)
        self.transformer = nn.Sequential(layer=nn.Sequential(*layers))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,  # BERT's tokenizer gives them, and no layer has a use
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x = call_with(self.embeddings, input_ids, inputs_embeds=inputs_embeds)
        if attention_mask is not None:
            require_sequences(x[:, :, 0] if input_ids is None else input_ids, attention_mask)
        return self.transformer(x, attention_mask=attention_mask)


class DistilBertEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["dim"]
        padding = config.get("pad_token_id", 0)
        self.word_embeddings = nn.Embedding(config["vocab_size"], width, padding)
        self.position_embeddings = nn.Embedding(config.get("max_position_embeddings", 512), width)
        self.LayerNorm = nn.LayerNorm(width, _EPS)
        self.dropout = _dropout(config)

    def forward(
        self, input_ids: Tensor | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        x, ids = embed(self.word_embeddings, input_ids, inputs_embeds)
        require_positions(inputs_embeds, self.position_embeddings)
        return self.dropout(self.LayerNorm(x + self.position_embeddings(positions(ids))))


class DistilBertLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config["dim"], config["hidden_dim"]
        self.attention = DistilBertAttention(config)
        self.sa_layer_norm = nn.LayerNorm(width, _EPS)
        self.ffn = nn.Sequential(
            lin1=nn.Linear(width, inner),
            activation=activation(config.get("activation", "gelu")),
            lin2=nn.Linear(inner, width),
            dropout=_dropout(config),
        )
        self.output_layer_norm = nn.LayerNorm(width, _EPS)

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        x = self.sa_layer_norm(self.attention(input, attention_mask=attention_mask) + input)
        return self.output_layer_norm(self.ffn(x) + x)


class DistilBertAttention(nn.Module):
    _stored: ClassVar = {"heads": COUNT}
    _kind = "attention"

    def __init__(self, config: Config) -> None:
        self.heads = heads_of(config, "n_heads", "dim")
        width = config["dim"]
        self.q_lin = self.k_lin = self.v_lin = self.out_lin = nn.Linear(width, width)
        self.dropout = nn.Dropout(config.get("attention_dropout", 0.1))

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        parts = self.q_lin(input), self.k_lin(input), self.v_lin(input)
        return self.out_lin(
            ops.attention(*parts, heads=self.heads, padding=attention_mask, dropout=self.dropout)
        )


register_modules(DistilBert, DistilBertEmbeddings, DistilBertLayer, DistilBertAttention)


def distilbert(file: Published) -> Architecture:
    config = with_aliases(
        file.config, dim="hidden_size", n_heads="num_attention_heads", n_layers="num_hidden_layers"
    )
    width = config["dim"]
    task, classes = file.head(token="classifier.weight", sequence="classifier.weight")
    if task and not file.task and file.has("pre_classifier."):
        task = "sequence"
    head: dict[str, nn.Spec] = {}
    if task == "token":
        head = {"dropout": _dropout(config), "classifier": nn.Linear(width, classes)}
    elif task == "sequence":
        head = {
            "first": nn.Pool("first"),
            "pre_classifier": nn.Linear(width, width),
            "activation": nn.ReLU(),
            "dropout": nn.Dropout(config.get("seq_classif_dropout", 0.2)),
            "classifier": nn.Linear(width, classes),
        }
    name = "DistilBert" + TASKS.get(task or "", "Model")
    return file.model(name, "distilbert", DistilBert(config), head, spare=("vocab_",), table=TABLE)


def _dropout(config: Config) -> nn.Spec:
    return nn.Dropout(config.get("dropout", 0.1))
