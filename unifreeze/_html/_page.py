"""A whole page, which follows the reader's theme and fits a narrow screen."""

import os

from unifreeze._atomic import replacing
from unifreeze._errors import UnifreezeError
from unifreeze._html._elements import Content, element, markup

_ALLOWED = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# The colours of series are dark enough for white, and light enough for black.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66em; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 1.6em }
h2 { font-size: 1.2em; margin: 1.8em 0 .6em }
h1, h2, p, li { overflow-wrap: anywhere }
pre, .scrolls { overflow-x: auto }
pre { font: 13px/1.4 ui-monospace, Menlo, Consolas, monospace; padding: .8em; background: #8881 }
img { max-width: 100%; vertical-align: middle }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; print-color-adjust: exact }
th, td { padding: .3em .7em; border-bottom: 1px solid #8884; text-align: left; max-width: 36em;
  overflow-wrap: break-word }
.number { text-align: right }
td.number { white-space: nowrap }
.matrix { font-size: 12px }
.matrix th, .matrix td { padding: .2em .25em; border: 1px solid #8883; font-weight: 400 }
.matrix td { min-width: 1.4em; text-align: center }
.matrix thead th { vertical-align: bottom }
.matrix div { max-inline-size: 24em; overflow: hidden; text-overflow: ellipsis; white-space: pre }
.matrix tr > :first-child { position: sticky; left: 0; background: Canvas }
.matrix tr > :first-child div { max-width: min(24em, 40vw) }
.matrix tbody tr:hover { background: #8882 }
.upright thead div { writing-mode: vertical-rl; rotate: 180deg; margin: auto; line-height: 1.2 }
.marked { font-weight: 600; background: #2da44e28 }
.beside { display: flex; flex-wrap: wrap; gap: 1em 2.5em }
figure { margin: 0; flex: 1 1 20em; max-width: 32em; min-width: 0 }
figcaption { font-weight: 600 }
.chart { width: 100%; font-size: 12px; fill: currentColor; overflow: visible }
.chart .grid { stroke: #8884 }
.chart .axes { stroke: #888; fill: none }
.chart .dot { fill-opacity: .45 }
.chart .curve { stroke: currentColor; stroke-width: 2; fill: none }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.2em; list-style: none; margin: 0; padding: 0 }
.legend svg { width: .9em; margin-right: .4em; fill: currentColor }
.series-0 { color: #2f81f7 } .series-1 { color: #d9730d } .series-2 { color: #2a9d5c }
.series-3 { color: #b05ce0 } .series-4 { color: #e0486b } .series-5 { color: #1a9aa8 }
"""


def page(title: str, *content: Content, heading: bool = True) -> str:
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", name="color-scheme", content="light dark"),
        element("meta", http_equiv="Content-Security-Policy", content=_ALLOWED),
        element("title", title),
        element("style", _STYLE),
    )
    if heading:
        content = (element("h1", title), *content)
    body = element("body", *content)
    return f"<!doctype html>\n{markup(element('html', head, body, lang='en'))}\n"


def save_page(path: str | os.PathLike[str], title: str, *content: Content) -> None:
    with replacing(path, UnifreezeError) as draft:
        draft.write_text(page(title, *content), encoding="utf-8")
