"""The rule that padding is unread, on small models of one's own."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import unifreeze as uf
from support.padding import (  # noqa: F401
    LENGTHS,
    ORDERS,
    PAD,
    SHARED,
    SKIPPED,
    VOCABULARY,
    batches,
    like_plain,
    no_thresholds,
    texts,
)
from unifreeze_torch._prefix._padding import _WORTH

WIDTH = 16
BEGINNING = [5, 9, 4, 11, 7]


class Encoder(nn.Module):
    """`code(self, h, mask)` comes after the map `a`, and before the head."""

    def __init__(self, code, frozen=("table", "a")):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.a, self.b, self.head = (nn.Linear(WIDTH, n) for n in (WIDTH, WIDTH, 3))
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.code = code
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def forward(self, input_ids, attention_mask):
        return self.head(self.code(self, self.a(self.table(input_ids)).tanh(), attention_mask))


def classes(model, inputs, order):
    return functional.cross_entropy(model(**inputs), order % 3)


def masked_mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def attended(h, allowed, **options):
    x = h.unsqueeze(1)
    return functional.scaled_dot_product_attention(x, x, x, allowed, **options).squeeze(1)


def keys_of(mask):
    return mask[:, None, None, :].bool()


def pooled_by_scores(net, h, mask):
    scores = net.b(h)[..., 0].masked_fill(mask == 0, -torch.inf)
    return (scores.softmax(1)[..., None] * h).sum(1)


def as_sentence_transformers(net, h, mask):
    weights = mask.unsqueeze(-1).expand(h.size()).float()
    return torch.sum(net.b(h) * weights, 1) / torch.clamp(weights.sum(1), min=1e-9)


def loss_by_token(net, h, mask):
    y = net.b(h)
    each = functional.cross_entropy(y.mT, torch.zeros_like(mask), reduction="none") * mask
    return y[:, 0] * each.sum(1, keepdim=True) / 10


def written_in_place(net, h, mask):
    h = net.b(h)
    h += 1
    return masked_mean(h.relu_(), mask)


def written_through_a_view(net, h, mask):
    total = torch.zeros_like(h)
    whole = total.view(len(h), -1)
    total += net.b(h)
    return whole[:, -WIDTH:]


def written_to_an_attribute(net, h, mask):
    net.total = torch.zeros(len(h), 20, WIDTH)
    return net.total[:, : h.shape[1]].add_(net.b(h))[:, 0]


def in_a_thread(net, h, mask):
    results, h = [], net.b(h)
    worker = threading.Thread(target=lambda: results.append(h.mean(1)))
    worker.start()
    worker.join()
    return results.pop() + h[:, 0]


SCRIPTS = torch.jit.CompilationUnit("def mean(h):\n    return h.mean(1)\n")
UNREAD = {
    "first": lambda net, h, mask: net.b(h)[:, 0],
    "first as a slice": lambda net, h, mask: net.b(h)[:, :1].squeeze(1),
    "last": lambda net, h, mask: net.b(h)[torch.arange(len(h)), mask.sum(1) - 1],
    "gathered": lambda net, h, mask: (
        net.b(h).gather(1, (mask.sum(1) - 1).view(-1, 1, 1).expand(-1, 1, WIDTH)).squeeze(1)
    ),
    "masked mean": lambda net, h, mask: masked_mean(net.b(h), mask),
    "masked mean as a product": lambda net, h, mask: (mask[:, None].float() @ net.b(h))[:, 0],
    "as sentence-transformers": as_sentence_transformers,
    "masked maximum": lambda net, h, mask: torch.where(mask[..., None] > 0, net.b(h), -1e9).amax(1),
    "pooled by scores": pooled_by_scores,
    "attention": lambda net, h, mask: attended(net.b(h), keys_of(mask))[:, 0],
    "causal attention": lambda net, h, mask: masked_mean(
        attended(net.b(h), None, is_causal=True), mask
    ),
    "tokens first": lambda net, h, mask: net.b(h).transpose(0, 1).sin()[0],
    "flattened": lambda net, h, mask: masked_mean(net.b(h.view(-1, WIDTH)).view_as(h), mask),
    "divided by a norm": lambda net, h, mask: masked_mean(
        (y := net.b(h)) / y.norm(dim=-1, keepdim=True), mask
    ),
    "a loss for each token": loss_by_token,
    "in place": written_in_place,
    "halves": lambda net, h, mask: net.b(torch.cat(h.chunk(2, -1)[::-1], -1))[:, 0],
    "a vector for each example": lambda net, h, mask: net.b(h * h[:, :1])[:, 0],
}
# These read no masked position, and still depend on how many there are.
BY_WIDTH = {
    "a slice that names the width": lambda net, h, mask: net.b(h[:, : h.shape[1]])[:, 0],
    "mean of masked": lambda net, h, mask: (net.b(h) * mask[..., None]).mean(1),
    "over the width": lambda net, h, mask: net.b(h)[:, 0] / h.shape[1],
    "angles by width": lambda net, h, mask: masked_mean(
        net.b(h) * torch.linspace(0, 1, h.shape[1])[:, None], mask
    ),
    "mean of the mask": lambda net, h, mask: net.b(h)[:, 0] * mask.float().mean(1, keepdim=True),
}
READ = {
    "mean": lambda net, h, mask: net.b(h).mean(1),
    "third column": lambda net, h, mask: net.b(h)[:, 2],
    "first columns": lambda net, h, mask: net.b(h)[:, :3].mean(1),
    "last column": lambda net, h, mask: net.b(h)[:, -1],
    "maximum after a product": lambda net, h, mask: (net.b(h) * mask[..., None]).amax(1) + h[:, -1],
    "bias after the mask": lambda net, h, mask: net.b(h * mask[..., None]).sum(1),
    "shift after the mask": lambda net, h, mask: (net.b(h) * mask[..., None] + h).sum(1),
    "inverted mask": lambda net, h, mask: (net.b(h) * (1 - mask[..., None])).sum(1),
    "another example's mask": lambda net, h, mask: masked_mean(net.b(h), mask.flip(0)),
    "convolution": lambda net, h, mask: masked_mean(net.conv(net.b(h).mT).mT, mask),
    "rolled": lambda net, h, mask: net.b(h).roll(1, 1)[:, 0],
    "attention without a mask": lambda net, h, mask: attended(net.b(h), None)[:, 0],
    "mask on the queries": lambda net, h, mask: attended(net.b(h), keys_of(mask).mT * 1.0)[:, 0],
    "mask added as ones": lambda net, h, mask: attended(net.b(h), keys_of(mask) * 1.0)[:, 0],
    "softmax of zeros": lambda net, h, mask: (net.b(h) * mask[..., None]).softmax(1)[:, 0],
    "batch norm": lambda net, h, mask: functional.batch_norm(
        net.b(h).mT, None, None, training=True
    )[..., 0],
    "scaled by the largest": lambda net, h, mask: (y := net.b(h))[:, 0] / y.abs().max().item(),
    "through a view": written_through_a_view,
    "into an attribute": written_to_an_attribute,
    "scripted": lambda net, h, mask: SCRIPTS.mean(y := net.b(h)) + y[:, 0],
    "thread": in_a_thread,
}
FROZEN = {"b trains": ("table", "a"), "b is frozen": ("table", "a", "b", "conv")}


@pytest.mark.parametrize("frozen", FROZEN)
@pytest.mark.parametrize("name", UNREAD)
def test_what_leaves_padding_unread_skips_it_and_hits_at_any_width(name, frozen):
    cache = uf.Cache()
    plan = like_plain(Encoder(UNREAD[name], FROZEN[frozen]), classes, batches(), cache=cache)
    assert SKIPPED in plan and (cache.hits, cache.misses) == (12, 12), plan


@pytest.mark.parametrize("name", BY_WIDTH)
def test_what_depends_on_the_width_is_never_served_at_another(name):
    model = Encoder(BY_WIDTH[name], FROZEN["b is frozen"])
    assert SKIPPED in like_plain(model, classes, [*batches(), *batches()], cache=uf.Cache())


@pytest.mark.parametrize("frozen", FROZEN)
@pytest.mark.parametrize("name", READ)
def test_what_reads_padding_runs_plain(name, frozen):
    plan = like_plain(Encoder(READ[name], FROZEN[frozen]), classes, batches())
    assert SKIPPED not in plan and "Padding is computed, because" in plan


def test_the_plan_names_the_operation_and_the_layer():
    plan = like_plain(Encoder(READ["convolution"]), classes, batches())
    assert 'because conv1d in "conv" may read masked positions' in plan


def test_a_mean_into_a_head_of_zeros_is_still_a_reading():
    model = Encoder(READ["mean"])
    nn.init.zeros_(model.head.weight)
    assert SKIPPED not in like_plain(model, classes, batches())


def test_a_model_that_reads_padding_hits_at_the_same_width():
    cache, model = uf.Cache(), Encoder(READ["mean"])
    like_plain(model, classes, [*batches(orders=ORDERS[:3])] * 2, cache=cache)
    assert (cache.hits, cache.misses) == (12, 12)


def test_an_example_without_a_real_token_is_computed_whole():
    data = list(batches())
    data[2][0]["attention_mask"][1] = 0

    def code(net, h, mask):
        return attended(net.b(h), keys_of(mask) * 1e9 - 1e9)[:, 0]

    assert SKIPPED in like_plain(Encoder(code), classes, data)


class Products(TorchDispatchMode):
    """Counts the operations of matrix products. torch's own counter sets hooks that see padding."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        return result


def flops(model, inputs):
    with Products() as counter:
        model(**inputs).sum().backward()
    return counter.flops


@pytest.mark.parametrize("frozen", [("table",), ("table", "a", "b")])
@pytest.mark.parametrize("skip_padding", [None, False])
def test_the_first_call_runs_plain_and_later_ones_do_the_real_tokens_work(frozen, skip_padding):
    model, ((inputs, _),) = Encoder(UNREAD["first"], frozen), batches(orders=ORDERS[:1])
    plain, mask = flops(model, inputs), inputs["attention_mask"]
    head = (2 if "b" in frozen else 3) * 2 * len(mask) * WIDTH * 3
    real = (plain - head) * int(mask.sum()) // mask.numel() + head
    with uf.fast(uf.wrap(model), cache="off", skip_padding=skip_padding):
        counted = [flops(model, inputs) for _ in range(2)]
    assert counted == [plain, plain if skip_padding is False else real]


def test_an_entry_holds_only_real_tokens():
    sizes = []
    for padding in (0, 100):
        model, cache = Encoder(UNREAD["first"]), uf.Cache()
        (first, _), (second, _), _ = batches(orders=ORDERS[:3])
        with uf.fast(uf.wrap(model), cache=cache):
            model(**first)
            before = cache.nbytes
            ids = functional.pad(second["input_ids"], (0, padding), value=PAD)
            model(ids, attention_mask=ids != PAD)
        sizes.append(cache.nbytes - before)
    assert sizes[0] == sizes[1] > 0


def test_one_long_text_costs_its_own_attention_alone():
    def code(net, h, mask):
        scores = (h @ h.mT).masked_fill(mask[:, None] == 0, -1e9)
        return (scores.softmax(-1) @ h)[:, 0]

    def work(lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(VOCABULARY, mask.shape, generator=generator) * mask
        return flops(model, {"input_ids": ids, "attention_mask": mask})

    model, generator = Encoder(code), torch.Generator().manual_seed(0)
    with uf.fast(uf.wrap(model), cache=uf.Cache()):
        work([3, 4])
        assert work([100, 8, 8, 8]) - work([100, 8]) < 3 * work([8, 7])


def by_token(net, h, mask):
    return net.b(h)


def masked_loss(model, inputs, order):
    return masked_mean(model(**inputs).sin(), inputs["attention_mask"]).sum()


def test_an_output_with_tokens_is_whole_unless_the_caller_ignores_its_padding():
    plan = like_plain(Encoder(by_token), lambda model, x, _: model(**x).sin().mean(), batches())
    assert "the output has masked positions" in plan and "pass skip_padding=True" in plan
    assert SKIPPED in like_plain(Encoder(by_token), masked_loss, batches(), skip_padding=True)


def test_a_gradient_at_a_masked_position_of_the_output_raises():
    model, (inputs, _) = Encoder(by_token), next(batches())
    with uf.fast(uf.wrap(model), skip_padding=True):
        masked_loss(model, inputs, None).backward()
        with pytest.raises(uf.UnifreezeError, match=r"masked position.*skip_padding=False"):
            model(**inputs).mean().backward()
    assert model.b.weight.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("frozen", FROZEN)
@pytest.mark.parametrize("way", ["attribute", "hook", "detached", "gradient hook"])
def test_a_tensor_that_is_kept_has_the_plain_loops_padding(way, frozen):
    def code(net, h, mask):
        y = net.b(h)
        if way in ("attribute", "detached"):
            net.kept = y if way == "attribute" else y.detach()[..., :2]
        return y[:, 0]

    def loss(model, inputs, order):
        return classes(model, inputs, order) * (
            1 + model.__dict__.pop("kept", torch.ones(1)).mean()
        )

    model = Encoder(code, FROZEN[frozen])
    if way == "hook":
        model.b.register_forward_hook(lambda layer, _, y: vars(layer).update(seen=y.detach()))
    if way == "gradient hook":
        model.b.register_full_backward_pre_hook(lambda *_: None)
        model.b.requires_grad_(True)
    assert SKIPPED not in like_plain(model, loss, batches(), skip_padding=True)


def test_a_wide_batchs_embeddings_are_never_held_at_once(monkeypatch):
    monkeypatch.setattr("unifreeze_torch._prefix._executor._LARGE", 1)
    looked_up = []

    class Lookups(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.embedding.default:
                looked_up.append(len(args[1]))
            return func(*args, **kwargs or {})

    model, cache = Encoder(UNREAD["attention"], FROZEN["b is frozen"]), uf.Cache()
    like_plain(model, classes, batches(), cache=cache)
    assert (cache.hits, cache.misses) == (12, 12)
    (first, _), (second, _), *_ = batches()
    with uf.fast(uf.wrap(model)), Lookups():
        model(**first)
        looked_up.clear()
        model(**second)
    assert 0 < max(looked_up) < len(second["input_ids"])


def test_cached_scores_are_checked_at_their_real_positions_alone():
    def code(net, h, mask):
        scores = h @ h.mT
        weights = (scores * net.b.bias[2]).masked_fill(mask[:, None] == 0, -torch.inf).softmax(-1)
        return (weights @ net.b(h))[:, 0]

    cache = uf.Cache()
    orders = ORDERS[0], ORDERS[2], ORDERS[2][::-1]
    like_plain(Encoder(code), classes, batches(orders=orders), cache=cache)
    assert cache.hits == len(ORDERS[2])


def test_a_hook_that_comes_later_sees_the_plain_loops_padding():
    model, seen = Encoder(UNREAD["first"]), []
    (inputs, _), plain = next(batches()), copy.deepcopy(model)
    with uf.fast(uf.wrap(model)):
        model(**inputs), model(**inputs)
        model.b.register_forward_hook(lambda layer, _, y: seen.append(y))
        model(**inputs), model(**inputs)
    expected = plain.b(plain.a(plain.table(inputs["input_ids"])).tanh())
    torch.testing.assert_close(seen, [expected, expected])


@pytest.mark.parametrize("every", [3, 100])
def test_a_model_that_counts_its_calls_may_read_padding_in_any_of_them(every):
    def code(net, h, mask):
        net.calls = vars(net).get("calls", 0) + 1
        return net.b(h).mean(1) if net.calls % every == 0 else net.b(h)[:, 0]

    plan = like_plain(Encoder(code), classes, [*batches()] * (1 if every == 3 else 17))
    assert SKIPPED not in plan and ("keep changing" in plan) == (every == 100)


def test_the_plan_says_where_the_tokens_were_lost():
    model = Encoder(UNREAD["first"])
    model.table = nn.Sequential(model.table, nn.ZeroPad2d((0, 0, 1, 0)))
    assert "its tokens cannot be followed through pad" in like_plain(model, classes, batches())


def reads_later(net, h, mask):
    return net.b(h).mean(1) if len(mask[0]) == 6 else net.b(h)[:, 0]


def test_a_later_call_that_reads_padding_raises_or_is_computed_plain():
    with pytest.raises(uf.UnifreezeError, match=r"mean may read masked.*skip_padding=False"):
        like_plain(Encoder(reads_later), classes, batches())
    like_plain(Encoder(reads_later), classes, batches(), skip_padding=False)
    plan = like_plain(Encoder(reads_later, FROZEN["b is frozen"]), classes, batches())
    assert "because mean may read masked positions" in plan


def test_the_mask_is_found_by_position_and_in_a_dict():
    class Takes(Encoder):
        def forward(self, features):
            return super().forward(**features)

    calls = {Encoder: lambda x: x.values(), Takes: lambda x: [x]}
    for cls, arguments in calls.items():

        def loss(model, inputs, order, arguments=arguments):
            return model(*arguments(inputs)).sin().sum()

        assert SKIPPED in like_plain(cls(UNREAD["first"]), loss, batches())


def causal(net, h, mask, between=lambda h: h):
    allowed = keys_of(mask) & torch.ones(2 * mask.shape[1:], dtype=torch.bool).tril()
    return masked_mean(net.b(attended(between(h), allowed)), mask)


def work_of(code, frozen=("table",)):
    """The forward work of a call with a shared beginning, in rows of one linear map."""
    model, ((inputs, _),) = Encoder(code, frozen), batches("right", BEGINNING, ORDERS[:1])
    like_plain(model, classes, batches("right", BEGINNING))
    with uf.fast(uf.wrap(model), cache="off"):
        model(**inputs)
        with Products() as counter:
            model(**inputs)
    return (counter.flops - 2 * 4 * WIDTH * 3) // (2 * WIDTH * WIDTH)


def test_a_shared_beginning_is_computed_once_until_the_examples_differ():
    own = sum(LENGTHS[place] for place in ORDERS[0])
    once, each = own + len(BEGINNING), own + 4 * len(BEGINNING)
    assert work_of(causal) == 2 * once
    assert work_of(causal, frozen=()) == 2 * each
    assert work_of(lambda *given: causal(*given, nn.Dropout(0.5))) == once + each
    assert work_of(lambda net, h, m: causal(net, h * m.sum(1).view(-1, 1, 1), m)) == once + each
    both_ways = work_of(lambda net, h, mask: masked_mean(net.b(attended(h, keys_of(mask))), mask))
    assert both_ways == once + each


def loader(labelled):
    for inputs, _ in batches():
        labels = inputs["input_ids"] % 3
        yield (
            inputs,
            labels if labelled else labels.masked_fill(inputs["attention_mask"] == 0, -100),
        )


@pytest.mark.parametrize("labelled", [False, True])
def test_a_trainer_skips_the_positions_that_its_loss_ignores(labelled):
    trained = []
    for skip_padding in (False, None):
        block = uf.wrap(Encoder(by_token))
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), skip_padding=skip_padding)
        trainer.fit(list(loader(labelled)), progress=False)
        trained.append(block.native.state_dict())
    torch.testing.assert_close(*trained)
    assert (SKIPPED in trainer.plan) != labelled


@pytest.mark.parametrize("reader", [None, "labels", "metric"])
def test_evaluation_skips_the_positions_that_nobody_reads(reader):
    data, scores = list(loader(reader == "labels")), []
    metrics = {"sum": lambda logits, y: logits.sum()} if reader == "metric" else None
    for skip_padding in (False, None):
        block = uf.wrap(Encoder(by_token))
        trainer = uf.Trainer(block, metrics=metrics, skip_padding=skip_padding)
        scores.append(trainer.fit(data[:1], validation=data)[0])
    assert scores[1] == pytest.approx(scores[0], rel=1e-5)
    assert ("In calls without gradients, padding is computed" in trainer.plan) == bool(reader)


def test_evaluation_computes_padding_where_the_classes_are_tokens():
    class Pointer(Encoder):
        def forward(self, input_ids, attention_mask):
            h = self.a(self.table(input_ids))
            return self.b(h) @ h.transpose(1, 2)

    model, data = Pointer(None), list(loader(False))
    logits = torch.cat([model(**x).log_softmax(-1)[..., :3].flatten(0, 1) for x, _ in data])
    expected = functional.nll_loss(logits, torch.cat([y.flatten() for _, y in data]))
    found = uf.Trainer(uf.wrap(model)).evaluate(data)["loss"]
    assert found == pytest.approx(expected.item(), rel=1e-5)


def test_a_plan_calls_a_text_new_once_and_names_an_end_once():
    class Residual(Encoder):
        def forward(self, input_ids, attention_mask):
            h = self.a(self.table(input_ids))
            return self.head(masked_mean(h + self.b(h), attention_mask))

    model = Residual(None)
    with uf.fast(uf.wrap(model), cache=uf.Cache()) as run:
        for padding in (2, 0):
            ids = torch.tensor([[7, 8, 9] + [0] * padding])
            model(ids, attention_mask=ids != 0)
    assert "(1 new; 1 seen before" in run.plan
    assert 'where "b.weight" trains' in run.plan and "also ends" not in run.plan


@pytest.mark.parametrize("pool", [torch.sum, torch.mean])
def test_a_plan_says_when_a_text_hits_at_one_width_only(pool):
    model, cache = Encoder(lambda net, h, mask: pool(h * mask[..., None], 1)), uf.Cache()
    with uf.fast(uf.wrap(model).freeze(), cache=cache) as run:
        for inputs, _ in batches(orders=[[0, 1, 2], [2, 0, 8]]):
            model(**inputs)
    assert cache.hits == (0 if pool is torch.mean else 2)
    assert ("of the same width" in run.plan) == (pool is torch.mean)


def test_a_resumed_run_needs_no_second_trial(tmp_path):
    def new():
        return uf.Trainer(uf.wrap(Encoder(by_token, ("table",))), optimizer=uf.optim.SGD(0.1))

    data, first, resumed = list(loader(False)), new(), new()
    first.step(*data[0])
    first.save(tmp_path / "run")
    resumed.restore(tmp_path / "run")
    assert np.array_equal(first.step(*data[1]), resumed.step(*data[1]))
    assert SKIPPED in resumed.plan


def test_the_option_is_checked():
    with pytest.raises(uf.UnifreezeError, match="skip_padding takes None, True or False"):
        uf.Trainer(uf.wrap(Encoder(by_token)), skip_padding="yes")


def wide_encoder(features):
    model = Encoder(lambda net, h, mask: net.wide(h.repeat(1, 1, 16))[:, 0, :WIDTH])
    model.wide = nn.Linear(16 * WIDTH, features)
    return model


@pytest.mark.parametrize(
    ("copies", "features", "trains", "skips"),
    [(1, 8192, True, False), (8, 256, True, False), (8, 8192, True, True), (8, 8192, False, False)],
)
def test_padding_is_followed_only_where_it_spares_enough_work(
    monkeypatch, copies, features, trains, skips
):
    monkeypatch.setattr("unifreeze_torch._prefix._padding._WORTH", _WORTH)
    model = wide_encoder(features)
    model.requires_grad_(trains).wide.bias.requires_grad_()
    data = batches(orders=[order * copies for order in ORDERS[:2]])
    plan = like_plain(model, classes, data, cache="off")
    assert (SKIPPED in plan) == skips
    assert ("too little of it" in plan) != skips


def test_with_its_own_thresholds_a_large_map_skips_and_a_small_batch_does_not(monkeypatch):
    monkeypatch.setattr("unifreeze_torch._prefix._padding._WORTH", _WORTH)
    for copies in (1, 8):
        data = batches(orders=[order * copies for order in ORDERS[:2]])
        plan = like_plain(wide_encoder(256), classes, data)
        assert (SKIPPED in plan) == (copies > 1)
        assert ("all tokens, since too few rows" in plan) == (copies == 1)
