"""`python -m perf figures`: measures every figure of the docs, and writes their tables."""

import fnmatch
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np

from perf import cases, heads, language, tables
from perf.measured import Measured
from perf.processes import Order, run_apart
from unifreeze import UnifreezeError
from unifreeze._machine import cpu_flags, cpu_name
from unifreeze.bench._result import Row

ROOT = Path(__file__).parents[1]
SAVED = "docs/figures.json"
_CODE = "unifreeze", "backends", "perf"
_PACKAGES = "torch", "jax", "flax", "mxnet", "transformers", "peft"
_VECTORS = {"avx2": "AVX2", "avx512f": "AVX-512"}
# Of sampling, for a gain that the README shows. It ends sooner once the verdict is settled.
_HEADLINE_SECONDS = 240


@click.command()
@click.argument("patterns", nargs=-1)
@heads.banking77_option
@heads.fashion_option
@click.option("--measure/--no-measure", default=True, help="Without it, only write the tables.")
def figures(patterns: Sequence[str], banking77: Path | None, fashion: Path, measure: bool) -> None:
    """Measure the figures of the docs that match the globs, or all, and write the tables.

    It goes on where it stopped. After a change of the code or the machine, it starts again.
    """
    measured = Measured.read(ROOT / SAVED)
    if measure:
        setting = _setting()
        if measured.setting != setting:
            measured = Measured(setting)
        due = _due(patterns, measured)
        _require_data(due, banking77, fashion)
        for group, names in due.items():
            start = time.perf_counter()
            if group.startswith(cases.ENGINES):
                measured.rows |= {row.name: row for row in _timed(names)}
            else:
                numbers = _numbers(group, banking77, fashion)
                measured.numbers |= {f"{group}/{name}": number for name, number in numbers}
            measured.save(ROOT / SAVED)
            click.echo(f"{group}: {time.perf_counter() - start:.0f} s", err=True)
    _write(measured)
    missing = _due((), measured)
    if missing:
        click.echo(f"Not measured yet: {', '.join(missing)}")
    sys.exit(1 if missing else 0)


def _setting() -> dict[str, str]:
    """The commit, the machine and the versions, which all figures must share."""
    if _git("status", "--porcelain", "--", *_CODE):
        raise UnifreezeError("The figures are those of a commit. Commit your changes first.")
    vectors = [name for flag, name in _VECTORS.items() if flag in cpu_flags()]
    return {
        "Commit": _git("log", "-1", "--format=%h", "--", *_CODE),
        "CPU": ", ".join([cpu_name(), f"{os.cpu_count()} cores", *vectors[-1:]]),
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        **{name: version(name) for name in _PACKAGES},
    }


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def _due(patterns: Sequence[str], measured: Measured) -> dict[str, list[str]]:
    """The names of the missing figures by group, in the order of the patterns and the tables."""
    groups: dict[str, list[str]] = {}
    for name in tables.names():
        groups.setdefault(name.rpartition("/")[0], []).append(name)
    chosen = []
    for pattern in patterns or ["*"]:
        matches = fnmatch.filter(groups, pattern)
        if not matches:
            raise click.UsageError(f'"{pattern}" matches none of: {", ".join(groups)}.')
        chosen += matches
    return {group: groups[group] for group in chosen if not all(map(measured.has, groups[group]))}


def _require_data(groups: Iterable[str], banking77: Path | None, fashion: Path) -> None:
    """Fails now, rather than after an hour, if a data set is missing."""
    for group in groups:
        if group.startswith("heads/"):
            heads.split(group.removeprefix("heads/"), banking77, fashion)
        elif group == "views":
            heads.split("fashion/250", banking77, fashion)


def _timed(names: Sequence[str]) -> list[Row]:
    headline = [case for case in cases.select(names) if case.name in tables.HEADLINES]
    claims_gain = any(case.limit and case.limit < 1 for case in headline)
    order = Order(names, seconds=_HEADLINE_SECONDS if claims_gain else None)
    result = run_apart(order, os.cpu_count() or 1)
    return [] if result is None else [replace(row, counts=None) for row in result.rows]


def _numbers(group: str, banking77: Path | None, fashion: Path) -> Iterator[tuple[str, float]]:
    """The figures of a group that are no times of a case."""
    kind, _, what = group.partition("/")
    if kind == "load":
        engine, dtype = what.split("/")
        loaded = language.loaded(engine, dtype)
        yield "weights", loaded.weights
        if loaded.peak is not None:
            yield "peak", loaded.peak / loaded.weights
    elif kind == "heads":
        outcomes = dict(heads.outcomes(heads.split(what, banking77, fashion), heads.CONTENDERS))
        for who, outcome in outcomes.items():
            yield who, outcome["accuracy"]
            yield f"{who}-time", outcome["seconds"] / outcomes["baseline"]["seconds"]
    else:
        from perf.augmentation import accuracies  # which imports torch

        for way, by_seed in accuracies(fashion):
            yield way, float(np.mean(by_seed))
            yield f"{way}-spread", max(by_seed) - min(by_seed)


def _write(measured: Measured) -> None:
    from perf.plot import save_gains  # matplotlib is slow to import

    for page in tables.PAGES:
        text = tables.filled((ROOT / page).read_text(encoding="utf-8"), measured)
        (ROOT / page).write_text(text, encoding="utf-8")
    timed = {label: measured.rows.get(name) for name, label in tables.HEADLINES.items()}
    gains = {label: row.ratio for label, row in timed.items() if row and row.ratio}
    save_gains(gains, ROOT / "docs/images/gains.svg")
