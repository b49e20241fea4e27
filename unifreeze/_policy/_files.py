"""Policy files: a policy's rules as plain data, and that data in TOML and JSON."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_, or_
from pathlib import Path
from typing import Any

from unifreeze._atomic import replacing
from unifreeze._errors import PolicyError, SelectionError, nearest, require_whole
from unifreeze._policy._rules import Rows, Rule, parse_axis, parse_rows
from unifreeze._policy._selectors import Selector, kind, last_blocks, role, select, through

VERSION = 2
_MAX_BYTES = 4 * 2**20
_REPLACED = "\ufffd"
_FORMS = ("regex", "role", "kind", "through", "last_blocks", "all", "not")
_BOUNDS = ("start", "stop", "step")
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


def load_rules(file: str | os.PathLike[str]) -> list[Rule]:
    path = Path(file).expanduser()
    try:
        with path.open("rb") as opened:
            raw = opened.read(_MAX_BYTES + 1)
    except OSError as error:
        raise PolicyError(
            f'Cannot read the policy "{path}": {error.strerror}. Check the path.'
        ) from None
    if len(raw) > _MAX_BYTES:
        raise PolicyError(
            f'The policy "{path}" is larger than {_MAX_BYTES // 2**20} MiB, which is the limit. '
            "Check the path, or select with globs and slices of rows in place of long lists."
        )
    # Bytes of another encoding are replaced, which does no harm in a comment.
    text = _tidied(raw.decode(json.detect_encoding(raw), errors="replace"))
    # No TOML file starts with a brace, so the content decides, whatever the file is called.
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    try:
        if is_json:
            data = json.loads(text, object_pairs_hook=_unique, parse_float=_number)
        else:
            data = tomllib.loads(text, parse_float=_number)
        if _REPLACED in text and _REPLACED in repr(data):
            raise PolicyError("A name in it is not UTF-8. Save the file as UTF-8.")
        return read_rules(data)
    except (ValueError, RecursionError) as error:
        fix = 'Text takes straight quotes, and a backslash inside "..." is written twice.'
        if _REPLACED in text:
            fix = f"Save it as UTF-8, which it is not. {fix}"
        raise PolicyError(
            f'The policy "{path}" is not valid {"JSON" if is_json else "TOML"}: {error}. {fix}'
        ) from None
    except PolicyError as error:
        raise PolicyError(f'Cannot use the policy "{path}". {error}') from None


def save_rules(rules: Sequence[Rule], file: str | os.PathLike[str]) -> None:
    suffix = Path(file).suffix.lower()
    if suffix not in (".toml", ".json"):
        raise PolicyError(f'"{file}" does not say its format. End the name in .toml or .json.')
    if suffix == ".json":
        text = json.dumps(write_rules(rules), indent=2, ensure_ascii=False)
    else:
        text = _toml(rules)
    raw = f"{text}\n".replace("\u00a0", "\\u00a0").replace(_REPLACED, "\\ufffd").encode()
    if len(raw) > _MAX_BYTES:
        raise PolicyError(
            f'"{file}" would be larger than {_MAX_BYTES // 2**20} MiB, the limit for a policy. '
            "Select with globs and slices of rows in place of long lists."
        )
    with replacing(file, PolicyError) as draft:
        draft.write_bytes(raw)


def _tidied(text: str) -> str:
    text = text.lstrip("\ufeff").replace("\u00a0", " ")  # no-break spaces come with pasted text
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _number(text: str) -> float:
    """Reads 3.0 as 3, since some tools write it so and a policy holds only whole numbers."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a key that is given twice. JSON would keep the last, and drop a rule silently."""
    table: dict[str, object] = {}
    for key, value in pairs:
        if key in table:
            raise PolicyError(f'The key "{key}" is given twice. Keep one.')
        table[key] = value
    return table


def _toml(rules: Sequence[Rule]) -> str:
    lines = [f"version = {VERSION}"]
    if not rules:
        lines.append("rule = []")
    for rule in rules:
        lines += ["", "[[rule]]"]
        lines += [f"{key} = {_inline(value)}" for key, value in _write_rule(rule).items()]
    return "\n".join(lines)


def _inline(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(part)}' for key, part in value.items())} }}"
    # TOML spells numbers, booleans and strings as JSON does, but also escapes DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def write_rules(rules: Sequence[Rule]) -> dict[str, object]:
    """The rules as the data of a policy file."""
    return {"version": VERSION, "rule": [_write_rule(rule) for rule in rules]}


def read_rules(data: object) -> list[Rule]:
    if not isinstance(data, Mapping):
        raise PolicyError('A policy is a table, as in {"rule": [{"freeze": "*"}]}.')
    # Before the keys, because a newer format may have new ones.
    version = next((value for key, value in data.items() if key.lower() == "version"), VERSION)
    if isinstance(version, str) and version.isdecimal():
        version = int(version)
    require_whole("version", version, 1, PolicyError)
    if version > VERSION:
        raise PolicyError(
            f"It has format version {version}, and this unifreeze reads up to {VERSION}. "
            "Upgrade unifreeze."
        )
    tables = _table(data, ("version", "rule")).get("rule")
    if not isinstance(tables, list | Mapping):
        raise PolicyError('It holds no list of rules. Start one with [[rule]] and freeze = "*".')
    rules = []
    for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
        try:
            rules.append(_read_rule(table))
        except (PolicyError, SelectionError) as error:
            raise PolicyError(f"Rule {number}: {error}") from None
    return rules


def _write_rule(rule: Rule) -> dict[str, object]:
    table = {"unfreeze" if rule.free else "freeze": _write(rule.selector)}
    if isinstance(rule.rows, slice):
        bounds = ((name, getattr(rule.rows, name)) for name in _BOUNDS)
        table["rows"] = {name: bound for name, bound in bounds if bound is not None}
    elif rule.rows is not None:
        table["rows"] = list(rule.rows)
    return table if rule.axis is None else table | {"axis": rule.axis}


def _write(selector: Selector | None) -> object:
    if selector is None:
        return True
    form = selector._form
    parts = selector._parts
    if form == "path":
        return parts[0]
    if form in ("role", "kind"):
        return {form: parts[0] if len(parts) == 1 else list(parts)}
    if form == "last_blocks":
        return {form: parts[0]}
    if form in ("through", "not"):
        return {form: _write(parts[0])}
    if form in ("any", "all"):
        written = [_write(part) for part in parts]
        return written if form == "any" else {form: written}
    if form == "regex" and isinstance(parts[0].pattern, str):
        flags = "".join(letter for letter, flag in _FLAGS.items() if parts[0].flags & flag)
        return {form: parts[0].pattern} | ({"flags": flags} if flags else {})
    raise PolicyError(
        f"The selector {selector!r} is a Python object, which a file cannot hold. "
        "Use a path, a glob, a regex, uf.role or uf.kind instead."
    )


def _read_rule(data: object) -> Rule:
    if not isinstance(data, Mapping):
        raise PolicyError(f'A rule is a table, as in {{ freeze = "*" }}, not {data!r:.60}.')
    table = _table(data, ("freeze", "unfreeze", "rows", "axis"))
    free = "unfreeze" in table
    if free == ("freeze" in table):
        raise PolicyError('A rule takes either "freeze" or "unfreeze". Give each its own rule.')
    chosen = table["unfreeze" if free else "freeze"]
    rows = _read_rows(table["rows"]) if "rows" in table else None
    axis = table.get("axis")
    axis = parse_axis(axis.strip().lower() if isinstance(axis, str) else axis)
    return Rule(free, None if chosen is True else _read(chosen), rows, axis=axis)


def _read(data: object) -> Selector:
    if isinstance(data, str):
        return select(data)
    if isinstance(data, list):
        return select([_read(part) for part in data])
    if not isinstance(data, Mapping):
        raise PolicyError(
            f'{data!r} is not a selector. Give a path in quotes, a table like {{ role = "bias" }}, '
            "or a list of those."
        )
    table = _table(data, (*_FORMS, "flags"))
    flags = table.pop("flags", "") if "regex" in table else ""
    if len(table) != 1 or "flags" in table:
        raise PolicyError(
            f"A selector's table takes exactly one of: {', '.join(_FORMS)}. Put several in a list "
            "for their union, or in { all = [...] } for their intersection."
        )
    [(form, value)] = table.items()
    several = value if isinstance(value, list) else [value]
    if form in ("role", "kind"):
        names = [str(name).strip().lower() for name in several]
        return role(*names) if form == "role" else kind(*names)
    if form == "regex":
        return select(_compiled(value, flags))
    if form == "last_blocks":
        return last_blocks(value)
    if form == "all":
        if not several:
            raise PolicyError('"all" is empty. List the selectors that must all match.')
        return reduce(and_, map(_read, several))
    return through(_read(value)) if form == "through" else ~_read(value)


def _compiled(pattern: str, flags: object) -> re.Pattern[str]:
    if not isinstance(flags, str) or not set(flags) <= _FLAGS.keys():
        raise PolicyError(f'flags takes letters from "{"".join(_FLAGS)}", not {flags!r}.')
    try:
        return re.compile(pattern, reduce(or_, (_FLAGS[letter] for letter in flags), re.NOFLAG))
    except (re.error, TypeError, ValueError, OverflowError) as error:
        raise PolicyError(f"{pattern!r} is not a regular expression: {error}.") from None


def _read_rows(data: object) -> Rows:
    if isinstance(data, Mapping):
        bounds = _table(data, _BOUNDS)
        return parse_rows(slice(bounds.get("start"), bounds.get("stop"), bounds.get("step")))
    return parse_rows(data)


def _table(data: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The same table with its keys in lower case, all of them known."""
    table: dict[str, Any] = {}
    for key, value in data.items():
        name = key.strip().lower()
        if name not in known:
            raise PolicyError(
                f'Unknown key "{key}".{nearest(name, known)} The keys here are: {", ".join(known)}.'
            )
        if name in table:
            raise PolicyError(f'The key "{name}" is given twice. Keep one.')
        table[name] = value
    return table
