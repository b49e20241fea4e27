"""A model cut after its frozen prefix."""

import ctypes
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import SupportsFloat

import numpy as np
from mxnet import nd
from mxnet.base import _LIB, check_call
from numpy.typing import NDArray

from unifreeze._digests import digest_of, joined_digest
from unifreeze.backend import (
    Array,
    Batch,
    Boundary,
    Cause,
    GraphRunner,
    NoCut,
    PrefixOptions,
    PrefixRunner,
    Purpose,
    Scores,
    Split,
    Work,
)
from unifreeze.backend._cut import NO_PREFIX
from unifreeze.backend._meter import compiling
from unifreeze_mxnet._prefix._cutting import CutModel, cut_model
from unifreeze_mxnet._step._binding import free_buffers
from unifreeze_mxnet._step._program import Programs
from unifreeze_mxnet._step._stepper import MxnetStepper
from unifreeze_mxnet._step._tracing import Traced, input_arrays

_BY_RULES = (Cause.MIXING, Cause.UNKNOWN)


class PrefixStepper(MxnetStepper):
    """A stepper that has prefix runners. It keeps their cuts for later fits under one policy."""

    def configure(self, work: Work) -> None:
        super().configure(work)
        self._cuts: dict[Purpose, Programs[CutModel]] = {}
        self.written_buffers: set[str] = set()  # free ones that the model was seen to write to

    def prefix(self, options: PrefixOptions) -> PrefixRunner:
        return GraphRunner(self, self._setup, options, self._split)

    def _split(self, work: Work, batch: Batch, purpose: Purpose) -> Split | NoCut:
        traced = self.graph(batch, purpose)
        if isinstance(traced, str):
            return NoCut(traced)
        cuts = self._cuts.setdefault(purpose, Programs(partial(self._cut, work, purpose)))
        split = MxnetSplit(self, purpose, cuts, free_buffers(work))
        if split.serves(batch):
            return split
        stop = split.boundary().stop
        if stop is None or stop.cause not in _BY_RULES:
            return NO_PREFIX
        unknown = "is not known to keep examples apart"
        return NoCut(f"{stop.name} comes before any frozen layer, and {unknown}")

    def _cut(self, work: Work, purpose: Purpose, traced: Traced, batch: Batch) -> CutModel:
        with compiling("Cutting the model"):
            graph = self.bind(traced, batch, purpose)
            return cut_model(graph, work, purpose, batch.size, self.written_buffers)


class MxnetSplit(Split):
    """A model's cuts for one purpose: one for each shape of batch, as static graphs need."""

    _ready: CutModel  # the cut for the batch that `serves` last saw

    def __init__(
        self,
        stepper: PrefixStepper,
        purpose: Purpose,
        cuts: Programs[CutModel],
        free: Collection[str],
    ) -> None:
        self._stepper = stepper
        self._purpose = purpose
        self._cuts = cuts
        self._free_buffers = free
        self._shared: list[nd.NDArray] = []
        self._contents: dict[str, Contents] = {}  # of what any prefix reads
        self._recipe: tuple[CutModel, bytes] | None = None  # that of the cut that was last asked

    def serves(self, batch: Batch) -> bool:
        traced = self._stepper.graph(batch, self._purpose)
        if isinstance(traced, str):
            return False
        if self._stepper.tracer.has_code and not self._follow_writes():
            return False
        self._ready = ready = self._cuts.get(traced, replace(batch, target=None))
        inputs = self._inputs(batch) if ready.shared else {}
        self._shared = [inputs[name] for name in ready.shared]
        for name in ready.frozen.keys() - self._contents.keys():
            self._contents[name] = Contents(ready.frozen[name])
        return bool(ready.frozen) or self._changes_modes()

    def boundary(self) -> Boundary:
        return self._ready.boundary

    def feature_shapes(self) -> list[tuple[int, ...]]:
        return [feature.rows[1:] for feature in self._ready.features]

    def current(self) -> bool:
        return all(contents.unchanged() for contents in self._contents.values())

    def recipe(self, batch: Batch) -> bytes:
        if self._recipe is None or self._recipe[0] is not self._ready:
            key = self._ready.key
            digests = [self._contents[name].digest for name in key.values]
            self._recipe = self._ready, joined_digest([key.text, *digests])
        return self._recipe[1]

    def features(self, batch: Batch) -> list[nd.NDArray]:
        arrays = self._ready.program.features(self._inputs(batch))
        pairs = zip(self._ready.features, arrays, strict=True)
        return [feature.to_rows(array) for feature, array in pairs]

    def to_numpy(self, array: object) -> NDArray[np.generic]:
        return array.asnumpy() if isinstance(array, nd.NDArray) else np.asarray(array)

    def step(
        self, features: Sequence[Array], target: object, rates: Sequence[float], seed: int
    ) -> SupportsFloat:
        arrays = self._for_rest(features)
        fed = self._stepper.caster.target(target)
        return self._stepper.train(self._ready.program, arrays, fed, target, rates, seed)

    def evaluate(self, features: Sequence[Array], target: object) -> Scores:
        arrays = self._for_rest(features)
        fed = self._stepper.caster.target(target)
        return self._stepper.score(self._ready.program, arrays, fed, target)

    def _follow_writes(self) -> bool:
        """Takes the free buffers that code has just written to out of the prefix.

        False if it has written to a frozen value.
        """
        for name, contents in list(self._contents.items()):
            if not contents.unchanged():
                if name not in self._free_buffers:
                    return False
                self._stepper.written_buffers.add(name)
                self._cuts.known.clear()
                del self._contents[name]
        return True

    def _changes_modes(self) -> bool:
        """Whether frozen layers run as at inference, which they must even if none can be cached."""
        stop = self._ready.boundary.stop
        ended_by_rules = stop is not None and stop.cause in _BY_RULES
        return self._purpose == "inference" and (self._ready.dropouts_off > 0 or ended_by_rules)

    def _inputs(self, batch: Batch) -> dict[str, nd.NDArray]:
        return input_arrays(self._stepper.caster(replace(batch, target=None)))

    def _for_rest(self, features: Sequence[Array]) -> list[nd.NDArray]:
        """The arrays at the edge as the graph holds them, and then the shared inputs."""
        arrays = []
        for feature, rows in zip(self._ready.features, features, strict=True):
            if isinstance(rows, np.ndarray):
                rows = nd.array(rows, self._stepper.caster.context, rows.dtype)
            arrays.append(feature.from_rows(rows))
        return arrays + self._shared


class Contents:
    """A digest of an array's type, shape and bytes. MXNet has no version that shows a write."""

    def __init__(self, array: nd.NDArray) -> None:
        # These are asked once, since each is a call into MXNet and `unchanged` runs at every step.
        dtype = np.dtype(array.dtype)
        self._array = array
        self._size = array.size * dtype.itemsize
        self._on_host = array.context.device_type != "gpu" and array.stype == "default"
        self._bytes_digest = self._read()
        self.digest = joined_digest([f"{dtype}{array.shape}", self._bytes_digest])

    def unchanged(self) -> bool:
        """Whether the array still holds what it held."""
        return self._read() == self._bytes_digest

    def _read(self) -> bytes:
        """The digest of the array's bytes. On the CPU they are read where they lie."""
        if not (self._on_host and self._size):
            return digest_of(self._array.asnumpy().tobytes())
        address = ctypes.c_void_p()
        self._array.wait_to_read()
        check_call(_LIB.MXNDArrayGetData(self._array.handle, ctypes.byref(address)))
        return digest_of((ctypes.c_ubyte * self._size).from_address(address.value or 0))
