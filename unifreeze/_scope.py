"""The part of a scanned model that one Block covers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from unifreeze._errors import NothingToTrainError
from unifreeze._tree import Entry, Node, Use
from unifreeze.backend import Item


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
