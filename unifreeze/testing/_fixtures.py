"""The plugin's fixtures and options, and what the parts of the conformance suite share."""

from functools import cache
from typing import Any

import pytest

from unifreeze._block import Block
from unifreeze._create import build
from unifreeze._engines import probe, registered
from unifreeze._errors import EngineError
from unifreeze.nn import Linear
from unifreeze.testing._gate import SAVE


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds `--uf-require`, `--uf-device` and `--uf-bench-save`."""
    parser.addoption(
        "--uf-require",
        default="",
        metavar="ENGINES",
        help="comma-separated engines whose absence fails their tests instead of skipping them",
    )
    parser.addoption("--uf-device", metavar="NAME", help="what uf_device gives, such as cuda")
    parser.addoption(SAVE, action="store_true", help="write the baselines of uf_bench")


def pytest_configure(config: pytest.Config) -> None:
    """Refuses a mistyped `--uf-require` or a missing device, which would only skip tests."""
    if unknown := sorted(_required(config).difference(registered())):
        raise pytest.UsageError(
            f"--uf-require: there is no engine {unknown[0]!r}. "
            f"Choose from: {', '.join(registered())}."
        )
    device = config.getoption("--uf-device")
    if device and all(_why_missing(device, engine) for engine in registered()):
        reasons = "\n".join(_why_missing(device, engine) for engine in registered())
        raise pytest.UsageError(f'--uf-device: no engine has "{device}" here.\n{reasons}')


@pytest.fixture(params=list(registered()))
def uf_engine(request: pytest.FixtureRequest) -> str:
    """Each engine's name in turn. A missing engine is a skip, or a failure if it is required."""
    need_engine(request.param, request.config)
    return request.param


@pytest.fixture
def uf_device(request: pytest.FixtureRequest, uf_engine: str) -> str:
    """The device of `--uf-device`, or "cpu". An engine without it counts as missing."""
    device = request.config.getoption("--uf-device") or "cpu"
    if reason := _why_missing(device, uf_engine):
        if uf_engine in _required(request.config):
            pytest.fail(f"{uf_engine} is required. {reason}", pytrace=False)
        pytest.skip(reason)
    return device


@cache
def _why_missing(device: str, engine: str) -> str:
    try:
        build(Linear(1, 1), engine=engine, device=device)
    except EngineError as error:
        return str(error)
    return ""


def need_engine(name: str, config: pytest.Config) -> None:
    if name not in registered():
        pytest.fail(
            f"No backend is registered as {name!r}. Name it under the entry-point group "
            '"unifreeze.backends", and install the package.',
            pytrace=False,
        )
    fault = probe(name)
    if isinstance(fault, str):
        if name in _required(config):
            pytest.fail(f"{name} is required, but does not work here. {fault}", pytrace=False)
        pytest.skip(f"{name} does not work here. {fault}")


def _required(config: pytest.Config) -> set[str]:
    return {name.strip() for name in config.getoption("--uf-require").split(",")} - {""}


class Suite:
    engine: str  # the backend's name among the entry points

    @pytest.fixture(autouse=True)
    def _engine_works(self, request: pytest.FixtureRequest) -> None:
        need_engine(self.engine, request.config)


def arrays_of(block: Block) -> dict[str, Any]:
    return {p.path: p.numpy() for p in block.parameters()}


def changed(block: Block, before: dict[str, Any]) -> set[str]:
    return {p for p, now in arrays_of(block).items() if now.tobytes() != before[p].tobytes()}
