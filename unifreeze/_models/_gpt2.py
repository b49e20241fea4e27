"""GPT-2: a causal transformer with learned positions, and a norm before each half of a layer."""

from typing import Any, ClassVar

from unifreeze import nn, ops
from unifreeze._models._architecture import (
    COUNT,
    NUMBER,
    Architecture,
    Config,
    activation,
    heads_of,
    require,
    require_sequences,
    with_aliases,
)
from unifreeze._models._embedding import embed, require_positions
from unifreeze._models._packing import causal_attention, packed_mask
from unifreeze._models._published import TASKS, Published
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules
from unifreeze.ops._shapes import positions

_TABLE = "wte.weight"


class GPT2(nn.Module):
    _causal = True

    def __init__(self, config: Config) -> None:
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config.get("n_positions", 1024), config["n_embd"])
        self.drop = nn.Dropout(config.get("embd_pdrop", 0.1))
        self.h = nn.Sequential(*(GPT2Layer(config, depth) for depth in range(config["n_layer"])))
        self.ln_f = _norm(config)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x, ids = embed(self.wte, input_ids, inputs_embeds)
        require_sequences(ids, attention_mask, position_ids)
        if position_ids is None:
            require_positions(inputs_embeds, self.wpe)
        x = x + self.wpe(positions(ids) if position_ids is None else position_ids)
        if token_type_ids is not None:
            x = x + self.wte(token_type_ids)
        allowed = packed_mask(attention_mask, position_ids)
        return self.ln_f(self.h(self.drop(x), attention_mask=allowed))


class GPT2Layer(nn.Module):
    def __init__(self, config: Config, depth: int) -> None:
        width = config["n_embd"]
        inner = config.get("n_inner") or 4 * width
        self.ln_1 = _norm(config)
        self.attn = GPT2Attention(config, depth)
        self.ln_2 = _norm(config)
        self.mlp = nn.Sequential(
            c_fc=Conv1D(width, inner),
            act=activation(config.get("activation_function", "gelu_new")),
            c_proj=Conv1D(inner, width),
            dropout=nn.Dropout(config.get("resid_pdrop", 0.1)),
        )

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        x = input + self.attn(self.ln_1(input), attention_mask=attention_mask)
        return x + self.mlp(self.ln_2(x))


class GPT2Attention(nn.Module):
    _stored: ClassVar = {"heads": COUNT, "scale": NUMBER}
    _kind = "attention"

    def __init__(self, config: Config, depth: int) -> None:
        self.heads = heads_of(config, "n_head", "n_embd")
        width = config["n_embd"]
        self.scale = (width / self.heads) ** -0.5 if config.get("scale_attn_weights", True) else 1
        if config.get("scale_attn_by_inverse_layer_idx"):
            self.scale /= depth + 1
        self.c_attn = Conv1D(width, 3 * width)
        self.c_proj = Conv1D(width, width)
        self.attn_dropout = nn.Dropout(config.get("attn_pdrop", 0.1))
        self.resid_dropout = nn.Dropout(config.get("resid_pdrop", 0.1))

    def forward(self, input: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        fused = self.c_attn(input)
        width = input.shape[-1]
        query, key, value = (fused[..., at * width : (at + 1) * width] for at in range(3))
        mixed = causal_attention(
            query,
            key,
            value,
            attention_mask,
            heads=self.heads,
            scale=self.scale,
            dropout=self.attn_dropout,
        )
        return self.resid_dropout(self.c_proj(mixed))


class Conv1D(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as GPT-2's files hold it."""

    _kind = "linear"
    _transposed = True

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight: Any = nn.Weight((inputs, outputs), "normal")
        self.bias: Any = nn.Weight(outputs)

    def forward(self, input: Tensor) -> Tensor:
        return ops.matmul(input, self.weight) + self.bias


register_modules(GPT2, GPT2Layer, GPT2Attention, Conv1D)


def gpt2(file: Published) -> Architecture:
    config = with_aliases(
        file.config,
        n_embd="hidden_size",
        n_positions="max_position_embeddings",
        n_head="num_attention_heads",
        n_layer="num_hidden_layers",
    )
    width = config["n_embd"]
    require(config, add_cross_attention=False)
    task, classes = file.head(sequence="score.weight", token="classifier.weight")
    if task == "sequence":
        return file.last_token_model("GPT2", "transformer", GPT2(config), _TABLE, width)
    if task == "token":
        head = {"dropout": file.token_dropout(), "classifier": nn.Linear(width, classes)}
        return file.model("GPT2" + TASKS[task], "transformer", GPT2(config), head, table=_TABLE)
    if "GPT2Model" in (config.get("architectures") or ()):
        return file.model("GPT2Model", "transformer", GPT2(config), {}, table=_TABLE)
    return file.language_model("GPT2LMHeadModel", "transformer", GPT2(config), _TABLE)


def _norm(config: Config) -> nn.Spec:
    return nn.LayerNorm(config["n_embd"], config.get("layer_norm_epsilon", 1e-5))
