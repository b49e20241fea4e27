"""`python -m perf heads`: which examples each side gets, and the verdict on its results."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from perf import heads


def compare(out, *arguments):
    return CliRunner().invoke(heads.heads, [*arguments, "--out", str(out)], catch_exceptions=False)


def outcome(accuracy, seconds):
    return {"accuracy": accuracy, "seconds": seconds, "choice": "last block"}


def test_a_row_runs_once_and_its_search_gets_no_test_example(tmp_path, monkeypatch):
    seen = []

    def contender(files):
        seen.append((dict(np.load(files.both)), dict(np.load(files.training))))
        return outcome(0.5, 2)

    monkeypatch.setattr(heads, "CONTENDERS", dict.fromkeys(heads.CONTENDERS, contender))
    out = tmp_path / "heads.json"
    assert compare(out, "digits/200", "--no-search").exit_code == 4 and len(seen) == 2
    assert "| digits | 200 | 50.0% |" in compare(out, "dig*/2*").stdout and len(seen) == 3
    both, searched = seen[-1]
    np.testing.assert_array_equal(both["x_train"], searched["x"])
    assert not {x.tobytes() for x in both["x_test"]} & {x.tobytes() for x in searched["x"]}
    assert "matches none" in compare(out, "digit").stderr
    assert "--banking77" in compare(out, "banking20/200").stderr


@pytest.mark.parametrize(
    ("first_row", "missed"),
    [
        ({}, None),
        ({"finetune": outcome(0.885, 12.5)}, None),
        ({"finetune": outcome(0.884, 10)}, "worst row"),
        ({"finetune": outcome(0.9, 12.6)}, "finetune takes"),
        ({"search": outcome(0.82, 100)}, "search and finetune"),
        ({"search": outcome(0.91, 301)}, "search takes"),
    ],
)
def test_each_bar_can_fail_the_comparison(tmp_path, first_row, missed):
    usual = {"baseline": outcome(0.9, 10), "finetune": outcome(0.9, 10)}
    results = dict.fromkeys(heads.ROWS, usual | {"search": outcome(0.91, 100)})
    results[heads.ROWS[0]] = results[heads.ROWS[0]] | first_row
    (tmp_path / "heads.json").write_text(json.dumps(results))
    done = compare(tmp_path / "heads.json")
    failed = [line for line in done.stdout.splitlines() if line.endswith("MISSED")]
    assert done.exit_code == (3 if missed else 0)
    assert [missed in line for line in failed] == ([True] if missed else [])
