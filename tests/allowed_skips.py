"""A pytest plugin whose `--allowed-skips` fails a run for each skip that no list allows.

A missing library turns tests into skips, and the run would still pass. A list has a reason on each
line, in which `*` stands for any text. Lines that start with `#` are comments.
"""

import re
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--allowed-skips",
        action="append",
        default=[],
        metavar="FILE",
        help="Fail the run for a skip whose reason is not in this file. It may be given again.",
    )


def pytest_configure(config):
    files = config.getoption("--allowed-skips")
    is_worker = hasattr(config, "workerinput")  # xdist hands its reports to the main process
    if files and not is_worker:
        patterns = [pattern for file in files for pattern in read_patterns(Path(file))]
        config.pluginmanager.register(SkipCheck(patterns))


def read_patterns(file: Path) -> list[re.Pattern[str]]:
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8").splitlines()]
    except OSError as error:
        raise pytest.UsageError(f'Cannot read the list "{file}": {error.strerror}.') from None
    reasons = [line for line in lines if line and not line.startswith("#")]
    return [re.compile(re.escape(reason).replace(r"\*", ".*"), re.DOTALL) for reason in reasons]


class SkipCheck:
    def __init__(self, patterns: list[re.Pattern[str]]):
        self.patterns = patterns
        self.unlisted: dict[str, str] = {}  # the reason of each test or file

    def pytest_collectreport(self, report):
        self.check(report)

    def pytest_runtest_logreport(self, report):
        self.check(report)

    def check(self, report):
        if not report.skipped or hasattr(report, "wasxfail"):
            return
        _file, _line, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if not any(pattern.fullmatch(reason) for pattern in self.patterns):
            self.unlisted[report.nodeid] = reason

    def pytest_sessionfinish(self, session):
        if self.unlisted and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.unlisted:
            terminalreporter.section("skips that --allowed-skips does not allow", red=True)
        for name, reason in sorted(self.unlisted.items()):
            terminalreporter.line(f"UNLISTED {name}: {reason}")
