"""Finds the padding, the shared beginning and the labels in the arguments of a call."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unifreeze._digests import digest_of
from unifreeze_torch._arrays import is_ordinary, to_tensor
from unifreeze_torch._prefix._graph import Arguments, unobserved
from unifreeze_torch._prefix._positions import Positions
from unifreeze_torch._prefix._serialize import examples_of

MASK = "attention_mask"
_IDS = "input_ids", "inputs_embeds"
_IGNORED = -100
_SHARED_SHARE = 0.1  # of all positions, from which a shared beginning is worth following


class Targets(NamedTuple):
    """The labels that a trainer's own cross-entropy takes for each position of the output."""

    labels: object
    shift: int  # each position is scored against the label of so many positions later


@dataclass(frozen=True)
class PaddedCall:
    """A call whose batch has padding, or a shared beginning.

    Attributes:
        ids: The input that the mask belongs to.
        positions: Its real positions.
        traits: What, of its arguments, may decide whether the model reads padding.
    """

    ids: Tensor
    positions: Positions
    traits: tuple[object, ...]

    @staticmethod
    def of(named: Mapping[str, Any]) -> "PaddedCall | None":
        """From a call's arguments by name. None if there is nothing to skip."""
        mask = named[MASK]
        if not (isinstance(mask, Tensor) and is_ordinary(mask) and mask.ndim == 2 and mask.numel()):
            return None
        names = [name for name in (*_IDS, *named) if name not in (MASK, "labels")]
        name = next((name for name in names if _has_tokens(named.get(name), mask)), None)
        if name is None:
            return None
        tokens = named[name]
        with unobserved():
            if _is_plainly_full(tokens, mask):
                return None
            # In NumPy, whose calls on small arrays cost far less, and wait for no device.
            real = _on_host(mask != 0)
            real |= ~real.any(1, keepdims=True)  # attention to nothing reads everything
            ids = _on_host(tokens) if tokens.ndim == 2 and not tokens.is_floating_point() else None
            # With hidden states in hand, the caller could ask for each example's gradient by them.
            shared = 0 if named.get("output_hidden_states") else _shared_length(ids, real)
            if not shared and real.all():
                return None
            positions = Positions(torch.tensor(real, device=mask.device), shared)
            labels = named.get("labels")
            scored = [_scores_padding(Targets(labels, each), positions.real) for each in (0, 1)]
        pad = _pad_id(ids, real)
        edges = [bool(part.all()) for part in (real, real[:, 0], real[:, -1])]
        settings = [(key, _setting(value)) for key, value in sorted(named.items())]
        traits = name, len(real) > 1, positions.is_padded_on_right, edges, scored, pad, settings
        return PaddedCall(tokens, positions, traits)

    def is_scored_by(self, targets: Targets) -> bool:
        """Whether a loss with these labels may count a masked position."""
        with unobserved():
            return _scores_padding(targets, self.positions.real)

    def digests(self, count: int | None) -> list[bytes]:
        """Those of so many first examples' real tokens, or of all."""
        with unobserved():
            pairs = zip(self.ids[:count], self.positions.real.to(self.ids.device), strict=False)
            return [digest_of(examples_of(ids[real], 0, 1)[0]) for ids, real in pairs]


def _scores_padding(targets: Targets, real: Tensor) -> bool:
    labels = targets.labels
    if isinstance(labels, np.ndarray):
        labels = to_tensor(labels)
    if not (isinstance(labels, Tensor) and is_ordinary(labels) and labels.shape == real.shape):
        return True
    counted = labels.to(real.device) != _IGNORED
    return bool((counted[:, targets.shift :] & ~real[:, : real.shape[1] - targets.shift]).any())


def by_name(module: nn.Module, arguments: Arguments) -> dict[str, Any]:
    """A call's arguments by their names, with the items of a dict that holds the mask."""
    args, kwargs = arguments
    layer: type = type(module)
    names = _parameters(layer) if args else ()
    named = dict(zip(names, args, strict=False)) | kwargs
    for given in (*args, *kwargs.values()):
        if isinstance(given, Mapping) and MASK in given and MASK not in named:
            named |= {str(name): value for name, value in given.items()}
    return named


@lru_cache(256)
def _parameters(layer: type) -> list[str]:
    forward = inspect.getattr_static(layer, "forward")
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):  # as for a scripted module
        return []
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def _has_tokens(given: object, mask: Tensor) -> bool:
    return isinstance(given, Tensor) and is_ordinary(given) and given.shape[:2] == mask.shape


def _is_plainly_full(tokens: Tensor, mask: Tensor) -> bool:
    """A quick test for most batches with nothing to skip: no padding, and other second tokens."""
    if tokens.ndim != 2 or tokens.shape[1] < 2 or not mask.all():
        return False
    return len(set(tokens.select(1, 1).tolist())) > 1


def _on_host(tensor: Tensor) -> NDArray[Any]:
    """A copy, since a tensor that NumPy has seen can never be resized."""
    return tensor.detach().to("cpu", copy=True).numpy()


def _shared_length(ids: NDArray[np.int64] | None, real: NDArray[np.bool_]) -> int:
    """How many tokens all examples begin with, if that is worth following."""
    if ids is None:
        return 0
    alike = ((ids == ids[:1]) & real).all(0)
    length = int(alike.cumprod().sum())
    return length if length > 1 and length * (len(ids) - 1) > _SHARED_SHARE * ids.size else 0


def _pad_id(ids: NDArray[np.int64] | None, real: NDArray[np.bool_]) -> int | None:
    """The one id at all masked positions, by which a decoder may look for a text's last token."""
    found = set() if ids is None else set(ids[~real].tolist())
    return found.pop() if len(found) == 1 else None


def _setting(value: object) -> object:
    """An argument as far as it tells kinds of call apart: a switch itself, or else its type."""
    return value if value is None or isinstance(value, bool) else type(value).__name__
