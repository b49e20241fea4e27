"""DINOv2: a Vision Transformer that scales each residual branch, and has its own image head."""

from typing import Any

from unifreeze import nn, ops
from unifreeze._models._architecture import Architecture, Config, activation, require
from unifreeze._models._published import TASKS, Published
from unifreeze._models._vit import ViT, ViTAttention
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._module import register_modules


class Dinov2Layer(nn.Module):
    def __init__(self, config: Config, eps: float) -> None:
        width = config["hidden_size"]
        inner = int(width * config.get("mlp_ratio", 4))
        self.norm1 = nn.LayerNorm(width, eps)
        self.attention = ViTAttention(config)
        self.layer_scale1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, eps)
        self.mlp: nn.Spec = SwiGLU(width, (int(inner * 2 / 3) + 7) // 8 * 8)
        if not config.get("use_swiglu_ffn"):
            self.mlp = nn.Sequential(
                fc1=nn.Linear(width, inner),
                activation=activation(config.get("hidden_act", "gelu")),
                fc2=nn.Linear(inner, width),
            )
        self.layer_scale2 = LayerScale(width)

    def forward(self, input: Tensor) -> Tensor:
        x = input + self.layer_scale1(self.attention(self.norm1(input)))
        return x + self.layer_scale2(self.mlp(self.norm2(x)))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        self.lambda1: Any = nn.Weight(width, 1.0)

    def forward(self, input: Tensor) -> Tensor:
        return input * self.lambda1


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        self.weights_in = nn.Linear(width, 2 * inner)
        self.weights_out = nn.Linear(inner, width)

    def forward(self, input: Tensor) -> Tensor:
        both = self.weights_in(input)
        inner = both.shape[-1] // 2
        return self.weights_out(ops.silu(both[..., :inner]) * both[..., inner:])


class ClassAndMean(nn.Module):
    """The class token, beside the mean of the patches."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.concat([input[:, 0], ops.mean(input[:, 1:], axis=1)], axis=-1)


register_modules(Dinov2Layer, LayerScale, SwiGLU, ClassAndMean)


def dinov2(file: Published) -> Architecture:
    config = {"patch_size": 14, **file.config}
    eps = file.config.get("layer_norm_eps", 1e-6)
    require(config, drop_path_rate=0)
    task, classes = file.head(image="classifier.weight")
    head: dict[str, nn.Spec] = {}
    if task:
        head = {"pool": ClassAndMean(), "classifier": nn.Linear(2 * config["hidden_size"], classes)}
    body = ViT(config, Dinov2Layer, eps)
    name = "Dinov2" + TASKS.get(task or "", "Model")
    return file.model(name, "dinov2", body, head, spare=("embeddings.mask_token",))
