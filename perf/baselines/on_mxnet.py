"""MXNet: `grad_req="null"`, a statically hybridized graph with its loss, and the AdamW kernel."""

from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

from perf.baselines import BLOCKS, HEAD_WIDTH, Job, numbered


class Loop:
    """Gluon's Trainer has no AdamW, so this calls the kernel itself."""

    def __init__(self, job: Job) -> None:
        self._job, self._steps, self._one = job, 0, nd.ones(1)
        self.native = Model(job)
        self.native.hybridize(static_alloc=True, static_shape=True)
        self._trainable = [
            (p.data(), p.grad(), nd.zeros(p.shape), nd.zeros(p.shape))
            for p in self.native.collect_params().values()
            if p.grad_req != "null"
        ]
        self._mask = None
        if job.rows:
            rows = np.arange(len(job.weights["embed.weight"]))
            self._mask = nd.array(np.isin(rows, job.rows)[:, None], dtype="float32")

    def step(self, x: Any, y: Any) -> Any:
        inputs = (y, *x.values()) if isinstance(x, dict) else (y, x)
        arrays = [nd.array(array, dtype="float32") for array in inputs]
        with autograd.record():
            loss = self.native(*arrays)
        loss.backward()
        if self._mask is not None:
            grad = self.native.params["embed.weight"].grad()
            grad *= self._mask
        # The kernel corrects no bias, so the rate and epsilon carry the correction.
        self._steps += 1
        root, job = (1 - 0.999**self._steps) ** 0.5, self._job
        lr, decay = job.lr * root / (1 - 0.9**self._steps), job.lr * job.weight_decay
        for parts in self._trainable:
            nd.contrib.adamw_update(
                *parts, self._one, lr=lr, eta=1.0, wd=decay, epsilon=1e-8 * root, out=parts[0]
            )
        return Loss(loss)

    def wait(self) -> None:
        nd.waitall()


class Loss:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __float__(self) -> float:
        return float(self._array.asscalar())


class Model(gluon.HybridBlock):
    """The job's model and its loss, on the operators that Gluon's own layers call."""

    def __init__(self, job: Job) -> None:
        super().__init__(prefix="")
        self._job = job
        for path, array in job.weights.items():
            if not path.endswith("num_batches_tracked"):
                learns = job.trains(path) and "running_" not in path
                request = "write" if learns else "null"
                parameter = self.params.get(path, shape=array.shape, grad_req=request, init="zeros")
                parameter.initialize()
                parameter.set_data(nd.array(array))

    def hybrid_forward(self, F: Any, y: Any, *inputs: Any) -> Any:
        logits = getattr(self, f"_{self._job.model}")(*inputs)
        return -F.pick(F.log_softmax(logits), y).mean()

    def _var(self, path: str) -> Any:
        return self.params[path].var()

    def _linear(self, name: str, x: Any) -> Any:
        weight, bias = f"{name}.weight", f"{name}.bias"
        options = {"num_hidden": len(self._job.weights[weight]), "flatten": False}
        if self._job.trains(bias) and not self._job.trains(weight):
            # Beside a frozen weight, FullyConnected would give its bias a gradient of zero.
            product = mx.sym.FullyConnected(x, self._var(weight), no_bias=True, **options)
            return mx.sym.broadcast_add(product, self._var(bias))
        return mx.sym.FullyConnected(x, self._var(weight), self._var(bias), **options)

    def _embedding(self, name: str, ids: Any) -> Any:
        rows, width = self._job.weights[f"{name}.weight"].shape
        return mx.sym.Embedding(ids, self._var(f"{name}.weight"), rows, width)

    def _layer_norm(self, name: str, x: Any) -> Any:
        values = (self._var(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        return mx.sym.LayerNorm(x, *values, eps=1e-12)

    def _conv_norm(self, conv: str, norm: str, stride: int, x: Any) -> Any:
        out, _, size, _ = self._job.weights[f"{conv}.weight"].shape
        sizes = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2, size // 2)}
        kernel = self._var(f"{conv}.weight")
        x = mx.sym.Convolution(x, kernel, num_filter=out, no_bias=True, **sizes)
        parts = "weight", "bias", "running_mean", "running_var"
        pinned = not self._job.trains(f"{norm}.running_mean")
        values = (self._var(f"{norm}.{part}") for part in parts)
        return mx.sym.BatchNorm(x, *values, eps=1e-5, fix_gamma=False, use_global_stats=pinned)

    def _resnet(self, x: Any) -> Any:
        def relu(x: Any) -> Any:
            return mx.sym.Activation(x, "relu")

        layer = self._conv_norm
        x = mx.sym.Pooling(relu(layer("conv1", "bn1", 2, x)), (3, 3), stride=(2, 2), pad=(1, 1))
        for name, stride in BLOCKS:
            y = relu(layer(f"{name}.conv1", f"{name}.bn1", stride, x))
            if stride > 1:
                x = layer(f"{name}.downsample.0", f"{name}.downsample.1", stride, x)
            x = relu(x + layer(f"{name}.conv2", f"{name}.bn2", 1, y))
        return self._linear("fc", mx.sym.Pooling(x, pool_type="avg", global_pool=True).flatten())

    def _transformer(self, ids: Any, mask: Any) -> Any:
        F, linear, tables = mx.sym, self._linear, "base.embeddings"
        places = self._embedding(
            f"{tables}.position_embeddings", F.contrib.arange_like(ids, axis=1)
        )
        first_type = self._var(f"{tables}.token_type_embeddings.weight").slice_axis(0, 0, 1)
        x = self._embedding(f"{tables}.word_embeddings", ids)
        x = self._layer_norm(tables, F.broadcast_add(x, F.broadcast_add(places, first_type)))
        barrier = ((mask - 1) * 1e9).reshape((0, 1, 1, -1))
        for name in numbered(self._job.weights, "base.encoder.layer"):
            query, key, value = (
                linear(f"{name}.attention.self.{part}", x)
                .reshape((0, 0, -1, HEAD_WIDTH))
                .transpose((0, 2, 1, 3))
                for part in ("query", "key", "value")
            )
            scores = F.broadcast_add(F.batch_dot(query, key, transpose_b=True), barrier)
            attended = F.batch_dot(F.softmax(scores, temperature=HEAD_WIDTH**0.5), value)
            attended = attended.transpose((0, 2, 1, 3)).reshape((0, 0, -1))
            mixed = linear(f"{name}.attention.output.dense", attended)
            x = self._layer_norm(f"{name}.attention.output", x + mixed)
            wide = F.LeakyReLU(linear(f"{name}.intermediate.dense", x), act_type="gelu")
            x = self._layer_norm(f"{name}.output", x + linear(f"{name}.output.dense", wide))
        total = F.broadcast_mul(x, mask.expand_dims(-1)).sum(1)
        return linear("fc", F.broadcast_div(total, mask.sum(1, keepdims=True)))

    def _mlp(self, x: Any) -> Any:
        for name in numbered(self._job.weights, "body"):
            x = mx.sym.Activation(self._linear(f"{name}.dense", x), "tanh")
        return self._linear("fc", x)

    def _table(self, ids: Any) -> Any:
        return self._linear("fc", self._embedding("embed", ids).mean(1))
