"""`python -m perf figures`: the docs show what was measured, at one commit, failures included."""

import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner

from perf import cases, figures, tables
from perf.measured import Measured
from unifreeze.bench._result import Result, Row, Side
from unifreeze.bench._statistics import Ratio


@pytest.mark.parametrize("page", tables.PAGES)
def test_the_tables_of_the_docs_are_the_saved_figures(page):
    text = (figures.ROOT / page).read_text(encoding="utf-8")
    assert "<!-- figures: " in text
    assert tables.filled(text, Measured.read(figures.ROOT / figures.SAVED)) == text


def test_every_table_is_on_a_page_and_every_time_is_a_case():
    pages = "".join((figures.ROOT / page).read_text(encoding="utf-8") for page in tables.PAGES)
    assert [name for name in tables.TABLES if f"<!-- figures: {name} -->" not in pages] == []
    timed = {name for name in tables.names() if name.startswith(cases.ENGINES)}
    assert timed <= {case.name for case in cases.select(["*"])}


def row(name, low, median, high):
    (case,) = cases.select([name])
    sides = Side(case.subject), Side(case.reference)
    return Row(name, "", *sides, case.limit, Ratio(median, low, high, 8), Ratio(1, 0.9, 1.1, 8))


def shown(table, *rows):
    page = f"<!-- figures: {table} -->\nstale\n<!-- end -->"
    return tables.filled(page, Measured({}, {each.name: each for each in rows}))


def test_a_failed_bar_is_shown_and_no_gain_is_claimed_within_the_noise():
    slow = row("torch/text-minilm/head", 0.2, 0.25, 0.5)
    assert "| 4.0 (2.0 to 5.0) | 8: **failed** | 0.90 to 1.10 |" in shown("texts", slow)
    assert "| not measured |" in shown("texts", slow)
    assert "MiniLM | 4.0 |" in shown("headlines", slow)
    assert "| no gain (1.25) |" in shown("headlines", row("torch/crops/fresh", 0.7, 0.8, 1.01))
    assert "MiniLM | **failed** |" in shown("headlines", replace(slow, faults=("other losses",)))


def test_it_goes_on_where_it_stopped_but_mixes_no_commits(tmp_path, monkeypatch):
    (tmp_path / "docs/images").mkdir(parents=True)
    for page in tables.PAGES:
        shutil.copy(figures.ROOT / page, tmp_path / page)
    orders, setting = [], {"Commit": "first"}

    def run_apart(order, threads):
        orders.append(order.names[0])
        return Result(tuple(row(name, 0.09, 0.1, 0.11) for name in order.names))

    def measure(*patterns):
        return CliRunner().invoke(figures.figures, patterns, catch_exceptions=False)

    monkeypatch.setattr(figures, "ROOT", tmp_path)
    monkeypatch.setattr(figures, "run_apart", run_apart)
    monkeypatch.setattr(figures, "_setting", setting.copy)
    done = measure("jax/nnx")
    assert done.exit_code == 1 and "Not measured yet: torch/text-minilm" in done.stdout
    measure("jax/nnx", "jax/linen")
    assert orders == ["jax/nnx/own-step", "jax/linen/own-step"]
    assert "an encoder | 10.0 |" in (tmp_path / "README.md").read_text()
    setting["Commit"] = "second"
    measure("jax/linen")
    assert "an encoder | not measured |" in (tmp_path / "README.md").read_text()
    assert "--banking77" in measure().stderr and len(orders) == 3
