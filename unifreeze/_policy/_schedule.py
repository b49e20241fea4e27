"""Policies that take effect at set epochs or steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from unifreeze._errors import PolicyError, require_whole
from unifreeze._policy._policy import Policy, policy_of, rules_of


class Schedule:
    """Policies by the epoch, or with `unit="step"` the step, at whose start each applies.

    A `Trainer` applies each stage once, so a manual call stands until a stage overrides it.

    Args:
        stages: The policy that applies at the start of each of these epochs, counted from
            0.
        unit: "epoch", or "step" to count updates instead.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> x, y = np.eye(4), np.array([0, 1, 0, 1])
        >>> stages = {0: uf.Policy().freeze("body"), 2: uf.Policy().unfreeze("body")}
        >>> history = uf.Trainer(net, schedule=uf.Schedule(stages)).fit((x, y), epochs=2)
        >>> net["body.weight"].frozen
        True
    """

    def __init__(self, stages: Mapping[int, Policy], *, unit: str = "epoch") -> None:
        if unit not in ("epoch", "step"):
            raise PolicyError(f'unit takes "epoch" or "step", not {unit!r}.')
        if not isinstance(stages, Mapping) or not stages:
            raise PolicyError("A schedule takes a dict of stages, as in {0: policy, 3: policy}.")
        for start in stages:
            require_whole(f"The {unit} of a stage", start, 0, PolicyError)
        self._unit = unit
        self._stages = {
            start: [
                replace(rule, origin=f"the schedule's stage at {unit} {start}")
                for rule in rules_of(stages[start])
            ]
            for start in sorted(stages)
        }

    @classmethod
    def unfreezing(
        cls, selectors: Iterable[object], *, start: int = 0, every: int = 1, unit: str = "epoch"
    ) -> Schedule:
        """Freeze the listed selectors, then release them in that order, one at a time.

        Args:
            selectors: What to release, the first first.
            start: When the first is released.
            every: How long after it each next one is.
            unit: "epoch" or "step".
        """
        listed = list(selectors) if isinstance(selectors, Iterable) else []
        if isinstance(selectors, str) or not listed:
            raise PolicyError('unfreezing takes a list of selectors, as in ["layer4", "layer3"].')
        require_whole("start", start, 0, PolicyError)
        require_whole("every", every, 1, PolicyError)
        stages = {0: Policy().freeze(*listed)}
        for index, selector in enumerate(listed):
            at = start + index * every
            stages[at] = stages.get(at, Policy()).unfreeze(selector)
        return cls(stages, unit=unit)

    def at(self, n: int) -> Policy:
        """The one policy that joins all stages up to and including `n`."""
        require_whole("The position", n, 0, PolicyError)
        return self._between(-1, n)

    def __repr__(self) -> str:
        stages = {start: policy_of(*rules) for start, rules in self._stages.items()}
        return f"Schedule({stages}, unit={self._unit!r})"

    def _between(self, after: int, through: float) -> Policy:
        due = (rules for start, rules in self._stages.items() if after < start <= through)
        return policy_of(*(rule for rules in due for rule in rules))
