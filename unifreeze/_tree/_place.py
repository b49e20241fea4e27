"""Where in a live model a Block points."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from unifreeze._engines import backend_named, builder_of
from unifreeze._errors import EngineError, SelectionError
from unifreeze._state import Notes
from unifreeze._tree._rebuilt import inherit_state
from unifreeze._tree._scan import Scope, scan
from unifreeze.backend import Backend, Layer
from unifreeze.nn._containers import Chain, Container


@dataclass(frozen=True, eq=False)
class Place:
    """A path from a root, the layer that was found there, and for a slice its children."""

    backend: Backend
    root: Layer
    path: str
    anchor: Layer
    names: tuple[str, ...] | None = None
    # The layers at the last scan, by path. All places in one model share it.
    seen: dict[str, Layer] = field(default_factory=dict)

    def at(self, path: str, layer: Layer) -> Place:
        return replace(self, path=path, anchor=layer, names=None)

    def layer(self) -> Layer:
        """The layer here, unless it has left the model."""
        layer = _descend(self.root, self.path)
        if layer is None or layer.identity != self.anchor.identity:
            raise SelectionError(
                f'The layer at "{self.path}" was replaced, so this view of it is gone. '
                f'Take a new one from the model: block["{self.path}"].'
            )
        return layer

    def children(self) -> dict[str, Layer]:
        children = self.layer().children()
        names = children if self.names is None else self.names
        if gone := [name for name in names if name not in children]:
            raise SelectionError(f'"{gone[0]}" has left the model. Take this slice again.')
        return {name: children[name] for name in names}

    def scope(self, stored: bool = False) -> Scope:
        """Scans the model. With `stored`, it includes what checkpoints hold beside the values."""
        self.children()  # raises if this part has left the model
        root = scan(self.root)
        before = dict(self.seen)
        self.seen.clear()
        self.seen.update((each.path, each.layer) for each in root.walk())
        if inherit_state(before, root) or stored:
            root = scan(self.root, stored)
        node = root
        for name in self.path.split(".") if self.path else ():
            node = node.children[name]
        return Scope(root, node, self.names)

    def runnable(self) -> Layer:
        """A layer that computes this block. For a slice, a new chain of the same children."""
        layer = self.layer()
        if self.names is None:
            return layer
        if not layer.sequential:
            raise EngineError(
                f"A slice of {layer.type_name} can be frozen and listed, but not run: only the "
                "model knows how it connects its children. Join them with uf.nn.Sequential."
            )
        chain = self.backend.view(builder_of(self.backend).group(Chain(), self.children()))
        assert chain is not None
        chain.keep(Notes(loaded=layer.notes.loaded, spec=Container(Chain(), {})))
        return chain

    def __reduce__(self) -> tuple[object, ...]:
        # Only the root is copied: NNX ignores deepcopy's memo, and would split the anchor off.
        self.layer()
        return _reopen, (self.backend.name, self.root, self.path, self.names)


def _descend(root: Layer, path: str) -> Layer | None:
    layer: Layer | None = root
    for name in path.split(".") if path else ():
        layer = None if layer is None else layer.child(name)
    return layer


def _reopen(engine: str, root: Layer, path: str, names: tuple[str, ...] | None) -> Place:
    return Place(backend_named(engine), root, path, _descend(root, path) or root, names)
