"""What the parts of the conformance suite share."""

from typing import Any

import pytest

from unifreeze import Block
from unifreeze.testing._fixtures import need_engine


class Suite:
    engine: str  # the backend's name among the entry points

    @pytest.fixture(autouse=True)
    def _engine_works(self, request: pytest.FixtureRequest) -> None:
        need_engine(self.engine, request.config)


def arrays_of(block: Block) -> dict[str, Any]:
    return {p.path: p.numpy() for p in block.parameters()}


def changed(block: Block, before: dict[str, Any]) -> set[str]:
    return {p for p, now in arrays_of(block).items() if now.tobytes() != before[p].tobytes()}
