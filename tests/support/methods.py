"""Plain torch as the reference, and a hand-written training loop for each engine."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import unifreeze as uf
from support import values
from unifreeze._edit._replace import leaves
from unifreeze._models._bert import bert
from unifreeze._models._published import Published

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def need_torch():
    return pytest.importorskip("torch")


def need_mxnet():
    pytest.importorskip("unifreeze_mxnet", exc_type=ImportError)
    import mxnet

    return mxnet


def need_nnx():
    pytest.importorskip("unifreeze_jax", exc_type=ImportError)
    from flax import nnx

    return nnx


def copy_into(module, block):
    """Gives a plain torch module a block's values, and returns it."""
    torch = need_torch()
    arrays = {
        path: torch.tensor(p.numpy()) for p in block.parameters() for path in (p.path, *p.aliases)
    }
    module.load_state_dict(arrays)
    return module


def torch_values(module):
    return {name: p.detach().numpy().copy() for name, p in module.named_parameters()}


def torch_loss(module, x, y):
    torch = need_torch()
    logits = module(torch.tensor(x))
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.tensor(y).flatten())


def trainable(block):
    return {path for path, flag in block.get_trainable().items() if flag}


def frozen_values(block):
    return {path: v for path, v in values(block).items() if path not in trainable(block)}


def tokens(count=4, length=7, vocabulary=20, seed=0):
    """Padded token ids with their mask, and two classes."""
    rng = np.random.default_rng(seed)
    mask = (np.arange(length) < rng.integers(2, length + 1, (count, 1))).astype("int64")
    mask[0], mask[1, 2:] = 1, 0
    ids = rng.integers(1, vocabulary, (count, length)) * mask
    return {"input_ids": ids, "attention_mask": mask}, np.arange(count) % 2


def tiny_bert(folder, **options):
    """A folder like a published BERT's, with random weights."""
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 20}
    config = {"model_type": "bert", "num_hidden_layers": 1, "max_position_embeddings": 10}
    config |= sizes | NO_DROPOUT | options
    rng = np.random.default_rng(0)
    arrays = {
        f"{path}.{name}": rng.normal(0, 0.5, slot.shape).astype("float32")
        for path, leaf in leaves(bert(Published(config, {})).spec)
        for name, slot in leaf._slots().items()
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(arrays, str(folder / "model.safetensors"))
    return folder


def classifier(base, width):
    return uf.build(uf.nn.Sequential(base=base, pool=uf.nn.Pool(), head=uf.nn.Linear(width, 2)))


class OwnLoop:
    """Cross-entropy steps as a user of each engine writes them, with a built optimizer."""

    def __init__(self, block, optimizer):
        self.block, self.recipe, self.norms = block, optimizer, None
        self.optimizer, self.state = optimizer.build(block), None

    def step(self, x, y):
        return float(getattr(self, f"_{self.block.engine}")(x, y))

    def _torch(self, x, y):
        self.optimizer.zero_grad()
        loss = torch_loss(self.block.native, x, y)
        loss.backward()
        self.norms = uf.grad_norms(self.block)
        self.optimizer.step()
        return loss.detach()

    def _mxnet(self, x, y):
        mx = need_mxnet()
        with mx.autograd.record():
            logits = self.block.native(mx.nd.array(x))
            loss = -mx.nd.pick(mx.nd.log_softmax(logits), mx.nd.array(y)).mean()
        loss.backward()
        self.norms = uf.grad_norms(self.block)
        self.optimizer.step(1)
        return loss.asscalar()

    def _jax(self, x, y):
        import optax
        from flax import nnx

        import unifreeze_jax

        def objective(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        model, chosen = self.block.native, unifreeze_jax.nnx_filter(self.block)
        loss, grads = nnx.value_and_grad(objective, argnums=nnx.DiffState(0, chosen))(model)
        self.norms = uf.grad_norms(self.block, grads)
        params, tx = nnx.state(model, chosen), self.recipe.build(self.block)
        fresh = tx.init(params)
        self.state = fresh if self.state is None else unifreeze_jax.carry_state(self.state, fresh)
        updates, self.state = tx.update(grads, self.state, params)
        nnx.update(model, optax.apply_updates(params, updates))
        return loss


def stepper(loop, block, optimizer):
    """Something with `step(x, y)`, for the loop "trainer" or "own"."""
    return OwnLoop(block, optimizer) if loop == "own" else uf.Trainer(block, optimizer=optimizer)


def run_self_checks():
    """For a test that watches or breaks torch's kernels, which the checks would else run too."""
    from unifreeze_torch._prefix import _self_check

    assert not any(
        map(_self_check.failure, _self_check._CHECKS.keys() - {_self_check.Feature.COMPILED})
    )
