"""Doing the work of a recipe, for all the examples of a batch or for some."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unifreeze.backend import Choice, Kernels, PrefixOptions
from unifreeze_torch._internals import Feature
from unifreeze_torch._prefix._folding import CHANNELS_LAST, PACKED, Convolutions, Fold, folds_in
from unifreeze_torch._prefix._graph import Form, Node, Slot, Step, ancestry, swapped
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

Rows = tuple[int, ...] | None

_SETUP = 0.1  # seconds, for copies of the weights and for oneDNN's own kernels


class Computer:
    """Computes nodes on the kernels that were timed as fastest here."""

    def __init__(self, options: PrefixOptions, layers: LayerKernels, allowed: Allowed) -> None:
        self._options, self._layers, self._allowed = options, layers, allowed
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
        if convolves and (why := why_plain(self._options.kernels) or self._options.no_copies):
            self._plain = why
            return False
        return convolves

    def value(self, target: Node, batch: int, rows: Rows = None) -> Any:
        """It stays on the node, and must not be written to."""
        if not _holds(target, rows):
            order = ancestry(target, partial(_holds, rows=rows))
            due = [node for node in order if node.step and not _holds(node, rows)]
            for node in order:
                node.require_unwritten()
            values = self._run_on_best_kernel(order, due, batch, rows)
            work = sum(node.step.work for node in due if node.step and node.pick is None)
            self.work += work if rows is None else work * len(rows) / batch
            for node in due:
                if node in values:
                    node.value, node.rows = values[node], rows
                for parent in () if node.computed else node.parents:
                    parent.users -= 1
                node.computed = True
            for node in order:
                if node.step and node is not target and not (node.users or node.held):
                    node.value = None
        return _rows_of(target, batch, rows)

    def _run_on_best_kernel(
        self, order: Sequence[Node], due: Sequence[Node], batch: int, rows: Rows
    ) -> dict[Node, Any]:
        folds = folds_in(due)
        if not self.may_fold(bool(folds)):
            return self._run(order, due, folds, PLAIN, batch, rows)
        lead = next(iter(folds.values())).nodes[0].parents[0].form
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
    ) -> dict[Node, Any]:
        """Like eager code, it lets go of each value after its last use, and writes in place."""
        waiting = Counter(parent for node in due for parent in node.parents)
        wanted = {node for node, uses in waiting.items() if node.users > uses or node.held}
        values = {n: _rows_of(n, batch, rows) for n in set(order).difference(due)}
        fresh: set[Node] = set()  # computed here, in memory that nothing else shares
        folds = {} if kernel == PLAIN else folds
        absorbed = {node for fold in folds.values() for node in fold.nodes[:-1]}
        for node in due:
            step, first = node.step, node.parents[0]
            assert step is not None
            if node in absorbed:
                continue
            fold = folds.get(node)
            parents = [p for n in (fold.nodes if fold else [node]) for p in n.parents]
            operands = [values[parent] for parent in parents[: 1 if fold else None]]
            spare = first in fresh and waiting[first] == 1 and first not in wanted
            if fold:
                values[node] = self.convolutions.run(fold, kernel, operands[0])
            elif node.pick is not None:
                values[node] = operands[0][node.pick]
            else:
                values[node] = self._apply(step, operands, spare)
            if step.writes or _is_fresh(values[node], operands):
                fresh.add(node)
            else:
                fresh.difference_update(parents)
            del operands
            for parent in parents:
                waiting[parent] -= 1
                if not waiting[parent] and parent not in wanted:
                    values.pop(parent, None)
        return values

    def _apply(self, step: Step, operands: list[Any], spare: bool) -> Any:
        if step.writes and not spare:
            operands = [operands[0].clone(), *operands[1:]]
        if step.func in (torch.nn.functional.linear, widened_linear):
            operands = [_aligned(operands[0]), *operands[1:]]
        if step.func in self._layers.FUNCTIONS and not step.autocast:
            args, kwargs = swapped(step.arguments, Slot, operands.__getitem__)
            return self._layers.run(step.func, args, kwargs)
        return step.run(operands)

    def _choice_for(self, folds: dict[Node, Fold], lead: Form, batch: int) -> Choice:
        """`lead` is the form of the first convolution's input."""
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


def _holds(node: Node, rows: Rows) -> bool:
    return node.value is not None and node.rows in (None, rows)


def _rows_of(node: Node, batch: int, rows: Rows) -> Any:
    """Some examples of a node's value."""
    if rows == node.rows or rows is None or (node.form and node.form.axis is None):
        return node.value
    forms = [node.form] if node.form else node.step.results  # type: ignore[union-attr]
    held = range(batch) if node.rows is None else node.rows
    places = torch.tensor([held.index(row) for row in rows])

    def pick(value: Tensor, axis: Any) -> Tensor:
        by_example = value.unflatten(axis, (len(held), -1))
        return by_example.index_select(axis, places.to(value.device)).flatten(axis, axis + 1)

    values = [node.value] if node.form else node.value
    picked = [form and pick(v, form.axis) for v, form in zip(values, forms, strict=True)]
    return picked[0] if node.form else picked


def _aligned(x: Tensor) -> Tensor:
    """MKL rounds a row by its address. A resumed run has an example in another row of its batch."""
    if not (spare := -x.shape[-1] % 8) or x.ndim != 2 or not x.is_cpu:
        return x
    return torch.nn.functional.pad(x, (0, spare))[:, :-spare]


def _is_fresh(value: Any, operands: Sequence[Any]) -> bool:
    """Another layout can turn a copy into a view, so this is seen and not foretold."""
    if not (torch.is_tensor(value) and all(map(torch.is_tensor, operands))):
        return False
    return all(value.untyped_storage() is not each.untyped_storage() for each in operands)
