"""`bench.measure` on users' own loops, and the counts of work and memory that `compare` shares."""

import json
from pathlib import Path

import numpy as np
import pytest

import unifreeze as uf
from support import loops, mlp_spec, values, vectors
from support.loops import BATCH, CHANNELS, CLASSES, LOOPS, PIXELS
from support.methods import need_mxnet
from unifreeze import nn
from unifreeze.bench import _measure
from unifreeze.testing._fixtures import need_engine

CONV, HEAD = 2 * BATCH * PIXELS**2 * CHANNELS * 27, 2 * BATCH * CHANNELS * CLASSES
MAP_BYTES, HEAD_BYTES = 4 * BATCH * PIXELS**2 * CHANNELS, 4 * (CHANNELS + 1) * CLASSES
RISES = {"twice": "forward work", "pixels": "peak tensor bytes", "temporary": "peak tensor bytes"}


@pytest.fixture(params=LOOPS)
def loop(request):
    need_engine(request.param.partition("-")[0], request.config)
    return request.param


def measured(loop, fault=None, **options):
    block, step, args = loops.make(loop, fault)
    return uf.bench.measure(step, *args, block=block, **options)


def compared(loop, fault=None, **options):
    batch, policies = (loops.X, loops.Y), {"head": uf.Policy()}
    return uf.bench.compare(
        lambda: loops.model(loop, fault), batch, policies, timing=False, **options
    )


def counts_of(result):
    return result.to_dict()["rows"][0]["counts"]


@pytest.mark.parametrize("run", [measured, compared])
def test_counts_match_a_hand_calculation(loop, run):
    result = run(loop)
    counts = counts_of(result)
    assert result.verdict == "pass" and counts["notes"] == []
    assert counts["forward_work"] == CONV + HEAD
    assert counts["gradient_bytes"] == HEAD_BYTES
    assert 2 * HEAD_BYTES <= counts["optimizer_bytes"] <= 2 * HEAD_BYTES + 16  # and step counts
    assert (counts["frozen_gradient_bytes"], counts["frozen_optimizer_bytes"]) == (0, 0)
    assert MAP_BYTES <= counts["peak_tensor_bytes"] < 5 * MAP_BYTES
    # Little more than the logits and the head's input.
    assert 4 * BATCH * CLASSES <= counts["activation_bytes"] < 1000


def test_a_trainable_convolution_keeps_its_activation(loop):
    assert MAP_BYTES <= counts_of(measured(loop, "unfrozen"))["activation_bytes"] < 4 * MAP_BYTES


# A comparison takes a Trainer's steps and not the loop's, so one model of each engine serves it.
@pytest.mark.parametrize(
    ("loop", "run"),
    [
        *((loop, measured) for loop in LOOPS),
        *((loop, compared) for loop in ("torch", "jax-nnx", "mxnet-hybrid")),
    ],
    indirect=["loop"],
)
def test_unchanged_code_passes_and_each_fault_is_flagged(loop, run, tmp_path):
    (first := run(loop)).save(file := tmp_path / "baseline.json")
    again = run(loop, baseline=file, tolerance=0)
    assert again.verdict == "pass" and counts_of(again) == counts_of(first)
    for fault, count in RISES.items():
        worse = run(loop, fault, baseline=file)
        assert worse.verdict == "regression" and f"{count} rose" in str(worse), fault
    assert counts_of(worse)["peak_tensor_bytes"] >= 240e6


def test_a_trainer_inside_the_step_is_counted_as_compare_counts_it(uf_engine):
    def make():
        return uf.build(mlp_spec(), engine=uf_engine).freeze("a")

    trainer = uf.Trainer(block := make())
    counts = counts_of(uf.bench.measure(lambda x, y: trainer.step(x, y), *vectors(), block=block))
    expected = counts_of(uf.bench.compare(make, vectors(), {"a": uf.Policy()}, timing=False))
    assert counts == expected | {"compilations_per_change": None, "compilations_per_return": None}
    assert np.isfinite(float(trainer.step(*vectors())))


@pytest.mark.parametrize("loop", ["torch", "jax-nnx", "mxnet-hybrid"], indirect=True)
def test_an_optimizer_from_before_the_freeze_is_a_regression(loop):
    block, step, args = loops.make(loop, "unfrozen")
    step(*args)
    result = uf.bench.measure(step, *args, block=block.freeze("conv"))
    assert result.verdict == "regression" and "optimizer state for frozen values" in str(result)
    # On NNX the optimizer gets zeros for what is frozen, so that gradient is never computed.
    assert counts_of(result)["frozen_gradient_bytes"] == 0


@pytest.mark.parametrize(("slower", "verdict"), [(1, "pass"), (1.2, "regression")])
def test_time_is_judged_against_the_reference(loop, monkeypatch, slower, verdict):
    block, step, args = loops.make(loop)
    spent = [0.0]

    def taking(seconds):
        return lambda *args: (spent.append(seconds), step(*args))[1]

    monkeypatch.setattr(_measure.time, "perf_counter", lambda: sum(spent))
    result = uf.bench.measure(taking(0.01 * slower), *args, block=block, reference=taking(0.01))
    assert result.to_dict()["rows"][0]["ratio"]["median"] == pytest.approx(slower)
    assert result.verdict == verdict


def test_a_baseline_of_version_1_is_judged_by_its_counts_and_says_what_it_lacks(
    uf_engine, tmp_path
):
    def run(policy, **options):
        def make():
            return uf.build(mlp_spec(), engine=uf_engine).freeze().unfreeze(*policy)

        return uf.bench.compare(make, vectors(), {"head": uf.Policy()}, timing=False, **options)

    file = Path(__file__).parents[1] / "fixtures" / f"bench-v1-{uf_engine}.json"
    same = run(["fc"], baseline=file, tolerance=0.2)  # JAX's FLOPs vary with its version
    assert same.verdict == "pass" and "The baseline has no forward work" in str(same)
    assert run(["b", "fc"], baseline=file).verdict == "regression"


def test_a_sparse_gradient_larger_than_its_table_is_no_fault(uf_engine):
    def make():
        spec = nn.Sequential(embed=nn.Embedding(4, 8), pool=nn.Pool("mean"), fc=nn.Linear(8, 3))
        return uf.build(spec, engine=uf_engine)

    batch = np.arange(8 * 50).reshape(8, 50) % 4, np.arange(8) % 3
    rows = {"rows": uf.Policy().freeze().unfreeze("embed", rows=[1])}
    assert uf.bench.compare(make, batch, rows, timing=False).verdict == "pass"


def test_mistakes_are_named_before_the_step_runs(uf_engine, tmp_path):
    block = uf.build(mlp_spec(), engine=uf_engine)
    (tmp_path / "other.json").write_text(
        json.dumps(
            uf.bench.measure(uf.Trainer(block).step, *vectors(), block=block).to_dict()
        ).replace(f'"setting": "{uf_engine}"', '"setting": "elsewhere"')
    )
    for change, message in [
        ({"block": block.native}, "uf.wrap"),
        ({"reference": 3}, "reference must be a function"),
        ({"tolerance": "5%"}, "is a share"),
        ({"baseline": tmp_path / "absent.json"}, "Cannot read"),
        ({"baseline": tmp_path / "other.json"}, "with elsewhere"),
    ]:
        with pytest.raises(uf.UnifreezeError, match=message):
            uf.bench.measure(pytest.fail, **{"block": block} | change)
    with pytest.raises(uf.UnifreezeError, match=r"did no work|returns no array"):
        uf.bench.measure(lambda: None, block=block)


@pytest.mark.parametrize("loop", ["jax-pytree"], indirect=True)
def test_a_jax_step_that_cannot_be_traced_is_refused_and_left_usable(loop):
    block, step, (trainable, state, x, y) = loops.make(loop)
    held = [trainable, state]

    def stateful(x, y):
        held[:] = step(*held, x, y)
        return held[0]

    with pytest.raises(uf.EngineError, match="other results for the same arguments"):
        uf.bench.measure(stateful, x, y, block=block)
    with pytest.raises(uf.EngineError, match="ConcretizationTypeError"):
        uf.bench.measure(lambda x: held[0]["head"]["bias"] * float(x.sum()), x, block=block)
    assert np.isfinite(stateful(x, y)["head"]["bias"]).all()


@pytest.mark.parametrize(
    "way", ["lstm", "encoder", "inference mode", "checkpoint", "compiled", "autocast", "func"]
)
def test_torch_counts_a_frozen_backbone_however_it_runs(way):
    torch = pytest.importorskip("torch")
    body = torch.nn.Linear(16, 16)
    products = 2 * 40 * 16 * 16
    if way == "lstm":
        body, products = torch.nn.LSTM(16, 16), 8 * products
    if way == "encoder":
        body = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
        products *= 6
    model = torch.nn.ModuleDict({"body": body, "head": torch.nn.Linear(16, 1)})
    block, x = uf.wrap(model).freeze("body"), torch.ones(8, 5, 16)

    def forward(x):
        with torch.inference_mode(way == "inference mode"):
            features = body(x)[0] if way == "lstm" else body(x)
        return model["head"](features.clone()).sum()

    compiled = torch.compile(forward, backend="eager") if way == "compiled" else forward

    def step(x):
        if way == "func":
            return torch.func.grad(forward)(x)
        if way == "checkpoint":
            return torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=False).backward()
        with torch.autocast("cpu", enabled=way == "autocast"):
            return compiled(x).backward()

    before, result = values(block), uf.bench.measure(step, x, block=block)
    counts = counts_of(result)
    assert products + 2 * 40 * 16 <= counts["forward_work"] <= 1.2 * products
    assert result.verdict == "pass" and counts["optimizer_bytes"] is None
    assert (counts["activation_bytes"] is None) == (way == "func") == ("torch.func" in str(result))
    np.testing.assert_equal(values(block), before)


@pytest.mark.parametrize("name", ["TransformerEncoderLayer", "MultiheadAttention"])
def test_torchs_fused_attention_counts_as_much_as_the_unfused(name):
    torch = pytest.importorskip("torch")
    layer = getattr(torch.nn, name)(16, 2, dropout=0.0, batch_first=True)
    block, inputs = uf.wrap(layer).freeze(), [torch.ones(2, 64, 16)] * (3 if "Multi" in name else 1)
    fused, unfused = (
        counts_of(uf.bench.measure(layer.train(mode), *inputs, block=block))["forward_work"]
        for mode in (False, True)
    )
    assert fused == unfused > 4 * 2 * 64 * 64 * 16


def test_torch_counts_products_in_place_and_results_that_grow():
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Bilinear(8, 8, 2), torch.ones(4, 8)

    def step():
        layer(x, x), torch.zeros(4, 4).addmm_(x, x.T), torch.ones(10**6, out=torch.empty(0))

    counts = counts_of(uf.bench.measure(step, block=uf.wrap(layer)))
    assert counts["forward_work"] == 2 * 4 * 128 + 2 * 4 * 4 * 8
    assert counts["peak_tensor_bytes"] >= 4e6


@pytest.mark.parametrize("loop", ["torch", "mxnet-eager"], indirect=True)
def test_a_step_that_trains_two_parts_in_turn_is_no_regression(loop):
    block, step, args = loops.make(loop, "unfrozen")

    def alternating(*args):
        for part in ("conv", "head"):
            block.freeze().unfreeze(part)
            step(*args)

    assert uf.bench.measure(alternating, *args, block=block).verdict == "pass"


@pytest.mark.parametrize("way", ["lstm", "sparse"])
def test_mxnet_counts_a_hybridized_rnn_and_a_sparse_gradient(way):
    mx = need_mxnet()
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Embedding(9, 4, sparse_grad=way == "sparse"))
    net.add(*[mx.gluon.rnn.LSTM(4, input_size=4)] * (way == "lstm"), mx.gluon.nn.Dense(1))
    net.initialize(), net.hybridize()

    def step(x):
        with mx.autograd.record():
            loss = net(x)
        loss.backward()

    counts = counts_of(uf.bench.measure(step, mx.nd.ones((2, 3)), block=uf.wrap(net)))
    assert counts["forward_work"] == 2 * 6 * 4 + (way == "lstm") * 2 * 6 * (2 * 16 * 4 + 2 * 16)


@pytest.mark.parametrize(("trained", "turns"), [("ab", 1), ("b", 1), ("b", 3), ("ab", 3)])
def test_jax_finds_a_frozen_gradient_among_layers_of_one_shape(trained, turns):
    pytest.importorskip("unifreeze_jax", exc_type=ImportError)
    import jax

    tree = {"a": jax.numpy.ones((4, 4)), "b": jax.numpy.ones((4, 4)), "head": jax.numpy.ones(4)}

    def step(values, x):
        def loss(values, x):
            return (x @ (tree | values)["a"] @ values["b"] @ values["head"]).sum()

        return [jax.grad(loss)(values, x * turn) for turn in range(turns)]

    values = {name: tree[name] for name in (*trained, "head")}
    result = uf.bench.measure(step, values, np.ones((2, 4)), block=uf.wrap(tree).freeze("a"))
    assert counts_of(result)["frozen_gradient_bytes"] == (trained == "ab") * turns * 64
