"""A pytest plugin for testing code and policies on every engine, and a suite for backends."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}._{part}" for part in ("build", "ops", "step", "view"))
)

from unifreeze.testing._agreement import assert_engines_agree  # noqa: E402
from unifreeze.testing._build import BuildConformance  # noqa: E402
from unifreeze.testing._fixtures import (  # noqa: E402
    pytest_addoption,
    pytest_configure,
    uf_device,
    uf_engine,
)
from unifreeze.testing._gate import pytest_terminal_summary, uf_bench  # noqa: E402
from unifreeze.testing._ops import OpsConformance  # noqa: E402
from unifreeze.testing._step import StepConformance  # noqa: E402
from unifreeze.testing._view import ViewConformance  # noqa: E402

__all__ = [
    "BuildConformance",
    "OpsConformance",
    "StepConformance",
    "ViewConformance",
    "assert_engines_agree",
    "pytest_addoption",
    "pytest_configure",
    "pytest_terminal_summary",
    "uf_bench",
    "uf_device",
    "uf_engine",
]
