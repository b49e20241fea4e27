"""A trainer's steps."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from unifreeze.backend import Batch, Layer, Setup, Work, scored_logits
from unifreeze.backend._stepping import BaseStepper, loss_of, norm
from unifreeze_jax._arrays import Packed, get_raw, set_raw
from unifreeze_jax._peers import local
from unifreeze_jax._step._checked import Checked
from unifreeze_jax._step._gradients import is_large
from unifreeze_jax._step._losses import named_loss
from unifreeze_jax._step._native import NativeUpdate
from unifreeze_jax._step._own_loss import OwnLoss
from unifreeze_jax._step._parallel import Parallel, alone
from unifreeze_jax._step._precision import run_in
from unifreeze_jax._step._program import Forward, Layout, make_step
from unifreeze_jax._step._update import Update, zeros_like
from unifreeze_jax._view._tracing import run, structure, values_in


class JaxStepper(BaseStepper):
    def __init__(self, setup: Setup) -> None:
        native = setup.native_optimizer
        if callable(setup.loss) and not getattr(setup.loss, "_checked", False):
            setup = replace(setup, loss=OwnLoss(setup.loss))
        super().__init__(setup, Update() if native is None else NativeUpdate(native))
        self._programs: dict[Any, Checked] = {}  # so that an earlier policy compiles nothing
        self._grads: Any = None
        # Letting go of a donated array waits for the step that took it, so it is held one more.
        self._spent: Any = None

    def configure(self, work: Work) -> None:
        self._work = work
        self._layer, self._keys = work.layer, [unit.key for unit in work.units]
        self.layout = layout = Layout(work)
        values: list[Any] = [item.value for item in work.items]
        self.parallel = Parallel.of(values)
        self._variables = [values[place].variable for place in layout.trainable]
        self._moving = [values[place] for place in layout.moving]
        self._frozen = [values[place] for place in layout.frozen]
        self._made: list[Any] = [None] * len(self._variables)
        self._grads = None
        self._follow_pile()
        tensors = layout.tensors(self.inward(list(map(get_raw, self._variables))))
        self._update.configure(work, tensors)
        # On several devices the compiler chooses how gradients are sharded, so none is reused.
        self._spare = [] if self.parallel else [zeros_like(t) for t in tensors if is_large(t)]
        if (signature := self.signature()) not in self._programs:
            self._programs[signature] = self.program(lambda *args: self.run(self._layer, *args))
        self._program = self._programs[signature]

    def signature(self) -> Any:
        """All that a traced step depends on, but for the shapes of its arrays."""
        return structure(self._layer), self.layout.signature(), self._update.signature()

    def program(self, forward: Forward) -> Checked:
        """The compiled step of any function that computes the model's output."""
        make = partial(make_step, self._setup, self.layout, forward, self._update.rule())
        return Checked(self._setup, make)

    def inward(self, arrays: list[Any]) -> list[Any]:
        return self.parallel.inward(arrays) if self.parallel else arrays

    def step(self, batch: Batch, rates: Sequence[float], seed: int) -> Any:
        return self.train(self._program, batch, rates, seed)

    def train(self, program: Checked, batch: Batch, rates: Sequence[float], seed: int) -> Any:
        moving, frozen = [v.get() for v in self._moving], [v.get() for v in self._frozen]
        trainable, packed, parallel = self._donatable(), Packed.of(batch), self.parallel
        if parallel:
            homes = [[array.sharding for array in part] for part in (trainable, moving)]
            trainable, moving, frozen = map(parallel.inward, (trainable, moving, frozen))
            packed = parallel.batch(packed, self._share)
        state, numbers = self._update.state, self._update.numbers(rates)
        self._made, state, moving, loss, self._grads, means = program(
            packed,
            batch.target,
            trainable,
            state,
            self._spare,
            moving,
            frozen,
            numbers,
            np.uint32(seed),
            self._pile_so_far(),
        )
        self._pile = {self._keys[at]: mean for at, mean in means.items()}
        if parallel:
            self._made, moving = map(parallel.outward, (self._made, moving), homes)
        self._spent = trainable, self._update.state, self._spare, loss
        self._spare = self._spare and self._grads.large
        self._update.state = state
        for variable, array in zip(self._variables, self._made, strict=True):
            set_raw(variable, array)
        for value, array in zip(self._moving, moving, strict=True):
            value.set(array)
        return loss

    def evaluate(self, layer: Layer, batch: Batch) -> tuple[float, NDArray[Any] | None]:
        self._evaluated = layer
        if (signature := structure(layer)) not in self._programs:
            self._programs[signature] = self.scorer(lambda *args: run(self._evaluated, *args))
        return self.score(self._programs[signature], batch, list(values_in(layer).values()))

    def scorer(self, forward: Forward) -> Checked:
        def score(check: Any, arrays: Any, packed: Packed) -> Any:
            batch = packed.unpack()
            output = forward(arrays, batch, None, None)[0]
            loss = loss_of(self._setup, output, batch.target, check, named_loss, jnp.mean)
            return loss, scored_logits(output)

        return Checked(self._setup, lambda check: jax.jit(partial(score, check)))

    def score(self, scorer: Checked, batch: Batch, values: Sequence[Any]) -> tuple[float, Any]:
        loss, logits = scorer(Packed.of(batch), batch.target, alone(values))
        return float(loss), None if logits is None else np.asarray(logits, np.float32)

    def run(self, *args: Any) -> Any:
        """The model as a training step computes it."""
        return run_in(self._setup.precision, *args)

    def cast(self, arrays: list[Any]) -> list[Any]:
        return self.layout.cast(arrays, self._setup.precision)

    def notes(self) -> list[str]:
        notes = [
            "The step is jitted, differentiates the trainable values only, and reuses buffers."
        ]
        if self.parallel:
            notes.append(f"Each batch that divides evenly is sharded {self.parallel.ways} ways.")
        notes += super().notes()
        return notes + ["Steps compute in bfloat16."] * (self._setup.precision == "bfloat16")

    def grad_norms(self, norm_type: float) -> dict[str, float]:
        pairs = zip(self._keys, self._grads.each(), strict=True) if self._grads else ()
        return {key: norm(local(grad), norm_type) for key, grad in pairs if grad is not None}

    def _pile_so_far(self) -> Any:
        """Whether the step is final lies in the keys, so that each form is compiled apart."""
        if self._portion is None:
            return None
        means = {at: self._pile[key] for at, key in enumerate(self._keys) if key in self._pile}
        (share, final), self._portion = self._portion, None
        return {"means": means, "share": np.float32(share)} | ({"final": None} if final else {})

    def _to_host(self, key: str, array: Any) -> NDArray[Any]:
        return self._value_of(key).outward(array)

    def _from_host(self, key: str, array: NDArray[Any]) -> Any:
        return self._value_of(key).inward(array)

    def _value_of(self, key: str) -> Any:
        return self._work.units[self._keys.index(key)].item.value

    def _donatable(self) -> list[Any]:
        """The trainable arrays, with copies of any that the last step did not make or others hold.

        Donation deletes an array, and a user may have kept one, say as the best weights so far.
        """
        arrays = list(map(get_raw, self._variables))
        counts = list(map(sys.getrefcount, arrays))
        return [
            array if array is made and count <= _UNSHARED else _copy(array)
            for array, made, count in zip(arrays, self._made, counts, strict=True)
        ]


def _copy(array: Any) -> Any:
    if isinstance(array, jax.Array) and array.is_fully_addressable:
        return jax.device_put(array, may_alias=False)  # jnp.array compiles for every shape
    return jnp.array(array)


def _count_unshared() -> int:
    """The reference count of an array that only its variable and the stepper hold."""
    arrays = [object()]
    holders = [arrays[0], arrays[0]]
    return max(map(sys.getrefcount, arrays), default=len(holders))


_UNSHARED = _count_unshared()
