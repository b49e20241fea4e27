"""The gate names the layer at fault, and finds leaks and needless backward work."""

from contextlib import nullcontext

import numpy as np
import pytest

import unifreeze as uf
from support import faulty_steps
from support.faulty_steps import BATCH, BODY, CLASSES, INPUTS, NECK, STEM, X, Y
from support.methods import need_mxnet

FIRST_LINES = {
    "wider policy": 'the policy of "backbone.body" changed from frozen to free',
    "needless backward": 'the backward pass runs through "backbone',
    "twice": 'the forward work rose most in "backbone"',
    "retained": 'each step leaves alive a tensor from "backbone.body"',
    "stale optimizer": 'for frozen values in "backbone.body"',
    "larger batch": 'the forward work rose most in "backbone", "neck", "head"',
    "temporary": 'a larger tensor is made in or after "backbone.body"',
    "second backward": 'the backward work rose most in "head"',
    "wider layer": 'the forward work rose most in "neck", "head"',
    "heavier optimizer": 'the values that train, which are "neck", "head"',
}


def measured(block, step, args=(), **options):
    return uf.bench.measure(step, *args, block=block, **options).rows[0]


def saved(file, block, step, args=()):
    result = uf.bench.measure(step, *args, block=block)
    assert result.verdict == "pass"
    result.save(file)
    return result.rows[0].counts


@pytest.fixture
def file(tmp_path):
    return tmp_path / "baseline.json"


def test_counts_by_layer_are_right_and_the_same_ten_times_of_ten(uf_engine, file):
    made = faulty_steps.make(uf_engine)
    counts = saved(file, *made)
    sizes = {"backbone.stem": INPUTS * STEM, "backbone.body": STEM * BODY}
    sizes |= {"neck": BODY * NECK, "head": NECK * CLASSES}
    assert counts.by_layer["forward_work"] == {path: 2 * BATCH * n for path, n in sizes.items()}
    assert counts.by_layer["backward_work"] == {"head": 2 * BATCH * NECK * CLASSES}
    assert counts.retained_bytes == 0
    assert (counts.policy["backbone.body.bias"], counts.policy["head.bias"]) == ("frozen", "free")
    for _ in range(10):
        row = measured(*made, baseline=file, tolerance=0)
        assert (row.verdict, row.counts) == ("pass", counts)


def test_the_first_line_names_the_layer_of_each_planted_fault(uf_engine, file):
    saved(file, *faulty_steps.make(uf_engine))
    rows = {f: measured(*faulty_steps.make(uf_engine, f), baseline=file) for f in FIRST_LINES}
    for fault, words in FIRST_LINES.items():
        found = rows[fault].faults
        assert found and words in found[0], (fault, found)
    assert rows["retained"].faults[1:] == (f"retained bytes rose from 0 to {4 * BATCH * BODY}",)
    assert "forward work rose from 25,344 to 50,688 (+100%)" in rows["larger batch"].faults


def test_a_fit_passes_unchanged_and_a_lost_cache_is_named(uf_engine, file):
    def fitting(cache, forgets=False):
        block = faulty_steps.model(uf_engine)
        trainer = uf.Trainer(block, cache=cache)

        def step():
            if forgets:
                cache.clear()
            trainer.fit((X, Y), epochs=2, batch_size=4)

        return block, step

    assert saved(file, *fitting(uf.Cache())).retained_bytes == 0
    for lost in (fitting("off"), fitting(uf.Cache(), forgets=True)):
        assert measured(*lost, baseline=file).faults[0].startswith('"backbone" ran, which the')


@pytest.mark.parametrize("uf_engine", ["torch", "jax"], indirect=True)
def test_a_cache_that_an_own_loop_has_lost_is_named(uf_engine, file):
    def row(cache, run):
        block, step, args = faulty_steps.make(uf_engine)
        if uf_engine == "jax":
            import jax

            import unifreeze_jax as ufj

            def loss(trainable, frozen, x):
                return ufj.combine(trainable, frozen)(x).sum()

            step = ufj.fast(jax.jit(jax.value_and_grad(loss)), block, batch=2, cache=cache)
            return run(block, step, (*ufj.partition(block), X))
        with uf.fast(block, cache=cache):
            return run(block, lambda x: block.native(x).sum().backward(), args)

    counts = row(uf.Cache(), lambda *made: saved(file, *made))
    assert counts.gradient_bytes == 4 * ((BODY + 1) * NECK + (NECK + 1) * CLASSES)
    lost = row("off", lambda *made: measured(*made, baseline=file))
    assert lost.faults[0].startswith('"backbone" ran, which the baseline skipped')


@pytest.mark.parametrize("uf_engine", ["torch"], indirect=True)
def test_a_narrower_policy_passes_with_a_note(uf_engine, file):
    saved(file, *faulty_steps.make(uf_engine, "wider policy"))
    row = measured(*faulty_steps.make(uf_engine), baseline=file)
    assert row.verdict == "pass" and 'since the baseline: "backbone.body"' in row.counts.notes[0]


@pytest.mark.parametrize("policy", ["biases", "lora"])
def test_gradients_that_cross_frozen_layers_to_train_are_needed(uf_engine, policy):
    block = faulty_steps.model(uf_engine).freeze()
    if policy == "lora":
        uf.recipes.lora(block, ["backbone.stem"], rank=2)
    else:
        block.unfreeze("*.bias")
    row = measured(block, uf.Trainer(block).step, (X, Y))
    assert row.faults == () and row.counts.retained_bytes == 0
    assert row.counts.by_layer["backward_work"]["neck"] == 2 * BATCH * BODY * NECK


@pytest.mark.parametrize("use", ["none", "prompt", "updated", "returned", "grad", "hook"])
def test_an_input_on_torch_may_train(use, file):
    torch = pytest.importorskip("torch")
    block = faulty_steps.model("torch")
    x = torch.nn.Parameter(torch.tensor(X)) if use == "prompt" else torch.tensor(X)

    def step(x):
        loss = block.native(x.requires_grad_()).sum()
        if use == "grad":
            return torch.autograd.grad(loss, x) and None
        with x.register_hook(lambda grad: None) if use == "hook" else nullcontext():
            loss.backward()
        if use == "updated":
            x.data -= x.grad.sign()
        return x.grad if use == "returned" else None

    row = measured(block, step, (x,))
    needless = f"({2 * BATCH * STEM * (INPUTS + BODY):,} FLOPs)"
    assert [needless in fault for fault in row.faults] == [True] * (use == "none")
    if use == "prompt":  # which is still a rise
        saved(file, block, lambda: block.native(x.detach()).sum().backward())
        first = measured(block, step, (x,), baseline=file).faults[0]
        assert first == 'the backward pass now goes down to "backbone.stem"'


@pytest.mark.parametrize("use", ["none", "read", "grad"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_an_input_on_mxnet_may_train(use, hybrid):
    mx = need_mxnet()
    block, x = faulty_steps.model("mxnet"), mx.nd.array(X)
    block.native.hybridize(hybrid)
    x.attach_grad()

    def step(x):
        with mx.autograd.record():
            loss = block.native(x)
        mx.autograd.grad(loss, [x]) if use == "grad" else loss.backward()
        return x.grad if use == "read" else None

    faults = measured(block, step, (x,)).faults
    assert ['through "backbone", where' in fault for fault in faults] == [True] * (use == "none")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("first", [0, 2])
def test_a_checkpointed_segment_that_trains_is_needed_whole(reentrant, first):
    torch = pytest.importorskip("torch")
    from torch.utils.checkpoint import checkpoint

    def segment():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))

    net = torch.nn.Sequential(*(segment() for _ in range(4)))
    block = uf.wrap(net).freeze().unfreeze(f"{first}.2")

    def step(x):
        x = x.clone().requires_grad_()  # as transformers does
        for each in net:
            x = checkpoint(each, x, use_reentrant=reentrant)
        x.sum().backward()

    counts = measured(block, step, (torch.ones(2, 4),)).counts
    layers = counts.by_layer.get("needless_work", {})
    assert {layer[0] for layer in layers} == {str(place) for place in range(first)}


@pytest.mark.parametrize(
    ("trains", "remat"),
    [("top rows", False), ("top rows", True), ("stem", True), ("biases", False), ("prompt", False)],
)
def test_frozen_rows_of_a_scan_need_no_backward_pass(trains, remat):
    ufj = pytest.importorskip("unifreeze_jax", exc_type=ImportError)
    import jax

    tree = {"stem": np.eye(4), "layers": {"w": np.ones((6, 4, 4)), "b": np.ones((6, 4))}}
    block = uf.wrap(jax.tree.map(jax.numpy.float32, tree)).freeze()
    block.unfreeze("layers", rows=[4, 5], axis=0)
    if more := {"stem": "stem", "biases": "layers.b"}.get(trains):
        block.unfreeze(more)
    trainable, frozen = ufj.partition(block)

    def layer(h, row):
        return jax.numpy.tanh(h @ row["w"] + row["b"]), None

    def loss(trainable, x):
        values = ufj.combine(trainable, frozen)
        body = jax.checkpoint(layer) if remat else layer
        return jax.lax.scan(body, x @ values["stem"], values["layers"])[0].sum()

    step = jax.jit(jax.grad(loss, argnums=(0, 1) if trains == "prompt" else 0))
    row = measured(block, step, (trainable, np.ones((3, 4), "float32")))
    # Rows 1 to 3 hand a gradient down to frozen rows. Nothing reads what row 0 hands down.
    flops = 3 * 2 * 3 * 4 * 4
    words = f'through "layers" in rows 1 to 3, where nothing trainable needs it ({flops} FLOPs)'
    assert [words in fault for fault in row.faults] == [True] * (trains == "top rows")


@pytest.mark.parametrize(
    ("uf_engine", "log"),
    [("torch", "losses"), ("torch", "joined"), ("jax", "joined"), ("mxnet", "joined")],
    indirect=["uf_engine"],
)
def test_a_log_that_grows_is_a_leak_and_one_that_is_replaced_is_none(uf_engine, log, file):
    block, kept = faulty_steps.model(uf_engine), []
    if uf_engine == "torch":
        from torch import cat as join
        from torch import tensor as array
    elif uf_engine == "jax":
        from jax.numpy import array
        from jax.numpy import concatenate as join
    else:
        nd = need_mxnet().nd
        array, join = nd.array, lambda parts: nd.concat(*parts, dim=0)

    def step(x, log):
        logits = block.native(x)
        logits = logits if uf_engine == "jax" else logits.detach()
        if log == "losses":
            kept.append(logits.sum())
        else:
            kept[:] = [join([*kept, logits]) if log == "joined" else logits]
        return logits, logits.sum()

    saved(file, block, step, (array(X), "last"))
    kept.clear()
    row = measured(block, step, (array(X), log), baseline=file)
    assert row.counts.retained_bytes == (4 if log == "losses" else 4 * BATCH * CLASSES)
    assert row.faults[0].startswith('each step leaves alive a tensor from "head"')
    assert (".item()" in row.faults[0]) == (log == "losses")


def test_a_sum_of_losses_keeps_their_graphs(file):
    torch = pytest.importorskip("torch")
    block, total = faulty_steps.model("torch"), 0

    def step(read):
        nonlocal total
        loss = block.native(torch.tensor(X)).sum()
        loss.backward()
        total += read(loss)

    assert saved(file, block, step, (torch.Tensor.detach,)).retained_nodes == 0
    first, figure = measured(block, step, (lambda loss: loss,), baseline=file).faults
    assert 'graph behind "head"' in first and ".item()" in first
    assert figure == "retained nodes rose from 0 to 5"  # the sum, two products, two transposes


def test_a_tied_head_is_named_and_a_wrapper_is_not(file):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9, bias=False)
    layers[2].weight = layers[0].weight
    net = torch.nn.Sequential(layers[0], torch.nn.Sequential(layers[1]), layers[2])
    block, kept = uf.wrap(torch.nn.ModuleDict({"base": net})), []

    def step(runs, keep):
        with torch.no_grad():
            logits = [net(torch.arange(9)) for _ in range(runs)]
        kept.extend(logits[:keep])

    saved(file, block, step, (1, 0))
    assert measured(block, step, (1, 1), baseline=file).faults[0].endswith('from "base.2"')
    twice = measured(block, step, (2, 0), baseline=file).faults[0]
    assert twice.endswith('most in "base.2", "base.1.0"')


def test_more_rows_fail_though_they_cost_nothing_and_fewer_do_not(uf_engine, file):
    block, step, args = faulty_steps.make(uf_engine)
    saved(file, block.freeze("neck").unfreeze("neck", rows=range(4)), step, args)
    fewer = measured(block.freeze("neck", rows=[3]), step, args, baseline=file)
    assert not any("policy" in fault for fault in fewer.faults)  # MXNet copies frozen rows
    wider = measured(block.unfreeze("neck", rows=range(12)), step, args, baseline=file)
    assert wider.faults[0].startswith('the policy of "neck" changed from free in 4 rows')


@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_a_prompt_on_jax_may_have_the_shape_of_a_frozen_value(shape):
    ufj = pytest.importorskip("unifreeze_jax", exc_type=ImportError)
    import jax
    import optax

    tree = {"body": {"w": np.eye(4), "b": np.ones(4)}, "head": np.ones((4, 2))}
    block = uf.wrap(jax.tree.map(jax.numpy.float32, tree)).freeze("body")
    (head, frozen), tx = ufj.partition(block), optax.adam(1e-3)

    def loss(trainable, x):
        values = ufj.combine(trainable[0], frozen)
        features = (x + trainable[1]) @ values["body"]["w"] + values["body"]["b"]
        return (features @ values["head"]).sum()

    @jax.jit
    def step(trainable, state, x):
        updates, state = tx.update(jax.grad(loss)(trainable, x), state)
        return optax.apply_updates(trainable, updates), state

    trainable = head, jax.numpy.zeros(shape)
    row = measured(block, step, (trainable, tx.init(trainable), np.ones((3, 4, 4), "float32")))
    assert row.faults == () and "body" in row.counts.by_layer["backward_work"]


@pytest.mark.parametrize("uf_engine", ["torch"], indirect=True)
def test_a_new_trainer_in_each_step_is_refused_with_the_fix(uf_engine):
    block = faulty_steps.model(uf_engine)
    with pytest.raises(uf.UnifreezeError, match="Make it once, outside the step"):
        measured(block, lambda: uf.Trainer(block).fit((X, Y)))
    trainers = uf.Trainer(block), uf.Trainer(block)
    with pytest.raises(uf.UnifreezeError, match="several Trainers"):
        measured(block, lambda: [trainer.step(X, Y) for trainer in trainers])
