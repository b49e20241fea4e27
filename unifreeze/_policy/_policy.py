"""Policies: lists of rules that are not yet bound to a model."""

from __future__ import annotations

import os

from unifreeze._errors import PolicyError
from unifreeze._policy._files import load_rules, save_rules
from unifreeze._policy._rules import Rule


class Policy:
    """An immutable list of rules. Where several cover a value, the last one wins.

    >>> Policy().freeze().unfreeze("layer4", "fc")
    Policy().freeze().unfreeze(["layer4", "fc"])
    """

    _rules: tuple[Rule, ...] = ()

    def freeze(
        self, *selectors: object, rows: object = None, axis: int | str | None = None
    ) -> Policy:
        """This policy and then a rule that freezes the selected values, or all of them."""
        return policy_of(*self._rules, Rule.of(False, selectors, rows, axis))

    def unfreeze(
        self, *selectors: object, rows: object = None, axis: int | str | None = None
    ) -> Policy:
        """This policy and then a rule that releases the selected values, or all of them."""
        return policy_of(*self._rules, Rule.of(True, selectors, rows, axis))

    @staticmethod
    def load(file: str | os.PathLike[str]) -> Policy:
        """The policy in a TOML or JSON file."""
        return policy_of(*load_rules(file))

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write a .toml or .json file. It cannot hold classes, functions or Blocks."""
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


def rules_of(policy: object) -> tuple[Rule, ...]:
    if not isinstance(policy, Policy):
        raise PolicyError(
            f"Expected a Policy, not a {type(policy).__name__}. "
            'Make one with uf.Policy().freeze("..."), or read one with uf.Policy.load(file).'
        )
    return policy._rules
