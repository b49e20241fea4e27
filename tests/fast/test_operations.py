"""Each known operation is stored by example, and none that mixes examples is."""

import pytest
import torch
from torch import nn

import unifreeze as uf

torch.manual_seed(0)
W, TABLE = torch.randn(4, 4), torch.randn(9, 4)
KERNEL, ATTENTION = torch.randn(4, 4, 2, 2), nn.MultiheadAttention(4, 2).requires_grad_(False)
LSTM, GRU = nn.LSTM(4, 4, batch_first=True), nn.GRU(4, 4, bidirectional=True)
LSTM.requires_grad_(False), GRU.requires_grad_(False)

# `h` is (batch, 4, 4, 4), so that no axis can be told from the batch's by its size.
APART = """h * 2 - h / 3 + 1; 2 - h ** 2; 1 / (h.abs() + 1); -h % 2; h // 0.5; (h > 0) & ~(h > 1)
h + W; W * h[:, :1]; torch.where(h > 0, h, W); h.masked_fill(W > 0, 1); h.clamp(-1, 1).exp()
h.clone().relu_().mul_(2); F.relu(h * 1, inplace=True); F.gelu(h); F.silu(h); h.to(torch.float64)
h.type_as(W.half()); W.type_as(h) * h; h.long().float(); h.detach(); torch.zeros_like(h) + h
h.sum(1); h.mean((2, 3), True); h.amax(dim=-1); h.max(1).indices; torch.max(h, h * 2); h.var(2)
h.norm(2, 1); h.softmax(1); F.log_softmax(h, dim=-1); h.cumsum(2); F.normalize(h); F.glu(h)
h.flip(1, 2); h.roll(1, 3); h.roll((1, 2), dims=(1, 2)); h.gather(1, h.argmax(1, True))
h.index_select(2, torch.tensor([3, 0])); h.repeat(1, 2, 1, 1); h.repeat_interleave(2, 1); h.triu()
torch.cat([h, W.expand(len(h), 1, 4, 4)], 1); torch.stack([h, -h]).sum(0); torch.stack([h, h], -1)
h @ W; W @ h; h @ h.mT; torch.bmm(h[:, 0], h[:, 1]); torch.addmm(W[0], h.view(-1, 4), W).view_as(h)
torch.einsum("bhij,jk->ikb", h, W).movedim(2, 0); h.transpose(0, 2).sin().swapaxes(2, 0)
h.permute(1, 2, 0, 3).reshape(16, -1, 4).sum(0); h.flatten(0, 1).cos().unflatten(0, (-1, 4))
h.unsqueeze(0).squeeze(0); h.view(h.shape[0], -1); h[:, None].expand(len(h), 2, -1, -1, -1) + 1
h[..., 1, None, 1:3]; h.narrow(1, 1, 2); h.select(2, 0); h.unbind(1)[2]; h.split([1, 3], -1)[1]
h[:, 0, 0].T.softmax(0).t(); F.linear(h, W, W[0]); F.conv2d(h, KERNEL, padding="valid")
F.conv_transpose2d(h, KERNEL); F.conv1d(h[:, 0], KERNEL[..., 0]); F.max_pool2d(h, 2)
F.avg_pool2d(h, 2); F.adaptive_avg_pool2d(h, 1); F.interpolate(h, 6); F.pad(h, (1, 1), value=2)
F.batch_norm(h, W[0], W[1].abs()); F.group_norm(h, 2); F.instance_norm(h); F.layer_norm(h, (4, 4))
F.rms_norm(h, (4,)); F.pixel_shuffle(h, 2); F.unfold(h, 2); F.prelu(h, W[0]); F.dropout(h, 0.0)
F.embedding(h.argmax(1), TABLE); F.one_hot(h.argmax(1), 4)
F.scaled_dot_product_attention(h, h, h, h > -1e9); F.scaled_dot_product_attention(h, h, h, W)
ATTENTION(s := h[:, 0].transpose(0, 1), s, s, h[:, 1, 0])[0].transpose(0, 1)
LSTM(h[:, 0])[0]; LSTM(h[:, 0])[1][1].squeeze(0); GRU(h[:, 0].transpose(0, 1))[1].sum(0)"""
MIXING = """h - h.mean(0); h / h.max(); h - h.sum((0, 1)); h.softmax(0); h.cumsum(-4); h.flip(0)
h.roll(1); h.roll(1, 0); h - h[0]; h[:1] * h; torch.cat([h[1:], h[:1]]); h.var(False) * h
h[:, 0, 0] @ h[:, 0, 0].T @ h[:, 0, 0]; h.transpose(0, 1).reshape(h.shape); h * len(h)
h[:, 0, 0].triu(); F.layer_norm(h, h.shape); F.normalize(h, dim=0); h + h[:, 0, 0, 0].sum()
F.batch_norm(h, None, None, training=True); torch.einsum("bhij,chij->bhij", h, h); h.sort(0)[0]
h * torch.arange(len(h)).view(-1, 1, 1, 1); F.pad(h[:, 0, 0], (0, 0, 1, -1))
h.repeat(2, 1, 1, 1)[1::2]; h.view(4, -1).sum(0).view(-1, 16)
h.gather(0, h.argsort(0)); h.index_select(0, torch.arange(len(h)).flip(0))
F.scaled_dot_product_attention(s := h[:, 0].transpose(0, 1), s, s).transpose(0, 1)
ATTENTION(s := h[:, 0], s, s)[0]; GRU(h[:, 0])[0]; (h[:, 0, 0, :1] + h[:, 0, 0, 0]).sum(1)
F.avg_pool2d(h[:, 0, 0][None], 3, 1, 1)[0]; torch.einsum("bij,bjk->ik", s := h[:, 0], s) + h"""


class Model(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.first, self.text = nn.Linear(4, 4).requires_grad_(False), text
        self.last = nn.Parameter(torch.ones(()))

    def forward(self, x):
        result = eval(self.text, globals() | {"F": nn.functional, "h": self.first(x)})
        return result * self.last


def each(texts):
    return [text.strip() for line in texts.splitlines() for text in line.split(";")]


def run_on_batches(text):
    """Overlapping batches of several sizes, each compared with plain torch."""
    model, cache, x = Model(text), uf.Cache(), torch.randn(8, 4, 4, 4)
    batches = [x[:4], x[2:6].flip(0), x[5:], x[[7, 0]], x[:4].roll(1, 0)]
    expected = [model(batch) for batch in batches]
    with uf.fast(uf.wrap(model), cache=cache) as run:
        for batch, wanted in zip(batches, expected, strict=True):
            torch.testing.assert_close(model(batch), wanted, rtol=1e-5, atol=1e-5)
    return cache, run.plan, expected[0]


@pytest.mark.parametrize("text", each(APART))
def test_it_is_deferred_whatever_the_size_of_the_batch(text):
    cache, plan, _ = run_on_batches(text)
    assert (cache.hits, cache.misses) == (9, 8)
    assert plan.count("prefix ends") == 1 and 'since "last" trains' in plan


@pytest.mark.parametrize("text", each(MIXING))
def test_no_example_gets_the_result_that_it_had_in_another_batch(text):
    run_on_batches(text)


@pytest.mark.parametrize(
    "text", [*each(APART), "h.squeeze()", "h[0]", "h.view(4, 16) @ h.view(16, 4)"]
)
def test_a_batch_of_one_is_right_too(text):
    model, x = Model(text), torch.randn(3, 4, 4, 4)
    batches = [x[:1], x[1:2], x[:1]] + [x] * ("16" not in text)
    expected = [model(batch) for batch in batches]
    with uf.fast(uf.wrap(model)):
        torch.testing.assert_close(list(map(model, batches)), expected, rtol=1e-5, atol=1e-5)
