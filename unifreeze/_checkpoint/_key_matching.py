"""Matching the names in a file with the paths of a block: which array goes into which value."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from unifreeze._checkpoint._adapters import adapters_in, is_fused, merged_names, saved_scales
from unifreeze._checkpoint._weights import Weights
from unifreeze._dtypes import numpy_type
from unifreeze._errors import CheckpointError, listing, nearest
from unifreeze._models._renames import other_names
from unifreeze._tree._decide import sibling_statistics
from unifreeze._tree._scan import REST, Entry, Scope, Use, join
from unifreeze.backend import Value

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
class KeyMatch:
    """Which array of a file each value of a block takes, and what is left over on both sides."""

    report: LoadReport = field(default_factory=LoadReport)
    names: dict[Entry, str] = field(default_factory=dict)  # the array that each value takes
    copies: dict[Entry, list[str]] = field(default_factory=dict)  # more of them, for a tied value
    implied: list[Entry] = field(default_factory=list)  # what files rightly leave out
    clashes: list[str] = field(default_factory=list)  # `mismatched`, in words
    absent: list[str] = field(default_factory=list)  # what the file's version could not hold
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


def match_keys(scope: Scope, weights: Weights, rename: Mapping[str, str] | None = None) -> KeyMatch:
    """Pairs a file's arrays with a block's values, by name, shape and type. Writes nothing."""
    manifest = weights.manifest
    kept = manifest.kept if manifest else {}
    layouts = {name: (stored.shape, stored.dtype) for name, stored in weights.arrays.items()}
    layouts |= {name: (part.shape, numpy_type(part.dtype)) for name, part in kept.items()}
    homes = {name: name for name in layouts} | dict(manifest.ties if manifest else {})
    uses = {scope.relative(use.path): use for use in scope.uses}
    meant = match_names(homes, {path: use.value.native for path, use in uses.items()}, rename)
    keys = KeyMatch(renamed=any(name != path for name, path in meant.items()))
    offers: dict[Entry, list[str]] = {}
    for name, path in meant.items():
        if path in uses:
            require_memory(path, uses[path].value)
            offers.setdefault(uses[path].entry, []).append(homes[name])
        else:
            keys.report.unexpected.append(name)
    if keys.report.unexpected:
        merged = merged_names(scope, set(meant.values()))
        keys.report.unexpected[:] = [n for n in keys.report.unexpected if meant[n] not in merged]
    scaled = _other_scales(scope, weights, offers)
    unstorable = _beyond_version_1(scope) if manifest and manifest.version == 1 else set()
    candidates = {
        entry: names
        for entry, names in offers.items()
        if entry not in scaled and all(_fits(entry, *layouts[n], n in kept) for n in names)
    }
    for entry, use in scope.entries.items():
        path = scope.relative(use.path)
        value = use.value
        # A layer's statistics share one state, so they load together or not at all.
        partners = all(other.entry in candidates for other in _partners(use))
        if entry in candidates and partners:
            keys.names[entry], *keys.copies[entry] = candidates[entry]
            keys.report.loaded.append(path)
        elif entry in offers:
            shape, dtype = layouts[offers[entry][0]]
            keys.report.mismatched.append(path)
            if entry in scaled:
                keys.clashes.append(f"{path} ({scaled[entry]})")
            elif entry not in candidates:
                ours = "no data yet" if value.shape is None else f"{value.dtype} {value.shape}"
                keys.clashes.append(f"{path} ({dtype} {shape} in the file, {ours} in the model)")
        elif (use.name == COUNTER and partners) or not value.persistent:
            keys.implied.append(entry)
        elif entry in unstorable:
            keys.absent.append(path)
        else:
            keys.report.missing.append(path)
    if not keys.names:
        keys.implied.clear()
    return keys


def require_memory(path: str, value: Value) -> None:
    if value.hollow:
        raise CheckpointError(
            f'"{path}" is on the meta device, where it has no data. Give the model memory first, '
            'as with model.to_empty(device="cpu").'
        )


def _other_scales(
    scope: Scope, weights: Weights, offers: Mapping[Entry, list[str]]
) -> dict[Entry, str]:
    """The adapters that the file holds under another scale, each with words for the error."""
    saved = saved_scales(weights)
    if not saved:
        return {}
    found = {}
    for path, (rank, scale) in adapters_in(scope).items():
        use = scope.paths[path]
        assert isinstance(use, Use)
        for theirs in (saved[name] for name in offers.get(use.entry, ()) if name in saved):
            if not math.isclose(theirs, scale, rel_tol=1e-6):
                found[use.entry] = (
                    f"scaled by {theirs:g} in the file and by {scale:g} in the model: "
                    f"at this rank, make the adapters with alpha={theirs * rank:g}"
                )
    return found


def _beyond_version_1(scope: Scope) -> set[Entry]:
    """The values that a file of format version 1 could not hold."""
    fused = [use for node in filter(is_fused, scope.nodes) for use in node.all_uses()]
    return {use.entry for use in (*fused, *(use for use in scope.uses if use.name == REST))}


def _partners(use: Use) -> list[Use]:
    siblings = sibling_statistics(use) if use.value.nature == "statistic" else []
    return [other for other in siblings if other.name != COUNTER]


def _fits(entry: Entry, shape: tuple[int, ...], dtype: np.dtype[np.generic], kept: bool) -> bool:
    if entry.uses[0].name == REST:  # its length depends on what it holds
        return dtype == np.uint8 and len(shape) == 1
    ours = entry.value.shape
    if ours is None and kept:
        return False
    sorts = [_sort(each) for each in (dtype, numpy_type(entry.value.dtype))]
    # Integers in place of weights are quantised, and mean nothing without their scales.
    convertible = sorts[0] == sorts[1] or (not entry.learnable and "complex" not in sorts)
    return convertible and ours in (shape, None)


def _sort(dtype: np.dtype[np.generic]) -> str:
    return next((sort for sort in ("complex", "float") if sort in dtype.name), "whole")


_EXPORTED = re.compile(r"^(arg|aux):")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OUTERMOST = ("module.", "params.", "batch_stats.")  # DataParallel's, and Linen's collections
_SYNONYMS = {"gamma": "weight", "beta": "bias", "weight": "gamma", "bias": "beta"}


def match_names(
    names: Collection[str], natives: Mapping[str, object], rename: Mapping[str, str] | None
) -> dict[str, str]:
    """For each name in a file, the path of the block that it means, or else its plain spelling."""
    rules = _checked(rename, names)
    paths = _by_engine_name(names, natives)
    guesses = {name: [paths.get(guess, guess) for guess in _guesses(name, rules)] for name in names}
    meant = {name: guesses[name][0] for name in names}
    taken = set(meant.values())
    for name in names:
        if meant[name] not in natives:
            free = (path for path in guesses[name] if path in natives and path not in taken)
            meant[name] = next(free, meant[name])
            taken.add(meant[name])
    for path, count in Counter(meant.values()).items():
        if count > 1 and path in natives:
            both = " and ".join([f'"{name}"' for name in names if meant[name] == path][:2])
            raise CheckpointError(f'{both} would both load into "{path}". Rename one of them.')
    return meant


def plain_names(names: Collection[str]) -> dict[str, str]:
    """Each name by its spelling without what wrappers add, unless two would then be the same."""
    plain = {_spellings(name)[-1]: name for name in names}
    return plain if len(plain) == len(names) else {name: name for name in names}


def suggest_rename(missing: Sequence[str], unexpected: Sequence[str]) -> str:
    """A sentence with the `rename` that would match the most, if one would, after a space."""
    heads = {tail: head for path in missing for head, tail in _cuts(path)}
    votes = Counter(
        (head, heads[tail]) for name in unexpected for head, tail in _cuts(name) if tail in heads
    )
    if not votes:
        return ""
    old, new = max(votes, key=lambda pair: (votes[pair], -len(pair[0])))
    return f' If only a prefix differs, try rename={{"{old}": "{new}"}}.'


def _cuts(path: str) -> Iterator[tuple[str, str]]:
    """The ways to cut a path into a prefix of at most three parts and the rest."""
    parts = path.split(".")
    return ((".".join(parts[:at]), ".".join(parts[at:])) for at in range(min(len(parts), 4)))


def _spellings(name: str) -> list[str]:
    """The name, and then the name with less and less of what wrappers add."""
    spellings = [name, _WRAPPERS.sub("", _EXPORTED.sub("", name)).replace("/", ".")]
    while spellings[-1].startswith(_OUTERMOST) and len(spellings) < 6:
        spellings.append(spellings[-1].partition(".")[2])
    return spellings


def _guesses(name: str, rules: Mapping[str, str]) -> list[str]:
    """The paths that a name in a file may mean, the likeliest first."""
    spellings = _spellings(name)
    for old, new in rules.items():
        if rests := [rest for each in spellings if (rest := _after(old, each)) is not None]:
            spellings = [join(new, rest) if _is_path(old) else new + rest for rest in rests]
            spellings += [plainer for each in spellings for plainer in _spellings(each)[1:]]
            break
    cuts = (spelling.rpartition(".") for spelling in spellings)
    synonyms = [join(head, _SYNONYMS[last]) for head, _, last in cuts if last in _SYNONYMS]
    return spellings + synonyms + [other for each in spellings for other in other_names(each)]


def _is_path(prefix: str) -> bool:
    """Whether a prefix stands for whole parts of a path, so that layer1 is not layer10."""
    return not prefix or prefix[-1].isalnum()


def _after(prefix: str, name: str) -> str | None:
    """The rest of a name that starts with a prefix. None if it does not."""
    if prefix and _is_path(prefix):
        return name[len(prefix) + 1 :] if f"{name}.".startswith(f"{prefix}.") else None
    return name[len(prefix) :] if name.startswith(prefix) else None


def _checked(rename: Mapping[str, str] | None, names: Collection[str]) -> dict[str, str]:
    """Checks a user's `rename`, and gives its rules without final dots, the longest first."""
    rename = {} if rename is None else rename
    texts = isinstance(rename, Mapping) and all(
        isinstance(part, str) for pair in rename.items() for part in pair
    )
    if not texts:
        raise CheckpointError('rename maps prefixes to prefixes, as in {"backbone": "encoder"}.')
    rules = {old.rstrip("."): new.rstrip(".") for old, new in rename.items()}
    for old in rules:
        if all(_after(old, each) is None for name in names for each in _spellings(name)):
            prefixes = {head for name in names for head, _ in _cuts(name)}
            raise CheckpointError(
                f'No name among the file\'s weights starts with "{old}".{nearest(old, prefixes)} '
                "rename maps the file's prefixes to the block's."
            )
    return dict(sorted(rules.items(), key=lambda rule: -len(rule[0])))


def _by_engine_name(names: Collection[str], natives: Mapping[str, object]) -> dict[str, str]:
    """The path that each name in an exported MXNet graph means. Empty for any other file.

    Such a graph knows values by their own names, under a prefix that counts instances.
    """
    exported = [_EXPORTED.sub("", name) for name in names if _EXPORTED.match(name)]
    own = {getattr(native, "name", None): path for path, native in natives.items()}
    named = {name: path for name, path in own.items() if isinstance(name, str)}
    if not exported or not named or natives.keys() & exported:
        return {}
    if not named.keys() & exported:
        ours = _shared_prefix(named)
        theirs = _shared_prefix(exported)
        named = {theirs + name.removeprefix(ours): path for name, path in named.items()}
    return named


def _shared_prefix(names: Collection[str]) -> str:
    first = next(iter(names)).partition("_")[0] + "_"
    return first if all(name.startswith(first) for name in names) else ""
