"""Native models with any even number of tensors, in one flat run of layers."""

import numpy as np


def torch_model(count):
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count // 2)))


def nnx_model(count):
    import jax.numpy as jnp
    from flax import nnx

    class Layer(nnx.Module):  # nnx.Linear would spend the time on drawing its values
        def __init__(self):
            self.kernel, self.bias = nnx.Param(kernel), nnx.Param(bias)

    kernel, bias = jnp.ones((2, 2)), jnp.ones(2)
    return nnx.Sequential(*(Layer() for _ in range(count // 2)))


def pytree_model(count):
    import jax

    layer = {"kernel": np.ones((2, 2), "float32"), "bias": np.ones(2, "float32")}
    return jax.device_put({f"layer{at}": dict(layer) for at in range(count // 2)})


def gluon_model(count):
    from mxnet import gluon

    model = gluon.nn.HybridSequential()
    model.add(*(gluon.nn.Dense(2, in_units=2) for _ in range(count // 2)))
    model.initialize("ones")
    return model


MODELS = {
    "torch": ("torch", torch_model),
    "jax-nnx": ("jax", nnx_model),
    "jax-pytree": ("jax", pytree_model),
    "mxnet": ("mxnet", gluon_model),
}
