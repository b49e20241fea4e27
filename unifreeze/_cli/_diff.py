"""`unifreeze diff`."""

import json
import math
from dataclasses import dataclass

import click
import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._deltas import complete
from unifreeze._checkpoint._key_matching import plain_names
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._cli._terminal import print_table


@dataclass(frozen=True)
class _Difference:
    path: str
    note: str = ""  # what differs beside the numbers
    changed: int | None = None  # elements of which any bit differs
    size: int | None = None
    largest: float | None = None
    relative: float | None = None  # the norm of the change over the norm in A


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="Print the differences as JSON.")
def command(a: str, b: str, as_json: bool) -> None:
    """Show which values differ between two checkpoints, and by how much."""
    first, second = (Weights(locate(source).weights) for source in (a, b))
    first, second = complete(first, second), complete(second, first)
    ours, theirs = _names(first), _names(second)
    differences = []
    for path in ours | theirs:
        if path not in ours or path not in theirs:
            differences.append(_Difference(path, f"only in {'A' if path in ours else 'B'}"))
        elif found := _compare(path, first.read(ours[path]), second.read(theirs[path])):
            differences.append(found)
    same = len(ours | theirs) - len(differences)
    if as_json:
        listed = [{k: _finite(v) for k, v in vars(each).items()} for each in differences]
        click.echo(json.dumps({"identical": same, "different": listed}, indent=2))
        return
    if differences:
        header = ("value", "note", "changed", "largest change", "relative")
        print_table(header, map(_as_row, differences), names=2)
    click.echo(f"{len(differences)} values differ, and {same} are bit-identical.")


def _names(weights: Weights) -> dict[str, str]:
    """The array of each path. An alias counts, since the other file may store that one."""
    manifest = weights.manifest
    if manifest is None:
        return plain_names(weights.arrays)
    return {path: path for path in manifest.records} | dict(manifest.ties)


def _compare(path: str, a: NDArray[np.generic], b: NDArray[np.generic]) -> _Difference | None:
    notes = [f"{x} -> {y}" for x, y in ((a.shape, b.shape), (a.dtype, b.dtype)) if x != y]
    if a.shape != b.shape:
        return _Difference(path, ", ".join(notes))
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    a, b = a.reshape(-1), b.reshape(-1)
    with np.errstate(all="ignore"):
        if notes:
            a, b = a.astype(wide), b.astype(wide)
        changed = a.view(f"V{a.itemsize}") != b.view(f"V{b.itemsize}")
        if not notes and not changed.any():
            return None
        gaps = np.abs(b[changed].astype(wide) - a[changed].astype(wide))
        relative = float(np.linalg.norm(gaps) / np.linalg.norm(a.astype(wide))) if gaps.size else 0
    largest = float(gaps.max(initial=0))
    return _Difference(path, ", ".join(notes), gaps.size, a.size, largest, relative)


def _as_row(each: _Difference) -> tuple[str, ...]:
    if each.changed is None:
        return each.path, each.note, "", "", ""
    counts = f"{each.changed:,} of {each.size:,}"
    return each.path, each.note, counts, f"{each.largest:.3g}", f"{each.relative:.3g}"


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
