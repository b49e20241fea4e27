"""Pages and charts, as an HTML parser reads them."""

import math
import re
from html.parser import HTMLParser

import pytest

from unifreeze._html._charts import Point, line_chart, scatter_chart
from unifreeze._html._elements import image, markup, matrix, preformatted, section, table
from unifreeze._html._page import save_page


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((*self.tags[-1], data) if self.tags else ("", {}, data))

    def marks(self):
        moves = (found.get("transform", "") for tag, found in self.tags if tag == "path")
        return [tuple(map(float, re.findall(r"[\d.]+", move)[:2])) for move in moves if move]

    def ticks(self, anchor, axis):
        texts = ((found, text) for tag, found, text in self.texts if tag == "text")
        numbers = ((f, t) for f, t in texts if f["text-anchor"] == anchor and t[-1].isdigit())
        return {float(text.replace(",", "")): float(found[axis]) for found, text in numbers}


def test_text_stays_text_wherever_it_stands(tmp_path):
    def written(text):
        chart = scatter_chart(text, {text: [Point(1, 2.5, text[:1])]}, x=text, y=text)
        cells = [[text, text, image(b"png", text)]]
        counts = matrix(text, [text], [text], [[1]])
        parts = section(text, table([text] * 3, cells), counts, preformatted(text), chart)
        save_page(tmp_path / "page.html", text, parts)
        return Parsed((tmp_path / "page.html").read_text(encoding="utf-8"))

    text = "</title></svg><b class='x'>\"fish\" &amp; chips é"
    odd, plain = written(text), written("plain")
    assert [(t, list(found)) for t, found in odd.tags] == [(t, list(a)) for t, a in plain.tags]
    count = [shown for *_, shown in plain.texts].count("plain")
    assert [shown for *_, shown in odd.texts].count(text) == count > 10
    assert ("img", {"src": "data:image/png;base64,cG5n", "alt": text}) in odd.tags
    assert ("pre", {}, "a\\udcff\\x00\nb") in written("a\udcff\0\nb").texts


def test_points_lie_where_the_ticks_say_and_a_gap_breaks_the_line():
    points = [(1, 0.2), (2, 0.6), (3, math.nan), (4, 1.0)]
    chart = Parsed(markup(line_chart("Loss", {"train": points}, x="epoch", y="loss")))
    across, up = chart.ticks("middle", "x"), chart.ticks("end", "y")
    assert list(across) == [1, 2, 3, 4]
    expected = [(across[x], up[y] - 4) for x, y in points if x != 3]  # text stands on its baseline
    assert chart.marks() == [pytest.approx(place, abs=0.1) for place in expected]
    assert [tag for tag, _ in chart.tags].count("polyline") == 2


@pytest.mark.parametrize(
    "values", [[], [0.0], [3], [-0.5, -0.5], [1.0, 1 + 1e-9], [1e-30, 1e38], [-4, 1e9], [math.inf]]
)
def test_any_values_fit_the_plot(values):
    chart = Parsed(markup(scatter_chart("", {"a": [(v, v) for v in values]}, x="x", y="y")))
    assert len(chart.marks()) == sum(map(math.isfinite, values))
    assert all(62 <= left <= 385 and 12 <= top <= 226 for left, top in chart.marks())
    assert 2 <= len(chart.ticks("end", "y")) <= 8
