"""A fresh block for each trial of `uf.search`, from the user's `make_block`."""

from collections.abc import Callable, Collection

from unifreeze._block import Block, require_block
from unifreeze._digests import array_digest
from unifreeze._errors import UnifreezeError, listing
from unifreeze._tree._scan import Use

_ANEW = "Load, build or deep-copy the model inside make_block"
_LAZY = (
    "Values without a shape yet, here {}, are drawn anew in each trial, which adds noise to the "
    "scores. Run the model once inside make_block."
)


def made_by(make_block: object) -> Block:
    """Calls the user's function, and checks what it gives."""
    if not callable(make_block) or hasattr(make_block, "parameters"):
        raise UnifreezeError(
            f"make_block takes a function that makes the model, not a {type(make_block).__name__}, "
            "since each trial needs its own. Pass one such as lambda: uf.load(...)."
        )
    return require_block(make_block(), "From make_block, search")


class FreshBlocks:
    """Makes the trials' blocks, and sees that each starts as the first one did.

    `trained` has the paths of the values that some trial changes.
    """

    def __init__(
        self, make_block: Callable[[], Block], first: Block, trained: Collection[str]
    ) -> None:
        self._make_block = make_block
        uses = _uses(first)
        self._shapes = {path: use.value.shape for path, use in uses.items()}
        held = {p: use for p, use in uses.items() if use.value.shape is not None}
        new = (path for path, use in held.items() if not use.entry.record.loaded)
        self._starts = {path: held[path].value.read() for path in new}
        loaded = (path for path in held if path in trained and path not in self._starts)
        self._digests = {path: array_digest(held[path].value.read()) for path in loaded}
        lazy = [path for path in uses if path not in held]
        self.notes = [_LAZY.format(listing(lazy, 2))] if lazy else []
        # Only while these live is their identity their own. The rest of the model can go.
        self._first = {path: use.value for path, use in uses.items() if path in trained}

    def next(self) -> Block:
        block = made_by(self._make_block)
        uses = _uses(block)
        taken = {value.identity for value in self._first.values()}
        if shared := [path for path, use in uses.items() if use.value.identity in taken]:
            raise UnifreezeError(
                f'make_block gave the same "{shared[0]}" twice, so one trial would go on from '
                f"where another ended. {_ANEW}."
            )
        self._first = {}
        shapes = {path: use.value.shape for path, use in uses.items()}
        other = sorted(path for path, _ in shapes.items() ^ self._shapes.items())
        if not other:
            digests = self._digests.items()
            other = [path for path, was in digests if array_digest(uses[path].value.read()) != was]
        if other:
            raise UnifreezeError(
                f'make_block gave another "{other[0]}" than the first time, so the trials cannot '
                f"be compared. {_ANEW}, from the same weights, and share no memory with them."
            )
        # An engine's own layers draw other values at each call, which would pass for a difference.
        for path, start in self._starts.items():
            if array_digest(uses[path].value.read()) != array_digest(start):
                uses[path].value.write(start)
        return block


def _uses(block: Block) -> dict[str, Use]:
    return {use.path: use for use in block._place.scope().entries.values()}
