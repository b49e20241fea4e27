"""Which kinds of padded call may skip, as the first call of each has shown."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from unifreeze._digests import digest_of
from unifreeze.backend import PrefixOptions
from unifreeze.backend._kernels import fast_paths_off
from unifreeze_torch._internals import Feature, has_compiled
from unifreeze_torch._prefix._model_info import ModelInfo
from unifreeze_torch._prefix._packed import PackedRows
from unifreeze_torch._prefix._padded_calls import PaddedCall, Targets
from unifreeze_torch._prefix._padding import (
    Outputs,
    PaddingTracker,
    Reading,
    Why,
    is_worth_following,
)
from unifreeze_torch._prefix._positions import Layout
from unifreeze_torch._prefix._spared import Spared
from unifreeze_torch._prefix._token_rules import Carries
from unifreeze_torch._step._allowed import Allowed

_SKIPS = "real tokens"  # among the choices of kernels, for a kind that leaves padding unread
_BY_WIDTH = (
    "A text hits the cache only in a batch of the same width, because the model's result may "
    "depend on that width, as with relative positions. Pad every batch to one length."
)
_HOOKED = "Padding is computed, because a hook could see it."
_CHANGING = "Padding is computed in some calls, because the model's attributes keep changing."
_TOO_LITTLE = "Padding is computed in batches that have too little of it for a model of this size."
_MOST_KINDS = 64  # a model whose attributes keep changing would have a trial at every call

_loss_taken_of: ContextVar[nn.Module | None] = ContextVar("loss_taken_of", default=None)


@contextmanager
def taking_loss_of(model: nn.Module) -> Iterator[None]:
    """Says that the body reads nothing of this model's output but its loss."""
    token = _loss_taken_of.set(model)
    try:
        yield
    finally:
        _loss_taken_of.reset(token)


@dataclass
class Findings:
    """What the calls of one trainer, or of one `with`, have shown.

    Attributes:
        carries: What operations do with axes of tokens.
        plain: The kinds that run as they are written, and why.
        spared: What the other kinds have left out.
    """

    carries: Carries = field(default_factory=dict)
    plain: dict[str, Reading] = field(default_factory=dict)
    spared: Spared = field(default_factory=Spared)


@dataclass(frozen=True)
class Padded:
    """A padded call, with what is known of its kind.

    Attributes:
        follows: Its masked positions are followed, since no call of its kind has read them.
        returned: The share of the batch that is computed only because the output shows it.
    """

    call: PaddedCall
    outputs: Outputs
    kind: str
    follows: bool
    returned: float


class Verdicts:
    """Decides for each padded call whether it is a trial, may skip, or runs plain.

    A kind that may skip is recorded among the choices of kernels. A resumed run then needs no
    second trial, which would round otherwise than the unbroken run.

    Attributes:
        targets: Those of the batch that is being scored, if its loss ignores some labels.
    """

    def __init__(self, options: PrefixOptions, allowed: Allowed, findings: Findings) -> None:
        self.targets: Targets | None = None
        self._notes: dict[str, None] = {}  # in the order in which they first held
        self._options = options
        self._allowed = allowed
        self._findings = findings

    @property
    def has_skipped(self) -> bool:
        return self._findings.spared.skipping > 0

    @property
    def notes(self) -> list[str]:
        """For the plan."""
        return [*self._findings.spared.notes(), *self._notes]

    def may_look(self) -> bool:
        """Whether the options and this torch allow looking for padding in a call."""
        if self._options.skip_padding is False or fast_paths_off():
            return False
        return self._allowed(Feature.WATCHING)

    def may_skip(self, info: ModelInfo) -> bool:
        """Whether the model's hooks and this torch allow skipping the padding that was found."""
        if info.has_backward_hooks() or info.has_own_hooks():
            self._notes[_HOOKED] = None
            return False
        sees_compiled = not has_compiled() or self._allowed(Feature.COMPILED)
        return sees_compiled and self._allowed(Feature.PADDING)

    def on(self, call: PaddedCall, module: nn.Module, info: ModelInfo) -> Padded:
        """What is known of a call's kind."""
        outputs = self._outputs(call, module)
        _, path = info.modules.get(id(module), (None, ""))
        modes = module.training, torch.is_grad_enabled(), outputs.name
        traits = info.signature, info.own_settings(), path, modes, call.traits
        kind = digest_of(repr(traits).encode()).hex()
        reading = self._findings.plain.get(kind)
        is_returned = reading is not None and reading.why is Why.RETURNED
        returned = call.positions.skip(shares=True).share if is_returned else 0.0
        follows = reading is None and (kind in self._options.kernels.chosen or self._may_try())
        return Padded(call, outputs, kind, follows, returned)

    def repays(self, call: PaddedCall, info: ModelInfo) -> bool:
        """Whether following a call's padding could gain without a cache. If not, it notes that."""
        row_work = info.row_work[torch.is_grad_enabled()]
        if not self._allowed.thresholds or is_worth_following(call.positions, row_work):
            return True
        self._notes[_TOO_LITTLE] = None
        return False

    def begin(self, padded: Padded, info: ModelInfo, inputs: Sequence[Tensor]) -> PaddingTracker:
        """The tracker for a call that is followed."""
        trial = padded.kind not in self._options.kernels.chosen
        carries, thresholds = self._findings.carries, self._allowed.thresholds
        # Only then may an output be a hidden state, whose gradient the caller could ask for.
        packed = PackedRows(wanted=padded.outputs is not Outputs.IGNORED)
        padding = PaddingTracker(padded.call.positions, trial, info, carries, thresholds, packed)
        padding.begin(padded.call.ids, inputs)
        return padding

    def end(self, padded: Padded, padding: PaddingTracker, outputs: Sequence[Tensor]) -> None:
        """Judges what a call has returned or kept, and remembers the verdict for its kind."""
        use = padded.outputs
        # In evaluation, no gradient would show that the loss reads another axis of tokens.
        is_unguarded = not (self._options.skip_padding or torch.is_grad_enabled())
        if use is Outputs.IGNORED and is_unguarded and not _lie_like_labels(outputs, padding):
            use = Outputs.READ
        padding.finish(outputs, use)
        reading = padding.reading
        if padding.trial and not (reading or padding.reached_product):
            reading = padding.lost
        if reading:
            self._findings.plain[padded.kind] = reading
            calls = "Padding" if torch.is_grad_enabled() else "In calls without gradients, padding"
            self._notes[f"{calls} is computed, because {reading}."] = None
            return
        self._options.kernels.chosen[padded.kind] = _SKIPS
        self._findings.spared.add(padding.spared)
        if padding.missed_by_width:
            self._notes[_BY_WIDTH] = None

    def _may_try(self) -> bool:
        """Whether there is room for the verdict on a further kind. If not, it notes that."""
        skipping = sum(choice == _SKIPS for choice in self._options.kernels.chosen.values())
        if len(self._findings.plain) + skipping < _MOST_KINDS:
            return True
        self._notes[_CHANGING] = None
        return False

    def _outputs(self, call: PaddedCall, module: nn.Module) -> Outputs:
        is_own_step = self._options.loss_alone and torch.is_grad_enabled()
        if is_own_step or _loss_taken_of.get() is module:
            return Outputs.UNREAD
        if self._options.skip_padding or (self.targets and not call.is_scored_by(self.targets)):
            return Outputs.IGNORED
        return Outputs.READ


def _lie_like_labels(outputs: Sequence[Tensor], padding: PaddingTracker) -> bool:
    """Whether all outputs that have tokens have them on their second axis, and only there."""
    marks = map(padding.mark_of, outputs)
    return all(mark.layout == Layout(0, (1,)) for mark in marks if mark and mark.skipped)
