"""Your own Flax NNX loop: train a new head, then release one more layer."""

import jax
import optax
from flax import nnx

import unifreeze as uf
import unifreeze_jax as ufj


class Net(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Sequential(nnx.Linear(8, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs))
        self.body = nnx.Linear(16, 16, rngs=rngs)
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.body(nnx.relu(self.stem(x)))))


def loss_of(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@nnx.jit
def train_step(model, optimizer, x, y):
    trainable = nnx.DiffState(0, optimizer.wrt)
    loss, grads = nnx.value_and_grad(loss_of, argnums=trainable)(model, x, y)
    optimizer.update(model, grads)
    return loss


x = jax.random.normal(jax.random.key(0), (64, 8))
y = (x[:, 0] > 0).astype(int)

model = Net(nnx.Rngs(0))  # stands in for a pretrained model
block = uf.wrap(model, was_loaded=True, new="head")

with uf.audit(block, fail_on=("moved", "stuck")):
    model.train()  # the frozen BatchNorm keeps its statistics
    for step in range(40):
        if step == 20:
            block.unfreeze("body")
        if step in (0, 20):  # an optimizer holds only what trained when it was made
            optimizer = nnx.Optimizer(model, optax.adamw(0.02), wrt=ufj.nnx_filter(block))
        loss = train_step(model, optimizer, x, y)
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")

print(block.summary())
