"""The options of the fast paths, and the `PrefixOptions` that follow from them."""

from dataclasses import dataclass, replace

import numpy as np

from unifreeze._cache._store import Cache
from unifreeze._errors import UnifreezeError
from unifreeze.backend import Batch, CacheSession, Peers, PrefixOptions, Setup
from unifreeze.backend._kernels import fast_paths_off
from unifreeze.data._augmented import Augmentation, augmenting
from unifreeze.data._batches import Arrays, Stream, arrays_in, is_own_loss
from unifreeze.data._padded import Padded
from unifreeze.losses import CrossEntropy
from unifreeze.losses._causal import CausalLM, ChunkedCausalLM
from unifreeze.losses._cross_entropy import class_axis

# Every fit copies the weights for faster kernels anew, which fewer steps cannot repay. It goes by
# the length of an epoch, not of the fit, so that a resumed run takes the same kernels.
_FEWEST_BATCHES = 8
_LABEL_SHIFTS: dict[type, int] = {CrossEntropy: 0, CausalLM: 1, ChunkedCausalLM: 1}


@dataclass(frozen=True)
class Caching:
    """The options as a user gives them to a `Trainer` or to `fast`.

    Attributes:
        cache: None if caching is off.
        automatic: The cache is ours, not one that the user passed.
        frozen_dropout: With False, the frozen prefix runs as at inference.
        skip_padding: With True, the caller ignores the masked positions of the outputs.
    """

    cache: Cache | None = None
    automatic: bool = False
    frozen_dropout: bool = True
    skip_padding: bool | None = None

    @staticmethod
    def of(cache: object, frozen_dropout: object, skip_padding: object = None) -> "Caching":
        """Checks the options, and resolves the names that `cache` takes."""
        if not isinstance(frozen_dropout, bool):
            raise UnifreezeError(f"frozen_dropout takes True or False, not {frozen_dropout!r}.")
        if not isinstance(skip_padding, bool | None):
            raise UnifreezeError(f"skip_padding takes None, True or False, not {skip_padding!r}.")
        off = Caching(frozen_dropout=frozen_dropout, skip_padding=skip_padding)
        if isinstance(cache, Cache):
            return replace(off, cache=cache)
        if not isinstance(cache, str) or cache not in ("auto", "inference", "off"):
            raise UnifreezeError(
                f'cache takes one of "auto", "inference", "off", or a uf.Cache(), not {cache!r}.'
            )
        if cache == "off":
            return off
        keeps_dropout = frozen_dropout and cache == "auto"
        return replace(off, cache=Cache(), automatic=True, frozen_dropout=keeps_dropout)

    def within(self, outer: "Caching") -> "Caching":
        """A trainer's options inside `fast`, whose own take the place of its defaults."""
        return replace(
            outer if self.automatic else self,
            frozen_dropout=self.frozen_dropout and outer.frozen_dropout,
            skip_padding=outer.skip_padding if self.skip_padding is None else self.skip_padding,
        )

    def session(
        self,
        peers: Peers | None,
        training: Arrays | Stream | None = None,
        held_out: Arrays | Stream | None = None,
    ) -> CacheSession | None:
        """A new session of the cache, for the data of a fit if that is known."""
        if self.cache is None or fast_paths_off():
            return None
        how = _augmentation(training)
        return CacheSession(
            self.cache,
            self.automatic,
            finite=how is not Augmentation.FRESH,
            processes=peers.size if peers else 1,
            finite_evaluation=_augmentation(held_out) is not Augmentation.FRESH,
            has_views=how is Augmentation.VIEWS,
        )


def prefix_options(
    session: CacheSession | None, caching: Caching, setup: Setup, data: Arrays | Stream | None
) -> PrefixOptions:
    """What a trainer may skip for a data set, or with None for the batches of single steps."""
    batches = data.count() if data else None
    too_short = batches and batches < _FEWEST_BATCHES
    shift = 0 if setup.named == "cross_entropy" else _LABEL_SHIFTS.get(type(setup.loss))
    return PrefixOptions(
        session,
        caching.frozen_dropout,
        setup.kernels,
        no_copies="so short an epoch would not repay copies of the weights" if too_short else "",
        batches=batches,
        examples=data.size if isinstance(data, Arrays) else None,
        data=_in_memory(data),
        own_loss=is_own_loss(setup.loss),
        skip_padding=caching.skip_padding,
        texts=data.texts(spare=1) if isinstance(data, Padded) else None,
        loss_alone=setup.loss == "model",
        label_shift=shift if class_axis(setup.loss) == -1 else None,
    )


def _augmentation(data: Arrays | Stream | None) -> Augmentation:
    """How the data augments. Of an iterable that is not known, so its examples may all be new."""
    if not isinstance(data, Arrays):
        return Augmentation.FRESH
    arrays = augmenting(arrays_in(data.whole))
    return arrays[0].augmentation if arrays else Augmentation.NONE


def _in_memory(data: Arrays | Stream | None) -> Batch | None:
    """The data, if it is in NumPy arrays, so that reading it runs no code of the user's."""
    if not isinstance(data, Arrays):
        return None
    whole = data.whole
    has_records = any(isinstance(part, list) for part in (*whole.inputs, *whole.named.values()))
    is_plain = all(type(array) is np.ndarray for array in arrays_in(whole))
    return whole if is_plain and not has_records else None
