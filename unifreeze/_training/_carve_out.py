"""The one exception to "loaded values are frozen": training a model that is wholly loaded."""

import logging

from unifreeze._state import lift
from unifreeze._tree._commit import Changes
from unifreeze._tree._scan import Scope

logger = logging.getLogger("unifreeze")


def carve_out(scope: Scope) -> Changes:
    """Lifts the default, and only the default, where it keeps a loaded block from training."""
    learnable = [entry for entry in scope.entries if entry.learnable]
    if any(entry.state.free for entry in learnable) or not scope.was_loaded:
        return {}
    cause = "a Trainer, which found nothing else to train"
    changes = {entry: lift(entry.record, cause) for entry in scope.entries}
    released = sum(entry.resolve(changes[entry]).free for entry in learnable)
    if not released:
        return {}
    logger.info(
        "All of %s was loaded and nothing would train, so the default that loaded values are "
        "frozen is lifted: %d of its %d learnable values now train.",
        *(scope.title, released, len(learnable)),
    )
    return changes
