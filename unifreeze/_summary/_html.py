"""A summary as collapsible HTML, with no script and nothing to fetch."""

from xml.etree.ElementTree import Element

from unifreeze._errors import listing
from unifreeze._html._elements import Content, element
from unifreeze._summary._folding import Line
from unifreeze._summary._wording import HEADS, Page, description, printable

# Text takes the page's colour and badges bring their own background, so any theme will do.
_STYLE = """
.uf-summary { font: 13px/1.5 ui-monospace, Menlo, Consolas, monospace; max-width: 76em;
  overflow-x: auto; text-align: left }
.uf-summary p { margin: .15em 0; overflow-wrap: anywhere }
.uf-summary .uf-title { font-size: 1.2em }
.uf-summary .uf-lead { display: inline-block; width: 11ch }
.uf-summary .uf-tree { margin: .8em 0; min-width: 52em }
.uf-summary .uf-row { display: grid; grid-template-columns: 1fr 21ch 7ch 7ch 17ch 4ch;
  column-gap: 1.5ch; align-items: center; padding: 2px 0; border-bottom: 1px solid #8883;
  list-style: none }
.uf-summary .uf-row:hover { background: #8882 }
.uf-summary summary { cursor: pointer }
.uf-summary summary::-webkit-details-marker { display: none }
.uf-summary .uf-name { padding-left: calc(var(--uf-level, 0) * 2ch + 2ch); text-indent: -2ch;
  overflow-wrap: anywhere }
.uf-summary .uf-name::before { content: ""; display: inline-block; width: 2ch; text-indent: 0 }
.uf-summary summary > .uf-name::before { content: "\\25B8" }
.uf-summary details[open] > summary > .uf-name::before { content: "\\25BE" }
.uf-summary .uf-dim { opacity: .7 }
.uf-summary .uf-number { text-align: right }
.uf-summary .uf-state { justify-self: start; padding: 0 .8ch; border-radius: 4px; color: #fff;
  border: 1px solid transparent; overflow-wrap: anywhere; print-color-adjust: exact }
.uf-summary .uf-trainable { background: #1a7f37 }
.uf-summary .uf-frozen { background: #2b66b3 }
.uf-summary .uf-mixed { background: #9a6200 }
.uf-summary .uf-free { background: #7a4bb5 }
.uf-summary .uf-bar { float: left; width: 9ch; height: .6em; margin-top: .45em; background: #8884 }
.uf-summary .uf-bar > span { display: block; height: 100%; background: #2da44e }
.uf-summary .uf-note { border-left: 3px solid #c47f00; padding-left: 1ch; margin-top: .5em }
"""
_SIGNS = {"trainable": "●", "frozen": "○", "mixed": "◐", "free": "◇"}


def fragment(page: Page) -> Element:
    """The summary as one element, for a notebook or any page that has its own theme."""
    state, *numbers, why = HEADS
    heads = [_span("", ""), _span("", state), *(_span("number", n) for n in numbers)]
    head = element("div", *_spaced(*heads, _span("", why)), class_="uf-row uf-dim")
    parts = [
        element("style", _STYLE),
        element("p", element("b", printable(page.title)), class_="uf-title"),
        *(_led(element("b", name, class_="uf-lead"), text) for name, text in page.headline),
        element("div", head, "\n", _block(page, page.tree, 0), class_="uf-tree"),
        *(_led(_span("dim", mark), reason) for mark, reason in page.legend),
        *(element("p", printable(note), class_="uf-note") for note in page.notes),
    ]
    # The other classes keep notebooks from typesetting a name that holds dollar signs.
    return element("div", *_spaced(*parts), class_="uf-summary tex2jax_ignore mathjax_ignore")


def _block(page: Page, line: Line, level: int) -> Element:
    tag = "summary" if line.children else "div"
    cells = _spaced(*_cells(page, line))
    row = element(tag, *cells, class_="uf-row", style=f"--uf-level: {level}")
    if not line.children:
        return row
    children = (_block(page, child, level + 1) for child in line.children)
    return element("details", *_spaced(row, *children), open="" if line.open else None)


def _cells(page: Page, line: Line) -> list[Element]:
    state, trains, total, share, why = page.cells(line)
    part = line.sample
    tally = line.tally
    name: list[Content] = [printable(line.label or part.type_name)]
    if line.repeats > 1:
        name.append(element("b", f"\N{MULTIPLICATION SIGN}{line.repeats:,}"))
    if line.label:
        kind = f" {part.facts.dtype} {part.facts.role}" if part.facts else ""
        name.append(_span("dim", description(line) + kind))
    paths = listing([each.path for each in line.parts])
    bar = []
    if share:
        percent = max(100 * tally.share, 2) if tally.trainable else 0  # a sliver stays in sight
        bar = [element("span", element("span", style=f"width: {percent:.0f}%"), class_="uf-bar")]
    return [
        element("span", *_spaced(*name), class_="uf-name", title=printable(paths)),
        _span(f"state uf-{part.state}", f"{_SIGNS[part.state]} {state}"),
        _span("number", trains, f"{tally.trainable:,}"),
        _span("number", total, f"{tally.total:,}"),
        element("span", *bar, share, class_="uf-number"),
        _span("dim", why, listing(page.reasons_of(line))),
    ]


def _span(kind: str, text: str, title: str = "") -> Element:
    kinds = f"uf-{kind}" if kind else None
    return element("span", printable(text), class_=kinds, title=printable(title) or None)


def _led(lead: Element, text: str) -> Element:
    return element("p", lead, " ", printable(text))


def _spaced(*parts: Content) -> list[Content]:
    """Puts spaces between parts, for when the text is copied or shown without the style."""
    return [each for part in parts for each in (" ", part)][1:]
