"""The `uf_engine` fixture and its option."""

import pytest

from unifreeze._engines import probe, registered


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds `--uf-require`."""
    parser.addoption(
        "--uf-require",
        default="",
        metavar="ENGINES",
        help="comma-separated engines whose absence fails their tests instead of skipping them",
    )


@pytest.fixture(params=list(registered()))
def uf_engine(request: pytest.FixtureRequest) -> str:
    """Each engine's name in turn. A missing engine is a skip, or a failure if it is required."""
    name: str = request.param
    if isinstance(fault := probe(name), str):
        if name in request.config.getoption("--uf-require").split(","):
            pytest.fail(f"{name} is required, but does not work here. {fault}", pytrace=False)
        pytest.skip(f"{name} does not work here. {fault}")
    return name
