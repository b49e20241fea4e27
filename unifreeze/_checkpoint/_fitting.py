"""Deciding which of a file's arrays go into which of a model's values."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from unifreeze._checkpoint._naming import match_names, suggest_rename
from unifreeze._checkpoint._reading import Weights
from unifreeze._decide import sibling_statistics
from unifreeze._errors import CheckpointError, listing
from unifreeze._scope import Scope
from unifreeze._tree import Entry, Use

COUNTER = "num_batches_tracked"  # old PyTorch files and those of other engines lack it


@dataclass(frozen=True)
class LoadReport:
    """What `Block.load_weights` did, as lists of paths.

    Attributes:
        loaded: The values that were loaded, and now count as pretrained.
        missing: The values that the file lacks.
        unexpected: The file's names that the block lacks.
        mismatched: The values that the file holds in another shape or kind of number.
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = ((name, paths) for name, paths in vars(self).items() if paths or name == "loaded")
        return "\n".join(f"{name} ({len(paths)}): {listing(paths)}" for name, paths in parts)


@dataclass
class Fit:
    report: LoadReport = field(default_factory=LoadReport)
    names: dict[Entry, str] = field(default_factory=dict)  # the array that each value takes
    copies: dict[Entry, list[str]] = field(default_factory=dict)  # more of them, for a tied value
    implied: list[Entry] = field(default_factory=list)  # what files rightly leave out
    clashes: list[str] = field(default_factory=list)  # `mismatched`, in words
    renamed: bool = False

    @property
    def hint(self) -> str:
        return suggest_rename(self.report.missing, self.report.unexpected)

    def require_whole(self, weights: Weights, scope: Scope, otherwise: str = "") -> None:
        faults = {
            "Missing": self.report.missing,
            "Unexpected": self.report.unexpected,
            "Mismatched": self.clashes,
        }
        if not any(faults.values()):
            return
        found = " ".join(f"{name}: {listing(paths)}." for name, paths in faults.items() if paths)
        fix = f"Make the model as it was when it was saved. {otherwise}".strip()
        raise CheckpointError(
            f'"{weights.path}" does not fit {scope.title}. {found}{self.hint} {fix}'
        )


def fit_weights(scope: Scope, weights: Weights, rename: Mapping[str, str] | None = None) -> Fit:
    manifest = weights.manifest
    kept = manifest.kept if manifest else {}
    layouts = {name: (stored.shape, stored.dtype) for name, stored in weights.arrays.items()}
    layouts |= {name: (part.shape, np.dtype(part.dtype)) for name, part in kept.items()}
    homes = {name: name for name in layouts} | dict(manifest.ties if manifest else {})
    uses = {scope.relative(use.path): use for use in scope.uses}
    meant = match_names(homes, {path: use.value.native for path, use in uses.items()}, rename)
    fit = Fit(renamed=any(name != path for name, path in meant.items()))
    offers: dict[Entry, list[str]] = {}
    for name, path in meant.items():
        if path in uses:
            offers.setdefault(uses[path].entry, []).append(homes[name])
        else:
            fit.report.unexpected.append(name)
    fitting = {
        entry: names
        for entry, names in offers.items()
        if all(_fits(entry, *layouts[name], name in kept) for name in names)
    }
    for entry, use in scope.entries.items():
        path, value = scope.relative(use.path), use.value
        # A layer's statistics share one state, so they load together or not at all.
        partners = all(other.entry in fitting for other in _partners(use))
        if entry in fitting and partners:
            fit.names[entry], *fit.copies[entry] = fitting[entry]
            fit.report.loaded.append(path)
        elif entry in offers:
            shape, dtype = layouts[offers[entry][0]]
            fit.report.mismatched.append(path)
            if entry not in fitting:
                ours = "no data yet" if value.shape is None else f"{value.dtype} {value.shape}"
                fit.clashes.append(f"{path} ({dtype} {shape} in the file, {ours} in the model)")
        elif (use.name == COUNTER and partners) or not value.persistent:
            fit.implied.append(entry)
        else:
            fit.report.missing.append(path)
    if not fit.names:
        fit.implied.clear()
    return fit


def _partners(use: Use) -> list[Use]:
    siblings = sibling_statistics(use) if use.value.nature == "statistic" else []
    return [other for other in siblings if other.name != COUNTER]


def _fits(entry: Entry, shape: tuple[int, ...], dtype: np.dtype[np.generic], kept: bool) -> bool:
    ours = entry.value.shape
    if ours is None and kept:
        return False
    sorts = [_sort(each) for each in (dtype, np.dtype(entry.value.dtype))]
    # Integers in place of weights are quantised, and mean nothing without their scales.
    convertible = sorts[0] == sorts[1] or (not entry.learnable and "complex" not in sorts)
    return convertible and ours in (shape, None)


def _sort(dtype: np.dtype[np.generic]) -> str:
    return next((sort for sort in ("complex", "float") if sort in dtype.name), "whole")
