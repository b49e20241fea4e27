"""The texts that have missed the cache, so that a plan calls each of them new only once."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from unifreeze_torch._arrays import is_ordinary
from unifreeze_torch._prefix._graph import unobserved
from unifreeze_torch._prefix._padded_calls import MASK

_MOST = 200_000


class SeenTexts:
    """Knows a text by its real tokens, whatever it is padded to."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def seen_among(self, new: int, named: Mapping[str, object], inputs: Sequence[Tensor]) -> int:
        """Notes a call's texts, and says how many of its `new` misses have come before."""
        mask = named.get(MASK)
        if not (isinstance(mask, Tensor) and is_ordinary(mask) and mask.ndim == 2):
            return 0
        inputs = [each for each in inputs if each is not named.get("labels")]
        by_token = all(is_ordinary(each) and each.shape == mask.shape for each in inputs)
        if not by_token or len(self._hashes) >= _MOST:
            return 0
        with unobserved():
            real = (mask != 0).cpu().numpy()
            rows = torch.stack([each.detach().cpu().double() for each in inputs], -1).numpy()
        hashes = [hash(row[kept].tobytes()) for row, kept in zip(rows, real, strict=True)]
        unseen = sum(each not in self._hashes for each in hashes)
        self._hashes.update(hashes)
        return max(new - unseen, 0)
