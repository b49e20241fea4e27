"""Frozen convolutions and their norms, which keep no input for the backward pass.

MXNet's own operators always keep it, though only a weight's gradient reads it. Only a custom
operator can say what its backward pass needs.
"""

import json
from ast import literal_eval
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any
from unittest.mock import patch

import mxnet as mx
from mxnet import nd

from unifreeze_mxnet._graph import Node, Wire

OPERATOR = "unifreeze_frozen_convolution"
_SMALLEST = 2**16  # elements of input and output. Less would not repay a call into Python.


def make_lean(
    rest: Sequence[Node],
    outputs: Sequence[Wire],
    frozen: Collection[str],
    shape_of: Mapping[Wire, tuple[int, ...]],
) -> int:
    """Rewrites the part of a graph that gradients cross, and gives the number of convolutions."""
    if any(node.op == "Custom" for node in rest):  # which would share the list named below
        return 0
    uses = Counter(wire.node for wire in (*outputs, *(w for n in rest for w in n.inputs)))
    norms = {
        norm.inputs[0].node: norm
        for norm in rest
        if norm.op == "BatchNorm"
        and norm.flag("use_global_stats")
        and norm.attrs.get("axis", "1") == "1"
        and not norm.flag("output_mean_var")
        and norm.inputs[1].node.name in frozen
        and uses[norm.inputs[0].node] == 1
    }
    count = 0
    for conv in [n for n in rest if n.op == "Convolution" and n.inputs[1].node.name in frozen]:
        shapes = shape_of[Wire(*conv.inputs[0][:2])], shape_of[Wire(conv)]
        usual = len(shapes[0]) == 4 and conv.attrs.get("layout", "NCHW") in ("NCHW", "None")
        if usual and sum(map(prod, shapes)) >= _SMALLEST:
            norm = norms.get(conv)
            options = [_options(conv), norm and _options(norm), *shapes]
            last = norm or conv
            last.inputs = conv.inputs + [Wire(w.node) for w in (norm.inputs[1:] if norm else ())]
            last.op, last.attrs = "Custom", {"op_type": OPERATOR, "options": json.dumps(options)}
            count += 1
    return count


def _options(node: Node) -> dict[str, str]:
    return {name: text for name, text in node.attrs.items() if not name.startswith("__")}


class _Operator(mx.operator.CustomOp):
    """Its inputs are those of the convolution, and then the norm's four values if it has a norm."""

    def __init__(self, conv: Any, norm: Any, input_shape: Sequence[int]) -> None:
        super().__init__()
        self._conv, self._norm = conv, norm
        self._biased = not _is_set(conv.get("no_bias"))
        usual: Any = {"kernel": None, "stride": (1, 1), "pad": (0, 0), "dilate": (1, 1)}
        sizes: Any = {name: literal_eval(conv.get(name, "()")) or usual[name] for name in usual}
        # What the strides have left over at the far edges.
        axes: Any = zip(input_shape[2:], *sizes.values(), strict=True)
        rests = [
            (size + 2 * pad - dilate * (kernel - 1) - 1) % stride
            for size, kernel, stride, pad, dilate in axes
        ]
        groups = int(conv.get("num_group", 1))
        self._transposed = sizes | {"adj": rests, "num_filter": input_shape[1], "num_group": groups}

    def forward(self, is_train: Any, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        y = nd.Convolution(*in_data[: 2 + self._biased], **self._conv)
        # Not with out=, which would leave the result in a layout that the next operator misreads.
        self.assign(
            out_data[0], req[0], nd.BatchNorm(y, *in_data[-4:], **self._norm) if self._norm else y
        )

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        grad, weight, scale = out_grad[0], in_data[1], None
        if self._norm:
            scale = nd.rsqrt(in_data[-1] + float(self._norm.get("eps", 1e-3)))
            if not _is_set(self._norm.get("fix_gamma", "True")):
                scale = scale * in_data[-4]
            if req[-3] != "null":
                self.assign(in_grad[-3], req[-3], grad.sum((0, 2, 3)))
        if self._biased and req[2] != "null":
            total = grad.sum((0, 2, 3))
            self.assign(in_grad[2], req[2], total if scale is None else total * scale)
        if req[0] != "null":
            if scale is not None and weight.size < grad.size:
                weight = nd.broadcast_mul(weight, scale.reshape(-1, 1, 1, 1))
            elif scale is not None:
                grad = nd.broadcast_mul(grad, scale.reshape(1, -1, 1, 1))
            self.assign(in_grad[0], req[0], nd.Deconvolution(grad, weight, **self._transposed))


def _is_set(flag: Any) -> bool:
    return flag in ("True", "true", "1")


class _Properties(mx.operator.CustomOpProp):
    def __init__(self, options: str) -> None:
        super().__init__(need_top_grad=True)
        self._conv, self._norm, self._input_shape, self._output_shape = json.loads(options)

    def list_arguments(self) -> list[str]:
        bias = [] if _is_set(self._conv.get("no_bias")) else ["bias"]
        return ["data", "weight", *bias, *(["gamma", "beta", "mean", "var"] if self._norm else [])]

    def infer_shape(self, in_shape: Any) -> Any:
        return in_shape, [self._output_shape], []

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> Any:
        return [*out_grad, *in_data[1:]]

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> _Operator:
        return _Operator(self._conv, self._norm, self._input_shape)


# MXNet keeps one list of needed inputs for all custom operators, and raises if it names one that is
# empty. An operator makes its arrays with the function that it found when it was registered.
with patch.object(mx.operator, "_ndarray_cls", lambda at, writable, **_: nd.NDArray(at, writable)):
    mx.operator.register(OPERATOR)(_Properties)
