"""`python -m perf`, and how it accounts for time, on a clock that the tests move."""

import json
import logging
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import unifreeze as uf
from perf import __main__ as command
from perf import cases
from perf.contenders import Contender, Epochs, Fits, Group, Slowed
from perf.measuring import measure
from support import mlp_spec, vectors
from unifreeze.bench._result import read_result
from unifreeze.bench._statistics import Ratio

FIXTURE = Path(__file__).parents[1] / "fixtures" / "bench-v1.json"


def perf(*arguments):
    return CliRunner().invoke(command.main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def spent(monkeypatch):
    """The clock is the sum of this list, and reading it takes a microsecond."""
    seconds = [0.0]

    def clock():
        seconds[:] = [sum(seconds) + 1e-6]
        return seconds[0]

    monkeypatch.setattr("time.perf_counter", clock)
    return seconds


class Steady(Contender):
    def __init__(self):
        self.losses = [1.0] * 3

    def sample(self, repeats):
        return 0.01


@pytest.mark.parametrize(("share", "verdict"), [(0, "pass"), (0.15, "regression")])
def test_a_planted_slowdown_is_measured_and_flagged(spent, share, verdict):
    group = Group("", lambda who, _: Slowed(Steady(), share * (who == "unifreeze")), 60)
    (row,) = measure(cases.select(["torch/transformer/head"]), group, 60)
    assert row.ratio.median == pytest.approx(1 + share, abs=1e-3)
    assert row.control.median == pytest.approx(1, abs=1e-3)
    assert row.verdict == verdict


def test_a_fit_is_timed_by_the_epoch_without_its_compilation(uf_engine, spent, monkeypatch):
    trainer = uf.Trainer(uf.build(mlp_spec(), engine=uf_engine))
    trainer.step(*vectors())

    def fit(*_, **__):
        spent.append(25)
        logging.getLogger("unifreeze").debug("Traced", extra={"compile_seconds": 5})
        return []

    monkeypatch.setattr(trainer, "fit", fit)
    fits = Fits(trainer, vectors(), 4, epochs=10)
    assert fits.sample(1) == pytest.approx(2, abs=1e-3)
    assert fits.compile_seconds == 5


def test_a_baseline_epoch_is_scaled_from_some_steps_and_takes_the_order_of_fit(uf_engine, spent):
    def trainer():
        return uf.Trainer(uf.build(mlp_spec(), engine=uf_engine), optimizer=uf.optim.SGD(0.5))

    class Loop:
        inner = trainer()

        def step(self, x, y):
            spent.append(3)
            return self.inner.step(x, y)

        def wait(self):
            pass

    epochs = Epochs(Loop(), vectors(20), batch_size=4, steps_per_sample=2)
    assert [epochs.sample(1) for _ in range(4)] == pytest.approx([15] * 4, abs=0.1)
    history = trainer().fit(vectors(20), epochs=2, batch_size=4)
    np.testing.assert_allclose(epochs.losses, [epoch["loss"] for epoch in history], atol=1e-5)


def test_patterns_choose_cases_and_a_mistyped_one_is_an_error():
    assert [case.name for case in cases.select(["*/rows/vs-mask"])] == [
        f"{engine}/rows/vs-mask" for engine in cases.ENGINES
    ]
    assert len(perf("list", "jax/mlp").stdout.splitlines()) == 9
    done = perf("run", "jax/mlp", "jax/mpl/head")
    assert done.exit_code == 2
    assert "jax/mlp/head" in done.stderr


def test_the_gate_counts_in_a_fresh_process_and_exits_by_its_verdict():
    pytest.importorskip("unifreeze_torch", exc_type=ImportError)
    done = perf("gate", "torch/mlp/biases", "--no-timing", "--plant", "gradients", "--threads", 1)
    assert done.exit_code == 3
    assert "bytes of gradients for frozen values" in done.stdout


@pytest.mark.parametrize(
    ("medians", "faults", "code"),
    [([1.4, 0.9, 1.0], (), 0), ([1.4, 0.9, 1.2], (), 3), ([0.8, 0.9, 1.0], ("wasted bytes",), 3)],
)
def test_the_gate_takes_the_middle_process_and_any_fault(monkeypatch, medians, faults, code):
    result = read_result(FIXTURE)
    plain = replace(result.rows[0], limit=1.1, control=None, drift=None, faults=())
    rows = [replace(plain, ratio=Ratio(m, m - 0.01, m + 0.01, 9)) for m in medians]
    rows[0] = replace(rows[0], faults=faults)
    monkeypatch.setattr(command, "run_apart", lambda *_: replace(result, rows=(rows.pop(),)))
    assert perf("gate", "jax/wide").exit_code == code
    assert not rows


def test_the_gate_covers_two_sizes_on_each_engine_with_and_without_the_cap(monkeypatch):
    ran = []

    def run(command, env, **_):
        capped = env.get("ONEDNN_MAX_CPU_ISA") == "AVX2" and "max_isa=AVX2" in env["XLA_FLAGS"]
        ran.extend((name, capped) for name in json.loads(command[3])["names"] if "/gate" in name)
        return subprocess.CompletedProcess(command, 1)

    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.setattr(cases, "_CAPS", ("", cases.CAP))
    monkeypatch.setattr(subprocess, "run", run)
    perf("gate")
    assert sorted(ran) == sorted(
        (f"{engine}/gate{cap}/{pixels}", bool(cap))
        for engine in cases.ENGINES
        for cap in ("", "-avx2")
        for pixels in (96, 128)
    )


def test_the_cases_for_a_device_run_only_with_one_that_is_there(monkeypatch):
    pytest.importorskip("unifreeze_torch", exc_type=ImportError)
    orders = []
    monkeypatch.setattr(command, "run_apart", lambda order, _: orders.append(order))
    with pytest.raises(uf.EngineError, match='no device "cuda:99"'):
        perf("run", "--device", "cuda:99")
    assert perf("run", "torch/device").exit_code == 2
    assert perf("run", "torch/mlp", "--device", "cpu").exit_code == 2
    perf("run", "--device", "cpu")
    (order,) = orders
    assert order.device == "cpu" and order.names == [c.name for c in cases.select(["*/device"])]


def test_a_crash_is_no_verdict(monkeypatch):
    monkeypatch.setattr(command, "run_apart", lambda *_: None)
    done = perf("gate")
    assert done.exit_code == 1
    assert "Crashed: torch/mlp" in done.stdout
    assert "Verdict" not in done.stdout


def test_partial_runs_merge_into_one_table_and_plot(tmp_path):
    result = read_result(FIXTURE)

    def save(file, *names, **changes):
        rows = tuple(replace(result.rows[0], name=name, **changes) for name in names)
        replace(result, rows=rows).save(tmp_path / file)
        return tmp_path / file

    first = save("first.json", "jax/mlp/head", "torch/mlp/head", limit=0.01)
    second = save("second.json", "jax/mlp/head", "mxnet/mlp/all")
    assert perf("report", first, second, "--out", tmp_path / "all.json").exit_code == 3
    rows = json.loads((tmp_path / "all.json").read_text())["rows"]
    assert [(row["name"], row["verdict"]) for row in rows] == [
        ("torch/mlp/head", "regression"),
        ("jax/mlp/head", "pass"),
        ("mxnet/mlp/all", "pass"),
    ]
    assert "| mxnet/mlp/all " in (tmp_path / "all.md").read_text()
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
