"""Policy files: their encodings, and the syntax of TOML and JSON."""

import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unifreeze._checkpoint._atomic import replacing
from unifreeze._errors import PolicyError
from unifreeze._policy import Rule
from unifreeze._policy_format import read_rules, write_rules


def load_rules(file: str | os.PathLike[str]) -> list[Rule]:
    path = Path(file).expanduser()
    try:
        text = _decoded(path.read_bytes())
    except OSError as error:
        raise PolicyError(
            f'Cannot read the policy "{path}": {error.strerror}. Check the path.'
        ) from None
    # No TOML file starts with a brace, so the content decides, whatever the file is called.
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    try:
        if is_json:
            return read_rules(json.loads(text, object_pairs_hook=_unique, parse_float=_number))
        return read_rules(tomllib.loads(text, parse_float=_number))
    except (ValueError, RecursionError) as error:
        raise PolicyError(
            f'The policy "{path}" is not valid {"JSON" if is_json else "TOML"}: {error}. '
            'Text takes straight quotes, and a backslash inside "..." is written twice.'
        ) from None
    except PolicyError as error:
        raise PolicyError(f'Cannot use the policy "{path}". {error}') from None


def save_rules(rules: Sequence[Rule], file: str | os.PathLike[str]) -> None:
    suffix = Path(file).suffix.lower()
    if suffix not in (".toml", ".json"):
        raise PolicyError(f'"{file}" does not say its format. End the name in .toml or .json.')
    data = write_rules(rules)
    text = json.dumps(data, indent=2, ensure_ascii=False) if suffix == ".json" else _toml(data)
    with replacing(file, PolicyError) as draft:
        draft.write_bytes(f"{text}\n".replace("\u00a0", "\\u00a0").encode())


def _decoded(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:  # what older Windows editors write
        text = raw.decode("cp1252", errors="replace")
    text = text.lstrip("\ufeff").replace("\u00a0", " ")  # no-break spaces come with pasted text
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _number(text: str) -> float:
    """Some tools write 3 as 3.0, and a policy holds only whole numbers."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep only the last of two equal keys, and so drop a rule without a word."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise PolicyError(f'The key "{key}" is given twice. Keep one.')
        table[key] = value
    return table


def _toml(data: dict[str, Any]) -> str:
    lines = [f"version = {data['version']}"] + ([] if data["rule"] else ["rule = []"])
    for rule in data["rule"]:
        lines += ["", "[[rule]]", *(f"{key} = {_inline(value)}" for key, value in rule.items())]
    return "\n".join(lines)


def _inline(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(part)}' for key, part in value.items())} }}"
    # TOML spells numbers, booleans and strings as JSON does, but also escapes DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
