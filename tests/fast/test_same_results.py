"""On torch, whatever the model's code does, it ends with the values of a plain loop."""

import copy
import io
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import unifreeze as uf
from support.fast import SIZE, WAYS, Net, assert_same, compared, examples, hits_in, own_loop, train


def chunk_written(net, x):
    h = net.a(x)
    q, _ = h.chunk(2, 1)
    q *= 2
    return h


def added_in_place(net, x):
    h = net.a(x)
    h += net.b(x)
    return h


def view_sees_trained_write(net, x):
    h = net.a(x)
    view = h[:, :3]
    h += net.b(x)
    return torch.cat([view, view], 1)


def view_read_then_written(net, x):
    h = net.a(x)
    view = h.flip(1).view(-1, 2, 3)
    flat = view.view(-1, 6)
    first = F.linear(flat, net.b.weight.detach())
    view[:, 0] = 1
    return first + flat + h


def auxiliary(net, x):
    h = net.a(x)
    net.aux = net.b(h).square() + h
    return h


def input_written_after_use(net, x):
    h = net.a(x)
    x.mul_(3)
    return h + net.c(x)


def input_written_through_view(net, x):
    x[:, :2].zero_()
    return net.a(x)


def weight_written_after_use(net, x):
    h = net.a(x)
    net.a.weight.data.mul_(0.9)
    return h + net.a(x)


def weight_rebound_after_use(net, x):
    h = net.a(x)
    net.a.weight.data = net.a.weight.data.flip(0)
    return h


def buffer_moves(net, x):
    h = net.a(x) * net.level
    net.level.lerp_(h.mean(0), 0.1)
    return h


def numpy_constant_written(net, x):
    scale = np.ones(6, "f")
    h = net.a(x) * torch.from_numpy(scale)
    scale *= 5
    return h


def written_by_out(net, x):
    h = net.a(x)
    torch.mul(net.c(x), 2, out=h)
    return h


def written_through_numpy(net, x):
    h = net.a(x)
    h.numpy()[:, 0] = 7
    return h


def written_through_data(net, x):
    h = net.a(x)
    h.data.add_(1)
    return h


def same_tensor_given_back(net, x):
    h = net.a(x)
    F.dropout(h.contiguous().float(), 0.5, training=False).add_(1)
    return h


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, frozen, trained):
        ctx.save_for_backward(frozen)
        return frozen * trained

    backward = staticmethod(lambda ctx, grad: (None, 3 * grad * ctx.saved_tensors[0]))


class AddInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, other):
        ctx.mark_dirty(total)
        return total.add_(other)

    backward = staticmethod(lambda ctx, grad: (None, 2 * grad))


def forces(net, x):
    h = net.a(x).requires_grad_()
    (slope,) = torch.autograd.grad(net.b(h).tanh().sum(), h, create_graph=True)
    return slope + h


def input_written_through_earlier_numpy(net, x):
    array, turned = x.numpy(), x.t()
    h = net.a(x)
    array[:, 0] = 7
    return h + net.c(x) + net.c(turned.t()) + turned.sum(0)[:, None] * float(turned[0, 0])


def made_a_parameter(net, x):
    return nn.Parameter(net.a(x)) + net.c(x).as_subclass(nn.Parameter)


def read_in_a_worker(net, x):
    with ThreadPoolExecutor(1) as pool:
        array = pool.submit(lambda h: h.cpu().numpy(), net.a(x)).result()
        listed = pool.submit(lambda h: h.tolist(), net.c(x)).result()
    return torch.from_numpy(array) + torch.tensor(listed)


def under_another_default_type(net, x):
    whole = (net.a(x) * 9).long()
    before = whole / 7
    torch.set_default_dtype(torch.float64)
    try:
        within = whole / 7
        types = before.sum(0).dtype, within.dtype
    finally:
        torch.set_default_dtype(torch.float32)
    assert types == (torch.float32, torch.float64)
    return before + (within * 1e9).frac().float()


def in_a_thread(net, x):
    h, results = net.a(x), []
    thread = threading.Thread(target=lambda: results.append(h.sin()))
    thread.start(), thread.join()
    return results[0]


def saved_and_loaded(net, x):
    torch.save(net.a(x), file := io.BytesIO())
    file.seek(0)
    return torch.load(file) + copy.deepcopy(net.c(x)) + pickle.loads(pickle.dumps(net.a(x)))


def under_inference_mode(net, x):
    h = net.c(x)
    with torch.inference_mode():
        other = net.a(x) * float(h.sum())
    return other.clone() + h


def under_own_autocast(net, x):
    before = net.c(x)
    with torch.autocast("cpu", torch.bfloat16):
        h = net.a(x)
        size = float(before.abs().sum())
    return h.float() + before / size


def remembers_last_batch(net, x):
    before, net.last = getattr(net, "last", x), net.a(x)
    return net.last + before.mean(0)


def error_is_caught(net, x):
    try:
        return net.a(x).t().view(-1)
    except RuntimeError:
        return net.c(x)


def scripted(net, x):
    unit = torch.jit.CompilationUnit("def f(x):\n    x[:, 0].add_(1)\n    return x * 2\n")
    h = net.a(x)
    return unit.f(h) + h


HITS = {
    "counter after": lambda net, x: net.a(x) * (0.1 if net.calls <= 3 else 1),
    "ramp": lambda net, x: net.a(x) * (net.calls / 10),
    "python random": lambda net, x: net.a(x) * random.random(),
    "own generator": lambda net, x: net.a(x) + torch.randn(len(x), 6, generator=net.generator),
    "batch mean after": lambda net, x: (h := net.a(x)) - h.mean(0),
    "batch size after": lambda net, x: net.a(x) / len(x),
    "place in batch": lambda net, x: net.a(x) + torch.arange(len(x))[:, None],
    "rolled batch": lambda net, x: net.a(x).roll(1, 0),
    "pairs": lambda net, x: ((h := net.a(x)) @ h.T) @ h / 9,
    "branch on data": lambda net, x: net.c(h) if (h := net.a(x)).sum() > 0 else h,
    "unknown operation first": lambda net, x: net.a(torch.fft.fft(x).real),
    "reversed gradient": lambda net, x: Reversal.apply(net.a(x)) + Reversal.apply(net.b(x)),
    "custom product": lambda net, x: Product.apply(net.a(x), net.b(x)),
    "custom write": lambda net, x: AddInto.apply(net.a(x), net.b(x)).tanh(),
    "exact type": lambda net, x: h if type(h := net.a(x)) is torch.Tensor else h[0],
    "siamese": lambda net, x: torch.add(*net.a(torch.cat([x, -x])).chunk(2)),
    "vmap": lambda net, x: torch.vmap(torch.sin)(net.a(x)),
    "list": lambda net, x: torch.tensor(net.a(x).tolist()),
    "sparse": lambda net, x: net.a(x).to_sparse().to_dense(),
    "detached trainable": lambda net, x: net.a(x) + net.b(x).detach() + x @ net.b.weight.data,
}
HITS |= {
    code.__name__: code
    for code in (
        *(chunk_written, added_in_place, view_sees_trained_write, view_read_then_written),
        *(auxiliary, input_written_after_use, input_written_through_view, buffer_moves),
        *(numpy_constant_written, written_by_out, written_through_numpy, written_through_data),
        *(same_tensor_given_back, forces, in_a_thread, saved_and_loaded, under_inference_mode),
        *(input_written_through_earlier_numpy, made_a_parameter, read_in_a_worker),
        *(
            under_another_default_type,
            under_own_autocast,
            remembers_last_batch,
            error_is_caught,
            scripted,
        ),
    )
}
MAY_MISS = {
    "counter": lambda net, x: net.a(x * (0.1 if net.calls <= 8 else 1)),
    "flip": lambda net, x: net.a(x.flip(1) if torch.rand(1, generator=net.generator) < 0.5 else x),
    "batch maximum": lambda net, x: net.a(x / x.abs().max()),
    "late maximum": lambda net, x: net.a(x / x.max().clamp(min=1.9)),
    "batch size": lambda net, x: net.a(x / x.shape[0]),
    "batch norm": lambda net, x: net.a(F.batch_norm(x, None, None, training=True)),
    "weight written": weight_written_after_use,
    "weight rebound": weight_rebound_after_use,
}


# The two ways of a Trainer take turns with the two kinds of cache.
@pytest.mark.parametrize(
    ("name", "way", "cache"),
    [
        (name, way, cache)
        for name, kinds in zip([*HITS, *MAY_MISS], cycle([(None, "auto"), ("auto", None)]))
        for way, cache in zip(("fast", "fast", "fit", "loader"), kinds * 2, strict=True)
    ],
)
def test_any_code_gives_the_plain_values(name, way, cache):
    _, plan = compared(lambda: Net((HITS | MAY_MISS)[name]), way=way, cache=cache)
    assert hits_in(plan) or name in MAY_MISS


def doubles_a_setting(net):
    net.config["scale"] *= 2


def averages_the_teacher(net):
    net.a.weight.data.lerp_(net.b.weight.data, 0.5)


def rotates_rows(net):
    rows = net.a.weight.detach().numpy()
    rows[[0, 1, 2]] = rows[[1, 2, 0]]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", [doubles_a_setting, averages_the_teacher, rotates_rows])
def test_a_change_between_epochs_is_a_miss(change, way):
    def make():
        net = Net(lambda net, x: net.a(x) * net.config["scale"] + net.b(x))
        net.config = {"scale": 0.5}
        return net

    cache, _ = compared(make, way=way, between=change)
    assert (cache.hits, cache.misses) == (0, 3 * SIZE)


@pytest.mark.parametrize("writer", ["callback", "hook", "shared memory"])
def test_stock_layers_over_arrays_see_a_write_too(writer):
    def make():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(6, 3))
        if writer == "hook":
            net[2].bias.register_hook(lambda grad: (shrink(net), grad)[1])
        if writer == "shared memory":
            net[0].weight.data = net[1].weight.data
        return net

    def shrink(net):
        net[0].bias.data.mul_(0.5)

    own_loop(expected := make(), data := examples(), between=shrink)
    trainer = uf.Trainer(uf.wrap(model := make()), optimizer=uf.optim.SGD(0.1))
    arrays = tuple(tensor.numpy() for tensor in data)
    trainer.fit(arrays, epochs=3, batch_size=4, callbacks=[lambda _: shrink(model)])
    assert_same(model, expected)


def test_a_teacher_that_moves_at_every_step_fills_no_cache():
    net, (x, _), cache = Net(lambda net, x: net.a(x)), examples(), uf.Cache()
    with uf.fast(uf.wrap(net), cache=cache) as run:
        for _ in range(9):
            averages_the_teacher(net)
            torch.testing.assert_close(net(x), net.head(x @ net.a.weight.T + net.a.bias))
    assert cache.nbytes == 2 * x.nbytes and "keeps changing" in run.plan


@pytest.mark.parametrize("cache", ["auto", "off"])
def test_dropout_draws_what_a_plain_loop_draws(cache):
    def make():
        return Net(lambda net, x: net.c(F.dropout(net.a(x), 0.5)))

    own_loop(expected := make(), examples())
    state = torch.get_rng_state(), random.getstate()
    plan = train(model := make(), examples(), "fast", cache)
    assert_same(model, expected)
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]
    assert ('after "a.bias", at dropout, which is random' in plan) == (cache == "auto")


class Tapped(nn.Module):
    def __init__(self, tapped):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.bn = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2).eval()
        self.bn.running_var.fill_(3)
        self.requires_grad_(False)
        self.head, self.tapped = nn.Linear(32, 3), tapped

    def forward(self, x):
        out = self.conv(x)
        skip = out if self.tapped else x
        out = self.bn(out)
        out += skip
        return self.head(out.relu_().view(x.size(0), -1))


@pytest.mark.parametrize("tapped", [False, True])
@pytest.mark.parametrize("cache", ["auto", "off"])
def test_a_norm_is_folded_unless_its_input_is_used_again_and_copies_follow_writes(cache, tapped):
    def between(net):
        net.bn.running_mean.data += 1

    data = examples(2, 4, 4)
    own_loop(expected := Tapped(tapped), data, between=between)
    plan = train(model := Tapped(tapped), data, "fast", cache, between)
    assert_same(model, expected)
    assert "Frozen convolutions run" in plan and ("norm is folded" in plan) != tapped


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_padding_is_zero_in_torchs_encoder_at_inference(method):
    def make():
        net = Net(pooled)
        layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        net.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False).eval()
        return net

    def pooled(net, x):
        padding = (torch.arange(4) > 1).expand(len(x), -1)
        return getattr(net.encoder, method)(net.a(x), src_key_padding_mask=padding).mean(1)

    with pytest.warns(UserWarning, match="nested tensors"):
        torch.set_warn_always(True)
        try:
            compared(make, examples(4, 6))
        finally:
            torch.set_warn_always(False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_so_it_is_in_the_second_run_of_a_segment_without_frozen_dropout():
    def make():
        net = Net(lambda net, x: checkpoint(pooled, net, x, use_reentrant=False))
        layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        net.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False).eval()
        return net

    def pooled(net, x):
        padding = (torch.arange(4) > 1).expand(len(x), -1)
        return net.b(net.encoder(x, src_key_padding_mask=padding).mean(1))

    own_loop(expected := make(), examples(4, 6))
    train(model := make(), examples(4, 6), "fast", "inference")
    assert_same(model, expected)


def test_what_a_call_gives_or_keeps_is_an_ordinary_tensor_even_after_an_error():
    net, (x, _), seen = Net(lambda net, x: net.c(net.a(x))), examples(), []
    net.a.register_forward_hook(lambda layer, given, output: seen.append(output))
    patched = nn.Module, torch.Tensor, nn.Parameter
    expected, before = net.a(x), [dict(vars(cls)) for cls in patched]
    with uf.fast(uf.wrap(net)):
        net(x), net(x), seen.append(net.a(x))
        net.head.register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            net(x)
    net.a.weight.data.zero_(), x.zero_()
    assert len(seen) == 6 and {type(each) for each in seen} == {torch.Tensor}
    torch.testing.assert_close(seen, [expected] * 6)
    assert [dict(vars(cls)) for cls in patched] == before
    assert not torch.overrides.has_torch_function((x,))


def test_a_batch_of_one_may_be_multiplied_into_a_buffer():
    net, x = Net(lambda net, x: net.level[None].mul_(net.a(x)).clone()), examples()[0][:1]
    with uf.fast(uf.wrap(net)):
        net(x)
    torch.testing.assert_close(net.level, net.a(x)[0])


def test_a_write_that_the_call_cannot_see_is_refused():
    def code(net, x):
        h, thread = net.a(x) * net.level, threading.Thread(target=net.level.neg_)
        thread.start(), thread.join()
        return h

    with pytest.raises(uf.UnifreezeError, match="Another thread"):
        train(Net(code), examples(), "fast", "auto")


def test_the_batch_is_found_behind_other_inputs_and_in_a_plain_object():
    class Timed(Net):
        def forward(self, time, batch):
            return self.head(self.a(batch.x) * time)

    net, x, cache = Timed(None), examples()[0], uf.Cache()
    with uf.fast(uf.wrap(net), cache=cache):
        for rows in (x, x.flip(0)):
            net(torch.ones(1), SimpleNamespace(x=rows))
    assert cache.hits == SIZE
