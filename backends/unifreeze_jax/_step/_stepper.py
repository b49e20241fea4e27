"""A trainer's steps."""

import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from unifreeze.backend import Batch, Layer, Scores, Setup, Work
from unifreeze.backend._stepping import BaseStepper, Check, ProjectingLoss, norm, scores_of
from unifreeze_jax._arrays import Packed, get_raw, host_view, set_raw
from unifreeze_jax._peers import local
from unifreeze_jax._random import LOSS, drawing_from, host_seeded
from unifreeze_jax._step._gradients import Gradients, is_large
from unifreeze_jax._step._losses import OwnLoss, means_of, named_loss
from unifreeze_jax._step._native import NativeUpdate
from unifreeze_jax._step._parallel import Parallel, inference_arrays
from unifreeze_jax._step._precision import run_in
from unifreeze_jax._step._program import Accumulation, Forward, Layout, Program, Stepped, make_step
from unifreeze_jax._step._update import Arrays, Update, zeros_like
from unifreeze_jax._view._tracing import run, structure, values_in
from unifreeze_jax._view._values import JaxValue, jax_value


class JaxStepper(BaseStepper):
    """Runs the whole model, or through `compile`, `train` and `score` any function of it."""

    def __init__(self, setup: Setup) -> None:
        native = setup.native_optimizer
        if callable(setup.loss) and setup.logits_shape is None:
            setup = replace(setup, loss=OwnLoss(setup.loss))
        super().__init__(setup, Update() if native is None else NativeUpdate(native))
        self._programs: dict[Hashable, Program] = {}  # so that an earlier policy compiles nothing
        self._grads: Gradients | None = None
        # Letting go of a donated array waits for the step that took it, so it is held one more.
        self._spent: object = None

    def configure(self, work: Work) -> None:
        self._work = work
        self._keys = [unit.key for unit in work.units]
        self._layout = layout = Layout(work)
        values = [jax_value(item.value) for item in work.items]
        self._parallel = parallel = Parallel.of(values)
        self._variables = [values[place].variable for place in layout.trainable]
        self._moving = [values[place] for place in layout.moving]
        self._frozen = [values[place] for place in layout.frozen]
        self._made: Arrays = [None] * len(self._variables)
        self._moved: Arrays = [None] * len(self._moving)  # what the last step wrote to those
        self._grads = None
        self._drop_stale_gradients()
        trainable = list(map(get_raw, self._variables))
        tensors = layout.tensors(parallel.inward(trainable) if parallel else trainable)
        self._update.configure(work, tensors)
        # On several devices the compiler chooses how gradients are sharded, so none is reused.
        self._spare = [] if parallel else [zeros_like(t) for t in tensors if is_large(t)]
        signature = self._signature()
        if signature not in self._programs:
            self._programs[signature] = self.compile(
                lambda *args: run_in(self._setup.precision, self._work.layer, *args), training=True
            )
        self._program = self._programs[signature]

    def step(self, batch: Batch, rates: Sequence[float], seed: int) -> jax.Array:
        return self.train(self._program, batch, rates, seed)

    def evaluate(self, layer: Layer, batch: Batch) -> Scores:
        self._evaluated = layer
        signature = structure(layer)
        if signature not in self._programs:
            self._programs[signature] = self.compile(
                lambda *args: run(self._evaluated, *args), training=False
            )
        arrays = inference_arrays(values_in(layer).values())
        return self.score(self._programs[signature], batch, arrays)

    def compile(self, forward: Forward, training: bool) -> Program:
        """A program for `train` or for `score`, in which `forward` computes the model's output."""
        setup = self._setup
        if training:
            rule = self._update.rule()
            return Program(setup, partial(make_step, setup, self._layout, forward, rule))

        def score(check: Check, arrays: Arrays, packed: Packed) -> tuple[object, ...]:
            batch = packed.unpack()
            output, _ = forward(arrays, batch, None, None)
            with drawing_from(None, LOSS):
                scores = scores_of(setup, output, batch.target, check, named_loss, jnp.mean)
            loss, parts, logits = scores
            return loss, means_of(parts), logits

        return Program(setup, lambda check: jax.jit(partial(score, check)))

    def train(self, program: Program, batch: Batch, rates: Sequence[float], seed: int) -> jax.Array:
        """Takes one step with a program, writes its results to the model, and gives the loss."""
        moving = [value.get() for value in self._moving]
        frozen = [value.get() for value in self._frozen]
        trainable = self._donatable()
        parallel = self._parallel
        # Tokens that are selected from all shards would have to move between the devices.
        packed = Packed.of(batch if parallel else self._selecting(batch))
        if parallel:
            homes = [[array.sharding for array in part] for part in (trainable, moving)]
            trainable, moving, frozen = map(parallel.inward, (trainable, moving, frozen))
            packed = parallel.batch(packed, self._share)
        stepped: Stepped = program(
            packed,
            batch.target,
            trainable,
            self._update.state,
            self._spare,
            moving,
            frozen,
            self._update.numbers(rates),
            np.uint32(seed),
            self._accumulation(),
        )
        self._made = stepped.trainable
        self._grads = stepped.grads
        self._accumulated = {self._keys[at]: mean for at, mean in stepped.means.items()}
        self._moved = stepped.moving
        if parallel:
            self._made, self._moved = map(parallel.outward, (self._made, self._moved), homes)
        self._spent = trainable, self._update.state, self._spare, stepped.loss
        if self._spare:
            self._spare = stepped.grads.large
        self._update.state = stepped.state
        for variable, array in zip(self._variables, self._made, strict=True):
            set_raw(variable, array)
        for value, array in zip(self._moving, self._moved, strict=True):
            if array is not None:
                value.set(array)
        self.parts = stepped.parts
        return stepped.loss

    def score(self, program: Program, batch: Batch, arrays: Arrays) -> Scores:
        """The loss and the logits that a program gives with these arrays as the model's."""
        loss, self.parts, logits = program(Packed.of(self._selecting(batch)), batch.target, arrays)
        return float(loss), None if logits is None else np.asarray(logits, np.float32)

    def seeded(self, layer: Layer, seed: int) -> AbstractContextManager[None]:
        return host_seeded(seed)

    def notes(self) -> list[str]:
        notes = [
            "The step is jitted, differentiates the trainable values only, and reuses buffers."
        ]
        if self._parallel:
            notes.append(f"Each batch that divides evenly is sharded {self._parallel.ways} ways.")
        notes += super().notes()
        if self._setup.precision == "bfloat16":
            notes.append("Steps compute in bfloat16.")
        return notes

    def grad_norms(self, norm_type: float) -> dict[str, float]:
        pairs = zip(self._keys, self._grads.each(), strict=True) if self._grads else ()
        return {key: norm(local(grad), norm_type) for key, grad in pairs if grad is not None}

    def _selecting(self, batch: Batch) -> Batch:
        """The batch with its target as the loss takes it."""
        loss, y = self._setup.loss, batch.target
        if not isinstance(loss, ProjectingLoss):
            return batch
        return replace(batch, target=loss.select(y, host_view(y), few_sizes=True))

    def _signature(self) -> Hashable:
        """All that a traced step depends on, but for the shapes of its arrays."""
        return structure(self._work.layer), self._layout.signature(), self._update.signature()

    def _accumulation(self) -> Accumulation | None:
        if self._next_weight is None:
            return None
        share, final = self._next_weight
        self._next_weight = None
        held = self._accumulated
        means = {at: held[key] for at, key in enumerate(self._keys) if key in held}
        return Accumulation(means, np.float32(share), final)

    def _to_host(self, key: str, array: jax.Array) -> NDArray[np.generic]:
        return self._value_of(key).outward(array)

    def _from_host(self, key: str, array: NDArray[np.generic]) -> NDArray[np.generic]:
        return self._value_of(key).inward(array)

    def _value_of(self, key: str) -> JaxValue:
        return jax_value(self._work.units[self._keys.index(key)].item.value)

    def _donatable(self) -> Arrays:
        """The trainable arrays, with copies of any that the last step did not make or others hold.

        Donation deletes an array, and a user may have kept one, say as the best weights so far.
        """
        arrays = list(map(get_raw, self._variables))
        counts = list(map(sys.getrefcount, arrays))
        return [
            array if array is made and count <= _UNSHARED else _copy(array)
            for array, made, count in zip(arrays, self._made, counts, strict=True)
        ]


def _copy(array: jax.Array) -> jax.Array:
    if isinstance(array, jax.Array) and array.is_fully_addressable:
        return jax.device_put(array, may_alias=False)  # jnp.array compiles for every shape
    return jnp.array(array)


def _count_unshared() -> int:
    """The reference count of an array that only its variable and the stepper hold."""
    arrays = [object()]
    holders = [arrays[0], arrays[0]]
    return max(map(sys.getrefcount, arrays), default=len(holders))


_UNSHARED = _count_unshared()
