"""Policies: lists of rules that are not yet bound to a model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from unifreeze._rows import Rows, parse_rows
from unifreeze._selectors import Selector, select


@dataclass(frozen=True)
class Rule:
    """One freeze or unfreeze."""

    free: bool
    selector: Selector | None  # None covers the whole block
    rows: Rows | None = None
    origin: str = field(default="", compare=False)  # where it came from, such as a schedule stage

    @staticmethod
    def of(free: bool, selectors: tuple[Any, ...], rows: Any) -> Rule:
        selector = select(*selectors) if selectors else None
        return Rule(free, selector, None if rows is None else parse_rows(rows))

    def __str__(self) -> str:
        arguments = [] if self.selector is None else [repr(self.selector)]
        if self.rows is not None:
            arguments.append("rows=...")
        return f"{'unfreeze' if self.free else 'freeze'}({', '.join(arguments)})"


class Policy:
    """An immutable list of rules. Where several cover a value, the last one wins.

    >>> Policy().freeze().unfreeze("layer4", "fc")
    Policy().freeze().unfreeze(["layer4", "fc"])
    """

    _rules: tuple[Rule, ...] = ()

    def freeze(self, *selectors: Any, rows: Any = None) -> Policy:
        """This policy and then a rule that freezes the selected values, or all of them."""
        return policy_of(*self._rules, Rule.of(False, selectors, rows))

    def unfreeze(self, *selectors: Any, rows: Any = None) -> Policy:
        """This policy and then a rule that releases the selected values, or all of them."""
        return policy_of(*self._rules, Rule.of(True, selectors, rows))

    @staticmethod
    def load(file: str | os.PathLike[str]) -> Policy:
        """The policy in a TOML or JSON file."""
        from unifreeze._policy_file import load_rules  # it imports this module

        return policy_of(*load_rules(file))

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write a .toml or .json file. It cannot hold classes, functions or Blocks."""
        from unifreeze._policy_file import save_rules

        save_rules(self._rules, file)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._rules == other._rules

    def __hash__(self) -> int:
        return hash(tuple(rule.free for rule in self._rules))

    def __repr__(self) -> str:
        return "Policy()" + "".join(f".{rule}" for rule in self._rules)


def policy_of(*rules: Rule) -> Policy:
    policy = Policy()
    policy._rules = rules
    return policy
