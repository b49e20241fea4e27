"""Finds the padding in a call's arguments, and remembers which kinds of call leave it unread."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unifreeze._digests import digest_of
from unifreeze.backend import Kernels
from unifreeze_torch._arrays import is_ordinary, to_tensor
from unifreeze_torch._prefix._graph import Arguments, unobserved
from unifreeze_torch._prefix._model_info import ModelInfo
from unifreeze_torch._prefix._padding import Outputs, PaddingTracker, Reading
from unifreeze_torch._prefix._positions import Positions
from unifreeze_torch._prefix._serialize import examples_of
from unifreeze_torch._prefix._token_rules import Carries

MASK = "attention_mask"
_IDS = "input_ids", "inputs_embeds"
_IGNORED = -100
_SHARED_SHARE = 0.1  # of all positions, from which a shared beginning is worth following
_SKIPS = "real tokens"  # the choice of a kind that leaves padding unread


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
        with unobserved():
            real = mask != 0
            real = real | ~real.any(1, keepdim=True)  # attention to nothing reads everything
            # With hidden states in hand, the caller could ask for each example's gradient by them.
            shared = 0 if named.get("output_hidden_states") else _shared_length(named[name], real)
            if not shared and real.all():
                return None
            positions = Positions(real, shared)
            labels = named.get("labels")
            scored = [_scores_padding(Targets(labels, each), real) for each in (0, 1)]
            edges = [bool(part.all()) for part in (real, real[:, 0], real[:, -1])]
        settings = [(key, _setting(value)) for key, value in sorted(named.items())]
        return PaddedCall(named[name], positions, (name, len(real) > 1, edges, scored, settings))

    def is_scored_by(self, targets: Targets) -> bool:
        """Whether a loss with these labels may count a masked position."""
        with unobserved():
            return _scores_padding(targets, self.positions.real)

    def digests(self, count: int | None) -> list[bytes]:
        """Those of so many first examples' real tokens, or of all."""
        with unobserved():
            pairs = zip(self.ids[:count], self.positions.real.to(self.ids.device), strict=False)
            return [digest_of(examples_of(ids[real], 0, 1)[0]) for ids, real in pairs]


@dataclass(frozen=True)
class Padded:
    """A padded call, with what earlier calls of its kind have shown.

    Attributes:
        follows: Its masked positions are followed. If not, its kind runs as it is written.
        trial: It is the first of its kind.
        reading: Why its kind is not followed, or None if no product meets its tokens.
    """

    call: PaddedCall
    outputs: Outputs
    kind: str
    follows: bool
    trial: bool
    reading: Reading | None


class Verdicts:
    """Which kinds of call leave padding unread, for one trainer or one `with`.

    A kind that does is recorded among the choices of kernels. A resumed run then needs no second
    trial, which would round otherwise than the unbroken run.
    """

    def __init__(self) -> None:
        self.carries: Carries = {}
        self._plain: dict[str, Reading | None] = {}

    def on(
        self,
        call: PaddedCall,
        module: nn.Module,
        info: ModelInfo,
        outputs: Outputs,
        kernels: Kernels,
    ) -> Padded:
        """What is known of a call's kind."""
        _, path = info.modules.get(id(module), (None, ""))
        modes = module.training, torch.is_grad_enabled(), outputs.name
        traits = info.signature, info.count_hooks(), path, modes, call.traits
        kind = digest_of(repr(traits).encode()).hex()
        follows = kind not in self._plain
        return Padded(
            call, outputs, kind, follows, kind not in kernels.chosen, self._plain.get(kind)
        )

    def record(self, padded: Padded, padding: PaddingTracker, kernels: Kernels) -> None:
        """Takes the verdict of a call that has ended."""
        if padding.reading or (padded.trial and not padding.reached_product):
            self._plain[padded.kind] = padding.reading
        else:
            kernels.chosen[padded.kind] = _SKIPS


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
    names = _parameters(inspect.getattr_static(type(module), "forward")) if args else ()
    named = dict(zip(names, args, strict=False)) | kwargs
    for given in (*args, *kwargs.values()):
        if isinstance(given, Mapping) and MASK in given and MASK not in named:
            named |= {str(name): value for name, value in given.items()}
    return named


@lru_cache(256)
def _parameters(forward: Any) -> list[str]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):  # as for a scripted module
        return []
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def _has_tokens(given: object, mask: Tensor) -> bool:
    return isinstance(given, Tensor) and is_ordinary(given) and given.shape[:2] == mask.shape


def _shared_length(ids: Tensor, real: Tensor) -> int:
    """How many tokens all examples begin with, if that is worth following."""
    if ids.ndim != 2 or ids.is_floating_point():
        return 0
    alike = ((ids == ids[:1]) & real.to(ids.device)).all(0)
    length = int(alike.cumprod(0).sum())
    return length if length > 1 and length * (len(ids) - 1) > _SHARED_SHARE * ids.numel() else 0


def _setting(value: object) -> object:
    """An argument as far as it tells kinds of call apart: a switch itself, or else its type."""
    return value if value is None or isinstance(value, bool) else type(value).__name__
