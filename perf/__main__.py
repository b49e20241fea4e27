"""`python -m perf`: run the suite or its quick gate, and report on saved runs."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, NoReturn

import click
import numpy as np

from perf import cases, language, predicting, sequences
from perf.faults import FAULTS
from perf.figures import figures
from perf.heads import heads
from perf.processes import Order, middle, run_apart
from unifreeze import UnifreezeError, build, nn
from unifreeze._errors import nearest
from unifreeze.bench._result import Result, held_to, read_result
from unifreeze.bench._statistics import EXIT_CODES

# The gate's cases, and in how many processes each is timed. Small steps vary most between them.
_GATE = {"torch/mlp/biases": 3, "jax/wide/biases": 3, "mxnet/mlp/biases": 3, "*/gate*": 1}


def _reporting(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options of every command that gives a verdict."""
    options = (
        click.option("--out", type=Path, help="Write this .json, and a .md and a .png beside it."),
        click.option("--baseline", type=Path, help="A saved result to compare with."),
        click.option(
            "--tolerance",
            type=click.FloatRange(min=0),
            default=0.07,
            show_default=True,
            help="By what share a ratio may exceed the baseline's.",
        ),
    )
    return reduce(lambda inner, option: option(inner), options, command)


def _measuring(command: Callable[..., Any]) -> Callable[..., Any]:
    options = (
        click.argument("patterns", nargs=-1),
        click.option("--engine", "engines", multiple=True, type=click.Choice(cases.ENGINES)),
        click.option("--seconds", type=click.FloatRange(min=0), help="Sampling for each process."),
        click.option("--processes", type=click.IntRange(min=1), help="Fresh ones for each group."),
        click.option("--threads", type=click.IntRange(min=1), help="By default, one a core."),
        click.option("--timing/--no-timing", default=True, help="Without timing, only count."),
        click.option("--plant", type=click.Choice(FAULTS), help="A fault for unifreeze's steps."),
    )
    return reduce(lambda inner, option: option(inner), options, _reporting(command))


@click.group(invoke_without_command=True)
@click.pass_context
def main(context: click.Context) -> None:
    """unifreeze against plain engine code. With no command, it runs the whole suite.

    Exits with 0 for a pass, 3 for a regression, 4 if inconclusive and 1 if a case crashed.
    """
    if context.invoked_subcommand is None:
        run.main([], standalone_mode=False)


@main.command("list")
@click.argument("patterns", nargs=-1)
def list_cases(patterns: Sequence[str]) -> None:
    """Show the cases and their bars."""
    for case in _chosen(patterns or ["*"], ()):
        bar = "no bar" if case.limit is None else f"at most {case.limit:.3g}"
        click.echo(f"{case.name:34} {case.subject} over {case.reference}: {bar}")


@main.command()
@_measuring
@click.option("--device", metavar="NAME", help="Run the cases for a device, such as cuda.")
def run(patterns: Sequence[str], processes: int | None, out: Path | None, **options: Any) -> None:
    """Measure the cases that match any of the globs, or all."""
    device = options["device"]
    if device:
        build(nn.Linear(1, 1), engine="torch", device=device)  # raises if there is no such device
    chosen = _chosen(patterns or ["*"], options.pop("engines"))
    chosen = _for_device(chosen, device)
    _measure(dict.fromkeys(chosen, processes or 1), out=out or Path("runs/perf.json"), **options)


@main.command()
@_measuring
def gate(patterns: Sequence[str], processes: int | None, **options: Any) -> None:
    """A quick check on each engine: head-only fits of ResNet-18, and an MLP's steps."""
    usual = {case: count for name, count in _GATE.items() for case in cases.select([name])}
    chosen = _chosen(patterns or ["*"], options.pop("engines"))
    chosen = _for_device(chosen, None)
    if not patterns:  # counts are the same on every instruction set
        chosen = [
            c for c in chosen if c in usual and (options["timing"] or cases.CAP not in c.group)
        ]
    _measure({case: processes or usual.get(case, 3) for case in chosen}, **options)


@main.command()
@click.option("--engine", "engines", multiple=True, type=click.Choice(cases.ENGINES))
def predict(engines: Sequence[str]) -> None:
    """The memory of batched predict on ten times the examples."""
    sizes, grew = (predicting.EXAMPLES, predicting.EXAMPLES * predicting.TIMES), False
    for engine in engines or cases.ENGINES:
        few, many = (_known(predicting.growth(engine, size)) for size in sizes)
        grew |= many > few * predicting.NOISE
        click.echo(
            f"{engine}: beyond the result, {few / 1e6:.0f} MB for {sizes[0]} examples and "
            f"{many / 1e6:.0f} MB for {sizes[1]}, a ratio of {many / few:.2f}"
        )
    sys.exit(EXIT_CODES["regression" if grew else "pass"])


@main.command()
@click.option("--engine", "engines", multiple=True, type=click.Choice(cases.ENGINES))
def load(engines: Sequence[str]) -> None:
    """The memory of loading SmolLM2, and of its weights in each dtype."""
    failed = False
    for engine in engines or cases.ENGINES:
        dtypes = ("float32", "auto")[: 1 if engine == "mxnet" else 2]
        runs = [language.loaded(engine, dtype) for dtype in dtypes]
        for dtype, (weights, reported, logits) in zip(dtypes, runs, strict=True):
            peak = _known(reported)
            share, gap = weights / runs[0].weights, np.abs(logits - runs[0].logits).max()
            failed |= peak > weights * language.LOAD_PEAK or gap > 1e-4
            failed |= dtype == "auto" and share > 0.5
            click.echo(
                f"{engine}, {dtype}: {weights / 1e6:.0f} MB of weights, {share:.2f} of float32's. "
                f"Loading took {peak / weights:.2f} times that. The logits differ by {gap:.1g}."
            )
    sys.exit(EXIT_CODES["regression" if failed else "pass"])


main.add_command(figures)
main.add_command(heads)


@main.command("sequences")
def count_sequences() -> None:
    """The work that JAX is handed for Sequences, over that of their real tokens."""
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, counted in sequences.counted_runs(Path(folder)):
            failed |= not counted.passes
            click.echo(
                f"{name}: frozen layers {counted.frozen:.2f}, trainable layers "
                f"{counted.trainable:.2f}, in {counted.compilations} compilations"
            )
    sys.exit(EXIT_CODES["regression" if failed else "pass"])


@main.command("long-text")
@click.option("--engine", "engines", multiple=True, type=click.Choice(cases.ENGINES))
def long_text(engines: Sequence[str]) -> None:
    """The memory that one text of 512 tokens adds to a fit, and to predict, on short ones."""
    failed = False
    for engine in engines or cases.ENGINES:
        for what in ("fit", "predict"):
            short, long = (_known(sequences.peak(engine, who, what)) for who in ("without", "with"))
            failed |= long > short * cases.LONG_TEXT_BAR
            click.echo(
                f"{engine}, {what}: {short / 1e6:.0f} MB without it and {long / 1e6:.0f} MB with "
                f"it, a ratio of {long / short:.2f}"
            )
    sys.exit(EXIT_CODES["regression" if failed else "pass"])


@main.command()
@click.argument("files", nargs=-1, required=True, type=Path)
@_reporting
def report(
    files: Sequence[Path], out: Path | None, baseline: Path | None, tolerance: float
) -> None:
    """Merge saved runs. Where two hold a case, the later file wins."""
    result = merged([read_result(file) for file in files])
    _conclude(held_to(result, read_result(baseline), tolerance) if baseline else result, out)


def merged(results: Sequence[Result]) -> Result:
    """The rows in the suite's order. Where the runs' machines differ, all are named."""
    order = {case.name: place for place, case in enumerate(cases.select(["*"]))}
    rows = {row.name: row for result in results for row in result.rows}
    facts: dict[str, dict[str, None]] = {}
    for result in results:
        for key, value in result.machine.items():
            facts.setdefault(key, {})[value] = None
    ordered = sorted(rows.values(), key=lambda row: order.get(row.name, len(order)))
    return Result(tuple(ordered), {key: " or ".join(values) for key, values in facts.items()})


def _known(peak: int | None) -> int:
    if peak is None:
        raise UnifreezeError("This system reports no peak memory. Run it on Linux.")
    return peak


def _chosen(patterns: Sequence[str], engines: Sequence[str]) -> list[cases.Case]:
    def matches(patterns: Sequence[str]) -> list[cases.Case]:
        return [case for case in cases.select(patterns) if not engines or case.engine in engines]

    for pattern in patterns:
        if not matches([pattern]):
            close = nearest(pattern, (case.name for case in matches(["*"])))
            raise click.UsageError(f'"{pattern}" matches no case.{close} See: python -m perf list')
    return matches(patterns)


def _for_device(chosen: Sequence[cases.Case], device: str | None) -> list[cases.Case]:
    fitting = [case for case in chosen if (case.group == cases.DEVICE) == bool(device)]
    if not fitting:
        raise click.UsageError(
            f"The cases of torch/{cases.DEVICE} take --device, and no others do."
        )
    return fitting


def _measure(
    processes: Mapping[cases.Case, int],
    seconds: float | None,
    threads: int | None,
    timing: bool,
    plant: str | None,
    out: Path | None,
    baseline: Path | None,
    tolerance: float,
    device: str | None = None,
) -> NoReturn:
    saved = read_result(baseline) if baseline else None
    # Groups take turns, so that a busy spell of the machine hits few processes of each.
    turns: dict[tuple[int, str], list[str]] = {}
    for turn in range(max(processes.values()) if timing else 1):
        for case in (case for case, count in processes.items() if turn < count):
            turns.setdefault((turn, f"{case.engine}/{case.group}"), []).append(case.name)
    results: dict[str, list[Result]] = {}
    result, crashed = Result(()), dict[str, None]()
    for (_, title), names in turns.items():
        start = time.perf_counter()
        order = Order(names, timing, seconds, plant, device)
        latest = run_apart(order, threads or os.cpu_count() or 1)
        if latest is None:
            crashed[title] = None
        else:
            results.setdefault(title, []).append(latest)
            result = merged(list(map(middle, results.values())))
            if out is not None:  # so that an interrupted run keeps what it has
                result.save(out)
        outcome = "crashed" if latest is None else latest.verdict
        click.echo(f"{title}: {outcome} after {time.perf_counter() - start:.0f} s", err=True)
    if crashed:
        click.echo(str(result).rpartition("Verdict")[0] + f"Crashed: {', '.join(crashed)}")
        sys.exit(1)
    if plant:
        result = replace(result, machine=result.machine | {"planted fault": plant})
    _conclude(held_to(result, saved, tolerance) if saved else result, out)


def _conclude(result: Result, out: Path | None) -> NoReturn:
    click.echo(str(result))
    if out is not None:
        from perf.plot import save_plot  # matplotlib is slow to import

        result.save(out)
        out.with_suffix(".md").write_text(f"{result}\n", encoding="utf-8")
        save_plot(result, out.with_suffix(".png"))
    sys.exit(EXIT_CODES[result.verdict])


if __name__ == "__main__":
    try:
        main(prog_name="python -m perf")
    except UnifreezeError as error:
        click.echo(f"{type(error).__name__}: {error}", err=True)
        sys.exit(2)
