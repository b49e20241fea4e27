"""A summary as collapsible HTML, with no script and nothing to fetch."""

import html
from collections.abc import Iterable

from unifreeze._errors import listing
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
_SIGNS = {"trainable": "&#9679;", "frozen": "&#9675;", "mixed": "&#9680;", "free": "&#9671;"}


def fragment(page: Page) -> str:
    """For a notebook, or any page that has its own theme."""
    state, *numbers, why = HEADS
    heads = [_span("", ""), _span("", state), *(_span("number", n) for n in numbers)]
    pieces = [
        # The other classes keep notebooks from typesetting a name that holds dollar signs.
        f'<div class="uf-summary tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>',
        f'<p class="uf-title"><b>{_text(page.title)}</b></p>',
        *(f'<p><b class="uf-lead">{name}</b> {_text(text)}</p>' for name, text in page.headline),
        f'<div class="uf-tree"><div class="uf-row uf-dim">{" ".join(heads)} {_span("", why)}</div>',
        *_block(page, page.tree, 0),
        "</div>",
        *(f"<p>{_span('dim', mark)} {_text(reason)}</p>" for mark, reason in page.legend),
        *(f'<p class="uf-note">{_text(note)}</p>' for note in page.notes),
        "</div>",
    ]
    return "\n".join(pieces)


def document(page: Page) -> str:
    """A whole file, which follows the reader's light or dark theme."""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="color-scheme" content="light dark">\n'
        f'<title>{_text(page.title)}</title>\n<body style="margin: 1.5em">\n'
        f"{fragment(page)}\n</body>\n</html>\n"
    )


def _block(page: Page, line: Line, level: int) -> Iterable[str]:
    row = f'class="uf-row" style="--uf-level: {level}">{_cells(page, line)}'
    if not line.children:
        yield f"<div {row}</div>"
        return
    yield f"<details{' open' * line.open}><summary {row}</summary>"
    for child in line.children:
        yield from _block(page, child, level + 1)
    yield "</details>"


def _cells(page: Page, line: Line) -> str:
    state, trains, total, share, why = page.cells(line)
    part, tally = line.sample, line.tally
    name = _text(line.label or part.type_name)
    if line.repeats > 1:
        name += f" <b>&times;{line.repeats:,}</b>"
    if line.label:
        kind = f" {part.facts.dtype} {part.facts.role}" if part.facts else ""
        name += " " + _span("dim", description(line) + kind)
    paths = listing([each.path for each in line.parts])
    bar = ""
    if share:
        percent = max(100 * tally.share, 2 * bool(tally.trainable))  # a sliver stays in sight
        bar = f'<span class="uf-bar"><span style="width: {percent:.0f}%"></span></span>'
    cells = [
        f'<span class="uf-name" title="{_text(paths)}">{name}</span>',
        f'<span class="uf-state uf-{part.state}">{_SIGNS[part.state]} {_text(state)}</span>',
        _span("number", trains, f"{tally.trainable:,}"),
        _span("number", total, f"{tally.total:,}"),
        f'<span class="uf-number">{bar}{_text(share)}</span>',
        _span("dim", why, listing(page.reasons_of(line))),
    ]
    return " ".join(cells)


def _span(kind: str, text: str, title: str = "") -> str:
    attributes = f' class="uf-{kind}"' * bool(kind) + f' title="{_text(title)}"' * bool(title)
    return f"<span{attributes}>{_text(text)}</span>"


def _text(text: str) -> str:
    return html.escape(printable(text))
