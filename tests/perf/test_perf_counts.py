"""The gate on counts: the Trainer against plain engine code, and the faults that counts catch."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from perf import baselines, cases, groups, workloads
from perf.measuring import measure

DEPTH, WIDTH, BATCH = 6, 16, 32


@pytest.fixture
def small(tmp_path):
    return workloads.mlp(tmp_path, DEPTH, WIDTH)


def counted(pattern, group):
    return {row.name.split("/")[2]: row for row in measure(cases.select([pattern]), group, None)}


def test_no_policy_costs_more_than_in_plain_engine_code(uf_engine, small):
    rows = counted(f"{uf_engine}/mlp", groups.steps(small, uf_engine))
    assert {name: row.faults for name, row in rows.items() if row.faults} == {}
    counts = {policy: rows[policy].counts for policy in workloads.POLICIES}
    for policy, found in counts.items():
        trains = small.job(policy).trains
        sizes = [array.nbytes for path, array in small.weights.items() if trains(path)]
        assert rows[policy].loss_gap < 1e-4
        assert found.gradient_bytes <= sum(sizes)
        # Adam's two moments, and a step count.
        assert 2 * sum(sizes) <= found.optimizer_bytes <= 2 * sum(sizes) + 8 * len(sizes)
        assert found.compilations_per_change <= {"torch": 0, "jax": 1, "mxnet": 2}[uf_engine]
        if uf_engine == "jax":
            assert (found.compilations_per_change, found.compilations_per_return) == (1, 0)
    assert 0 < counts["head"].work < counts["prefix"].work < counts["all"].work
    if uf_engine == "torch":  # a weight's gradient and an input's each cost one product
        head, layer = 2 * BATCH * WIDTH * workloads.CLASSES, 2 * BATCH * WIDTH**2
        assert counts["head"].work == head
        assert counts["all"].work == 2 * head + (2 * DEPTH - 1) * layer
    if uf_engine == "mxnet":  # one operator for each map, and one for each activation
        assert counts["all"].work - counts["head"].work == 2 * DEPTH


def test_gradients_that_are_computed_and_thrown_away_are_flagged(uf_engine, small):
    group = replace(groups.steps(small, uf_engine, "gradients"), detour=False)
    row = counted(f"{uf_engine}/mlp/head", group)["head"]
    assert row.verdict == "regression"
    assert row.loss_gap < 1e-4  # so nothing but the counts could tell
    assert row.counts.work >= row.reference.work + 2 * DEPTH
    assert row.counts.frozen_gradient_bytes == 4 * DEPTH * (WIDTH + 1) * WIDTH
    assert row.counts.frozen_optimizer_bytes >= 2 * row.counts.frozen_gradient_bytes


def test_work_and_memory_beyond_the_baselines_are_flagged(uf_engine, tmp_path):
    group = groups.steps(workloads.mlp(tmp_path, DEPTH, 64), uf_engine, "twice")
    row = counted(f"{uf_engine}/mlp/biases", replace(group, detour=False))["biases"]
    assert row.loss_gap < 1e-4
    for count in ("forward FLOPs", "activation bytes", "peak tensor bytes"):
        assert any(count in fault for fault in row.faults), count


def test_a_recompilation_in_every_step_is_flagged(uf_engine, tmp_path):
    group = groups.steps(workloads.mlp(tmp_path, depth=1), uf_engine, "recompile")
    row = counted(f"{uf_engine}/mlp/all", replace(group, detour=False))["all"]
    assert row.verdict == "regression"
    times = row.counts.compilations_per_step
    compiled = "1 compilation" if times == 1 else f"{times} compilations"
    assert row.faults == (f"{compiled} in a step that changed nothing",)


def test_a_baseline_that_trains_other_values_is_flagged(uf_engine, small, monkeypatch):
    job = small.job("all")
    monkeypatch.setattr(workloads.Workload, "job", lambda self, policy: job)
    group = replace(groups.steps(small, uf_engine), detour=False)
    (fault,) = counted(f"{uf_engine}/mlp/head", group)["head"].faults
    assert fault.startswith("losses of")


def test_rows_match_a_gradient_mask_and_hold_state_for_themselves_only(uf_engine):
    row = counted(f"{uf_engine}/rows/vs-mask", groups.rows(uf_engine, shape=(500, 8)))["vs-mask"]
    assert row.faults == ()
    assert row.counts.optimizer_bytes <= 2 * groups.TRAINABLE_ROWS * 8 * 4 + 8


def two_layers(folder):
    """MiniLM without its last four layers, which repeat the second."""

    def first_two(weights):
        return {
            path: each for path, each in weights.items() if not re.search(r"layer\.[2-5]", path)
        }

    whole, config, file = (
        workloads.transformer(folder),
        folder / "config.json",
        folder / "model.safetensors",
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    weights = first_two(load_file(file))
    file.unlink()
    save_file(weights, file)
    return replace(whole, weights=first_two(whole.weights), stages=whole.stages[:3])


@pytest.mark.parametrize(("name", "policy"), [("resnet", "prefix"), ("transformer", "biases")])
def test_real_models_cost_no_more_than_in_plain_engine_code(uf_engine, tmp_path, name, policy):
    make = {"resnet": workloads.resnet, "transformer": two_layers}[name]
    workload = replace(make(tmp_path), batch_size=2)
    row = counted(f"{uf_engine}/{name}/{policy}", groups.steps(workload, uf_engine))[policy]
    assert row.faults == ()


def test_each_policy_means_the_same_to_both_sides(small):
    for engine in uf.engines()[:1]:
        for policy in workloads.POLICIES:
            flags = small.build(engine).apply_policy(small.policy(policy)).get_trainable()
            assert flags == {path: small.job(policy).trains(path) for path in small.weights}
    trained = [sum(map(small.job(p).trains, small.weights)) for p in workloads.POLICIES]
    assert trained == [14, 4, 2, 10, 7]


def test_baselines_hold_no_unifreeze():
    imported = set()
    for file in Path(baselines.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert {"torch", "jax", "mxnet"} <= imported
    ours = {name for name in imported if name.startswith(("unifreeze", "perf"))}
    assert all(name.startswith("perf.baselines") for name in ours)
