"""Your own Flax Linen loop: train a new head, then release one more layer."""

import jax
import optax
from flax import linen as nn

import unifreeze as uf
import unifreeze_jax as ufj


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, name="stem")(x)
        x = nn.relu(nn.BatchNorm(use_running_average=False, name="norm")(x))
        return nn.Dense(2, name="head")(nn.relu(nn.Dense(16, name="body")(x)))


def train(block, steps):
    """The helpers are snapshots of the policy, so each stage makes its own."""
    apply = ufj.pinned(module.apply, block)  # the frozen BatchNorm keeps its statistics
    trainable, frozen = ufj.partition(block)
    tx = optax.adamw(0.02)

    def loss_of(trainable, frozen):
        logits = apply(ufj.combine(trainable, frozen), x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def train_step(trainable, frozen, state):
        loss, grads = jax.value_and_grad(loss_of)(trainable, frozen)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, loss

    state = tx.init(trainable)
    for step in steps:
        trainable, state, loss = train_step(trainable, frozen, state)
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")
    block.set_native(ufj.combine(trainable, frozen))


x = jax.random.normal(jax.random.key(0), (64, 8))
y = (x[:, 0] > 0).astype(int)

module = Net()
variables = module.init(jax.random.key(1), x)  # stands in for pretrained variables
block = uf.wrap(variables, was_loaded=True, new="head", forward=module)

with uf.audit(block, fail_on=("moved", "stuck")):
    train(block, range(20))
    block.unfreeze("body")
    train(block, range(20, 40))

print(block.summary())
