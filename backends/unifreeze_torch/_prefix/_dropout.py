"""Dropout of some elements on the CPU, with the random numbers that all of them would draw."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from unifreeze_torch._prefix._graph import unobserved

Pick = Callable[[Tensor], Tensor]  # takes some elements of a tensor

_ONE = 2**53  # of the fractions that torch makes of its generator's bits


def dropout_factors(shape: Sequence[int], dtype: torch.dtype, p: float, pick: Pick) -> Tensor:
    """What dropout multiplies some elements of a contiguous tensor by."""
    draw = _from_bits if 0 < p < 1 and _bits_agree() else _from_dropout
    return draw(shape, dtype, p, pick)


def draw_alike(one: Callable[[], Tensor], other: Callable[[], Tensor]) -> bool:
    """Whether two functions give the same result, and leave the generator in the same state."""
    results, states = [], []
    for function in (one, other):
        with unobserved(), torch.random.fork_rng(devices=[]):
            results.append(function())
            states.append(torch.get_rng_state())
    return torch.allclose(results[0], results[1], atol=1e-5) and torch.equal(*states)


def _from_dropout(shape: Sequence[int], dtype: torch.dtype, p: float, pick: Pick) -> Tensor:
    return pick(functional.dropout(torch.ones((), dtype=dtype, device="cpu").expand(shape), p))


def _from_bits(shape: Sequence[int], dtype: torch.dtype, p: float, pick: Pick) -> Tensor:
    """Draws bare bits, which is faster, and makes factors only of those that are picked."""
    bits = pick(torch.empty(shape, dtype=torch.int64, device="cpu").random_())
    stays = bits.bitwise_and_(_ONE - 1) < math.ceil((1 - p) * _ONE)
    return stays.to(dtype).div_(1 - p)


@cache
def _bits_agree() -> bool:
    """Whether this torch's dropout draws in that way. Some builds leave it to MKL."""
    given = (256, 256), torch.float32, 0.3, torch.flatten
    return draw_alike(partial(_from_dropout, *given), partial(_from_bits, *given))
