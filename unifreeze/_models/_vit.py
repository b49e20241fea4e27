"""The Vision Transformer: an image as a sequence of patches, led by a class token."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from unifreeze import nn, ops
from unifreeze._errors import DataError
from unifreeze._models._architecture import COUNT, Architecture, Config, activation, heads_of
from unifreeze._models._bert import BertSelfAttention
from unifreeze._models._published import TASKS, Published
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules


class ViT(nn.Module):
    def __init__(
        self, config: Config, layer: Callable[[Config, float], nn.Spec], eps: float
    ) -> None:
        layers = [layer(config, eps) for _ in range(config["num_hidden_layers"])]
        self.embeddings = ViTEmbeddings(config)
        self.encoder = nn.Sequential(layer=nn.Sequential(*layers))
        self.layernorm = nn.LayerNorm(config["hidden_size"], eps)

    def forward(self, pixel_values: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is not None:  # the pooling layer of a head would take it, to no effect
            raise DataError('A Vision Transformer takes no "attention_mask" here. Leave it out.')
        return self.layernorm(self.encoder(self.embeddings(pixel_values)))


class ViTEmbeddings(nn.Module):
    """Positions were learned on a grid of `rows` by `columns`, and are resized for any other."""

    _stored: ClassVar = {"rows": COUNT, "columns": COUNT}

    def __init__(self, config: Config) -> None:
        width, channels = config["hidden_size"], config.get("num_channels", 3)
        image, patch = _pair(config.get("image_size", 224)), _pair(config["patch_size"])
        self.rows, self.columns = image[0] // patch[0], image[1] // patch[1]
        self.cls_token: Any = nn.Weight((1, 1, width))
        self.position_embeddings: Any = nn.Weight((1, 1 + self.rows * self.columns, width))
        self.patch_embeddings = nn.Sequential(projection=nn.Conv2d(channels, width, patch, patch))
        self.dropout = _dropout(config)

    def forward(self, pixel_values: Tensor) -> Tensor:
        shape = tuple(pixel_values.shape)
        if len(shape) != 4:
            raise DataError(
                f"The model takes images of shape (batch, channels, height, width), not {shape}. "
                "For one image, pass x[None]."
            )
        grid = self.patch_embeddings(pixel_values)
        batch, width, rows, columns = grid.shape
        patches = ops.matrix_transpose(ops.reshape(grid, (batch, width, rows * columns)))
        x = ops.concat([ops.broadcast_to(self.cls_token, (batch, 1, width)), patches], axis=1)
        table = _resized(self.position_embeddings, (self.rows, self.columns), (rows, columns))
        return self.dropout(x + table)


class ViTLayer(nn.Module):
    def __init__(self, config: Config, eps: float) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        act = activation(config.get("hidden_act", "gelu"))
        self.attention = ViTAttention(config)
        self.intermediate = nn.Sequential(dense=nn.Linear(width, inner), intermediate_act_fn=act)
        self.output = nn.Sequential(dense=nn.Linear(inner, width), dropout=_dropout(config))
        self.layernorm_before = self.layernorm_after = nn.LayerNorm(width, eps)

    def forward(self, input: Tensor) -> Tensor:
        x = input + self.attention(self.layernorm_before(input))
        return x + self.output(self.intermediate(self.layernorm_after(x)))


class ViTAttention(nn.Module):
    _kind = "attention"

    def __init__(self, config: Config) -> None:
        heads_of(config, "num_attention_heads", "hidden_size")
        width = config["hidden_size"]
        rate = {"attention_probs_dropout_prob": 0.0}
        self.attention = BertSelfAttention({**rate, **config}, config.get("qkv_bias", True))
        self.output = nn.Sequential(dense=nn.Linear(width, width), dropout=_dropout(config))

    def forward(self, input: Tensor) -> Tensor:
        return self.output(self.attention(input))


register_modules(ViT, ViTEmbeddings, ViTLayer, ViTAttention)


def vit(file: Published) -> Architecture:
    config = {"patch_size": 16, **file.config}
    eps = file.config.get("layer_norm_eps", 1e-12)
    task, classes = file.head(image="classifier.weight")
    head: dict[str, nn.Spec] = {}
    if task:
        head = {"first": nn.Pool("first"), "classifier": nn.Linear(config["hidden_size"], classes)}
    name = "ViT" + TASKS.get(task or "", "Model")
    body = ViT(config, ViTLayer, eps)
    return file.model(name, "vit", body, head, spare=("pooler.", "embeddings.mask_token"))


def resize_positions(config: dict[str, Any], arrays: dict[str, Any], size: tuple[int, int]) -> None:
    """Resizes the position table in `arrays` for images of this size, and notes it in `config`."""
    image, patch = _pair(config.get("image_size", 224)), _pair(config.get("patch_size", 16))
    old, new = ((height // patch[0], width // patch[1]) for height, width in (image, size))
    [path] = (path for path in arrays if path.endswith("embeddings.position_embeddings"))
    arrays[path] = np.asarray(_resized(arrays[path], old, new), arrays[path].dtype)
    config["image_size"] = size[0] if size[0] == size[1] else list(size)


def _resized(table: Tensor, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    """A table of positions, resized from one grid of patches to another."""
    if old == new:
        return table
    grid = _bicubic(old[0], new[0], table) @ ops.reshape(table[:, 1:], (old[0], -1))
    grid = _bicubic(old[1], new[1], table) @ ops.reshape(grid, (new[0], old[1], -1))
    return ops.concat([table[:, :1], ops.reshape(grid, (1, new[0] * new[1], -1))], axis=1)


def _dropout(config: Config) -> nn.Spec:
    return nn.Dropout(config.get("hidden_dropout_prob", 0.0))


def _bicubic(old: int, new: int, like: Tensor) -> Tensor:
    """The (new, old) matrix of PyTorch's bicubic resizing: Keys' kernel with a = -0.75."""
    centres = (ops.astype(ops.arange(new, like=like), "float32") + 0.5) * (old / new) - 0.5
    taps = ops.floor(centres)[:, None] + (ops.arange(4, like=like) - 1)
    d = ops.abs(centres[:, None] - taps)
    weights = ops.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    sources = ops.one_hot(ops.astype(ops.clip(taps, 0.0, old - 1.0), "int32"), old)
    return ops.astype(ops.sum(weights[..., None] * sources, axis=1), like.dtype)


def _pair(size: int | list[int]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)
