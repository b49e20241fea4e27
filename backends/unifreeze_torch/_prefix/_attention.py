"""Attention with dropout on the CPU, for each group of texts of like length at its own width.

torch has no fused kernel for it, and computes and keeps a weight for every pair of positions.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from unifreeze_torch._prefix._dropout import draw_alike, dropout_factors
from unifreeze_torch._prefix._positions import Layout
from unifreeze_torch._prefix._token_rules import Operation
from unifreeze_torch._prefix._tokens import Step
from unifreeze_torch._prefix._unpadded import groups_of
from unifreeze_torch._step._segments import segments

Groups = Sequence[tuple[Tensor, int]]  # the examples of each, and its width

_BY_HEAD = Layout(0, (2,))


def groups_for(op: Operation, step: Step) -> Groups | None:
    """The groups for an operation, if it is attention that `attend` can compute, and gains."""
    if op.func is not functional.scaled_dot_product_attention or not op.draws or segments.depth:
        return None
    if not step.carry or len(op.tensors) != 4 or step.carry.taken[:3] != (_BY_HEAD,) * 3:
        return None
    query, key, value, mask = op.tensors
    if not (query.shape == key.shape == value.shape and query.ndim == mask.ndim == 4):
        return None
    # In half precision torch computes with wider numbers than it is given.
    if query.dtype.itemsize < 4 or not query.is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    if len(query) != step.positions.batch or mask.requires_grad:
        return None
    groups = groups_of(step.positions)
    if len(groups) == 1 or 0 in step.positions.lengths or not _agrees():
        return None
    return [(torch.tensor(places, device="cpu"), width or 0) for places, width in groups]


def attend(
    groups: Groups,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    dropout_p: float,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`. Beyond its group's width, a text repeats its last result."""
    batch, heads, width, size = query.shape
    positions = torch.arange(batch * width, device="cpu").view(batch, width)
    kept = torch.cat([positions[examples, :own].flatten() for examples, own in groups])
    counts = [len(examples) * own for examples, own in groups]

    def by_group(x: Tensor) -> list[Tensor]:
        parts = x.transpose(1, 2).flatten(0, 1).index_select(0, kept).split(counts)
        shapes = [(-1, own, heads, size) for _, own in groups]
        return [part.view(shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    def pairs(x: Tensor) -> list[Tensor]:
        x = x.expand(batch, -1, width, width)
        return [x[:, :, :own, :own].index_select(0, examples) for examples, own in groups]

    def pick(x: Tensor) -> Tensor:
        return torch.cat([part.flatten() for part in pairs(x)])

    drawn = dropout_factors((batch, heads, width, width), query.dtype, dropout_p, pick)
    factors = drawn.split([len(examples) * heads * own**2 for examples, own in groups])
    weigh = partial(_attend, size**-0.5 if scale is None else scale)
    operands = zip(*map(by_group, (query, key, value)), pairs(attn_mask), factors, strict=True)
    rows = torch.cat([weigh(*each).transpose(1, 2).flatten(0, 1) for each in operands])
    computed = torch.full((batch * width,), -1, device="cpu")
    computed[kept] = torch.arange(len(kept), device="cpu")
    source = computed.view(batch, width).cummax(1).values.flatten()
    return rows.index_select(0, source).view(batch, width, heads, size).transpose(1, 2).contiguous()


def _attend(
    scale: float, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, factors: Tensor
) -> Tensor:
    if mask.dtype is torch.bool:
        mask = mask.to(query.dtype).log()
    # A query that may see no key gives zeros, where a softmax would give NaN.
    blind = mask.amax(-1, keepdim=True).isneginf()
    weights = ((query * scale) @ key.mT + mask.masked_fill(blind, 0)).softmax(-1)
    return (weights * factors.view_as(weights).masked_fill(blind, 0)) @ value


@cache
def _agrees() -> bool:
    """Whether this torch draws for attention as for the dropout of its weights."""
    x = torch.arange(4096, dtype=torch.float32, device="cpu").sin().view(2, 2, 16, 64)
    given = x, x, x, x[:, :1, :, :16] > 0.5, 0.3
    groups = [(torch.arange(2, device="cpu"), 16)]
    plain = functional.scaled_dot_product_attention
    return draw_alike(partial(plain, *given), partial(attend, groups, *given))
