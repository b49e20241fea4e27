"""A kernel runs only where it was timed to be faster. The clock here is the tests' own."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, conv_spec, images, values
from support.methods import need_mxnet
from unifreeze import nn
from unifreeze.backend import Kernels, _kernels

pytestmark = pytest.mark.real_choice
DATA = images(32)


@pytest.fixture
def clock(monkeypatch):
    """The time is the sum of this list."""
    spent = []
    monkeypatch.setattr("time.perf_counter", lambda: sum(spent))
    return spent


def trials(clock, setups=None, **seconds):
    def trial(name):
        def prepare():
            clock.append((setups or {}).get(name, 0))
            return lambda: clock.append(
                seconds[name]() if callable(seconds[name]) else seconds[name]
            )

        return prepare

    return {name: trial(name) for name in seconds}


def new_process():
    _kernels._timings.clear()
    return Kernels()


@pytest.mark.parametrize(
    ("other", "chosen"), [(0.5, "other"), (0.9, "other"), (0.98, "plain"), (3, "plain")]
)
def test_the_plain_kernel_wins_unless_it_is_clearly_beaten(clock, other, chosen):
    assert Kernels().choose("task", 8, trials(clock, plain=1, other=other, worse=4)) == chosen


def test_a_busy_spell_and_one_lucky_run_do_not_decide(clock):
    load = iter([1, 1, 1, 1] + [0.5, 0.9] + [3] * 100)  # the first round is the only quiet one
    kernels = trials(clock, plain=lambda: next(load) / 100, other=lambda: 0.008 * next(load))
    assert Kernels().choose("task", 8, kernels) == "other"


@pytest.mark.parametrize(
    ("examples", "chosen"), [(16, "plain"), (82, "other"), (800, "other"), (None, "other")]
)
def test_getting_a_kernel_ready_must_be_repaid(clock, examples, chosen):
    kernels = trials(clock, {"other": 5}, plain=1, other=0.5)
    assert Kernels().choose("task", 8, kernels, examples=examples) == chosen


def test_what_it_took_to_get_to_the_choice_must_be_repaid_too(clock):
    assert (
        Kernels().choose("task", 8, trials(clock, plain=1, other=0.5), examples=16, overhead=5)
        == "plain"
    )


def test_a_choice_is_timed_once_for_a_machine_and_shape(clock, monkeypatch):
    assert Kernels().choose("task", 8, trials(clock, plain=1, other=0.5)) == "other"
    clock.clear()
    slower = trials(clock, plain=1, other=2)
    assert new_process().choose("task", 8, slower) == "other" and not clock
    assert new_process().choose("task", 2, slower) == "plain"
    assert new_process().choose("other task", 8, slower) == "plain"
    monkeypatch.setattr(_kernels, "fingerprint", lambda: "another machine")
    assert new_process().choose("task", 8, slower) == "plain"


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
def test_a_damaged_timing_is_taken_again(clock, damage):
    Kernels().choose("task", 8, trials(clock, plain=1, other=0.5))
    (file,) = Path(os.environ["UNIFREEZE_HOME"]).rglob("*.json")
    file.write_text(damage(file.read_text()))
    assert new_process().choose("task", 8, trials(clock, plain=1, other=2)) == "plain"
    assert json.loads(file.read_text())["seconds"]["other"]["run"] == 2


def test_a_home_that_cannot_be_written_costs_only_the_memory_of_it(clock, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNIFREEZE_HOME", str(tmp_path / "file"))
    assert Kernels().choose("task", 8, trials(clock, plain=1, other=0.5)) == "other"


@pytest.fixture
def timed(monkeypatch):
    """Holds the tasks that were timed, and makes the kernel named `fastest` win."""

    class Timed(list):
        fastest = "plain"

    def time(trials):
        timed.append(list(trials))
        working = real(trials)
        return {
            name: _kernels.Seconds(100 if name == timed.fastest else 200, 0) for name in working
        }

    real, timed = _kernels._time, Timed()
    monkeypatch.setattr(_kernels, "_time", time)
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
        ("torch", "folded", "keep their layout"),
        ("torch", "channels-last", "run channels-last, and 2 frozen norms"),
        ("torch", "packed", "packed for oneDNN"),
        ("mxnet", "plain", "no other kernel"),
        ("mxnet", "fused", "are fused"),
    ],
)
def test_the_fastest_kernel_runs_and_gives_the_plain_result(timed, engine, kernel, words):
    timed.fastest, (net, trainer) = kernel, head_only(engine)
    assert words in fit(trainer)
    assert_close(values(net), by_steps(engine), 1e-5)
    fit(head_only(engine)[1])
    assert len(timed) == 1


def test_calls_that_gain_nothing_are_not_watched(timed, monkeypatch):
    made, call = [], pytest.importorskip("unifreeze_torch._prefix._skipper").Call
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


@pytest.mark.parametrize("remembered", [False, True])
def test_a_fusion_that_fails_falls_back(timed, monkeypatch, remembered):
    timed.fastest, (net, trainer) = "fused", head_only("mxnet")
    if remembered:
        assert "fused" in fit(head_only("mxnet")[1])
    symbol = pytest.importorskip("mxnet").sym.Symbol
    real = symbol.get_backend_symbol
    monkeypatch.setattr(symbol, "get_backend_symbol", lambda self, _: real(self, "absent"))
    assert "fused" not in fit(trainer)
    assert_close(values(net), by_steps("mxnet"), 1e-5)


@pytest.mark.parametrize("way", ["tapped", "doubled", "another axis", "wrong numbers"])
def test_a_graph_that_the_fusion_would_spoil_is_left_as_it_is(timed, monkeypatch, way):
    mx, timed.fastest = need_mxnet(), "fused"

    class Net(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = mx.gluon.nn.Conv2D(16, 3), mx.gluon.nn.Dense(3)
            self.bn = mx.gluon.nn.BatchNorm(axis=2 if way == "another axis" else 1)

        def hybrid_forward(self, F, x):
            y = self.bn(c := self.conv(x))
            return self.fc({"tapped": y + c, "doubled": y + y}.get(way, y))

    if way == "wrong numbers":
        monkeypatch.setattr(mx.sym.Symbol, "get_backend_symbol", lambda symbol, _: symbol * 2)
    (net := Net()).initialize()
    net(mx.nd.array(DATA[0]))
    block = uf.wrap(net, was_loaded=True, new="fc")
    assert "no other kernel" in fit(uf.Trainer(block, cache="off"))


WIDE = nn.Sequential(
    pool=nn.MaxPool2d(2), flat=nn.Flatten(), body=nn.Linear(4096, 32), fc=nn.Linear(32, 3)
)
MAPS = np.random.default_rng(0).normal(size=(4, 16, 32, 32)).astype("f"), np.arange(4) % 3


@pytest.mark.parametrize("kernel", ["plain", "oneDNN"])
def test_a_layer_takes_another_kernel_only_where_that_is_faster(timed, monkeypatch, kernel):
    timed.fastest, (net, trainer) = kernel, head_only("torch", WIDE)
    trainer.step(*MAPS)
    assert ("oneDNN" in trainer.plan, "pooling" in trainer.plan) == (
        kernel == "oneDNN",
        kernel == "pooled",
    )
    monkeypatch.setattr(pytest.importorskip("torch").ops.mkldnn, "_linear_pointwise", None)
    trainer.step(*MAPS)
    assert "oneDNN" not in trainer.plan
    monkeypatch.setenv("UNIFREEZE_KERNELS", "plain")
    plain, trainer = head_only("torch", WIDE)
    trainer.step(*MAPS), trainer.step(*MAPS)
    assert_close(values(net), values(plain), 1e-5)


def test_a_layer_that_wins_narrowly_alone_keeps_the_plain_kernel(monkeypatch):
    def time(trials):
        return {name: _kernels.Seconds(1 if name == "plain" else 0.85, 0) for name in trials}

    monkeypatch.setattr(_kernels, "_time", time)
    trainer = head_only("torch", WIDE)[1]
    trainer.step(*MAPS)
    assert "timed as faster" not in trainer.plan
    monkeypatch.setattr("unifreeze_torch._step._kernels.is_constant", None)
    trainer.step(*MAPS)  # which no longer asks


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


@pytest.mark.parametrize(("engine", "kernel"), [("torch", "packed"), ("mxnet", "fused")])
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
    assert fit(trainer) == plan and len(timed) == 1
    assert not changed(resumed, values(whole))
