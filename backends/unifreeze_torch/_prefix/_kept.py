"""Whether Python still holds a tensor after a call, as a hook's list or an attribute would.

That a tensor is alive says nothing, since autograd keeps most for the backward pass. So its
references are counted, and compared with those of a tensor whose holders are known.
"""

import sys
from collections.abc import Sequence
from functools import cache
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from unifreeze_torch._internals import holders_of, revive
from unifreeze_torch._prefix._graph import unobserved
from unifreeze_torch._prefix._lazy_tensor import forwarded


def is_any_kept(references: Sequence[ReferenceType[Tensor]]) -> bool:
    """Whether Python holds any of these tensors. A lazy one may hold what it forwards to."""
    with unobserved():
        behind = _forwarded_to(references)
        return any(_holders(each) > (1 if id(each()) in behind else 0) for each in references)


def _forwarded_to(references: Sequence[ReferenceType[Tensor]]) -> set[int]:
    alive = (tensor for tensor in map(_revived, references) if tensor is not None)
    return {id(forwarded(tensor)) for tensor in alive if forwarded(tensor) is not tensor}


def _revived(reference: ReferenceType[Tensor]) -> Tensor | None:
    tensor = reference()
    if tensor is not None:
        revive(tensor)
    return tensor


def _holders(reference: ReferenceType[Tensor]) -> int:
    """How many references Python has to a tensor, not counting that of torch's C++ side."""
    count, in_cpp = _references(reference)
    return count - _references_to_one_held()[in_cpp] + 1 if count else 0


def _references(reference: ReferenceType[Tensor]) -> tuple[int, bool]:
    tensor = _revived(reference)
    return (0, False) if tensor is None else (sys.getrefcount(tensor), holders_of(tensor) > 1)


@cache
def _references_to_one_held() -> dict[bool, int]:
    """What `_references` gives where one variable holds a tensor. Releases of torch differ."""
    tensor = torch.zeros(2, device="cpu")
    alone, _ = _references(ref(tensor))
    view = tensor[:1]
    viewed, _ = _references(ref(tensor))
    del view
    return {False: alone, True: viewed}
