"""A summary as lines of text, with colours for the terminals that take them."""

import textwrap
from collections.abc import Iterator

from rich.cells import cell_len

from unifreeze._summary._folding import Line
from unifreeze._summary._wording import HEADS, Page, description, printable

Row = list[tuple[str, str]]  # pieces of text, each with its style

# Middle tones, which can be read on light and on dark backgrounds.
_COLOURS = {"trainable": "#1f9d45", "frozen": "#3d8ae0", "mixed": "#c47f00", "free": "#a56de2"}
_ASCII = str.maketrans("├└│─×…", "|`|-x~")  # noqa: RUF001
_GAP = "  "


def layout(page: Page, width: int, ascii_only: bool) -> Iterator[Row]:
    for row in _rows(page, width):
        yield [(text.translate(_ASCII) if ascii_only else text, style) for text, style in row]


def _rows(page: Page, width: int) -> Iterator[Row]:
    yield [(printable(page.title), "bold")]
    for name, text in page.headline:
        yield from _paragraph(f"{name:11}", "bold", text, width)
    yield []
    yield from _table(page, width)
    if page.legend or page.notes:
        yield []
    for mark, reason in page.legend:
        yield from _paragraph(f"{mark}  ", "dim", reason, width)
    for note in page.notes:
        yield from _paragraph("!  ", f"bold {_COLOURS['mixed']}", note, width)


def _table(page: Page, width: int) -> Iterator[Row]:
    entries = []
    for guide, line in _guided(page.tree, "", ""):
        *figures, why = map(printable, page.cells(line))
        # An open block's reasons stand beside its children.
        entries.append((guide, line, (*figures, "" if line.open and line.children else why)))
    columns = zip(HEADS, *(cells for _, _, cells in entries), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    longest = max(_length(_name(guide, line, None)) for guide, line, _ in entries)
    room = max(min(longest, width - sum(widths) - len(_GAP) * len(widths)), 0)
    yield [(" " * room + "".join(_aligned(HEADS, widths)).rstrip(), "dim")]
    for guide, line, cells in entries:
        name = _name(guide, line, room)
        colour = _COLOURS[line.sample.state]
        if _length(name) > room:  # a path is never cut short, so its figures go below it
            yield name
            name = [(guide.replace("├", "│").replace("└", " "), "dim")]
        quiet = "" if line.tally.trainable else "dim"
        state, trains, total, share, why = _aligned(cells, widths)
        row = [*name, (" " * (room - _length(name)), ""), (state, f"bold {colour}")]
        row += [(trains, quiet), (total, ""), (share, quiet), (why, "dim")]
        while not row[-1][0].strip():
            row.pop()
        text, style = row.pop()
        yield [*row, (text.rstrip(), style)]


def _guided(line: Line, guide: str, below: str) -> Iterator[tuple[str, Line]]:
    """Each line that is shown, with the strokes of the tree that stand before it."""
    yield guide, line
    for child in line.children if line.open else ():
        last = child is line.children[-1]
        own, further = ("└ ", "  ") if last else ("├ ", "│ ")
        yield from _guided(child, below + own, below + further)


def _name(guide: str, line: Line, room: int | None) -> Row:
    label = line.label or line.sample.type_name
    row = [(guide, "dim"), (printable(label), _COLOURS[line.sample.state])]
    if line.repeats > 1:
        row.append((f" ×{line.repeats:,}", "bold"))  # noqa: RUF001
    if not line.open and not line.plain_layer:
        row.append((" …", "dim"))
    kind = printable(description(line)) if line.label else ""
    if kind and (room is None or _length(row) + len(_GAP) + cell_len(kind) <= room):
        row.append((_GAP + kind, "dim"))
    return row


def _aligned(cells: tuple[str, ...], widths: list[int]) -> list[str]:
    padded = []
    for at, (cell, width) in enumerate(zip(cells, widths, strict=True)):
        space = " " * (width - cell_len(cell))
        padded.append(_GAP + (space + cell if 0 < at < len(cells) - 1 else cell + space))
    return padded


def _paragraph(lead: str, style: str, text: str, width: int) -> Iterator[Row]:
    room = max(width - len(lead), 20)
    lines = textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False)
    for at, line in enumerate(lines):
        yield [(" " * len(lead) if at else lead, style), (line, "")]


def _length(row: Row) -> int:
    return sum(cell_len(text) for text, _ in row)
