"""The time ratios of a result, with their bounds and bars."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from unifreeze.bench._result import Result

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
