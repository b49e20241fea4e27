"""JAX: one jitted step over a partition of the values, with donation, in NHWC."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from perf.baselines import BLOCKS, HEAD_WIDTH, Job, numbered

Tree = dict[str, Any]


class Loop:
    def __init__(self, job: Job) -> None:
        self._trainable, self._moving, self._frozen = Tree(), Tree(), Tree()
        for path, array in job.weights.items():
            if not path.endswith("num_batches_tracked"):
                free = self._moving if "running_" in path else self._trainable
                part = free if job.trains(path) else self._frozen
                part[path] = jnp.array(_laid_out(path, array))
        if job.rows:
            rows = np.arange(len(job.weights["embed.weight"]))
            self._frozen["mask"] = jnp.array(np.isin(rows, job.rows)[:, None], jnp.float32)
        optimizer, self._step = _program(job.model, job.lr, job.weight_decay)
        self._state = optimizer.init(self._trainable)

    def step(self, x: Any, y: Any) -> Any:
        self._trainable, self._state, self._moving, loss = self._step(
            self._trainable, self._state, self._moving, self._frozen, x, y
        )
        return loss

    def wait(self) -> None:
        jax.block_until_ready(self._trainable)

    def program(self, x: Any, y: Any) -> tuple[Any, Any]:
        """The step as a pure function, with its arguments."""
        return self._step, (self._trainable, self._state, self._moving, self._frozen, x, y)


def _laid_out(path: str, array: Any) -> Any:
    if array.ndim == 4:
        return array.transpose(2, 3, 1, 0)
    return array.T if array.ndim == 2 and "embed" not in path else array


@cache
def _program(model: str, lr: float, weight_decay: float) -> tuple[Any, Any]:
    optimizer = optax.adamw(lr, weight_decay=weight_decay)

    @partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(trainable: Tree, state: Any, moving: Tree, frozen: Tree, x: Any, y: Any) -> Any:
        def objective(trainable: Tree) -> Any:
            moved = dict(moving)
            logits = MODELS[model](trainable | frozen, moved, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), moved

        (loss, moved), grads = jax.value_and_grad(objective, has_aux=True)(trainable)
        if "mask" in frozen:
            grads["embed.weight"] *= frozen["mask"]
        updates, state = optimizer.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, moved, loss

    return optimizer, step


def _linear(values: Tree, name: str, x: Any) -> Any:
    return x @ values[f"{name}.weight"] + values[f"{name}.bias"]


def _conv_norm(values: Tree, moving: Tree, conv: str, norm: str, stride: int, x: Any) -> Any:
    kernel = values[f"{conv}.weight"]
    padding = [(len(kernel) // 2,) * 2] * 2
    x = jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    mean_path, var_path = f"{norm}.running_mean", f"{norm}.running_var"
    if mean_path in moving:
        mean, count = x.mean((0, 1, 2)), x.size // x.shape[-1]
        var = jnp.maximum(jnp.square(x).mean((0, 1, 2)) - jnp.square(mean), 0)
        moving[mean_path] = 0.9 * moving[mean_path] + 0.1 * mean
        moving[var_path] = 0.9 * moving[var_path] + 0.1 * count / (count - 1) * var
    else:
        mean, var = values[mean_path], values[var_path]
    scale = jax.lax.rsqrt(var + 1e-5) * values[f"{norm}.weight"]
    return (x - mean) * scale + values[f"{norm}.bias"]


def resnet(values: Tree, moving: Tree, images: Any) -> Any:
    layer = partial(_conv_norm, values, moving)
    x = jax.nn.relu(layer("conv1", "bn1", 2, images.transpose(0, 2, 3, 1)))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for name, stride in BLOCKS:
        y = jax.nn.relu(layer(f"{name}.conv1", f"{name}.bn1", stride, x))
        if stride > 1:
            x = layer(f"{name}.downsample.0", f"{name}.downsample.1", stride, x)
        x = jax.nn.relu(x + layer(f"{name}.conv2", f"{name}.bn2", 1, y))
    return _linear(values, "fc", x.mean((1, 2)))


def transformer(values: Tree, moving: Tree, inputs: Tree) -> Any:
    def norm(name: str, x: Any) -> Any:
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * values[f"{name}.LayerNorm.weight"] + values[f"{name}.LayerNorm.bias"]

    linear, ids, mask = partial(_linear, values), inputs["input_ids"], inputs["attention_mask"]
    words, places, types = (
        values[f"base.embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = norm("base.embeddings", words[ids] + (places[: ids.shape[1]] + types[0]))
    for name in numbered(values, "base.encoder.layer"):
        heads = (
            linear(f"{name}.attention.self.{n}", x).reshape(*ids.shape, -1, HEAD_WIDTH)
            for n in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(*heads, mask=mask[:, None, None] > 0)
        mixed = linear(f"{name}.attention.output.dense", attended.reshape(x.shape))
        x = norm(f"{name}.attention.output", x + mixed)
        wide = jax.nn.gelu(linear(f"{name}.intermediate.dense", x), approximate=False)
        x = norm(f"{name}.output", x + linear(f"{name}.output.dense", wide))
    return linear("fc", (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True))


def mlp(values: Tree, moving: Tree, x: Any) -> Any:
    for name in numbered(values, "body"):
        x = jnp.tanh(_linear(values, f"{name}.dense", x))
    return _linear(values, "fc", x)


def table(values: Tree, moving: Tree, ids: Any) -> Any:
    return _linear(values, "fc", values["embed.weight"][ids].mean(1))


MODELS: dict[str, Callable[[Tree, Tree, Any], Any]] = {
    model.__name__: model for model in (resnet, transformer, mlp, table)
}
