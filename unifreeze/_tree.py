"""One walk over a model: its layers, its values and their ties."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from unifreeze._collector import collector_paused
from unifreeze._roles import role_of
from unifreeze._state import Record, Resolved, choose, resolve
from unifreeze.backend import Layer, Value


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


@dataclass(eq=False)
class Use:
    """A value at one path."""

    path: str
    name: str
    node: Node
    value: Value
    entry: Entry

    @property
    def kind(self) -> str | None:
        operation = self.value.operation
        return operation.kind if operation else self.node.kind

    @property
    def role(self) -> str:
        operation = self.value.operation
        return role_of(self.value.nature, self.kind, operation.slot if operation else self.name)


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
        return choose(stored[0], bool(flag), "other code, which set the engine's own flag")

    @property
    def state(self) -> Resolved:
        return self.resolve(self.record)

    def resolve(self, record: Record) -> Resolved:
        return resolve(record, self.value.shape if record.rows_on or record.rows_off else None)


@collector_paused()
def scan(root: Layer) -> Node:
    """The tree of a model as it is now."""
    entries: dict[Hashable, Entry] = {}
    ancestors: set[Hashable] = set()

    def visit(layer: Layer, path: str, name: str) -> Node:
        node = Node(path, name, layer, layer.notes.kind or layer.kind)
        for key, value in layer.values().items():
            entry = entries.setdefault(value.identity, Entry())
            entry.uses.append(Use(join(path, key), key, node, value, entry))
            node.uses.append(entry.uses[-1])
        ancestors.add(layer.identity)
        for key, child in layer.children().items():
            if child.identity not in ancestors:  # a layer may point back at its parent
                node.children[key] = visit(child, join(path, key), key)
        ancestors.remove(layer.identity)
        return node

    return visit(root, "", "")
