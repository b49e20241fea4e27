"""On a torch whose internals have moved, training gives plain torch's values or raises by name."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import unifreeze as uf
from support import other_torch
from support.fast import Net, compared, examples, hits_in
from unifreeze_torch import _internals
from unifreeze_torch._internals import Feature
from unifreeze_torch._prefix import _self_check

ASIDE = other_torch.names_beside_training()
ALL_ASIDE = "missing:" + "|".join(ASIDE)
FAULTS = [f"missing:{name}" for name in other_torch.private_names() if name not in ASIDE]
FAULTS += [f"idle:{name}" for name in dict.fromkeys(other_torch.patched_names())]
GENERATOR = _internals.SEGMENT.name


@pytest.fixture(scope="module")
def results():
    command = [sys.executable, other_torch.__file__, "none", ALL_ASIDE, *FAULTS]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {result["fault"]: result for result in map(json.loads, lines)}


def test_the_model_reaches_every_fast_path_on_this_torch(results):
    result = results["none"]
    assert set(result["outcomes"].values()) == {"same"} and not result["warnings"]
    for plan in result["plans"].values():
        assert hits_in(plan) and "keep no input" in plan and "Turned off" not in plan
        assert "Frozen convolutions run" in plan


def test_training_needs_none_of_the_names_for_files_processes_and_counts(results):
    result = results[ALL_ASIDE]
    assert len(ASIDE) > 20
    assert set(result["outcomes"].values()) == {"same"} and not result["warnings"]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_values_are_plain_torchs_or_the_fault_is_named(results, fault):
    for outcome in results[fault]["outcomes"].values():
        assert outcome == "same" or outcome.startswith(f"EngineError: On torch {torch.__version__}")


@pytest.mark.parametrize(
    ("fault", "feature"),
    [
        (f"idle:{GENERATOR}", Feature.WATCHING),
        ("idle:forward", Feature.WATCHING),
        ("idle:_call_impl", Feature.LAYER_CALLS),
        ("idle:numpy", Feature.LAZY),
        ("idle:_maybe_set_eval_frame", Feature.COMPILED),
        ("missing:_make_wrapper_subclass", Feature.LAZY),
        ("missing:_len_torch_dispatch_stack", Feature.WATCHING),
    ],
)
def test_what_fails_is_turned_off_with_one_warning_and_a_line_in_the_plan(results, fault, feature):
    result = results[fault]
    assert result["outcomes"]["fast"] == result["outcomes"]["fit"] == "same"
    assert [feature.value in warning for warning in result["warnings"]] == [True]
    assert f"Turned off by its self-check: {feature.value}" in result["plans"]["fast"]


def test_what_would_change_the_result_raises(results):
    assert "frozen_dropout=False" in results[f"idle:{GENERATOR}"]["outcomes"]["fit quiet"]
    assert "use_reentrant=False" in results["idle:apply"]["outcomes"]["fast reentrant"]


def test_no_other_file_names_anything_private_of_torch():
    samples = (
        torch,
        nn.Module(),
        torch.Tensor,
        nn.parallel.DistributedDataParallel,
        nn.Conv2d(1, 1, 1),
    )
    known, found = set(other_torch.private_names()), []
    for file in set(other_torch.FILE.parent.rglob("*.py")) - {other_torch.FILE}:
        for node in ast.walk(ast.parse(file.read_text())):
            names = []
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                names = [node.attr]
            elif isinstance(node, ast.Constant):
                names = [str(node.value)]
            elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
                parts = [*node.module.split("."), *(alias.name for alias in node.names)]
                found += [(file.name, part) for part in parts if part.startswith("_")]
            for name in filter(other_torch.PRIVATE.fullmatch, names):
                if name in known or any(hasattr(sample, name) for sample in samples):
                    found.append((file.name, name))
    # A module of ours, which has the name of a module of torch.
    assert set(found) <= {("__init__.py", "_guards")}


@pytest.fixture
def unchecked():
    """As in a new process."""
    _self_check.failure.cache_clear()
    yield
    _self_check.failure.cache_clear()


def test_a_pass_is_remembered_for_this_build_and_a_failure_is_not(unchecked, monkeypatch):
    runs = []

    def check():
        runs.append(None)
        assert len(runs) > 1, "the first run fails"

    def asked_in_a_new_process():
        _self_check.failure.cache_clear()
        return _self_check.failure(Feature.LEAN)

    monkeypatch.setitem(_self_check._CHECKS, Feature.LEAN, check)
    with pytest.warns(UserWarning, match="the first run fails"):
        assert asked_in_a_new_process()
    assert not asked_in_a_new_process() and not asked_in_a_new_process() and len(runs) == 2
    monkeypatch.setattr(torch.version, "git_version", "another build")
    assert not asked_in_a_new_process() and len(runs) == 3


def test_the_checks_leave_the_random_state_alone_and_pass_under_any_mode(unchecked):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert not any(map(_self_check.failure, _self_check._CHECKS.keys() - {Feature.COMPILED}))
    assert torch.equal(torch.get_rng_state(), state)
    assert len(list(Path(os.environ["UNIFREEZE_HOME"], "checks").iterdir())) == 8


def test_a_kernel_that_hides_nan_is_turned_off(unchecked, monkeypatch):
    linear = _self_check.onednn_linear
    monkeypatch.setattr(_self_check, "onednn_linear", lambda *given: linear(*given).nan_to_num())
    with pytest.warns(UserWarning, match="other results"):
        assert _self_check.failure(Feature.LINEAR)


def test_rows_cannot_be_frozen_where_optimizers_call_no_hooks(monkeypatch):
    from unifreeze_torch._view import _guards

    block = uf.wrap(nn.Embedding(4, 2))
    _guards._require_step_hooks.cache_clear()
    monkeypatch.setattr(torch.optim.SGD, "step", lambda optimizer: None)
    monkeypatch.setattr(torch.optim.SGD.step, "hooked", True, raising=False)
    with pytest.raises(uf.EngineError, match="rows cannot be frozen"):
        block.freeze("weight", rows=[0])
    assert block.native.weight.requires_grad and block["weight"].trainable


@pytest.mark.parametrize("way", ["fast", "fit"])
def test_the_switch_calls_the_model_as_it_is_written(way, monkeypatch, unchecked):
    monkeypatch.setenv("UNIFREEZE_FAST", "off")
    watched = []

    def code(net, x):
        watched.append(torch.overrides.has_torch_function((x,)))
        return net.c(net.a(x))

    cache, plan = compared(lambda: Net(code), way=way)
    assert watched and not any(watched) and cache.misses == 0 and "UNIFREEZE_FAST=off" in plan


def test_frozen_buffers_are_held_with_the_switch_off(monkeypatch):
    monkeypatch.setenv("UNIFREEZE_FAST", "off")
    net = Net(lambda net, x: x + net.count.add_(1))
    net.register_buffer("count", torch.zeros(()))
    with uf.fast(uf.wrap(net).freeze("count")):
        net(examples()[0])
    assert net.count == 0
