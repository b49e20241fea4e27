"""HTML as a tree of elements. A string in it is always text, so it needs no escaping by hand."""

import base64
import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

Content = Element | str

_ACROSS = 90  # characters that fit side by side on a page
# Control codes, and the halves of pairs that stand for undecodable bytes in a file's name.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def element(tag: str, *content: Content, **attributes: str | float | None) -> Element:
    """An element. `class_` gives the attribute "class", `aria_label` "aria-label", None none."""
    made = Element(tag)
    for name, value in attributes.items():
        if value is not None:
            text = _shown(value) if isinstance(value, str) else f"{value:.5g}"
            made.set(name.rstrip("_").replace("_", "-"), text)
    for part in content:
        if isinstance(part, Element):
            made.append(part)
        elif len(made):
            made[-1].tail = (made[-1].tail or "") + _shown(part)
        else:
            made.text = (made.text or "") + _shown(part)
    return made


def markup(root: Element) -> str:
    return tostring(root, encoding="unicode", method="html")


def section(title: str, *content: Content) -> Element:
    return element("section", element("h2", title), *content)


def paragraph(*content: Content) -> Element:
    return element("p", *content)


def preformatted(text: str) -> Element:
    return element("pre", text)


def breakable(text: str) -> Element:
    """A text whose lines may also break after an underscore, as long names need in a table."""
    first, *rest = re.split("(?<=_)", text)
    return element("span", first, *(part for each in rest for part in (element("wbr"), each)))


def side_by_side(*parts: Element) -> Element:
    """The parts in rows, with as many to a row as the screen has room for."""
    return element("div", *parts, class_="beside")


def image(encoded: bytes, description: str, kind: str = "png") -> Element:
    """An image that the page itself holds, from the bytes of a "png" or "jpeg" file."""
    source = f"data:image/{kind};base64,{base64.b64encode(encoded).decode()}"
    return element("img", src=source, alt=description)


def table(
    heads: Sequence[str], rows: Iterable[Sequence[Content]], *, words: int = 1, marked: int = -1
) -> Element:
    """A table with words in its first `words` columns, then numbers. Row `marked` stands out."""

    def row(tag: str, cells: Sequence[Content], kind: str | None = None) -> Element:
        made = [element(tag, cell) for cell in cells]
        for cell in made[words:]:
            cell.set("class", "number")
        return element("tr", *made, class_=kind)

    body = (row("td", cells, "marked" if at == marked else None) for at, cells in enumerate(rows))
    whole = element("table", element("thead", row("th", heads)), element("tbody", *body))
    return element("div", whole, class_="scrolls")


def matrix(
    corner: str, rows: Sequence[str], columns: Sequence[str], counts: Sequence[Sequence[int]]
) -> Element:
    """A table of counts, each shaded by its share of its row. Long names stand upright on top."""

    def name(text: str) -> Element:
        return element("th", element("div", text), title=text)

    def cell(count: int, total: int, tip: str) -> Element:
        if not count:
            return element("td")
        opacity = 0.1 + 0.55 * count / total  # so that the text stays readable
        shade = f"background: rgb(47 129 247 / {opacity:.2f})"
        return element("td", str(count), style=shade, title=tip)

    body = []
    for row, own in zip(rows, counts, strict=True):
        cells = (cell(n, sum(own), f"{row} → {to}") for to, n in zip(columns, own, strict=True))
        body.append(element("tr", name(row), *cells))
    width = max(map(len, rows)) + sum(len(column) + 1 for column in columns)
    head = element("thead", element("tr", element("th", corner), *map(name, columns)))
    kind = "matrix upright" if width > _ACROSS else "matrix"
    whole = element("table", head, element("tbody", *body), class_=kind)
    return element("div", whole, class_="scrolls")


def _shown(text: str) -> str:
    return _UNSHOWABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
