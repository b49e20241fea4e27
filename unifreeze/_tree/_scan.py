"""One walk over a model: its layers, values and ties, and the part of it that a Block covers."""

from __future__ import annotations

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from unifreeze._errors import NothingToTrainError
from unifreeze._state import Record, Resolved, flagged, resolve, role_of
from unifreeze.backend import Item, Layer, Value

REST = "_other_state"  # the name of a layer's `rest` in a checkpoint


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which keeps a walk linear in time.

    The objects that it makes for thousands of tensors would set off full collections, which free
    none of them and visit every object of every imported engine.
    """
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


@contextmanager
def cheap_collections() -> Iterator[None]:
    """Hides what exists now from garbage collections, which would visit all of each engine."""
    ours = not gc.get_freeze_count()
    if ours:
        gc.collect()
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


@dataclass(eq=False)
class Node:
    """A layer at one path."""

    path: str
    name: str
    layer: Layer
    kind: str | None
    uses: list[Use] = field(default_factory=list)
    children: dict[str, Node] = field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        """This node and all below it, in definition order."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children.values()))

    def all_uses(self) -> list[Use]:
        return [use for node in self.walk() for use in node.uses]


@dataclass(frozen=True)
class StackRows:
    """Some of the layers in a stack, as rows of its values."""

    axis: int
    picked: frozenset[int]


@dataclass(eq=False)
class Use:
    """A value at one path. A selector gives a copy with `rows` for some layers of a stack."""

    path: str
    name: str
    node: Node
    value: Value
    entry: Entry
    rows: StackRows | None = None

    @property
    def kind(self) -> str | None:
        operation = self.value.operation
        return operation.kind if operation else self.node.kind

    @property
    def key(self) -> Hashable:
        """Finds it in a later scan. A load can change a value's identity, and a path its layer."""
        return self.node.layer.identity, self.name

    @property
    def operation_name(self) -> str | None:
        """In a model that is a flat graph, the operator that it belongs to."""
        operation = self.value.operation
        return operation.name if operation else None

    @property
    def role(self) -> str:
        value = self.value
        name = value.operation.slot if value.operation else self.name
        return value.role or role_of(value.nature, self.kind, name)


@dataclass(eq=False)
class Entry:
    """A value with all of its uses. Its state is read from the model on every access."""

    uses: list[Use] = field(default_factory=list)

    @property
    def value(self) -> Value:
        return self.uses[0].value

    @property
    def learnable(self) -> bool:
        return self.value.nature == "learnable"

    @property
    def known(self) -> bool:
        """Whether it has a record, which a value that other code has just made has not."""
        return any(use.name in use.node.layer.notes.records for use in self.uses)

    @property
    def record(self) -> Record:
        """The stored record, corrected for a flag that other code has changed since."""
        flag = self.value.flag
        stored = [r for u in self.uses if (r := u.node.layer.notes.records.get(u.name))]
        if not stored:
            return Record(initial=flag is not False)
        # Records of one value differ only if it was tied late, or changed through a partial view.
        stored.sort(key=lambda record: not record.cause)
        for record in stored:
            if flag is None or self.resolve(record).free == flag:
                return record
        return flagged(stored[0], bool(flag))

    @property
    def state(self) -> Resolved:
        return self.resolve(self.record)

    def resolve(self, record: Record) -> Resolved:
        return resolve(record, self.value.shape if record.rows_on or record.rows_off else None)


@collector_paused()
def scan(root: Layer, stored: bool = False) -> Node:
    """The tree of a model as it is now. With `stored`, all that a checkpoint must hold."""
    entries: dict[Hashable, Entry] = {}
    ancestors: set[Hashable] = set()

    def visit(layer: Layer, path: str, name: str) -> Node:
        node = Node(path, name, layer, layer.notes.kind or layer.kind)
        values = layer.values()
        if stored and (rest := layer.rest()) is not None:
            values = {**values, REST: rest}
        for key, value in values.items():
            entry = entries.setdefault(value.identity, Entry())
            use = Use(join(path, key), key, node, value, entry)
            entry.uses.append(use)
            node.uses.append(use)
        ancestors.add(layer.identity)
        for key, child in layer.children().items():
            if child.identity not in ancestors:  # a layer may point back at its parent
                node.children[key] = visit(child, join(path, key), key)
        ancestors.remove(layer.identity)
        return node

    return visit(root, "", "")


class Scope:
    """A node with all below it, or only the run of its children that `names` lists."""

    def __init__(self, root: Node, node: Node, names: Sequence[str] | None = None) -> None:
        self.root = root
        self.node = node
        self.whole = names is None
        tops = [node] if names is None else [node.children[name] for name in names]
        self.nodes = [below for top in tops for below in top.walk()]
        self.uses = [use for below in self.nodes for use in below.uses]

    @property
    def title(self) -> str:
        """What an error calls this part of the model."""
        kind = self.node.layer.type_name
        title = f'"{self.node.path}" ({kind})' if self.node.path else kind
        return title if self.whole else f"this slice of {title}"

    def relative(self, path: str) -> str:
        return path[len(self.node.path) + 1 :] if self.node.path else path

    @cached_property
    def entries(self) -> dict[Entry, Use]:
        """Each value once, with its first use here."""
        first: dict[Entry, Use] = {}
        for use in self.uses:
            first.setdefault(use.entry, use)
        return first

    @cached_property
    def paths(self) -> dict[str, Node | Use]:
        """Every block and value by its relative path."""
        parts: list[Node | Use] = [*self.nodes, *self.uses]
        return {self.relative(part.path): part for part in parts if part is not self.node}

    @property
    def was_loaded(self) -> bool:
        return (
            bool(self.entries)
            and all(node.layer.notes.loaded for node in self.nodes)
            and all(entry.record.loaded for entry in self.entries)
        )

    def items(self) -> list[Item]:
        """The resolved state for a backend, in the order of `entries`."""
        inside = set(self.uses)
        items = []
        for entry, use in self.entries.items():
            record = entry.record
            others = (u for u in entry.uses if u is not use and u in inside)
            items.append(
                Item(
                    path=self.relative(use.path),
                    value=use.value,
                    layer=use.node.layer,
                    state=entry.resolve(record),
                    role=use.role,
                    aliases=tuple(self.relative(other.path) for other in others),
                    paused=record.paused,
                )
            )
        return items

    def require_trainable(self) -> None:
        learnable = [use for entry, use in self.entries.items() if entry.learnable]
        if not learnable:
            raise NothingToTrainError(
                f"{self.title} has no learnable values. Add a layer with weights, such as "
                "uf.nn.Linear."
            )
        if not any(use.entry.state.free for use in learnable):
            last = learnable[-1]
            path = self.relative(last.node.path) or last.name
            raise NothingToTrainError(
                f"Nothing in {self.title} would train: every learnable value is frozen.\n"
                f'Train a part with block.unfreeze("{path}"), or all of it with block.unfreeze().'
            )
