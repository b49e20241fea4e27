"""Training some rows of a value through a small side table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import nd

from unifreeze_mxnet._graph import Node, Wire, operator


class SideTable:
    """A copy of a unit's rows, so that optimizer state and time follow their number."""

    def __init__(self, array: Any, rows: Sequence[int]) -> None:
        self.array, self.rows = array, rows
        self._index = nd.array(rows, array.context, "int64")
        self.table = self.rows_of(array)
        self.grad = nd.zeros_like(self.table)

    def rows_of(self, whole: Any, out: Any = None) -> Any:
        return nd.take(
            whole.tostype("default") if whole.stype != "default" else whole, self._index, out=out
        )

    def pull(self) -> None:
        self.rows_of(self.array, self.table)

    def push(self) -> None:
        index = self._index.reshape(1, -1)
        nd._internal._scatter_set_nd(
            self.array, self.table, index, self.array.shape, out=self.array
        )


def lookups_of(nodes: Sequence[Node], name: str) -> list[Node]:
    """The Embedding operators that read a value, or none if anything else uses it too."""
    users = [
        node
        for node in nodes
        if any(w.node.name == name and w.node.op == "null" for w in node.inputs)
    ]
    return users if all(node.op == "Embedding" for node in users) else []


def shorten_lookups(lookups: Sequence[Node], side: SideTable, name: str) -> dict[str, Any]:
    """Sends the gradient of these lookups to a side table, and gives the arrays that that adds.

    The side table holds the table's own rows, so adding it and taking it away changes no output.
    """
    count, context = side.array.shape[0], side.array.context
    places, hits = np.zeros(count, np.float32), np.zeros((count, 1), side.array.dtype)
    places[list(side.rows)], hits[list(side.rows)] = np.arange(len(side.rows)), 1
    table, place_of, hit_of = (
        operator("null", f"{name}{part}") for part in ("", "_places", "_hits")
    )
    for number, node in enumerate(lookups):
        # A lookup that an earlier side table has taken is now a sum, and has kept its ids here.
        plain = node
        while plain.op != "Embedding":
            plain = plain.inputs[0].node
        ids, tag = plain.inputs[0], f"{name}_{number}"
        at = operator("take", f"{tag}_at", place_of, ids)
        sizes = {"input_dim": len(side.rows), "output_dim": side.array.shape[1]}
        own = operator(
            "Embedding", f"{tag}_own", at, table, dtype=np.dtype(side.array.dtype), **sizes
        )
        zero = operator(
            "elemwise_sub", f"{tag}_zero", own, operator("BlockGrad", f"{tag}_held", own)
        )
        hit = operator("take", f"{tag}_hit", hit_of, ids)
        old = Wire(Node(node.op, f"{tag}_table", node.inputs, node.attrs))
        node.op, node.attrs = "elemwise_add", {}
        node.inputs = [old, operator("broadcast_mul", f"{tag}_routed", zero, hit)]
    return {
        f"{name}_places": nd.array(places, context),
        f"{name}_hits": nd.array(hits, context, hits.dtype),
    }
