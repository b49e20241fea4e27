"""Counts of training steps. They have no noise, so they come before any timing."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from unifreeze._block import Block
from unifreeze._dtypes import numpy_type
from unifreeze._engines import backend_named, runner_of
from unifreeze._errors import EngineError
from unifreeze._training._train_state import TrainState
from unifreeze._training._trainer import Trainer
from unifreeze._tree._scan import collector_paused
from unifreeze.backend import Cost, Held, Item, Meter, Profile, Unit, Value, snapshot
from unifreeze.backend._kernels import plain_kernels

Flag = TypeVar("Flag")  # of a value in `get_trainable`

# Engines revise how they count work and lay out memory, so these counts have a tolerance.
_INEXACT = ("work", "forward_work", "activation_bytes", "peak_tensor_bytes")


@dataclass(frozen=True)
class Counts:
    """What one step costs. None stands for a count that was not taken."""

    work: int
    unit: str
    gradient_bytes: int
    optimizer_bytes: int | None
    frozen_gradient_bytes: int | None
    frozen_optimizer_bytes: int | None
    compilations_per_step: int
    compilations_per_change: int | None = None
    compilations_per_return: int | None = None  # on going back to an earlier policy
    forward_work: int | None = None
    activation_bytes: int | None = None
    peak_tensor_bytes: int | None = None
    notes: tuple[str, ...] = ()  # what is missing or partial, and why

    def faults(self) -> list[str]:
        """The costs that no policy may have, in words."""
        found = {
            "bytes of gradients for frozen values": self.frozen_gradient_bytes,
            "bytes of optimizer state for frozen values": self.frozen_optimizer_bytes,
            "compilations in a step that changed nothing": self.compilations_per_step,
        }
        return [f"{count:,} {what}" for what, count in found.items() if count]

    def rises(self, before: "Counts", tolerance: float) -> list[str]:
        """The counts that grew."""
        found = []
        for name in (field.name for field in fields(self) if field.name not in ("unit", "notes")):
            now, then = getattr(self, name), getattr(before, name)
            allowed = 1 + tolerance if name in _INEXACT else 1
            if None not in (now, then) and now > then * allowed:
                label = self.unit if name == "work" else name.replace("_", " ")
                found.append(f"{label} rose from {then:,} to {now:,}")
        return found

    def unjudged(self, before: "Counts") -> list[str]:
        """A note on the counts that a baseline lacks, as one of version 1 does."""
        names = [n for n in _INEXACT if getattr(before, n) is None and getattr(self, n) is not None]
        if not names:
            return []
        listed = ", ".join(name.replace("_", " ") for name in names)
        return [f"The baseline has no {listed}. Save it again to have them judged."]


def meter_for(engine: str) -> Meter:
    meter = runner_of(backend_named(engine)).meter()
    if meter is None:
        raise EngineError(
            f"The {engine} backend cannot meter its steps. Give its Runner a meter method."
        )
    return meter


@contextmanager
def counting() -> Iterator[None]:
    """A context with plain kernels and no garbage collection, which would move the peak."""
    with collector_paused(), plain_kernels("counts are being taken"):
        yield


def waiter(trainer: Trainer) -> Callable[[], None]:
    """A function that returns once the trainer's updates are done, not only its losses."""
    meter = meter_for(trainer._train_state.place.backend.name)
    values: list[Value] = []

    def wait() -> None:
        if not values:
            values.extend(unit.item.value for unit in _units(trainer._train_state))
        meter.wait(values)

    return wait


@counting()
def count(
    block: Block, train_state: TrainState, step: Callable[[], object], *, detour: bool
) -> Counts:
    """Observe steps of a trainer that has taken its first, against the policy that `block` shows.

    A detour changes the policy and back, which also shows whether state is given up.
    """
    trained = Block(train_state.place)
    meter = meter_for(block.engine)
    units = _units(train_state)
    on_change = on_return = None
    flags = trained.get_trainable()
    other = _neighbour(flags) if detour else None
    if other:
        trained.set_trainable(other)
        on_change = meter.observe(trained.native, step).compilations
        units += _units(train_state)
        trained.set_trainable(flags)
        on_return = meter.observe(trained.native, step).compilations
    step()  # a plain one, after whatever came before
    cost = meter.observe(trained.native, step)
    profile = meter.profile(trained.native, step)
    trainable = {p.path: p for p in block.parameters() if p.trainable}
    allowed = sum(p.size * numpy_type(p.dtype).itemsize for p in trainable.values())
    given = cost.gradient_bytes if cost.gradients is None else _total(cost.gradients)
    read = train_state.stepper.read_state
    held = sum(array.nbytes for array in read("").values())
    wasted = 0
    for key, unit in {unit.key: unit for unit in (*units, *_units(train_state))}.items():
        parameter = trainable.get(block[unit.item.path].path)
        for array in read(key).values():
            held += array.nbytes
            if parameter is None:
                wasted += array.nbytes
            elif (rows := parameter.trainable_rows) and array.shape == parameter.shape:
                wasted += array.nbytes - array.take(rows, parameter.trainable_axis).nbytes
    counts = _counts(cost, profile, held, max(given - allowed, 0), wasted)
    return replace(counts, compilations_per_change=on_change, compilations_per_return=on_return)


@counting()
def count_loop(block: Block, step: Callable[..., object], args: Sequence[object]) -> Counts:
    """Observe a step of the user's own loop, which has been warmed up."""
    cost, profile = meter_for(block.engine).observe_loop(block.native, step, args)
    items = [item for item in snapshot(block)[1] if item.value.nature == "learnable"]
    # What got a gradient was trainable at that time, as where a step alternates between two parts.
    trained = {gradient.owner for gradient in cost.gradients or ()}
    frozen = [i for i in items if not (i.trainable or i.paused or i.value.identity in trained)]
    frozen_gradients = held = frozen_state = None
    if cost.gradients is not None:
        frozen_gradients = _of_frozen(cost.gradients, frozen, items)
    if cost.optimizer_state is not None:
        held = _total(cost.optimizer_state)
        frozen_state = _of_frozen(cost.optimizer_state, frozen, items)
    return _counts(cost, profile, held, frozen_gradients, frozen_state)


def _of_frozen(arrays: Collection[Held], frozen: Sequence[Item], items: Sequence[Item]) -> int:
    """The bytes of the arrays that are held for frozen values.

    Where the engine names no owners, the number of arrays of each shape must tell.
    """
    if any(array.owner is not None for array in arrays):
        owners = {item.value.identity for item in frozen}
        return _total([array for array in arrays if array.owner in owners])
    found = Counter(_sorted(array.shape) for array in arrays)
    fixed = Counter(_sorted(item.value.shape) for item in frozen)
    every = Counter(_sorted(item.value.shape) for item in items)
    free = every - fixed
    # Adam holds two arrays for a value, and a step that accumulates has several gradients.
    each = max(min((found[shape] // count for shape, count in free.items()), default=1), 1)
    total = 0.0
    for array in arrays:
        shape = _sorted(array.shape)
        if shape and fixed[shape] and (not free[shape] or found[shape] == each * every[shape]):
            total += array.nbytes * fixed[shape] / every[shape]
    return round(total)


def _counts(
    cost: Cost,
    profile: Profile,
    optimizer_bytes: int | None,
    frozen_gradient_bytes: int | None,
    frozen_optimizer_bytes: int | None,
) -> Counts:
    profiled = {name: getattr(profile, name) for name in _INEXACT[1:]}
    missing = [name.replace("_", " ") for name, number in profiled.items() if number is None]
    notes = [f"The engine gives no {', '.join(missing)} for this step."] if missing else []
    notes += profile.notes
    if optimizer_bytes is None:
        notes.append(
            "None of the engine's optimizers was seen, so optimizer bytes are not counted."
        )
    return Counts(
        work=cost.work,
        unit=cost.unit,
        gradient_bytes=cost.gradient_bytes,
        optimizer_bytes=optimizer_bytes,
        frozen_gradient_bytes=frozen_gradient_bytes,
        frozen_optimizer_bytes=frozen_optimizer_bytes,
        compilations_per_step=cost.compilations,
        notes=tuple(notes),
        **profiled,
    )


def _total(arrays: Collection[Held]) -> int:
    return sum(array.nbytes for array in arrays)


def _sorted(shape: tuple[int, ...] | None) -> tuple[int, ...]:
    return tuple(sorted(shape or ()))  # engines store the axes in orders of their own


def _units(train_state: TrainState) -> list[Unit]:
    assert train_state.work is not None
    return list(train_state.work.units)


def _neighbour(flags: dict[str, Flag]) -> dict[str, Flag | bool] | None:
    """These flags with the last frozen value released, or else with the first value frozen."""
    if frozen := [path for path, flag in flags.items() if flag is False]:
        return flags | {frozen[-1]: True}
    return flags | {next(iter(flags)): False} if len(flags) > 1 else None
