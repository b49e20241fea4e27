"""Where the frozen prefix was seen to end, and why, in words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from unifreeze_torch._prefix._operations import name_of
from unifreeze_torch._prefix._origins import CONSTANT, FLAGGED, MIXED, RANDOM, TRAINED, Origin
from unifreeze_torch._prefix._recipes import Node
from unifreeze_torch._prefix._survey import Survey

_LISTED = 3
_NONE = "There is no frozen prefix to cache: it would end"
_WHY = {
    MIXED: "which depends on other examples of the batch",
    RANDOM: "which is random (frozen_dropout=False switches dropout off)",
    FLAGGED: "which asks for the gradient of an activation",
    TRAINED: "which depends on a trainable value or on moving statistics",
}


class Cause(NamedTuple):
    """The operation that needs a value. None stands for any other reader."""

    func: Any = None
    origin: Origin = CONSTANT
    known: bool = False
    operands: Sequence[Any] = ()

    def words(self, survey: Survey) -> str:
        if self.func is None:
            return "where its result is returned, kept, or read from outside Python"
        layer = survey.running()
        where = f"at {name_of(self.func)}" + f' in "{layer}"' * bool(layer)
        for path in (survey.path_of(t) for t in self.operands if t.requires_grad):
            if path:
                return f'{where}, since "{path}" trains'
        if self.origin in _WHY:
            return f"{where}, {_WHY[self.origin]}"
        return f"{where}, which " + (
            "reads the values, writes to shared memory or may mix examples"
            if self.known
            else "unifreeze does not know to be free of effects"
        )


class Edges:
    """Those of the latest call that had any."""

    def __init__(self) -> None:
        self._words: dict[Any, str] = {}
        self._latest: dict[str, None] = {}
        self._now: dict[str, None] = {}

    def note(self, survey: Survey, node: Node | None, cause: Cause) -> None:
        """Without a node, `cause` is the first thing that the data met, and could not pass."""
        if (key := (node and node.weight, cause.func, cause.origin)) not in self._words:
            start = f'The frozen prefix ends after "{node.weight}",' if node else _NONE
            self._words[key] = f"{start} {cause.words(survey)}."
        self._now[self._words[key]] = None

    def end_call(self) -> None:
        ends = {words: None for words in self._now if not words.startswith(_NONE)}
        self._latest, self._now = ends or self._now or self._latest, {}

    def notes(self) -> list[str]:
        notes, more = list(self._latest)[:_LISTED], len(self._latest) - _LISTED
        return notes + [f"It ends in {more} more places."] * (more > 0)
