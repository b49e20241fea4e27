"""Reentrant gradient checkpointing drops every gradient of a segment whose inputs need none.

That is just what a frozen embedding hands it. In that one case, in which torch would warn and
train nothing, the segment goes to the non-reentrant form. Making frozen outputs require
gradients instead would bring back the backward pass that freezing saves.
"""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch.utils import checkpoint

from unifreeze_torch._internals import REENTRANT_INPUTS, REENTRANT_SEGMENT, Feature, Patch, refusal


def keep_gradients_under_checkpointing() -> None:
    """Mends such segments from now on. Where the patch for that does not fire, they raise."""
    if _reaches_the_patch():
        Patch(REENTRANT_SEGMENT, _handing_over).install()
    else:
        Patch(REENTRANT_INPUTS, _refusing).install()


def needs_gradient(inputs: Sequence[object]) -> bool:
    """Whether any input of a reentrant segment does. If none does, the segment is handed over."""
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in inputs)


def _handing_over(reentrant: Callable[..., object]) -> Callable[..., object]:
    def apply(function: Callable[..., object], preserve_rng_state: bool, *args: object) -> object:
        if needs_gradient(args) or not torch.is_grad_enabled():
            return reentrant(function, preserve_rng_state, *args)
        return checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    return staticmethod(apply)


def _refusing(check: Callable[[Sequence[object]], None]) -> Callable[[Sequence[object]], None]:
    def checked(inputs: Sequence[object]) -> None:
        if not needs_gradient(inputs):
            why = "reentrant checkpointing would drop gradients here, so pass use_reentrant=False"
            raise refusal(Feature.GUARDS, why)
        check(inputs)

    return checked


def _reaches_the_patch() -> bool:
    """Whether a reentrant segment passes the function that is patched, with what is expected."""
    reached = []

    def segment(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def noting(reentrant: Callable[..., object]) -> Callable[..., object]:
        def apply(*args: object) -> object:
            if args[0] is not segment:  # another thread's
                return reentrant(*args)
            reached.append(len(args) == 3 and args[1] is False)
            return args[-1]

        return staticmethod(apply)

    # Its decorator would import the compiler, which takes seconds.
    undecorated = inspect.unwrap(checkpoint.checkpoint)
    try:
        with Patch(REENTRANT_SEGMENT, noting):
            x = torch.zeros(1, device="cpu", requires_grad=True)
            undecorated(segment, x, use_reentrant=True, preserve_rng_state=False)
    except Exception:  # a torch that has changed may fail in any way
        return False
    return reached == [True]
