"""A few steps of a hand-written loop under `uf.optim`, from a saved state or from none.

Each gives the block, and its values and optimizer state as the engine stores them. Fixtures hold
such states, so the maths must stay.
"""

import tempfile
from pathlib import Path

import numpy as np

import unifreeze as uf

X = np.arange(12, dtype="float32").reshape(4, 3) / 12
OPTIMIZER = uf.optim.AdamW(0.1, weight_decay=0.1)


def _block(engine):
    return uf.build(uf.nn.Linear(3, 2), engine=engine).freeze("weight", rows=[0])


def on_torch(steps, saved=None):
    import torch

    block = _block("torch")
    model = block.native.bfloat16()  # so that the state has master copies
    optimizer = OPTIMIZER.build(block)
    if saved:
        model.load_state_dict(saved["values"])
        optimizer.load_state_dict(saved["state"])
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor(X).bfloat16()).square().sum().backward()
        optimizer.step()
    return block, {"values": model.state_dict(), "state": optimizer.state_dict()}


def on_jax(steps, saved=None):
    import jax
    import optax

    tree = saved["values"] if saved else {"table": jax.numpy.ones((2, 3))}
    block = uf.wrap(tree).freeze("table", rows=[0], axis=0)
    tx = OPTIMIZER.build(block)
    state = saved["state"] if saved else tx.init(tree)
    for _ in range(steps):
        grads = jax.grad(lambda tree: ((X @ tree["table"].T) ** 2).sum())(tree)
        updates, state = tx.update(grads, state, tree)
        tree = optax.apply_updates(tree, updates)
    block.set_native(tree)
    return block, {"values": tree, "state": state}


def on_mxnet(steps, saved=None):
    block = _block("mxnet")
    import mxnet as mx  # only now, since its backend makes it importable

    trainer = OPTIMIZER.build(block)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trainer.states")
        if saved:
            for path, array in saved["values"].items():
                block[path].assign(array)
            file.write_bytes(saved["state"])
            trainer.load_states(str(file))
        for _ in range(steps):
            with mx.autograd.record():
                loss = block.native(mx.nd.array(X)).square().sum()
            loss.backward()
            trainer.step(1)
        trainer.save_states(str(file))
        state = file.read_bytes()
    return block, {"values": {p.path: p.numpy() for p in block.parameters()}, "state": state}


LOOPS = {"torch": on_torch, "jax": on_jax, "mxnet": on_mxnet}
