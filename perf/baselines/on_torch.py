"""torch: `requires_grad`, frozen norms in eval mode, and fused AdamW."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from perf.baselines import BLOCKS, HEAD_WIDTH, Job, numbered


class Loop:
    """Trains the job's model, or another whose flags and modes are already set."""

    def __init__(self, job: Job, model: Any = None) -> None:
        self.native = MODELS[job.model](Layers(job)) if model is None else model
        trainable = [p for p in self.native.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(
            trainable, lr=job.lr, weight_decay=job.weight_decay, fused=True
        )
        self._mask = None
        if job.rows and model is None:
            self._mask = torch.zeros(len(job.weights["embed.weight"]), 1)
            self._mask[list(job.rows)] = 1

    def step(self, x: Any, y: Any) -> Any:
        if isinstance(x, dict):
            output = self.native(**{name: torch.as_tensor(array) for name, array in x.items()})
        else:
            output = self.native(torch.as_tensor(x))
        loss = F.cross_entropy(getattr(output, "logits", output), torch.as_tensor(y))
        self._optimizer.zero_grad()
        loss.backward()
        if self._mask is not None:
            self.native.embed.weight.grad.mul_(self._mask)
        self._optimizer.step()
        return loss.detach()

    def wait(self) -> None:
        """On the CPU, torch returns when it is done."""


class Layers:
    """Makes layers that hold the job's weights, frozen as it says."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def linear(self, name: str) -> Any:
        return self._made(name, nn.Linear, *reversed(self._shape(name)))

    def embedding(self, name: str) -> Any:
        table = torch.tensor(self.job.weights[f"{name}.weight"])
        return nn.Embedding.from_pretrained(table, freeze=not self.job.trains(f"{name}.weight"))

    def layer_norm(self, name: str) -> Any:
        return self._made(name, nn.LayerNorm, self._shape(name), eps=1e-12)

    def conv_norm(self, conv: str, norm: str, stride: int) -> Any:
        out, channels, size, _ = self._shape(conv)
        moving = self.job.trains(f"{norm}.running_mean")
        return nn.Sequential(
            self._made(conv, nn.Conv2d, channels, out, size, stride, size // 2, bias=False),
            self._made(norm, nn.BatchNorm2d, out).train(moving),
        )

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.job.weights[f"{name}.weight"].shape

    def _made(self, name: str, cls: Any, *args: Any, **options: Any) -> Any:
        layer = cls(*args, **options)
        weights = self.job.weights
        layer.load_state_dict({k: torch.tensor(weights[f"{name}.{k}"]) for k in layer.state_dict()})
        for key, parameter in layer.named_parameters():
            parameter.requires_grad_(self.job.trains(f"{name}.{key}"))
        return layer


class BasicBlock(nn.Module):
    def __init__(self, make: Layers, name: str, stride: int) -> None:
        super().__init__()
        self.first = make.conv_norm(f"{name}.conv1", f"{name}.bn1", stride)
        self.second = make.conv_norm(f"{name}.conv2", f"{name}.bn2", 1)
        down = f"{name}.downsample"
        self.skip = make.conv_norm(f"{down}.0", f"{down}.1", stride) if stride > 1 else None

    def forward(self, x: Any) -> Any:
        y = self.second(self.first(x).relu_())
        y += x if self.skip is None else self.skip(x)
        return y.relu_()


def resnet(make: Layers) -> Any:
    stem = make.conv_norm("conv1", "bn1", 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    blocks = (BasicBlock(make, name, stride) for name, stride in BLOCKS)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), make.linear("fc"))


class EncoderLayer(nn.Module):
    def __init__(self, make: Layers, name: str) -> None:
        super().__init__()
        maps = (make.linear(f"{name}.attention.self.{n}") for n in ("query", "key", "value"))
        self.maps = nn.ModuleList(maps)
        self.mix = make.linear(f"{name}.attention.output.dense")
        self.first_norm = make.layer_norm(f"{name}.attention.output.LayerNorm")
        self.up = make.linear(f"{name}.intermediate.dense")
        self.down = make.linear(f"{name}.output.dense")
        self.second_norm = make.layer_norm(f"{name}.output.LayerNorm")

    def forward(self, x: Any, mask: Any) -> Any:
        q, k, v = (f(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in self.maps)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        x = self.first_norm(x + self.mix(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.down(F.gelu(self.up(x))))


class Transformer(nn.Module):
    def __init__(self, make: Layers) -> None:
        super().__init__()
        self.words = make.embedding("base.embeddings.word_embeddings")
        self.places = make.embedding("base.embeddings.position_embeddings")
        self.types = make.embedding("base.embeddings.token_type_embeddings")
        self.norm = make.layer_norm("base.embeddings.LayerNorm")
        names = numbered(make.job.weights, "base.encoder.layer")
        self.layers = nn.ModuleList(EncoderLayer(make, name) for name in names)
        self.fc = make.linear("fc")

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        places = self.places.weight[: input_ids.shape[1]]
        x = self.norm(self.words(input_ids) + (places + self.types.weight[0]))
        mask = attention_mask.bool()[:, None, None]
        for layer in self.layers:
            x = layer(x, mask)
        return self.fc(mean_token(x, attention_mask))


def mean_token(x: Any, attention_mask: Any) -> Any:
    return (x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def mlp(make: Layers) -> Any:
    names = numbered(make.job.weights, "body")
    layers = (layer for name in names for layer in (make.linear(f"{name}.dense"), nn.Tanh()))
    return nn.Sequential(*layers, make.linear("fc"))


class Table(nn.Module):
    def __init__(self, make: Layers) -> None:
        super().__init__()
        self.embed, self.fc = make.embedding("embed"), make.linear("fc")

    def forward(self, ids: Any) -> Any:
        return self.fc(self.embed(ids).mean(1))


MODELS: dict[str, Any] = {"resnet": resnet, "transformer": Transformer, "mlp": mlp, "table": Table}
