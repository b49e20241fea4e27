"""Llama, Mistral and Qwen: causal, with rotary positions, grouped heads and a gated MLP."""

import math
from typing import ClassVar

from unifreeze import nn, ops
from unifreeze._models._architecture import (
    COUNT,
    NUMBER,
    Architecture,
    Config,
    activation,
    refuse,
    require,
    require_sequences,
)
from unifreeze._models._embedding import embed
from unifreeze._models._packing import causal_attention, packed_mask
from unifreeze._models._published import TASKS, Published
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_TABLE = "embed_tokens.weight"
_SCALINGS = "default", "linear", "llama3", "yarn"
_ROTARY_DEFAULTS = "rope_theta", "partial_rotary_factor", "rope_interleaved"
_TRAINED_LENGTH = "original_max_position_embeddings"


class Llama(nn.Module):
    _causal = True

    def __init__(self, config: Config) -> None:
        width, depth = config["hidden_size"], config["num_hidden_layers"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], width, config.get("pad_token_id"))
        self.rotary_emb = Rotary(config)
        self.layers = nn.Sequential(*(LlamaLayer(config) for _ in range(depth)))
        self.norm = _norm(config, width)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,  # some tokenizers give them, and no layer has a use
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x, ids = embed(self.embed_tokens, input_ids, inputs_embeds)
        require_sequences(ids, attention_mask, position_ids)
        allowed = packed_mask(attention_mask, position_ids)
        if position_ids is None:
            position_ids = ops.arange(x.shape[1], like=x)[None]
        cos, sin = (ops.astype(each, x.dtype) for each in self.rotary_emb(position_ids))
        return self.norm(self.layers(x, cos=cos, sin=sin, attention_mask=allowed))


class Rotary(nn.Module):
    """The angles by which each position turns the pairs of a head's numbers.

    Scaling for longer texts makes slow pairs `factor` times slower, keeps fast ones, and blends
    those between `slow` and `fast`. Those are frequencies for "llama3" and pairs for "yarn".
    """

    _stored: ClassVar = {
        "size": COUNT,
        "scaling": (f"one of {_SCALINGS}", _SCALINGS.__contains__),
        **dict.fromkeys(("base", "factor", "slow", "fast", "gain"), NUMBER),
    }

    def __init__(self, config: Config) -> None:
        given = _rotary_options(config)
        require(given, partial_rotary_factor=1, rope_interleaved=False)
        require(given, mscale=0, mscale_all_dim=0)
        self.size = _head_size(config)
        self.base = given.get("rope_theta", 10000.0)
        self.scaling = given.get("rope_type", given.get("type", "default"))
        if self.scaling not in _SCALINGS:
            refuse(f'scales its rotary positions by "{self.scaling}"')
        self.factor = 1 if self.scaling == "default" else given["factor"]
        self.slow, self.fast, self.gain = 0.0, 0.0, 1.0
        if self.scaling in ("llama3", "yarn"):
            trained = given.get(_TRAINED_LENGTH)
            once = 2 * math.pi / (trained or config["max_position_embeddings"])
        if self.scaling == "llama3":
            self.slow, self.fast = once * given["low_freq_factor"], once * given["high_freq_factor"]
        if self.scaling == "yarn":
            turns = given.get("beta_slow") or 1, given.get("beta_fast") or 32
            slow, fast = (-self.size / 2 * math.log(once * n, self.base) for n in turns)
            if given.get("truncate", True):
                slow, fast = math.ceil(slow), math.floor(fast)
            self.fast = max(fast, 0)
            self.slow = self.fast + (min(slow, self.size - 1) - self.fast or 1e-3)
            self.gain = given.get("attention_factor") or 1 + math.log(max(self.factor, 1)) / 10

    def forward(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        positions = ops.astype(position_ids, "float32")
        pairs = ops.astype(ops.arange(self.size // 2, like=positions), "float32")
        rates = 1 / self.base ** (2 * pairs / self.size)
        kept: Tensor | float = 0  # the share of each rate that is not scaled
        if self.scaling in ("llama3", "yarn"):
            measure = rates if self.scaling == "llama3" else pairs
            kept = ops.clip((measure - self.slow) / (self.fast - self.slow), 0.0, 1.0)
        angles = positions[:, None, :, None] * (rates * (kept + (1 - kept) / self.factor))
        return ops.cos(angles) * self.gain, ops.sin(angles) * self.gain


class LlamaLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.self_attn = LlamaAttention(config)
        self.mlp = GatedMLP(config)
        self.input_layernorm = self.post_attention_layernorm = _norm(config, config["hidden_size"])

    def forward(
        self, input: Tensor, cos: Tensor, sin: Tensor, attention_mask: Tensor | None = None
    ) -> Tensor:
        x = input + self.self_attn(self.input_layernorm(input), cos, sin, attention_mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class LlamaAttention(nn.Module):
    _stored: ClassVar = {"size": COUNT}
    _kind = "attention"

    def __init__(self, config: Config) -> None:
        self.size = _head_size(config)
        width = config["hidden_size"]
        heads = config["num_attention_heads"]
        groups = config.get("num_key_value_heads") or heads
        if heads % groups:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        qwen2 = config["model_type"] == "qwen2"
        biased = bool(config.get("attention_bias"))
        self.q_proj = nn.Linear(width, heads * self.size, qwen2 or biased)
        self.k_proj = self.v_proj = nn.Linear(width, groups * self.size, qwen2 or biased)
        self.o_proj = nn.Linear(heads * self.size, width, biased and not qwen2)
        normed = config["model_type"] == "qwen3"
        self.q_norm = self.k_norm = _norm(config, self.size) if normed else nn.Identity()
        self.dropout = nn.Dropout(config.get("attention_dropout") or 0.0)

    def forward(
        self, input: Tensor, cos: Tensor, sin: Tensor, attention_mask: Tensor | None = None
    ) -> Tensor:
        query = _rotated(self.q_norm(self._by_head(self.q_proj(input))), cos, sin)
        key = _rotated(self.k_norm(self._by_head(self.k_proj(input))), cos, sin)
        value = self._by_head(self.v_proj(input))
        mixed = causal_attention(query, key, value, attention_mask, dropout=self.dropout)
        return self.o_proj(
            ops.reshape(ops.permute_dims(mixed, (0, 2, 1, 3)), (*input.shape[:2], -1))
        )

    def _by_head(self, x: Tensor) -> Tensor:
        return ops.permute_dims(ops.reshape(x, (*x.shape[:2], -1, self.size)), (0, 2, 1, 3))


class GatedMLP(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        biased = config["model_type"] == "llama" and bool(config.get("mlp_bias"))
        self.gate_proj = self.up_proj = nn.Linear(width, inner, biased)
        self.down_proj = nn.Linear(inner, width, biased)
        self.act_fn = activation(config.get("hidden_act", "silu"))

    def forward(self, input: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(input)) * self.up_proj(input))


register_modules(Llama, Rotary, LlamaLayer, LlamaAttention, GatedMLP)


def llama(file: Published) -> Architecture:
    config = file.config
    width = file.config["hidden_size"]
    require(config, use_sliding_window=False)
    if config["model_type"] == "mistral":
        config = _as_llama(config)
    others = set(config.get("layer_types") or ()) - {"full_attention"}
    if others:
        refuse(f'has "{others.pop()}" among its layer_types')
    family = _FAMILIES[config["model_type"]]
    body = Llama(config)
    task, classes = file.head(sequence="score.weight", token="score.weight")
    if task == "token" or (task and not file.task and file.has("score.bias")):
        score = nn.Linear(width, classes, config.get("token_classification_bias", True))
        head = {"dropout": file.token_dropout(), "score": score}
        return file.model(family + TASKS["token"], "model", body, head, table=_TABLE)
    if task:
        return file.last_token_model(family, "model", body, _TABLE, width)
    if f"{family}Model" in (config.get("architectures") or ()):
        return file.model(f"{family}Model", "model", body, {}, table=_TABLE)
    return file.language_model(f"{family}ForCausalLM", "model", body, _TABLE)


def _as_llama(config: Config) -> Config:
    """A Mistral's config with its own defaults. Without a window it computes what a Llama does."""
    if window := config.get("sliding_window", 4096):
        refuse(f"has sliding_window={window}")
    if "layer_types" in config:  # transformers then takes it for a Ministral
        refuse("has layer_types")
    return {"num_key_value_heads": 8, **config, "attention_bias": False}


def _rotary_options(config: Config) -> Config:
    """The rotary options, from the places where transformers looks for them and in its order."""
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(option, dict) for option in own.values()):
        refuse("has rope_parameters for each type of layer")
    defaults = {name: config[name] for name in _ROTARY_DEFAULTS if name in config}
    overriding = {name: config[name] for name in (_TRAINED_LENGTH,) if name in config}
    return defaults | own | overriding


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates each pair of a head's numbers. Number `i` is paired with number `i + size / 2`."""
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return ops.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _head_size(config: Config) -> int:
    usual = config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim") or (128 if config["model_type"] == "qwen3" else usual)


def _norm(config: Config, width: int) -> nn.Spec:
    return nn.RMSNorm(width, config.get("rms_norm_eps", 1e-6))
