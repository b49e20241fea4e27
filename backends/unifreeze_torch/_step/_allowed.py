"""Which fast paths may run on this torch."""

from collections.abc import Callable

from unifreeze_torch._internals import Feature, refusal


class Allowed:
    """Says whether a fast path may run. It asks the self-check when that path is first needed.

    Args:
        failure: Says why a feature does not work here, or gives "" if it does.
        thresholds: Whether small arrays are left to torch, as a detour would show in their time.
    """

    def __init__(self, failure: Callable[[Feature], str], thresholds: bool = True) -> None:
        self._failure = failure
        self.thresholds = thresholds
        self._failures: dict[Feature, str] = {}

    def __call__(self, feature: Feature) -> bool:
        if feature not in self._failures:
            self._failures[feature] = self._failure(feature)
        return not self._failures[feature]

    def require(self, feature: Feature, needed_for: str) -> None:
        """Raises where going without a feature would change the result."""
        if not self(feature):
            raise refusal(feature, f"{self._failures[feature]}. It is needed for {needed_for}")

    def notes(self) -> list[str]:
        return [
            f"Turned off by its self-check: {feature.value}, since {why}."
            for feature, why in self._failures.items()
            if why
        ]
