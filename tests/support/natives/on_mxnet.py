import unifreeze_mxnet  # noqa: F401

# isort: split
import mxnet as mx
from mxnet import autograd, gluon


class _Layers:
    def __init__(self):
        super().__init__(prefix="")
        self.layer1 = gluon.nn.Dense(6, in_units=5, prefix="layer1_")
        self.bn = gluon.nn.BatchNorm(in_channels=6, prefix="bn_")
        self.layer10 = gluon.nn.Dense(6, in_units=6, prefix="layer10_")
        self.head = gluon.nn.Dense(3, in_units=6, prefix="head_")

    def compute(self, x):
        return self.head(self.layer10(self.bn(self.layer1(x).tanh())).tanh())


class Net(_Layers, gluon.Block):
    def forward(self, x):
        return self.compute(x)


class HybridNet(_Layers, gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        return self.compute(x)


def make(sort="hybrid"):
    mx.random.seed(0)
    model = Net() if sort == "block" else HybridNet()
    model.initialize(mx.init.Xavier())
    if sort == "symbol":
        data = mx.sym.var("data", dtype="float32")
        model = gluon.SymbolBlock(model(data), data, params=model.collect_params())
    if sort != "block":
        model.hybridize(static_alloc=True, static_shape=True)
    model(mx.nd.ones((2, 5)))  # a graph that was traced before any freeze
    return model, None


class Tied(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.embed = gluon.nn.Embedding(7, 4)
        self.mid = gluon.nn.Dense(4, in_units=4)
        self.out = gluon.nn.Dense(7, in_units=4, use_bias=False, params=self.embed.params)

    def hybrid_forward(self, F, ids):
        return self.out(self.mid(self.embed(ids)))


def make_tied(sort):
    model = Tied()
    model.initialize(mx.init.Xavier())
    model.hybridize(sort == "hybrid")
    return model, None


def make_odd(sort):
    model = Net()
    model.count = model.params.get("count", shape=(1,), dtype="int32", init="ones")
    model.params.get("spare", shape=(2,), init="ones")  # never set as an attribute
    model.initialize(mx.init.Xavier())
    return model, None


def make_lazy(sort):
    model = gluon.nn.Sequential() if sort == "block" else gluon.nn.HybridSequential()
    model.add(gluon.nn.Dense(6), gluon.nn.BatchNorm(), gluon.nn.Dense(3))
    model.initialize(mx.init.Xavier())
    if sort == "hybrid":
        model.hybridize()
    return model


def loop(sort, block, ours):
    model, criterion = block.native, gluon.loss.SoftmaxCrossEntropyLoss()
    options = {"learning_rate": 0.05, "momentum": 0.9, "wd": 0.1}
    trainer = ours.build(block) if ours else gluon.Trainer(model.collect_params(), "sgd", options)

    def step(x, y):
        with autograd.record():
            loss = criterion(model(mx.nd.array(x)), mx.nd.array(y))
        loss.backward()
        trainer.step(len(x))
        return loss.mean().asscalar()

    return step
