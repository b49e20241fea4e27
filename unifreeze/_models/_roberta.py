"""RoBERTa and XLM-R: BERT, with positions that skip the padding, and another sequence head."""

from typing import Any, ClassVar

from unifreeze import nn, ops
from unifreeze._models._architecture import TOKEN, Architecture, Config, require_sequences
from unifreeze._models._bert import TABLE, BertEmbeddings, encoder, head_dropout
from unifreeze._models._published import TASKS, Published
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules


class RobertaEmbeddings(BertEmbeddings):
    _stored: ClassVar = {"padding": TOKEN}

    def __init__(self, config: Config) -> None:
        self.padding = config.get("pad_token_id", 1)
        super().__init__({**config, "pad_token_id": self.padding})
        rows = config.get("max_position_embeddings", 512)
        self.position_embeddings = nn.Embedding(rows, config["hidden_size"], self.padding)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        table: Any = getattr(self.position_embeddings, "base_layer", self.position_embeddings)
        rows = table.weight.shape[0]
        require_sequences(input_ids, most=rows - self.padding - 1)
        types = input_ids * 0 if token_type_ids is None else token_type_ids
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(types)
        real = ops.astype(input_ids != self.padding, "int32")
        positions = ops.cumulative_sum(real, axis=1) * real + self.padding
        return self.dropout(self.LayerNorm(x + self.position_embeddings(positions)))


register_modules(RobertaEmbeddings)


def roberta(file: Published) -> Architecture:
    config = file.config
    width = file.config["hidden_size"]
    task, classes = file.head(sequence="classifier.out_proj.weight", token="classifier.weight")
    head: dict[str, nn.Spec] = {}
    if task == "token":
        head = {"dropout": head_dropout(config), "classifier": nn.Linear(width, classes)}
    elif task == "sequence":
        head["classifier"] = nn.Sequential(
            first=nn.Pool("first"),
            dropout=head_dropout(config),
            dense=nn.Linear(width, width),
            act=nn.Tanh(),
            out_dropout=head_dropout(config),
            out_proj=nn.Linear(width, classes),
        )
    family = "Roberta" if config["model_type"] == "roberta" else "XLMRoberta"
    name = family + TASKS.get(task or "", "Model")
    body = encoder(config, RobertaEmbeddings(config))
    return file.model(name, "roberta", body, head, spare=("lm_head.", "pooler."), table=TABLE)
