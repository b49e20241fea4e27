"""Matching the names in a file with the paths of a block."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from unifreeze._errors import CheckpointError, nearest
from unifreeze._tree import join

_EXPORTED = re.compile(r"^(arg|aux):")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OUTERMOST = ("module.", "params.", "batch_stats.")  # DataParallel's, and Linen's collections
_SYNONYMS = {"gamma": "weight", "beta": "bias", "weight": "gamma", "bias": "beta"}


def match_names(
    names: Collection[str], natives: Mapping[str, Any], rename: Mapping[str, str] | None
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
    parts = path.split(".")
    return ((".".join(parts[:at]), ".".join(parts[at:])) for at in range(min(len(parts), 4)))


def _spellings(name: str) -> list[str]:
    """The name, and then the name with less and less of what wrappers add."""
    spellings = [name, _WRAPPERS.sub("", _EXPORTED.sub("", name)).replace("/", ".")]
    while spellings[-1].startswith(_OUTERMOST) and len(spellings) < 6:
        spellings.append(spellings[-1].partition(".")[2])
    return spellings


def _guesses(name: str, rules: Mapping[str, str]) -> list[str]:
    spellings = _spellings(name)
    for old, new in rules.items():
        if rests := [rest for each in spellings if (rest := _after(old, each)) is not None]:
            spellings = [join(new, rest) if _is_path(old) else new + rest for rest in rests]
            spellings += [plainer for each in spellings for plainer in _spellings(each)[1:]]
            break
    cuts = (spelling.rpartition(".") for spelling in spellings)
    return spellings + [join(head, _SYNONYMS[last]) for head, _, last in cuts if last in _SYNONYMS]


def _is_path(prefix: str) -> bool:
    """Whether a prefix stands for whole parts of a path, so that layer1 is not layer10."""
    return not prefix or prefix[-1].isalnum()


def _after(prefix: str, name: str) -> str | None:
    whole = prefix and _is_path(prefix)
    fits = f"{name}.".startswith(f"{prefix}.") if whole else name.startswith(prefix)
    return name[len(prefix) + bool(whole) :] if fits else None


def _checked(rename: Mapping[str, str] | None, names: Collection[str]) -> dict[str, str]:
    """The rules without their final dots, the longest first."""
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
                f'No name in the file starts with "{old}".{nearest(old, prefixes)} '
                "rename maps the file's prefixes to the block's."
            )
    return dict(sorted(rules.items(), key=lambda rule: -len(rule[0])))


def _by_engine_name(names: Collection[str], natives: Mapping[str, Any]) -> dict[str, str]:
    """An exported graph knows values by their own names, under a prefix that counts instances."""
    exported = [_EXPORTED.sub("", name) for name in names if _EXPORTED.match(name)]
    own = {getattr(native, "name", None): path for path, native in natives.items()}
    named = {name: path for name, path in own.items() if isinstance(name, str)}
    if not exported or not named or natives.keys() & exported:
        return {}
    if not named.keys() & exported:
        ours, theirs = _shared_prefix(named), _shared_prefix(exported)
        named = {theirs + name.removeprefix(ours): path for name, path in named.items()}
    return named


def _shared_prefix(names: Collection[str]) -> str:
    first = next(iter(names)).partition("_")[0] + "_"
    return first if all(name.startswith(first) for name in names) else ""
