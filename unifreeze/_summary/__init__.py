"""`Block.summary`: one object for terminals, notebooks, logs and programs."""

import sys
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from unifreeze._errors import require_whole
from unifreeze._html._elements import markup
from unifreeze._html._page import page
from unifreeze._summary import _html
from unifreeze._summary._folding import fold
from unifreeze._summary._parts import Part, snapshot
from unifreeze._summary._terminal import layout
from unifreeze._summary._wording import ADAM_MOMENTS, Page
from unifreeze._tree._place import Place
from unifreeze._tree._scan import collector_paused

_VERSION = 1  # of what `to_dict` gives
_WIDTH = 80


class Summary:
    """What trained and what was frozen when it was made, and why.

    Print it, give it to `rich` for colours, end a notebook cell with it, or call `to_dict()`.
    """

    def __init__(self, page: Page, engine: str, depth: int | None) -> None:
        self._engine = engine
        self._depth = depth
        self._page = page

    def to_dict(self) -> dict[str, Any]:
        """The totals, the tree of blocks and a list of all values, unfolded and ready for JSON.

        Paths start at the root of the model. The block, and each of its "children", has "path",
        "type", "state", the counts "trainable", "frozen" and "total", and its trainable "share"
        from 0 to 1. "values" lists each value once, and adds its "shape", "dtype", "role",
        "aliases", "trainable_rows" and "reason".

        "gradient_bytes" and "optimizer_bytes" are one gradient and Adam's two moments for each
        trainable element, in its own type. "moving_statistics" names the norms whose weights are
        frozen while their statistics move. There are also "notes", "engine" and "version".
        """
        page = self._page
        root = page.tree.sample
        return {
            "version": _VERSION,
            "engine": self._engine,
            **_block(root, self._depth),
            "gradient_bytes": root.tally.trainable_bytes,
            "optimizer_bytes": ADAM_MOMENTS * root.tally.trainable_bytes,
            "values": [_value(p) for p in page.values if p.facts and not p.facts.tied_to],
            "moving_statistics": list(page.drifting),
            "notes": list(page.notes),
        }

    def __repr__(self) -> str:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        rows = layout(self._page, _WIDTH, not encoding.lower().startswith("utf"))
        return "\n".join("".join(text for text, _ in row) for row in rows)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = layout(self._page, options.max_width, options.ascii_only)
        yield Text("\n").join(Text.assemble(*row) for row in rows)

    def _repr_html_(self) -> str:
        return markup(self._element())

    def _element(self) -> Element:
        return _html.fragment(self._page)

    def _document(self) -> str:
        return page(self._page.title, self._element(), heading=False)


@collector_paused()
def summarise(
    place: Place, depth: int | None, title: str = "", remarks: Sequence[str] = ()
) -> Summary:
    if depth is not None:
        require_whole("depth", depth, 0)
    scope = place.scope()
    engine = place.backend.name
    tree = fold(snapshot(scope), depth)
    return Summary(Page(title or f"{scope.title} on {engine}", tree, remarks), engine, depth)


def _counts(part: Part) -> dict[str, object]:
    tally = part.tally
    return {
        "path": part.path,
        "state": part.state,
        "trainable": tally.trainable,
        "frozen": tally.total - tally.trainable,
        "total": tally.total,
        "share": tally.share,
    }


def _block(part: Part, depth: int | None) -> dict[str, object]:
    inner = [] if depth == 0 else [child for child in part.children if child.facts is None]
    below = None if depth is None else depth - 1
    children = [_block(child, below) for child in inner]
    return {**_counts(part), "type": part.type_name, "children": children}


def _value(part: Part) -> dict[str, object]:
    facts = part.facts
    assert facts is not None
    return {
        **_counts(part),
        "shape": None if facts.shape is None else list(facts.shape),
        "dtype": facts.dtype,
        "role": facts.role,
        "aliases": list(facts.aliases),
        "trainable_rows": None if facts.rows is None else list(facts.rows),
        "trainable_axis": None if facts.rows is None else facts.axis,
        "reason": facts.reason,
    }
