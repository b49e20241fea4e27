"""Pictures of time ratios: all those of a result, and the gains that the README shows."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from unifreeze.bench._result import Result
from unifreeze.bench._statistics import Ratio

_COLOURS = {"pass": "#009e73", "inconclusive": "#e69f00", "regression": "#d55e00"}


def save_plot(result: Result, path: Path) -> None:
    """One panel for each engine, since only ratios within an engine mean anything."""
    named = ((row.name.partition("/"), row) for row in result.rows)
    timed = [(engine, name, row, row.ratio) for (engine, _, name), row in named if row.ratio]
    if not timed:
        path.unlink(missing_ok=True)  # it would show an earlier run
        return
    engines = list(dict.fromkeys(entry[0] for entry in timed))
    names = list(dict.fromkeys(entry[1] for entry in timed))
    figure = Figure(figsize=(3 + 3.5 * len(engines), 1.5 + 0.22 * len(names)), layout="constrained")
    grid = figure.subplots(1, len(engines), sharey=True, squeeze=False)
    panels = dict(zip(engines, grid[0], strict=True))
    for engine, name, row, ratio in timed:
        panel, at = panels[engine], names.index(name)
        spread = [[ratio.median - ratio.low], [ratio.high - ratio.median]]
        colour = _COLOURS[row.verdict] if row.limit else "grey"
        panel.errorbar(ratio.median, at, xerr=spread, fmt="o", markersize=4, color=colour)
        if row.limit:
            panel.plot(row.limit, at, "k|", markersize=10)
    for engine, panel in panels.items():
        panel.set(title=engine, xscale="log", ylim=(len(names) - 0.5, -0.5))
        panel.set_yticks(range(len(names)), names)
        low, high = panel.get_xlim()
        panel.set_xlim(min(low, 0.45), max(high, 1.25))
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if low > 0.02 else (1,)))
        panel.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.axvline(1, color="grey", linewidth=0.5)
        panel.grid(axis="y", alpha=0.2)
    figure.supxlabel("time over the reference's, with 95% bounds; | is the bar", fontsize="medium")
    figure.savefig(path, dpi=120)


def save_gains(ratios: Mapping[str, Ratio], path: Path) -> None:
    """A bar for each loop, with its bounds. It is grey where those include no gain."""
    figure = Figure(figsize=(8.5, 0.8 + 0.32 * len(ratios)), layout="constrained")
    panel = figure.subplots()
    for label, ratio in ratios.items():
        gain, low, high = 1 / ratio.median, 1 / ratio.high, 1 / ratio.low
        colour = _COLOURS["pass"] if low > 1 else "darkgrey"
        panel.barh(label, gain, 0.65, xerr=[[gain - low], [high - gain]], color=colour)
    panel.invert_yaxis()
    panel.axvline(1, color="black", linewidth=0.8, linestyle=":")
    panel.set_xlabel("times faster than plain code, with 95% bounds")
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(axis="y", length=0)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gains"}):  # small and repeatable
        figure.savefig(path, metadata={"Date": None, "Creator": None})
