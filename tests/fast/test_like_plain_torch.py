"""Tools and odd code that look closely at tensors, hooks and graphs find what plain torch gives."""

import copy
import gc
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unifreeze as uf
from support import conv_spec, images
from support.fast import SIZE, WAYS, Net, assert_same, compared, examples, own_loop, train
from unifreeze_torch._prefix import _batch_rules, _graph, _keys, _op_table, _tracer


@pytest.mark.parametrize("cache", ["auto", "off"])
def test_a_nan_pixel_gives_a_nan_loss_on_the_packed_kernel(cache):
    net, (x, y) = uf.build(conv_spec(), engine="torch").freeze("stem", "middle"), images(8)
    x[3, 0, 0, 0] = np.nan
    trainer = uf.Trainer(net, cache=cache)
    with pytest.warns(UserWarning, match="nan"):
        assert np.isnan(trainer.fit((x, y), batch_size=4)[0]["loss"])
    assert "packed" in trainer.plan


def gradients_of(model, x, context):
    model = copy.deepcopy(model)
    with context(uf.wrap(model)):
        output = model(x)
    for kept in model.kept:
        kept.data[0] = 0
    output.square().sum().backward()
    return model.shift.grad


class Crossed(nn.Module):
    """Gradients pass through frozen layers that are large enough to keep less than torch's."""

    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (nn.Linear(4, 2**14).requires_grad_(False) for _ in range(2))
        self.shift, self.code, self.kept = nn.Parameter(torch.zeros(4)), code, []

    def forward(self, x):
        return self.code(self, x + self.shift).mean(1)


def relu_edited(net, x):
    h = net.a(x).relu()
    h.data[:, ::2] = 0
    return h


def view_of_relu_edited(net, x):
    h = F.relu(net.a(x), inplace=True)
    h[:, ::2].detach().numpy()[:] = 1
    return h


def relu_edited_after_the_call(net, x):
    net.kept.append(net.a(x).relu())
    return net.kept[0] + 1


def silu_edited(net, x):
    opened = F.silu(net.a(x))
    opened.data.clamp_(max=0.1)
    return opened * net.b(x)


def silu_edited_without_gradients(net, x):
    opened = F.silu(net.a(x))
    with torch.no_grad():
        opened.clamp_(max=0.1)
    return opened * net.b(x)


def silu_edited_after_the_call(net, x):
    net.kept.append(F.silu(net.a(x)))
    return net.kept[0] * net.b(x)


EDITS = [relu_edited, view_of_relu_edited, relu_edited_after_the_call, silu_edited]
EDITS += [silu_edited_without_gradients, silu_edited_after_the_call]


@pytest.mark.parametrize("code", EDITS)
def test_the_backward_pass_sees_an_edit_of_an_activation(code):
    model, x = Crossed(code), examples(4)[0]
    expected = gradients_of(model, x, nullcontext)
    torch.testing.assert_close(gradients_of(model, x, uf.fast), expected)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("way", ["fast", "step"])
def test_a_hook_of_the_older_kind_on_a_frozen_layer_gets_torchs_gradients(way):
    def seen_by(run):
        torch.manual_seed(0)
        layers = nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1, bias=False), nn.BatchNorm1d(2)
        model, seen = nn.Sequential(*layers, nn.Flatten()), []
        block = uf.wrap(model).freeze("1", "2")
        for layer in layers[1:]:
            layer.register_backward_hook(lambda layer, below, above: seen.append(below))
        run(model, block, *examples(2, 3))
        return seen

    def by_hand(model, block, x, y, context=nullcontext):
        with context(block):
            F.cross_entropy(model(x), y).backward()

    def stepped(model, block, x, y):
        uf.Trainer(block).step(x, y)

    expected = seen_by(by_hand)
    assert len(expected) == 2
    ours = partial(by_hand, context=uf.fast) if way == "fast" else stepped
    torch.testing.assert_close(seen_by(ours), expected)


def test_a_profiler_may_record_shapes():
    def code(net, x):
        mask = (x > 0)[:, None].expand(-1, 2, -1)
        return (net.a(x)[:, None] * mask).sum(1) * (net.b(x)[:, None] * mask).sum(1)

    own_loop(expected := Net(code), examples())
    with torch.profiler.profile(record_shapes=True, acc_events=True):
        train(model := Net(code), examples(), "fast", "auto")
    assert_same(model, expected)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scripted", ["a", "head"])
def test_a_scripted_layer_trains_alike(way, scripted):
    def make():
        net = Net(lambda net, x: net.a(net.c(x)))
        setattr(net, scripted, torch.jit.script(getattr(net, scripted)))
        return net

    assert compared(make, way=way)[0].hits == 2 * SIZE


def test_autocast_on_any_device_is_part_of_a_step():
    class OnMps:
        is_cpu, device = False, torch.device("mps")

    torch.set_autocast_enabled("mps", True)
    try:
        assert _tracer._autocast_for(OnMps()) == ("mps", torch.get_autocast_dtype("mps"))
    finally:
        torch.set_autocast_enabled("mps", False)


@pytest.mark.parametrize(
    ("get", "put", "other"),
    [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
        (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    ],
)
def test_a_setting_that_changes_the_numbers_has_entries_of_its_own(get, put, other):
    net, x, before = Net(lambda net, x: net.a(x)), examples()[0], get()
    with uf.fast(uf.wrap(net), cache=(cache := uf.Cache())):
        net(x)
        put(other)
        try:
            net(x)
        finally:
            put(before)
        net(x)
    assert (cache.hits, cache.misses) == (SIZE, 2 * SIZE)


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_that_is_wrong_shows_in_the_first_hits(way, monkeypatch):
    wrong = _op_table.KNOWN[torch.Tensor.cumsum]._replace(rule=_batch_rules.pointwise)
    monkeypatch.setitem(_op_table.KNOWN, torch.Tensor.cumsum, wrong)
    with pytest.warns(UserWarning, match="cached no more") as caught:
        cache, plan = compared(lambda: Net(lambda net, x: net.a(x).cumsum(0)), way=way)
    assert len(caught) == 1 and (cache.hits, cache.nbytes) == (0, 0)
    assert "found to be wrong" in plan


class Tapped(nn.Module):
    """A trainable tap on each frozen layer, or on a frozen branch of each."""

    def __init__(self, depth, branches):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth)).requires_grad_(False)
        self.taps, self.branches = nn.Parameter(torch.ones(depth)), branches

    def forward(self, x):
        total = 0
        for layer, tap in zip(self.layers, self.taps, strict=True):
            x = layer(x)
            total = total + tap * (layer(x) if self.branches else x)
        return total


@pytest.mark.parametrize("branches", [False, True])
def test_the_work_on_many_taps_grows_with_their_number(branches, monkeypatch):
    def visits(depth):
        model, x, seen = Tapped(depth, branches), examples(4)[0], []
        real = _graph._parents_of
        with monkeypatch.context() as patches, uf.fast(uf.wrap(model), cache=(cache := uf.Cache())):
            patches.setattr(_graph, "_parents_of", lambda *a: seen.append(1) or real(*a))
            patches.setattr(_keys, "digest_of", lambda a, f=_keys.digest_of: seen.append(1) or f(a))
            outputs = [model(batch) for batch in (x, x.flip(0), x.roll(1, 0))]
        torch.testing.assert_close(outputs[2], model(x.roll(1, 0)))
        assert cache.hits == 2 * SIZE
        return len(seen)

    assert visits(200) < 4.2 * visits(50)


def test_nothing_of_many_shapes_outlives_the_run():
    def count():
        gc.collect()
        return sum(type(each) in (_graph.Op, _graph.TensorMeta) for each in gc.get_objects())

    net, before = Net(lambda net, x: net.a(x).tanh()), count()
    with uf.fast(uf.wrap(net)) as run:
        for length in range(1, 40):
            net(torch.ones(2, length, 6))
        assert count() > before + 100
    assert count() == before and run.plan


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=4, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable(options)
    return model, uf.wrap(model).freeze().unfreeze("model.layers.3")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["fast", "fast without a cache", "step", "fit"])
def test_a_flag_that_sends_the_backward_pass_through_frozen_layers_is_named_once(way, reentrant):
    (model, block), ids = llama(use_reentrant=reentrant), torch.arange(24).view(3, 8) % 20
    batch = {"input_ids": ids, "labels": ids}

    def run():
        trainer = uf.Trainer(block, loss="model")
        if way.startswith("fast"):
            with uf.fast(block, cache="auto" if way == "fast" else "off"):
                for _ in range(2):
                    model(**batch).loss.backward()
        for _ in range(2):
            trainer.step(batch) if way == "step" else way == "fit" and trainer.fit([batch])

    with pytest.warns(UserWarning, match=r"model\.disable_input_require_grads\(\)") as caught:
        run()
    assert len(caught) == 1
    model.disable_input_require_grads()
    with warnings.catch_warnings(action="error"):
        run()
