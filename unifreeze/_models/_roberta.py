"""RoBERTa and its kin: BERT, with positions that skip the padding, and another sequence head."""

from typing import ClassVar

from unifreeze import nn, ops
from unifreeze._models._architecture import TOKEN, Architecture, Config, require_sequences
from unifreeze._models._bert import TABLE, BertEmbeddings, encoder, head_dropout
from unifreeze._models._embedding import embed, require_positions, table_shape
from unifreeze._models._published import TASKS, Published
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules

# For each type of model, how the names of its classes begin, and the path of its body.
_FAMILIES = {
    "roberta": ("Roberta", "roberta"),
    "xlm-roberta": ("XLMRoberta", "roberta"),
    "camembert": ("Camembert", "roberta"),
    "data2vec-text": ("Data2VecText", "data2vec_text"),
}


class RobertaEmbeddings(BertEmbeddings):
    _stored: ClassVar = {"padding": TOKEN}

    def __init__(self, config: Config) -> None:
        self.padding = config.get("pad_token_id", 1)
        super().__init__({**config, "pad_token_id": self.padding})
        rows = config.get("max_position_embeddings", 512)
        self.position_embeddings = nn.Embedding(rows, config["hidden_size"], self.padding)

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x, ids = embed(self.word_embeddings, input_ids, inputs_embeds)
        reserved = self.padding + 1
        require_positions(inputs_embeds, self.position_embeddings, reserved)
        require_sequences(ids, most=table_shape(self.position_embeddings)[0] - reserved)
        x = x + self.token_type_embeddings(ids * 0 if token_type_ids is None else token_type_ids)
        # Among vectors, transformers takes none for padding.
        real = ops.astype(ids != self.padding, "int32") if inputs_embeds is None else ids + 1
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
    family, prefix = _FAMILIES[config["model_type"]]
    name = family + TASKS.get(task or "", "Model")
    body = encoder(config, RobertaEmbeddings(config))
    return file.model(name, prefix, body, head, spare=("lm_head.", "pooler."), table=TABLE)
