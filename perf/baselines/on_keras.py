"""Keras 3, a peer on ResNet-18. `KERAS_BACKEND` chooses its engine before it is imported."""

from typing import Any

import keras
from keras import layers

from perf.baselines import BLOCKS, Job


class Loop:
    """Takes policies that freeze whole layers. A frozen norm keeps its statistics."""

    def __init__(self, job: Job) -> None:
        self._job = job
        images = keras.Input((3, None, None))
        self._model = keras.Model(images, self._resnet(images))
        self._model.compile(
            optimizer=keras.optimizers.AdamW(job.lr, job.weight_decay, epsilon=1e-8),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )

    def step(self, x: Any, y: Any) -> Any:
        self._model.reset_metrics()  # or the loss would be the mean of all steps so far
        return self._model.train_on_batch(x, y)

    def wait(self) -> None:
        """`train_on_batch` returns a number, so it has waited."""

    def _resnet(self, images: Any) -> Any:
        layer = self._conv_norm
        x = layers.ReLU()(layer("conv1", "bn1", 2, layers.Permute((2, 3, 1))(images)))
        x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
        for name, stride in BLOCKS:
            y = layers.ReLU()(layer(f"{name}.conv1", f"{name}.bn1", stride, x))
            if stride > 1:
                x = layer(f"{name}.downsample.0", f"{name}.downsample.1", stride, x)
            x = layers.ReLU()(x + layer(f"{name}.conv2", f"{name}.bn2", 1, y))
        weight, bias = self._job.weights["fc.weight"], self._job.weights["fc.bias"]
        x = layers.GlobalAveragePooling2D()(x)
        return self._applied(layers.Dense(len(bias)), "fc", [weight.T, bias], x)

    def _conv_norm(self, conv: str, norm: str, stride: int, x: Any) -> Any:
        weights = self._job.weights
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, padding = len(kernel), "same"
        if stride > 1 and size > 1:  # "same" would pad one side only
            x, padding = layers.ZeroPadding2D(size // 2)(x), "valid"
        convolution = layers.Conv2D(kernel.shape[-1], size, stride, padding, use_bias=False)
        x = self._applied(convolution, conv, [kernel], x)
        values = [weights[f"{norm}.{n}"] for n in ("weight", "bias", "running_mean", "running_var")]
        return self._applied(layers.BatchNormalization(momentum=0.9, epsilon=1e-5), norm, values, x)

    def _applied(self, layer: Any, name: str, values: list[Any], x: Any) -> Any:
        output = layer(x)
        layer.set_weights(values)
        layer.trainable = self._job.trains(f"{name}.weight")
        return output
