"""Models, data and comparisons that several test files share."""

import socket

import numpy as np

import unifreeze as uf
from unifreeze import nn


def conv_spec():
    """Conv + BatchNorm blocks and a head, with no dropout and no bias before a norm."""

    def block(channels, out):
        conv = nn.Conv2d(channels, out, 3, padding=1, bias=False)
        return nn.Sequential(conv=conv, bn=nn.BatchNorm2d(out), act=nn.Tanh())

    return nn.Sequential(
        stem=block(3, 4),
        middle=block(4, 6),
        pool=nn.AdaptiveAvgPool2d(2),
        flat=nn.Flatten(),
        hidden=nn.Linear(24, 8),
        act=nn.Tanh(),
        fc=nn.Linear(8, 3),
    )


def mlp_spec():
    return nn.Sequential(a=nn.Linear(5, 8), act=nn.Tanh(), b=nn.Linear(8, 8), fc=nn.Linear(8, 3))


def images(count=8, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 3, 6, 6)).astype("float32"), rng.integers(0, 3, count)


def vectors(count=8, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 5)).astype("float32"), rng.integers(0, 3, count)


def pretrained(spec, engine, folder):
    """A block that came from a load."""
    uf.build(spec, engine=engine).save(folder / "pretrained.safetensors")
    return uf.load(folder / "pretrained.safetensors", engine=engine)


def values(block):
    return {p.path: p.numpy() for p in block.parameters()}


def changed(block, before):
    """The paths in which any bit differs from `values(block)` of earlier."""
    return {path for path, now in values(block).items() if now.tobytes() != before[path].tobytes()}


def assert_close(got, expected, tolerance):
    assert got.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(got[path], expected[path], rtol=0, atol=tolerance, err_msg=path)


def cast(block, dtype):
    """As each engine's users would."""
    if block.engine == "torch":
        import torch

        block.native.to(getattr(torch, dtype))
    elif block.engine == "mxnet":
        block.native.cast(dtype)
    else:
        from flax import nnx
        from jax import tree

        state = nnx.state(block.native, nnx.Param)
        nnx.update(block.native, tree.map(lambda array: array.astype(dtype), state))
    return block


def environments(engine):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    if engine == "torch":  # as torchrun sets them
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
        shared["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        return [shared | {"RANK": str(rank)} for rank in range(2)]
    if engine == "jax":
        return [{"COORDINATOR": f"127.0.0.1:{port}", "RANK": str(rank)} for rank in range(2)]
    shared = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_NODE_HOST": "127.0.0.1"}
    shared |= {"DMLC_PS_ROOT_PORT": port, "DMLC_NUM_SERVER": "1", "DMLC_NUM_WORKER": "2"}
    return [shared | {"DMLC_ROLE": role} for role in ("worker", "worker", "server", "scheduler")]
