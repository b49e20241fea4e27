"""What a trainer looks for in batches and losses, so that the wrong thing does not train."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import SupportsFloat

import numpy as np
from numpy.typing import NDArray

from unifreeze._errors import DataError, warn
from unifreeze._training._losses import (
    check_not_copying,
    check_target,
    check_whole_set,
    count_targets,
    takes_classes,
)
from unifreeze._tree._commit import layers_in
from unifreeze._tree._place import Place
from unifreeze.backend import Batch, Layer, Work
from unifreeze.backend._refusals import lone_example
from unifreeze.backend._step import Loss
from unifreeze.data._batches import (
    Arrays,
    BatchIndices,
    Stream,
    arrays_in,
    no_example,
    reads_labels,
)
from unifreeze.losses._causal import CausalLM
from unifreeze.nn._module import module_of

_UNREAD_LOSSES = 32
_FEED_A_DECODER = "labels", "decoder_input_ids", "decoder_inputs_embeds"


class Targets:
    """Checks that batches fit a trainer's loss and model, and counts their targets."""

    def __init__(self, place: Place, loss: Loss) -> None:
        self._place, self._loss = place, loss
        self._causal = any(x.causal or module_of(x)._causal for x in layers_in(place.layer()))
        self._decodes = _is_encoder_decoder(place.layer())
        self._sets: list[NDArray[np.generic]] = []
        self._may_copy = takes_classes(loss) and not isinstance(loss, CausalLM)

    def check(self, shape: tuple[int, ...], y: object) -> None:
        """Raises unless a target fits an output's shape. A stepper calls it before any update."""
        check_target(self._loss, shape, y)
        sets = self._sets
        self._sets = []
        for whole in sets:
            check_whole_set(self._loss, shape, whole)

    @contextmanager
    def expecting(self, *data: Arrays | Stream | None) -> Iterator[None]:
        """Within it, the first `check` also covers all targets that these hold in memory."""
        held = (d.whole.target for d in data if isinstance(d, Arrays) and reads_labels(self._loss))
        readable = (y for y in held if hasattr(y, "__array__") or hasattr(y, "asnumpy"))
        self._sets = [self._place.backend.to_numpy(y) for y in readable]
        try:
            yield
        finally:
            self._sets = []

    def check_first(self, indices: BatchIndices, work: Work, alone: bool) -> None:
        """Checks the first batch of its shapes. `alone` says that no other process brings more."""
        batch = indices.source
        if not indices.size:
            raise no_example()
        if alone and indices.size == 1 and _norms_move(work) and _are_vectors(batch):
            raise lone_example()
        shape = tuple(getattr(_token_ids(batch), "shape", ()))
        like_ids = len(shape) == 2 and shape == tuple(getattr(batch.target, "shape", ()))
        if self._may_copy and like_ids:
            ids = self._place.backend.to_numpy(_token_ids(indices.batch))
            y = self._place.backend.to_numpy(indices.batch.target)
            if ids.dtype.kind in "iu":
                check_not_copying(ids, y, self._causal)
            self._may_copy = False

    def check_inputs(self, batch: Batch) -> None:
        """Refuses inputs on which a model of transformers would learn the wrong thing."""
        self._check_decoder(batch)
        self._check_packing(batch)

    def _check_decoder(self, batch: Batch) -> None:
        """Refuses targets that an encoder-decoder never sees, as it would decode its source."""
        if not self._decodes or len(getattr(batch.target, "shape", ())) != 2:
            return
        given = {*batch.named, *self._place.layer().inputs[: len(batch.inputs)]}
        are_tokens = takes_classes(self._loss) or "int" in str(getattr(batch.target, "dtype", ""))
        if are_tokens and given.isdisjoint(_FEED_A_DECODER):
            raise DataError(
                f"{self._place.layer().type_name} is an encoder-decoder, and under this loss its "
                'decoder would not get the targets. Name them "labels" and pass loss="model", '
                "or give decoder_input_ids too."
            )

    def _check_packing(self, batch: Batch) -> None:
        """Refuses texts packed into one row, if a model of transformers would mix them."""
        if "position_ids" not in batch.named:
            return
        model = self._place.layer()
        if not (model.causal and model.layer_class.__module__.startswith("transformers.")):
            return  # the user's own code may keep them apart
        mask = batch.named.get("attention_mask")
        if "position_ids" not in model.inputs:
            fault = "ignores them. Put each text in a row of its own"
        elif len(getattr(mask, "shape", ())) == 2:
            fault = "keeps them apart only without an attention_mask. Leave the mask out"
        else:
            return
        positions = batch.named["position_ids"]
        if self._has_packed_texts(positions, mask):
            raise DataError(
                "The position_ids start again within a row, as those of packed texts do, but "
                f"{model.type_name} {fault}, or the texts would see each other."
            )

    def _has_packed_texts(self, position_ids: object, mask: object) -> bool:
        if len(getattr(position_ids, "shape", ())) != 2:
            return False
        if not getattr(position_ids, "is_cpu", True):  # reading them would stall a device
            return False
        positions = self._place.backend.to_numpy(position_ids)
        restarts = positions[:, 1:] < positions[:, :-1]
        if tuple(getattr(mask, "shape", ()))[1:] == positions.shape[1:]:
            is_token = self._place.backend.to_numpy(mask) != 0  # padding may have any position
            restarts = restarts & is_token[:, 1:] & is_token[:, :-1]
        return bool(restarts.any())

    def count(self, indices: BatchIndices) -> float:
        """How many targets a batch's loss is a mean over."""
        labels = indices.labels(self._loss)
        y = self._place.backend.to_numpy(labels) if hasattr(labels, "shape") else None
        return count_targets(self._loss, y, indices.size, self._causal)


def must_merge_last_batch(place: Place, data: Arrays, released: bool) -> bool:
    """Whether a norm that moves would get one number for each channel from a batch of one.

    `released` says that the epoch's first step may yet let frozen norms move.
    """
    uses = place.scope().uses
    moving = [use for use in uses if use.role == "statistic" and (released or use.entry.state.free)]
    layers = [use.node.layer for use in moving if use.kind == "norm"]
    flat = any("1d" in type(layer.notes.spec).__name__ + layer.type_name for layer in layers)
    return flat or (bool(layers) and _are_vectors(data.whole))


def _is_encoder_decoder(model: Layer) -> bool:
    """Whether it is one of transformers that gives tokens. Its classifiers need no targets."""
    config = getattr(model.inner, "config", None)
    has_decoder = getattr(config, "is_encoder_decoder", False) and hasattr(model.inner, "generate")
    return has_decoder and "decoder_input_ids" in model.inputs


def _token_ids(batch: Batch) -> object:
    return batch.named.get("input_ids", next(iter(batch.inputs), None))


def _norms_move(work: Work) -> bool:
    statistics = (item for item in work.items if item.role == "statistic" and item.state.free)
    return any(item.value.operation or item.layer.kind == "norm" for item in statistics)


def _are_vectors(batch: Batch) -> bool:
    arrays = arrays_in(Batch(batch.inputs, batch.named))
    return all(len(x.shape) < 3 and "int" not in str(getattr(x, "dtype", "")) for x in arrays)


class Finiteness:
    """Warns of the first step whose loss is infinite or NaN."""

    def __init__(self) -> None:
        self.silent = False
        self._warned = False
        self._unread: deque[tuple[int, SupportsFloat]] = deque()

    def read(self, step: int, loss: SupportsFloat) -> float:
        """The loss as a number. It warns again only after a loss that was finite."""
        number = float(loss)
        if math.isfinite(number):
            self._warned = False
        elif not (self._warned or self.silent):
            self._warned = True
            warn(
                f"The loss is {number} at step {step}, counted from 0, and what trains may be too. "
                "Look for NaN or infinite inputs in that batch, or lower the learning rate."
            )
        return number

    def read_later(self, step: int, loss: SupportsFloat, batch: Batch) -> None:
        """Queues a loss. Reading waits for the engine, so it is rare unless an input is wrong."""
        self._unread.append((step, loss))
        parts = (*batch.inputs, *batch.named.values())
        floats = (x for x in parts if type(x) is np.ndarray and x.dtype.kind == "f")
        if all(math.isfinite(x.max(initial=0)) for x in floats):
            if len(self._unread) < _UNREAD_LOSSES:
                return
            _, recent = self._unread[-3]  # the engine may still be at work on the last two
            if math.isfinite(recent):
                self._unread = deque(list(self._unread)[-2:])
                return
        self.read_queued()

    def read_queued(self) -> None:
        """Reads the losses that wait, and lets go of them."""
        while self._unread:
            self.read(*self._unread.popleft())
