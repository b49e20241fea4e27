"""Training some rows of a value through a small side table."""

from collections.abc import Sequence

import numpy as np
from mxnet import nd

from unifreeze_mxnet._graph import Node, Wire, operator


class SideTable:
    """A copy of a unit's rows, so that optimizer state and time follow their number."""

    def __init__(self, array: nd.NDArray, rows: Sequence[int], axis: int = 0) -> None:
        self.array = array
        self.rows = rows
        self.axis = axis
        self._index = nd.array(rows, array.context, "int64")
        self.table = self.rows_of(array)
        self.grad = nd.zeros_like(self.table)

    def rows_of(self, whole: nd.NDArray, out: nd.NDArray | None = None) -> nd.NDArray:
        dense = whole.tostype("default") if whole.stype != "default" else whole
        return nd.take(dense, self._index, axis=self.axis, out=out)

    def pull(self) -> None:
        """Reads the rows from the whole array."""
        self.rows_of(self.array, self.table)

    def push(self) -> None:
        """Writes the rows back to the whole array."""
        array, table = self.array, self.table
        index = self._index.reshape(1, -1)
        if self.axis:  # the operator scatters along the first axis only
            array, table = (x.swapaxes(0, self.axis) for x in (array, table))
        nd._internal._scatter_set_nd(array, table, index, array.shape, out=array)
        if self.axis:
            array.swapaxes(0, self.axis).copyto(self.array)


def lookups_of(nodes: Sequence[Node], name: str) -> list[Node]:
    """The Embedding operators that read a value, or none if anything else uses it too."""
    users = [
        node
        for node in nodes
        if any(w.node.name == name and w.node.op == "null" for w in node.inputs)
    ]
    return users if all(node.op == "Embedding" for node in users) else []


def shorten_lookups(lookups: Sequence[Node], side: SideTable, name: str) -> dict[str, nd.NDArray]:
    """Sends the gradient of these lookups to a side table, and gives the arrays that that adds.

    The side table holds the table's own rows, so adding it and taking it away changes no output.
    """
    count, width = side.array.shape
    context, dtype = side.array.context, side.array.dtype
    # Every other row's gradient goes to one spare row, which is far quicker than masking it.
    places = np.full(count, len(side.rows), np.float32)
    places[list(side.rows)] = np.arange(len(side.rows))
    table, place_of, spare = (operator("null", name + part) for part in ("", "_places", "_spare"))
    padded = operator("Concat", f"{name}_padded", table, spare, dim=0, num_args=2)
    sizes = {"input_dim": len(side.rows) + 1, "output_dim": width}
    for number, node in enumerate(lookups):
        # A lookup that an earlier side table has taken is now a sum, and has kept its ids here.
        plain = node
        while plain.op != "Embedding":
            plain = plain.inputs[0].node
        ids = plain.inputs[0]
        tag = f"{name}_{number}"
        at = operator("take", f"{tag}_at", place_of, ids)
        own = operator("Embedding", f"{tag}_own", at, padded, dtype=np.dtype(dtype), **sizes)
        held = operator("BlockGrad", f"{tag}_held", own)
        old = Wire(Node(node.op, f"{tag}_table", node.inputs, node.attrs))
        node.become("elemwise_add", [old, operator("elemwise_sub", f"{tag}_zero", own, held)], {})
    return {
        f"{name}_places": nd.array(places, context),
        f"{name}_spare": nd.zeros((1, width), context, dtype),
    }
