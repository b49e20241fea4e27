"""The `uf_engine` fixture, and the plugin's options."""

import pytest

from unifreeze._engines import probe, registered
from unifreeze.testing._bench import SAVE


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds `--uf-require` and `--uf-bench-save`."""
    parser.addoption(
        "--uf-require",
        default="",
        metavar="ENGINES",
        help="comma-separated engines whose absence fails their tests instead of skipping them",
    )
    parser.addoption(SAVE, action="store_true", help="write the baselines of uf_bench")


def pytest_configure(config: pytest.Config) -> None:
    """Refuses a mistyped `--uf-require`, which would otherwise require nothing."""
    if unknown := sorted(_required(config).difference(registered())):
        raise pytest.UsageError(
            f"--uf-require: there is no engine {unknown[0]!r}. "
            f"Choose from: {', '.join(registered())}."
        )


@pytest.fixture(params=list(registered()))
def uf_engine(request: pytest.FixtureRequest) -> str:
    """Each engine's name in turn. A missing engine is a skip, or a failure if it is required."""
    need_engine(request.param, request.config)
    return request.param


def need_engine(name: str, config: pytest.Config) -> None:
    if name not in registered():
        pytest.fail(
            f"No backend is registered as {name!r}. Name it under the entry-point group "
            '"unifreeze.backends", and install the package.',
            pytrace=False,
        )
    if isinstance(fault := probe(name), str):
        if name in _required(config):
            pytest.fail(f"{name} is required, but does not work here. {fault}", pytrace=False)
        pytest.skip(f"{name} does not work here. {fault}")


def _required(config: pytest.Config) -> set[str]:
    return {name.strip() for name in config.getoption("--uf-require").split(",")} - {""}
