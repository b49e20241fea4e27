"""The two `FreezeCallback`s, against the same gradual unfreeze in plain torch."""

import importlib
import pickle

import pytest
import torch

import forked
import unifreeze as uf
from support import environments, hosts

HOSTS = ["lightning", "transformers"]


@pytest.fixture(params=HOSTS)
def host(request):
    pytest.importorskip(request.param)
    return request.param


def callback_of(host, *args, **options):
    return importlib.import_module(f"unifreeze_torch.{host}").FreezeCallback(*args, **options)


def in_new_processes(host, folder, processes, *phases):
    """Each process's results of the last phase."""
    ranks = [
        own | {"LOCAL_RANK": own["RANK"], "LOCAL_WORLD_SIZE": "2"} for own in environments("torch")
    ]
    arguments = host, folder, processes, *phases
    forked.run(
        hosts.__file__, *arguments, folder=folder, environments=ranks if processes > 1 else [{}]
    )
    return [
        pickle.loads((folder / f"{phases[-1]}-{r}.pickle").read_bytes()) for r in range(processes)
    ]


def assert_as_by_hand(result):
    torch.testing.assert_close(result["values"], hosts.by_hand(), atol=2e-5, rtol=0)
    assert result["report"] == {"moved": [], "stuck": [], "overridden": []}
    assert result["flags"]["lower.weight"] == [1, 2] and not result["flags"]["upper.weight"]
    assert result["hits"] > 0 and "frozen prefix" in result["plan"]


def test_a_run_that_resumes_in_a_new_process_ends_as_one_that_never_stopped(host, tmp_path):
    assert_as_by_hand(whole := hosts.run(host, tmp_path))
    hosts.run(host, tmp_path, stop=3)
    [resumed] = in_new_processes(host, tmp_path, 1, "resume")
    assert_as_by_hand(resumed)
    torch.testing.assert_close(resumed["values"], whole["values"], atol=1e-7, rtol=0)


def test_a_run_on_two_processes_resumes_as_one_that_never_stopped(host, tmp_path):
    first, second = in_new_processes(host, tmp_path, 2, "stop", "resume")
    assert_as_by_hand(first)
    torch.testing.assert_close(first["values"], second["values"], atol=0, rtol=0)


def each_step(host, action):
    if host == "lightning":
        callbacks = importlib.import_module("lightning.pytorch.callbacks")
        return callbacks.LambdaCallback(on_train_batch_end=lambda *_: action())
    base = importlib.import_module("transformers").TrainerCallback
    return type("Each", (base,), {"on_step_end": lambda *_, **__: (action(), None)[1]})()


def train(host, folder, block, action, **options):
    callback = callback_of(host, block, **options)
    getattr(hosts, host)(folder, block.native, callback, more=[each_step(host, action)])
    return callback


quietly = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::transformers", "ignore:::torch"
)


@quietly
def test_frozen_dropout_can_be_switched_off(host, tmp_path):
    def trained(rate, **options):
        model = hosts.Net()
        model.lower = torch.nn.Sequential(model.lower, torch.nn.Dropout(rate))
        train(host, tmp_path, uf.wrap(model, was_loaded=True, new="head"), lambda: None, **options)
        return model.state_dict()

    torch.testing.assert_close(trained(0.5, frozen_dropout=False), trained(0.0))


@quietly
def test_a_manual_unfreeze_reaches_the_optimizer(host, tmp_path):
    block = uf.wrap(hosts.Net(), was_loaded=True, new="head")
    callback = train(host, tmp_path, block, lambda: block.unfreeze("lower"))
    assert not callback.report.stuck and not block.native.lower.weight.equal(
        hosts.Net().lower.weight
    )


@quietly
def test_a_frozen_value_that_moves_fails_the_run_and_leaves_nothing_behind(host, tmp_path):
    block, plain = uf.wrap(hosts.Net(), was_loaded=True, new="head"), torch.nn.Module._call_impl
    with pytest.raises(uf.FreezeViolation, match=r"upper\.bias"):
        train(host, tmp_path, block, lambda: block.native.upper.bias.data.add_(1))
    assert torch.nn.Module._call_impl is plain
    assert train(host, tmp_path, block, lambda: None, audit=False).report is None


@quietly
def test_a_flag_on_a_loaded_value_ends_the_run_at_the_next_step(tmp_path):
    pytest.importorskip("transformers")
    block, steps = uf.wrap(hosts.Net(), was_loaded=True, new="head"), []
    with pytest.raises(uf.FreezeViolation, match=r"other code: upper\.bias\."):
        bias = block.native.upper.bias
        train("transformers", tmp_path, block, lambda: steps.append(bias.requires_grad_()))
    assert len(steps) == 1


@quietly
def test_so_does_one_that_a_later_callback_moves_as_training_ends(tmp_path):
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    block = uf.wrap(hosts.Net(), was_loaded=True, new="head")
    late = callbacks.LambdaCallback(on_train_end=lambda *_: block.native.upper.bias.data.add_(1))
    with pytest.raises(uf.FreezeViolation, match=r"upper\.bias"):
        hosts.lightning(tmp_path, block.native, callback_of("lightning", block), more=[late])


@quietly
def test_loading_the_best_weights_at_the_end_is_no_fault(tmp_path):
    pytest.importorskip("transformers")
    block = uf.wrap(hosts.Net(), was_loaded=True, new="head")
    callback = callback_of("transformers", block, hosts.schedule())
    epochs = dict.fromkeys(("save_strategy", "eval_strategy"), "epoch")
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    hosts.transformers(
        tmp_path, block.native, callback, load_best_model_at_end=True, **epochs, **worst
    )
    assert not callback.report.moved and block.native.upper.weight.equal(hosts.Net().upper.weight)


@quietly
def test_mistakes_are_refused_before_any_step(host, tmp_path):
    block = uf.wrap(hosts.Net())
    with pytest.raises(uf.SelectionError, match="uper"):
        callback_of(host, block, uf.Schedule({9: uf.Policy().unfreeze("uper")}))
    with pytest.raises(uf.UnifreezeError, match="takes a Block"):
        callback_of(host, block.native)
    with pytest.raises(uf.EngineError, match="no part of the model"):
        getattr(hosts, host)(tmp_path, hosts.Net(), callback_of(host, block))


@quietly
def test_base_values_that_peft_would_not_save_are_resumed_too(tmp_path):
    peft = pytest.importorskip("peft")

    def run(**options):
        model = peft.get_peft_model(hosts.Net(), peft.LoraConfig(target_modules=["head"]))
        block = uf.wrap(model).freeze("*.stem")
        callback = callback_of("transformers", block, uf.Schedule.unfreezing(["*.upper"], start=1))
        hosts.transformers(tmp_path, model, callback, remove_unused_columns=False, **options)
        return model.state_dict()

    whole, _ = run(), run(stop=3)
    torch.testing.assert_close(run(resume=True), whole, atol=1e-6, rtol=0)
