"""A kernel runs only where it was timed to be faster. The clock here is the tests' own."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, conv_spec, images, values
from support.methods import run_self_checks
from unifreeze import nn
from unifreeze.backend import Kernels, _kernels

pytestmark = pytest.mark.real_choice
DATA = images(32)


def run(seconds, setups=None, batches=200, task="task", size=8, examples=None):
    """Runs batches whose times are given. Gives the choice, and the time so far after each."""
    choice = Kernels().choice(task, size, list(seconds), examples=examples, setup=0.1)
    setups, spent = dict(setups or {}), [0]
    for batch in range(batches):
        name = choice.next(size)
        took = seconds[name](batch) if callable(seconds[name]) else seconds[name]
        took += setups.pop(name, 0)
        choice.record(name, size, took)
        spent.append(spent[-1] + took)
    return choice.settled, spent


def new_process():
    _kernels._contests.clear()


@pytest.mark.parametrize(
    ("other", "chosen"), [(0.5, "other"), (0.85, "other"), (0.95, "plain"), (3, "plain")]
)
def test_the_plain_kernel_wins_unless_it_is_clearly_beaten(other, chosen):
    assert run({"plain": 1, "other": other, "worse": 2})[0] == chosen


@pytest.mark.parametrize("plain", [0.01, 1, 60])
@pytest.mark.parametrize("slowness", [0.5, 1.2, 2.9])
def test_a_first_run_of_any_length_loses_under_a_tenth(plain, slowness):
    others = dict.fromkeys(("one", "two"), plain * slowness)
    chosen, spent = run({"plain": plain} | others, dict.fromkeys(others, 0.1), batches=2000)
    assert chosen is not None
    assert all(total <= 1.1 * plain * batches for batches, total in enumerate(spent))


def test_a_busy_spell_and_one_lucky_run_do_not_decide():
    def load(batch):
        return 1 if batch < 23 else 3

    assert run({"plain": load, "other": lambda batch: 0.8 * load(batch)})[0] == "other"
    lucky = iter([1, 0.3] + [1.05] * 9)
    assert run({"plain": 1, "other": lambda _: next(lucky)}, task="lucky")[0] == "plain"


@pytest.mark.parametrize(
    ("examples", "chosen"), [(16, "plain"), (82, "other"), (800, "other"), (None, "other")]
)
def test_getting_a_kernel_ready_must_be_repaid(examples, chosen):
    assert run({"plain": 1, "other": 0.5}, {"other": 5}, examples=examples)[0] == chosen


def test_a_choice_is_timed_once_for_a_machine_and_shape(monkeypatch):
    assert run({"plain": 1, "other": 0.5}, batches=15)[0] is None
    assert run({"plain": 1, "other": 0.5}, batches=15)[0] == "other"  # a later fit goes on
    new_process()
    slower = {"plain": 1, "other": 2}
    assert run(slower, batches=0)[0] == "other"
    assert run(slower, size=2)[0] == run(slower, task="other task")[0] == "plain"
    monkeypatch.setattr(_kernels, "fingerprint", lambda: "another machine")
    assert run(slower)[0] == "plain"


def test_a_cap_on_the_instruction_set_makes_another_machine(monkeypatch):
    before = _kernels.fingerprint.__wrapped__()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert _kernels.fingerprint.__wrapped__() != before


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"other"', '"unknown"'),
        lambda text: text.replace('"run": 0.5', '"run": "fast"'),
        lambda text: text.replace('"run": 0.5', '"run": -1'),
    ],
)
def test_a_damaged_timing_is_taken_again(damage):
    run({"plain": 1, "other": 0.5}, size=1)
    (file,) = Path(os.environ["UNIFREEZE_HOME"]).rglob("*.json")
    file.write_text(damage(file.read_text()))
    new_process()
    assert run({"plain": 1, "other": 2}, size=1)[0] == "plain"
    assert json.loads(file.read_text())["seconds"]["other"]["run"] == 2


def test_a_home_that_cannot_be_written_costs_only_the_memory_of_it(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNIFREEZE_HOME", str(tmp_path / "file"))
    assert run({"plain": 1, "other": 0.5})[0] == "other"


@pytest.fixture
def timed(monkeypatch):
    """Holds the tasks whose timings were asked for, and makes the kernel named `fastest` win."""

    class Timed(list):
        fastest = "plain"

    def recall(file, names):
        timed.append(names)
        return {name: _kernels.Seconds(1 if name == timed.fastest else 2, 0) for name in names}

    pytest.importorskip("torch")
    run_self_checks()
    timed = Timed()
    monkeypatch.setattr(_kernels, "_recall", recall)
    return timed


def head_only(engine, spec=None, **options):
    if engine not in uf.engines():
        pytest.skip(f"{engine} does not work here")
    net = uf.build(spec or conv_spec(), engine=engine).freeze().unfreeze("fc")
    for p in net.parameters(uf.role("norm_weight", "norm_bias"), "*.running_*") if not spec else ():
        p.assign(np.random.default_rng(0).uniform(0.5, 1.5, p.shape))
    return net, uf.Trainer(net, optimizer=uf.optim.SGD(0.1), **{"cache": "off"} | options)


def by_steps(engine):
    net, trainer = head_only(engine)
    for at in range(0, 32, 4):
        trainer.step(DATA[0][at : at + 4], DATA[1][at : at + 4])
    return values(net)


def fit(trainer, data=DATA):
    trainer.fit(data, batch_size=4, shuffle=False)
    return trainer.plan


@pytest.mark.parametrize(
    ("engine", "kernel", "words"),
    [
        ("torch", "plain", "no other kernel"),
        ("torch", "channels-last", "run channels-last, and 2 frozen norms"),
        ("torch", "packed", "packed for oneDNN"),
    ],
)
def test_the_fastest_kernel_runs_and_gives_the_plain_result(timed, engine, kernel, words):
    timed.fastest, (net, trainer) = kernel, head_only(engine)
    assert words in fit(trainer)
    assert_close(values(net), by_steps(engine), 1e-5)
    fit(head_only(engine)[1])
    assert len(timed) == 1


def test_kernels_take_turns_on_the_real_batches_and_none_is_computed_twice(monkeypatch):
    computing = pytest.importorskip("unifreeze_torch._prefix._executor")
    run_self_checks()
    seconds, clock, ran = {"plain": 1, "channels-last": 0.9, "packed": 0.5}, [0], []

    def running(self, order, due, folds, kernel, *rest, real=computing.Executor._run):
        if folds:
            ran.append(kernel), clock.append(seconds[kernel])
        return real(self, order, due, folds, kernel, *rest)

    monkeypatch.setattr(computing.Executor, "_run", running)
    monkeypatch.setattr("time.perf_counter", lambda: sum(clock))
    net, trainer = head_only("torch")
    assert "once a run is long enough" in fit(trainer) and ran == ["plain"] * 8
    assert_close(values(net), by_steps("torch"), 1e-5)
    plans = [fit(trainer) for _ in range(5)]
    assert len(ran) == 48 and set(ran) == set(seconds) and ran[-8:] == ["packed"] * 8
    assert "packed for oneDNN" in plans[-1]


def test_calls_that_gain_nothing_are_not_watched(timed, monkeypatch):
    made, call = [], pytest.importorskip("unifreeze_torch._prefix._runner").TraceMode
    monkeypatch.setattr(
        call, "__enter__", lambda self, enter=call.__enter__: made.append(enter(self))
    )
    fit(head_only("torch")[1])
    assert len(made) == 1


@pytest.mark.parametrize("remembered", [False, True])
@pytest.mark.parametrize("name", ["_reorder_convolution_weight", "_convolution_pointwise"])
@pytest.mark.parametrize("fault", [None, lambda *_: 1 / 0], ids=["missing", "failing"])
def test_a_private_convolution_that_does_not_work_falls_back(
    timed, monkeypatch, name, fault, remembered
):
    timed.fastest, (net, trainer) = "packed", head_only("torch")
    if remembered:
        assert "packed" in fit(head_only("torch")[1])
    monkeypatch.setattr(pytest.importorskip("torch").ops.mkldnn, name, fault)
    assert "packed" not in fit(trainer)
    assert_close(values(net), by_steps("torch"), 1e-5)


WIDE = nn.Sequential(
    pool=nn.MaxPool2d(2), flat=nn.Flatten(), body=nn.Linear(4096, 32), fc=nn.Linear(32, 3)
)
MAPS = np.random.default_rng(0).normal(size=(4, 16, 32, 32)).astype("f"), np.arange(4) % 3


@pytest.mark.parametrize("kernel", ["plain", "oneDNN"])
def test_a_layer_takes_another_kernel_only_where_that_is_faster(timed, monkeypatch, kernel):
    timed.fastest, (net, trainer) = kernel, head_only("torch", WIDE)
    trainer.step(*MAPS)
    assert ("oneDNN" in trainer.plan) == (kernel == "oneDNN")
    monkeypatch.setattr(pytest.importorskip("torch").ops.mkldnn, "_linear_pointwise", None)
    trainer.step(*MAPS)
    assert "oneDNN" not in trainer.plan
    monkeypatch.setenv("UNIFREEZE_KERNELS", "plain")
    plain, trainer = head_only("torch", WIDE)
    trainer.step(*MAPS), trainer.step(*MAPS)
    assert_close(values(net), values(plain), 1e-5)


def test_nothing_is_timed_when_counting_or_when_asked_for_plain_kernels(timed, monkeypatch):
    torch = pytest.importorskip("torch")
    net, trainer = head_only("torch", WIDE)
    uf.bench.measure(trainer.step, *MAPS, block=net)
    uf.bench.compare(lambda: head_only("torch", WIDE)[0], MAPS, {"a": uf.Policy()}, timing=False)
    torch.use_deterministic_algorithms(True)
    try:
        head_only("torch", WIDE, precision="bfloat16")[1].step(*MAPS)
        assert "deterministic" in fit(head_only("torch")[1])
    finally:
        torch.use_deterministic_algorithms(False)
    assert "so short an epoch" in fit(head_only("torch")[1], images(28))
    monkeypatch.setenv("UNIFREEZE_KERNELS", "plain")
    assert "UNIFREEZE_KERNELS=plain" in fit(head_only("torch")[1])
    assert not timed
    monkeypatch.setenv("UNIFREEZE_KERNELS", "fast")
    with pytest.raises(uf.UnifreezeError, match='"timed" or "plain"'):
        fit(head_only("torch")[1])


@pytest.mark.parametrize(("engine", "kernel"), [("torch", "packed")])
def test_a_resumed_run_keeps_its_kernels_whatever_a_new_timing_says(
    timed, monkeypatch, tmp_path, engine, kernel
):
    timed.fastest, (whole, trainer) = kernel, head_only(engine)
    fit(trainer)
    trainer.save(tmp_path / "run")
    plan = fit(trainer)
    timed.fastest, (resumed, trainer) = "plain", head_only(engine)
    monkeypatch.setenv("UNIFREEZE_HOME", str(tmp_path / "empty"))
    trainer.restore(tmp_path / "run")
    assert fit(trainer) == plan and "packed" in plan
    assert not changed(resumed, values(whole))
