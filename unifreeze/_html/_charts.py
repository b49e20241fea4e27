"""Line and scatter charts, as SVG within a page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element

from unifreeze._html._elements import element

_WIDTH, _HEIGHT = 400, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 385, 12, 226  # the edges of the plot
_COLOURS = 6  # in the page's style
# Shapes tell the series apart for a reader whom colours do not.
_SHAPES = (
    "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "M-3.6-3.6h7.2v7.2h-7.2z",
    "M0-5 4.8 3.6H-4.8z",
    "M0-5 5 0 0 5-5 0z",
    "M0 5 4.8-3.6H-4.8z",
)
_WIDE_RANGE = 50  # from this ratio on, an axis is logarithmic


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""  # beside it


Series = Mapping[str, Sequence[Point | tuple[float, float]]]


def line_chart(title: str, series: Series, *, x: str, y: str) -> Element:
    """A line for each series, on axes named `x` and `y`. A point that is not finite is a gap."""
    return _chart(title, series, x, y, joined=True)


def scatter_chart(title: str, series: Series, *, x: str, y: str) -> Element:
    """The finite points of each series. The x axis, which is a cost, begins at 0."""
    return _chart(title, series, x, y, joined=False)


def agreement_chart(
    title: str, points: Sequence[tuple[float, float]], *, x: str, y: str
) -> Element:
    """Points on two axes of one range, with the line on which both numbers are equal."""
    numbers = [number for point in points for number in point]
    across = _Axis.over(numbers, _LEFT, _RIGHT, linear=True)
    up = replace(across, start=_BOTTOM, end=_TOP)
    line = element("line", x1=_LEFT, y1=_BOTTOM, x2=_RIGHT, y2=_TOP, class_="axes")
    dots = (element("circle", cx=across.place(a), cy=up.place(b), r=2.2) for a, b in points)
    parts = *_frame(across, up, x, y), line, element("g", *dots, class_="series-0 dot")
    return element("figure", element("figcaption", title), _plot(title, parts))


@dataclass(frozen=True)
class _Axis:
    ticks: Sequence[float]
    start: float
    end: float
    logarithmic: bool = False

    @staticmethod
    def over(values: Sequence[float], start: float, end: float, linear: bool = False) -> "_Axis":
        """Round numbers that enclose the values, and whole ones if those are all integers."""
        low, high = min(values, default=0), max(values, default=1)
        whole = all(isinstance(value, int) for value in values)
        if low > 0 and high > _WIDE_RANGE * low and not (whole or linear):
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            stride = math.ceil((last - first) / 6)
            return _Axis([10.0**n for n in range(first, last + stride, stride)], start, end, True)
        if math.isclose(low, high, rel_tol=1e-4):
            margin = 1 if whole else abs(low) / 10 or 1
            high += margin
            if low:  # an axis that starts at 0 goes on doing so
                low -= margin
        least = max((high - low) / 5, 1 if whole else 0)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(n * unit for n in (1, 2, 5, 10) if n * unit >= least)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return _Axis([n * step for n in range(first, last + 1)], start, end)

    def place(self, value: float) -> float:
        scale = math.log10 if self.logarithmic else float
        low, high, at = map(scale, (self.ticks[0], self.ticks[-1], value))
        return self.start + (self.end - self.start) * (at - low) / (high - low)

    def named(self, name: str) -> str:
        return f"{name} (log scale)" if self.logarithmic else name


def _chart(title: str, given: Series, x: str, y: str, joined: bool) -> Element:
    series = {name: [Point(*point) for point in points] for name, points in given.items()}
    shown = [point for points in series.values() for point in points if _is_finite(point)]
    xs = [point.x for point in shown]
    across = _Axis.over(xs if joined else [*xs, 0], _LEFT, _RIGHT)
    up = _Axis.over([point.y for point in shown], _BOTTOM, _TOP)
    parts = list(_frame(across, up, x, y))
    legend = []
    taken = [(across.place(p.x) - 5, across.place(p.x) + 5, up.place(p.y)) for p in shown]
    for number, (name, points) in enumerate(series.items()):
        shape = _SHAPES[number % len(_SHAPES)]
        colour = f"series-{number % _COLOURS}"
        drawn = []
        for run in (list(run) for finite, run in groupby(points, _is_finite) if finite):
            places = [(across.place(point.x), up.place(point.y)) for point in run]
            size = 1.0
            if joined:
                corners = " ".join(f"{left:.1f},{top:.1f}" for left, top in places)
                drawn.append(element("polyline", points=corners, class_="curve"))
                size = 0.8 if len(run) <= 30 else 0.3
            for point, (left, top) in zip(run, places, strict=True):
                words = ", ".join(filter(None, (name, point.label)))
                tip = element("title", f"{words}: {x} {point.x:.4g}, {y} {point.y:.4g}")
                moved = f"translate({left:.1f} {top:.1f}) scale({size:g})"
                drawn.append(element("path", tip, d=shape, transform=moved))
                drawn += _label(point.label, left, top, taken)
        parts.append(element("g", *drawn, class_=colour))
        sign = element("svg", element("path", d=shape), viewBox="-5 -5 10 10", class_=colour)
        legend.append(element("li", sign, name))
    caption = element("figcaption", title)
    return element("figure", caption, _plot(title, parts), element("ul", *legend, class_="legend"))


def _plot(title: str, parts: Sequence[Element]) -> Element:
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return element("svg", *parts, viewBox=box, class_="chart", role="img", aria_label=title)


def _frame(across: _Axis, up: _Axis, x: str, y: str) -> Iterator[Element]:
    for tick in up.ticks:
        top = up.place(tick)
        yield element("line", x1=_LEFT, x2=_RIGHT, y1=top, y2=top, class_="grid")
        yield element("text", f"{tick:,.6g}", x=_LEFT - 6, y=top + 4, text_anchor="end")
    for tick in across.ticks:
        left = across.place(tick)
        yield element("line", x1=left, x2=left, y1=_BOTTOM, y2=_BOTTOM + 4, class_="axes")
        yield element("text", f"{tick:,.6g}", x=left, y=_BOTTOM + 17, text_anchor="middle")
    yield element("path", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}", class_="axes")
    middle = (_LEFT + _RIGHT) / 2
    yield element("text", across.named(x), x=middle, y=_HEIGHT - 8, text_anchor="middle")
    turned = f"translate(10 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    yield element("text", up.named(y), transform=turned, text_anchor="middle")


def _label(
    text: str, left: float, top: float, taken: list[tuple[float, float, float]]
) -> list[Element]:
    """A label to the right of its point, or else to the left, or none if there is no room.

    `taken` has the start, end and height of all that is drawn already, and gains the label's.
    """
    width = 6 * len(text)
    for start, anchor in ((left + 8, "start"), (left - 8 - width, "end")) if text else ():
        end = start + width
        free = all(abs(top - y) > 11 or end < a or start > b for a, b, y in taken)
        if free and start >= _LEFT and end <= _WIDTH:
            taken.append((start, end, top))
            at = start if anchor == "start" else end
            return [element("text", text, x=at, y=top + 4, text_anchor=anchor)]
    return []


def _is_finite(point: Point) -> bool:
    return abs(point.x) < 1e200 and abs(point.y) < 1e200  # beyond that, the ticks would overflow
