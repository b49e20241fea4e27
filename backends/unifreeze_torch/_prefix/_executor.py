"""Computes the nodes of a graph, for all the examples of a batch or for some."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unifreeze.backend import Choice, Kernels, PrefixOptions
from unifreeze_torch._internals import Feature
from unifreeze_torch._prefix._folding import CHANNELS_LAST, PACKED, Convolutions, Fold, folds_in
from unifreeze_torch._prefix._graph import (
    Node,
    Op,
    Placeholder,
    Rows,
    TensorMeta,
    ancestry,
    swapped,
)
from unifreeze_torch._prefix._keys import key_constants
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._step._kernels import (
    PLAIN,
    LayerKernels,
    has_onednn,
    platform_of,
    turn,
    why_plain,
)
from unifreeze_torch._widened import widened_linear

_SETUP = 0.1  # seconds, for copies of the weights and for oneDNN's own kernels
_LARGE = 2**23  # bytes of a light node's value, from which it is computed a few examples at a time


class Executor:
    """Computes nodes on the kernels that were timed as fastest here."""

    def __init__(self, options: PrefixOptions, layers: LayerKernels, allowed: Allowed) -> None:
        self._options = options
        self._layers = layers
        self._allowed = allowed
        self.convolutions = Convolutions()
        self._choices: dict[str, Choice] = {}
        self._plain = ""  # why frozen convolutions may not take another kernel
        self.uses = 0  # of another kernel, or of a timing
        self.work = 0.0  # the multiplications so far

    def notes(self) -> list[str]:
        settled = {choice.settled for choice in self._choices.values()}
        notes = self.convolutions.notes(settled)
        if None in settled:
            notes.append("Kernels for frozen convolutions are timed once a run is long enough.")
        if notes or not (settled or self._plain):
            return notes
        why = self._plain or "no other kernel was timed as faster here"
        return [f"Frozen convolutions keep the plain kernel: {why}."]

    def may_fold(self, convolves: bool) -> bool:
        """Whether frozen convolutions may take another kernel. If not, it notes the reason."""
        if not convolves:
            return False
        why = why_plain(self._options.kernels) or self._options.no_copies
        if why:
            self._plain = why
        return not why

    def value(self, target: Node, batch: int, rows: Rows = None) -> Tensor:
        """A node's elements. They stay on the node, and must not be written to."""
        if holds(target, rows):
            return _rows_of(target, batch, rows)
        order = ancestry(target, partial(holds, rows=rows))
        due = [node for node in order if node.op and not holds(node, rows)]
        for node in order:
            node.require_unwritten()
        values = self._run_on_best_kernel(order, due, batch, rows)
        work = sum(node.op.work for node in due if node.op and node.pick is None)
        self.work += work if rows is None else work * len(rows) / batch
        keep_values(order, due, values, rows)
        return _rows_of(target, batch, rows)

    def in_parts(self, node: Node, batch: int, rows: Rows) -> Iterator[tuple[Rows, Tensor]]:
        """A node's elements for a few examples at a time, if `is_bulky`, or else all at once."""
        if not is_bulky(node):
            yield rows, self.value(node, batch, rows)
            return
        every = rows or tuple(range(batch))
        size = max(batch * _LARGE // (4 * node.size * node.meta.dtype.itemsize), 1)
        for start in range(0, len(every), size):
            part = every[start : start + size]
            yield part, self.value(node, batch, part)

    def _run_on_best_kernel(
        self, order: Sequence[Node], due: Sequence[Node], batch: int, rows: Rows
    ) -> dict[Node, object]:
        folds = folds_in(due)
        if not self.may_fold(bool(folds)):
            return self._run(order, due, folds, PLAIN, batch, rows)
        lead = next(iter(folds.values())).nodes[0].parents[0].meta
        choice = self._choice_for(folds, lead, batch)
        timing = choice.settled is None
        size = batch if rows is None else len(rows)
        if not self._allows(choice.next(size)):
            choice.settle(PLAIN)
        with turn(choice, size, lead.device) as kernel:
            values = self._run(order, due, folds, kernel, batch, rows)
        if timing or kernel != PLAIN:
            self.uses += 1
        if timing and choice.settled:
            self.convolutions.keep_only({each.settled for each in self._choices.values()})
        return values

    def _allows(self, kernel: str) -> bool:
        if kernel != PLAIN and not self._allowed(Feature.FOLDED):
            return False
        return kernel != PACKED or self._allowed(Feature.PACKED)

    def _run(
        self,
        order: Sequence[Node],
        due: Sequence[Node],
        folds: dict[Node, Fold],
        kernel: str,
        batch: int,
        rows: Rows,
    ) -> dict[Node, object]:
        """Computes the `due` nodes. Like eager code, it frees early, and writes in place."""
        waiting = Counter(parent for node in due for parent in node.parents)
        wanted = {node for node, uses in waiting.items() if node.users > uses or node.held}
        values = {n: _rows_of(n, batch, rows) for n in set(order).difference(due)}
        fresh: set[Node] = set()  # computed here, in memory that nothing else shares
        folds = {} if kernel == PLAIN else folds
        key_constants({leaf for fold in folds.values() for leaf in fold.leaves})  # all at once
        absorbed = {node for fold in folds.values() for node in fold.nodes[:-1]}
        for node in due:
            op = node.op
            assert op is not None
            if node in absorbed:
                continue
            fold = folds.get(node)
            parents = [p for n in (fold.nodes if fold else [node]) for p in n.parents]
            operands = [values[parent] for parent in parents[: 1 if fold else None]]
            first = node.parents[0]
            spare = first in fresh and waiting[first] == 1 and first not in wanted
            if fold:
                values[node] = self.convolutions.run(fold, kernel, operands[0])
            elif node.pick is not None:
                values[node] = operands[0][node.pick]
            else:
                values[node] = self._apply(op, operands, spare)
            if op.writes or _is_fresh(values[node], operands):
                fresh.add(node)
            else:
                fresh.difference_update(parents)
            del operands
            for parent in parents:
                waiting[parent] -= 1
                if not waiting[parent] and parent not in wanted:
                    values.pop(parent, None)
        return values

    def _apply(self, op: Op, operands: list[Tensor], spare: bool) -> object:
        """Runs an op. `spare` says that nothing else needs its first operand."""
        if op.writes and not spare:
            operands = [operands[0].clone(), *operands[1:]]
        if op.func in (torch.nn.functional.linear, widened_linear):
            operands = [_aligned(operands[0]), *operands[1:]]
        if op.func in self._layers.FUNCTIONS and not op.autocast:
            args, kwargs = swapped(op.arguments, Placeholder, operands.__getitem__)
            return self._layers.run(op.func, args, kwargs)
        return op.run(operands)

    def _choice_for(self, folds: dict[Node, Fold], lead: TensorMeta, batch: int) -> Choice:
        """The choice of a kernel for these convolutions. `lead` is the first one's input."""
        sizes = tuple(map(Kernels.roughly, lead.shape[1:]))
        task = f"{platform_of(lead.device)}: {list(map(str, folds.values()))} on about {sizes}"
        if task not in self._choices:
            names = [PLAIN, CHANNELS_LAST]
            if lead.device.type == "cpu" and has_onednn():
                names.append(PACKED)
            examples = self._options.examples
            if examples is None and self._options.batches:
                examples = self._options.batches * batch
            self._choices[task] = self._options.kernels.choice(
                task, batch, names, examples=examples, setup=_SETUP
            )
        return self._choices[task]


def keep_values(
    order: Sequence[Node], due: Sequence[Node], values: dict[Node, object], rows: Rows
) -> None:
    """Puts computed values on their nodes, and frees all but the last that nothing will want."""
    for node in due:
        if node in values:
            node.value = values[node]
            node.rows = rows
        if not node.computed:
            node.computed = True
            for parent in node.parents:
                parent.users -= 1
    for node in order[:-1]:
        if node.op and not (node.users or node.held):
            node.value = None


def is_bulky(node: Node) -> bool:
    """Whether a node is large, light and not at hand, as the embeddings of a wide batch are."""
    is_due = node.op is not None and not (node.heavy or node.several or holds(node, None))
    return is_due and node.size * node.meta.dtype.itemsize > _LARGE


def holds(node: Node, rows: Rows) -> bool:
    """Whether a node has its value for these examples."""
    return node.value is not None and node.rows in (None, rows)


def _rows_of(node: Node, batch: int, rows: Rows) -> Any:
    """Some examples of a node's value, or of each of its several results."""
    if rows == node.rows or rows is None or node.meta.axis is None:
        return node.value
    held = range(batch) if node.rows is None else node.rows
    places = torch.tensor([held.index(row) for row in rows])

    def pick(value: Tensor, meta: TensorMeta) -> Tensor:
        axis = meta.axis
        assert axis is not None
        by_example = torch.unflatten(value, axis, (len(held), -1))
        return by_example.index_select(axis, places.to(value.device)).flatten(axis, axis + 1)

    if node.op and node.several:
        results = zip(node.value, node.op.results, strict=True)
        return [pick(value, meta) if meta else None for value, meta in results]
    return pick(node.value, node.meta)


def _aligned(x: Tensor) -> Tensor:
    """A matrix whose rows all begin at aligned addresses.

    MKL rounds a row by its address, and a resumed run has an example in another row of its batch.
    """
    spare = -x.shape[-1] % 8
    if not spare or x.ndim != 2 or not x.is_cpu:
        return x
    return torch.nn.functional.pad(x, (0, spare))[:, :-spare]


def _is_fresh(value: object, operands: Sequence[Tensor]) -> bool:
    """Whether a result has memory of its own. No trial can tell, as it depends on the layout."""
    if not (isinstance(value, Tensor) and all(map(torch.is_tensor, operands))):
        return False
    return all(value.untyped_storage() is not each.untyped_storage() for each in operands)
