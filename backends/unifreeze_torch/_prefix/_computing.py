"""Doing the work of a recipe, for all the examples of a batch or for some."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unifreeze.backend import Kernels
from unifreeze.backend.bundled import NO_FASTER_KERNEL, TRIAL_EXAMPLES, Reuse, digest_of
from unifreeze_torch._prefix._contents import content_digest
from unifreeze_torch._prefix._folding import KERNELS, Convolutions, Fold, folds_in
from unifreeze_torch._prefix._recipes import Node, Slot, Step, ancestry, swapped
from unifreeze_torch._step._kernels import PLAIN, LayerKernels, platform_of, trial_of, why_plain
from unifreeze_torch._widened import widened_linear

Rows = tuple[int, ...] | None


class Computer:
    """Computes nodes on the kernels that were timed as fastest here."""

    def __init__(self, reuse: Reuse, layers: LayerKernels) -> None:
        self._reuse, self._layers = reuse, layers
        self.convolutions = Convolutions()
        self._chosen: dict[bytes, str] = {}
        self._plain = ""  # why frozen convolutions ran on the plain kernel
        self.folded = 0  # computations on any other

    def notes(self) -> list[str]:
        plain = [f"Frozen convolutions keep the plain kernel: {self._plain}."] * bool(self._plain)
        return self.convolutions.notes() or plain

    def may_fold(self, convolves: bool) -> bool:
        if convolves and (why := why_plain(self._reuse.kernels) or self._reuse.no_copies):
            self._plain = why
            return False
        return convolves

    def value(self, target: Node, batch: int, rows: Rows = None) -> Any:
        """It stays on the node, and must not be written to."""
        if not _holds(target, rows):
            order = ancestry(target, partial(_holds, rows=rows))
            due = [node for node in order if node.step and not _holds(node, rows)]
            folds, kernel = folds_in(due), PLAIN
            if self.may_fold(bool(folds)):
                kernel = self._kernel_for(order, due, folds, batch, rows)
                self._plain = NO_FASTER_KERNEL * (kernel == PLAIN)
                self.folded += kernel != PLAIN
            values = self._run(order, due, folds, kernel, batch, rows)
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

    def _kernel_for(
        self,
        order: Sequence[Node],
        due: Sequence[Node],
        folds: dict[Node, Fold],
        batch: int,
        rows: Rows,
    ) -> str:
        """Times the kernels, unless that was done for examples of about this shape."""
        lead = next(iter(folds.values())).nodes[0].parents[0].form
        sizes = tuple(map(Kernels.roughly, lead.shape[1:]))
        task = f"{platform_of(lead.device)}: {list(map(str, folds.values()))} on about {sizes}"
        if (key := digest_of(task.encode())) not in self._chosen:
            count = min(batch if rows is None else len(rows), TRIAL_EXAMPLES)
            some = tuple((rows or range(batch))[:count])
            run = partial(self._try, order, due, folds, batch, some)
            names = KERNELS[
                : 4 if lead.device.type == "cpu" and torch.backends.mkldnn.enabled else 3
            ]
            trials = {name: partial(self._prepare, lead.device, run, name) for name in names}
            examples = self._reuse.examples
            self._chosen[key] = self._reuse.kernels.choose(task, count, trials, examples=examples)
            self.convolutions.keep_only(self._chosen.values())
        return self._chosen[key]

    def _prepare(self, device: torch.device, run: Callable[[str], None], kernel: str) -> Any:
        self.convolutions.keep_only(set(KERNELS) - {kernel})
        return trial_of(device, run, kernel)()

    def _try(
        self,
        order: Sequence[Node],
        due: Sequence[Node],
        folds: dict[Node, Fold],
        batch: int,
        some: Rows,
        kernel: str,
    ) -> None:
        for leaf in (leaf for fold in folds.values() for leaf in fold.leaves if kernel != PLAIN):
            leaf.digest = content_digest(leaf.value)  # which every step will have to do
        self._run(order, due, folds, kernel, batch, some)
        if self.convolutions.failure and kernel == KERNELS[-1]:
            raise RuntimeError(self.convolutions.failure)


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
