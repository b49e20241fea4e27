"""The core's side of caching for a compiled step of the user's own. It is no part of the API."""

from collections.abc import Sequence

from unifreeze._block import Block
from unifreeze._cache._store import Cache
from unifreeze._errors import UnifreezeError
from unifreeze._prefix._options import Caching
from unifreeze._prefix._plan import Plan
from unifreeze._tree._commit import watch
from unifreeze.backend import Item, Observed
from unifreeze.backend._cut import Prefix
from unifreeze.backend._graph_cache import GraphCache
from unifreeze.backend._observed import Phase


class StepRun:
    """The policy, the cache and the observations of one step function.

    Attributes:
        items: The block's values, as `refresh` last found them.
        policy: Equal for as long as the same values are in the same states.
    """

    def __init__(self, block: Block, cache: str | Cache) -> None:
        caching = Caching.of(cache, frozen_dropout=True)
        if not caching.frozen_dropout:
            raise UnifreezeError(
                'cache="inference" cannot switch off the dropout in a step of your own. Call the '
                'frozen layers as at inference there, and pass cache="auto".'
            )
        self._place = block._place
        runner = self._place.backend.runner
        self._session = caching.session(runner.peers(start=False) if runner else None)
        self._observed = Observed()
        self._scan()

    @property
    def caches(self) -> bool:
        return self._session is not None

    def refresh(self) -> None:
        """Reads the policy again if it may have changed. It is quick enough for every step."""
        if not self._unchanged():
            self._scan()

    def phase(self, training: bool) -> Phase:
        return self._observed.training if training else self._observed.evaluation

    def cache_of(self, prefix: Prefix, half: bool, training: bool) -> GraphCache:
        """The cache in front of a prefix. `half` says that it computes in 16 bits."""
        assert self._session is not None
        return GraphCache(prefix, self._session, None, None, half, self.phase(training))

    def describe(self, notes: Sequence[str]) -> str:
        """The text of the plan, with a backend's further sentences."""
        # A step has no option frozen_dropout, so the plan must not advise it.
        plan = Plan.of([self._observed], False, notes, self._session)
        return "\n".join(plan.lines()) or "The step has not been called yet."

    def _scan(self) -> None:
        self.items: Sequence[Item] = self._place.scope().items()
        self.policy = frozenset((item.path, item.state) for item in self.items)
        self._unchanged = watch(self._place.layer())
