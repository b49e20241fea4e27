"""Your own Gluon loop: train a new head, then release one more layer."""

import unifreeze as uf
import unifreeze_mxnet  # noqa: F401  (first, since it lets MXNet import on NumPy 1.26)

# isort: split
import mxnet as mx
from mxnet import autograd, gluon


class Net(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.stem = gluon.nn.HybridSequential()
        self.stem.add(gluon.nn.Dense(16), gluon.nn.BatchNorm(), gluon.nn.Activation("relu"))
        self.body = gluon.nn.Dense(16, activation="relu")
        self.head = gluon.nn.Dense(2)

    def hybrid_forward(self, F, x):
        return self.head(self.body(self.stem(x)))


mx.random.seed(0)
x = mx.nd.random.normal(shape=(64, 8))
y = x[:, 0] > 0

model = Net()  # stands in for a pretrained model
model.initialize(mx.init.Xavier())
model.hybridize()
model(x)  # gives the deferred layers their shapes
block = uf.wrap(model, was_loaded=True, new="head")
trainer = uf.optim.AdamW(lr=0.02).build(block)  # a gluon.Trainer that follows the policy
loss_of = gluon.loss.SoftmaxCrossEntropyLoss()

with uf.audit(block, fail_on=("moved", "stuck")):
    for step in range(40):
        if step == 20:
            block.unfreeze("body")
        with autograd.record():  # the frozen BatchNorm keeps its statistics
            loss = loss_of(model(x), y)
        loss.backward()
        trainer.step(len(x))
        if step % 10 == 0:
            print(f"step {step}: loss {loss.mean().asscalar():.3f}")

print(block.summary())
