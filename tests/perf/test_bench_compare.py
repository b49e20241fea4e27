"""`unifreeze.bench.compare`, its saved results, and `unifreeze bench`."""

import gc
import json
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import unifreeze as uf
from support import mlp_spec, vectors
from support.architectures import BY_NAME, opened_base
from unifreeze import nn
from unifreeze._cli import main
from unifreeze.bench import _compare
from unifreeze.bench._result import Result, held_to, read_result
from unifreeze.bench._statistics import Ratio

FIXTURE = Path(__file__).parents[1] / "fixtures" / "bench-v1.json"
HEAD = uf.Policy().freeze().unfreeze("fc")


def counted(engine, policies, **options):
    def make():
        return uf.build(mlp_spec(), engine=engine)

    return uf.bench.compare(make, vectors(), policies, timing=False, **options)


def never():
    pytest.fail("The mistake should show before any model is made.")


def test_counts_follow_the_policy_and_gate_against_a_saved_run(uf_engine, tmp_path):
    file = tmp_path / "runs" / "before.json"
    result = counted(uf_engine, {"mine": HEAD})
    result.save(file)
    assert result.verdict == "pass"
    assert json.loads(file.read_text()) == result.to_dict()
    (row,) = result.to_dict()["rows"]
    assert row["counts"]["gradient_bytes"] == 4 * (8 * 3 + 3)
    assert row["counts"]["work"] < row["reference"]["work"]
    assert row["ratio"] is None

    assert counted(uf_engine, {"mine": HEAD}, baseline=file).verdict == "pass"
    worse = counted(uf_engine, {"mine": HEAD.unfreeze("b")}, baseline=file)
    assert worse.verdict == "regression"
    assert str(worse).startswith('- mine: the policy of "b" changed from frozen to free\n')
    assert "mine: gradient bytes rose from 108 to 396 (+267%)" in str(worse)


def test_state_that_a_frozen_value_keeps_is_a_regression(uf_engine, monkeypatch):
    from unifreeze._training import _optimizer_state as _ledger

    work = _ledger.Work
    every_key = frozenset(map(str, range(100)))
    monkeypatch.setattr(_ledger, "Work", lambda *parts: replace(work(*parts), paused=every_key))
    result = counted(uf_engine, {"head": HEAD})
    assert result.verdict == "regression"
    assert "bytes of optimizer state for frozen values" in str(result)


def test_a_policy_slower_than_training_everything_is_a_regression(uf_engine, monkeypatch):
    def sample(training, repeats):
        training._sample(1)
        return 0.02 if training._block["a.bias"].frozen else 0.01

    monkeypatch.setattr(_compare._Training, "sample", sample)
    result = uf.bench.compare(
        lambda: uf.build(mlp_spec(), engine=uf_engine), vectors(), {"h": HEAD}
    )
    (row,) = result.rows
    assert (row.ratio.median, row.control.median, result.verdict) == (2, 1, "regression")
    assert gc.get_freeze_count()  # what conftest.py has frozen stays so


def test_a_version_1_file_opens_whole_and_lacks_only_the_later_counts():
    expected = json.loads(FIXTURE.read_text()) | {"version": 3}
    later = dict.fromkeys(
        ("forward_work", "activation_bytes", "peak_tensor_bytes", "retained_bytes")
    )
    expected["rows"][0]["counts"] |= later | {"notes": [], "policy": {}, "by_layer": {}}
    for side in ("subject", "reference"):
        expected["rows"][0][side]["choice_seconds"] = None
    expected["rows"][0]["counts"] |= {"retained_nodes": None, "needless_rows": []}
    assert read_result(FIXTURE).to_dict() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(tmp_path, encoding):
    (tmp_path / "a.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert read_result(tmp_path / "a.json") == read_result(FIXTURE)


@pytest.mark.parametrize(
    ("median", "verdict"), [(0.5, "pass"), (0.525, "inconclusive"), (0.575, "regression")]
)
def test_a_baseline_is_compared_by_ratio_and_never_by_seconds(median, verdict):
    before = read_result(FIXTURE)
    row = before.rows[0]
    ratio = Ratio(median, median * 0.99, median * 1.01, 64)
    now = replace(row, ratio=ratio, subject=replace(row.subject, seconds=100.0))
    assert held_to(Result((now,)), before, 0.05).verdict == verdict


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 4', "Upgrade unifreeze"),
        ('"unifreeze-bench"', '"other"', "not a benchmark result"),
        ('"rows": [', '"rows": ', "is damaged"),
        ('"rows"', '"other"', r"result\.rows is missing"),
        ('"median": 0.5', '"median": "half"', r"rows\[0\]\.ratio\.median is 'half'"),
        ('"median": 0.5', '"median": NaN', "median is nan"),
        ('"median": 0.5', '"median": 0', "no ratio"),
    ],
)
def test_a_bad_baseline_is_named_before_anything_runs(tmp_path, old, new, message):
    (tmp_path / "a.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(uf.DataError, match=message):
        uf.bench.compare(never, vectors(), {"head": HEAD}, baseline=tmp_path / "a.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"baseline": "absent.json"}, "Cannot read"),
        ({"baseline": {}}, "is a path"),
        ({"policies": {}}, "at least one"),
        ({"policies": [HEAD]}, "at least one"),
        ({"policies": {"head": "fc"}}, "uf.Policy"),
        ({"tolerance": -1}, "tolerance is a share"),
        ({"batch": vectors()[0]}, r"\(x, y\) pair"),
        ({"make_block": mlp_spec()}, "must be a function"),
        ({"make_block": mlp_spec}, "From make_block, compare takes a Block, not a Sequential"),
    ],
)
def test_mistakes_are_named(change, message):
    arguments = {"make_block": never, "batch": vectors(), "policies": {"head": HEAD}}
    with pytest.raises(uf.UnifreezeError, match=message):
        uf.bench.compare(**arguments | change)


def test_a_baseline_of_other_policies_or_inputs_is_refused(uf_engine):
    with pytest.raises(uf.DataError, match="holds head, but this run measures mine"):
        counted(uf_engine, {"mine": HEAD}, baseline=FIXTURE)
    with pytest.raises(uf.DataError, match=r"\(32, 5\).*but this run has.*\(8, 5\)"):
        counted(uf_engine, {"head": HEAD}, baseline=FIXTURE)


def test_one_model_for_every_policy_is_refused_and_left_alone(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine)
    for make in (lambda: block, lambda: uf.build(nn.Sequential(fc=block))):
        with pytest.raises(uf.UnifreezeError, match="same model twice"):
            uf.bench.compare(make, vectors(), {"head": HEAD})
    assert all(block.get_trainable().values())


def test_a_name_stays_text_in_the_table():
    row = replace(read_result(FIXTURE).rows[0], name="a|<b>\n\x1b[31m*")
    assert "| a\\|\\<b>  \\[31m\\* |" in str(Result((row,)))


def test_the_command_measures_a_saved_model_and_exits_by_its_verdict(uf_engine, tmp_path):
    model, policy, out = (tmp_path / name for name in ("m.safetensors", "p.toml", "out.json"))
    uf.build(mlp_spec(), engine=uf_engine).save(model)

    def bench(*more):
        fixed = "bench", "--model", model, "--engine", uf_engine, "--no-timing"
        return CliRunner().invoke(main, list(map(str, (*fixed, *more))), catch_exceptions=False)

    HEAD.save(policy)
    done = bench("--policy", policy, "--out", out, "--json")
    assert done.exit_code == 0
    assert json.loads(done.stdout) == json.loads(out.read_text())
    HEAD.unfreeze("b").save(policy)
    assert bench("--policy", policy, "--baseline", out).exit_code == 3
    done = bench("--unfreeze", "fcc")
    assert done.exit_code == 2
    assert "Nearest: fc" in done.stderr


@pytest.mark.parametrize(
    "name",
    [
        "MPNetModel",  # no logits, and only the pooler's output reads its last layer
        "BartForConditionalGeneration",  # a buffer comes first
        "T5ForConditionalGeneration",  # needs inputs for the decoder
    ],
)
def test_the_command_finds_inputs_and_a_loss_for_a_native_model(name, tmp_path):
    opened_base(BY_NAME[name], tmp_path)
    words = "bench", "--model", str(tmp_path), "--engine", "torch", "--no-timing", "--length", "4"
    done = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert all(row["counts"]["gradient_bytes"] for row in json.loads(done.stdout)["rows"])
