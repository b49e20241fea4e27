"""Counts of a trainer's steps. They have no noise, so they come before any timing."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from unifreeze._block import Block
from unifreeze._engines import backend_named, runner_of
from unifreeze._errors import EngineError
from unifreeze._training._trainer import Trainer
from unifreeze.backend import Meter, Unit


@dataclass(frozen=True)
class Counts:
    work: int
    unit: str
    gradient_bytes: int
    optimizer_bytes: int
    frozen_gradient_bytes: int  # beyond one gradient for each trainable value
    frozen_optimizer_bytes: int
    compilations_per_step: int
    compilations_per_change: int | None
    compilations_per_return: int | None  # on going back to an earlier policy

    def faults(self) -> list[str]:
        """What no policy may cost."""
        found = {
            "bytes of gradients for frozen values": self.frozen_gradient_bytes,
            "bytes of optimizer state for frozen values": self.frozen_optimizer_bytes,
            "compilations in a step that changed nothing": self.compilations_per_step,
        }
        return [f"{count:,} {what}" for what, count in found.items() if count]

    def rises(self, before: "Counts", tolerance: float) -> list[str]:
        """The counts that grew. Only work has a tolerance: engines revise how they count it."""
        found = []
        for name in (field.name for field in fields(self) if field.name != "unit"):
            now, then = getattr(self, name), getattr(before, name)
            label, slack = (self.unit, tolerance) if name == "work" else (name.replace("_", " "), 0)
            if None not in (now, then) and now > then * (1 + slack):
                found.append(f"{label} rose from {then:,} to {now:,}")
        return found


def meter_for(engine: str) -> Meter:
    meter = runner_of(backend_named(engine)).meter()
    if meter is None:
        raise EngineError(
            f"The {engine} backend cannot meter its steps. Give its Runner a meter method."
        )
    return meter


def waiter(trainer: Trainer) -> Callable[[], None]:
    """A function that returns once the trainer's updates are done, not only its losses."""
    meter, values = meter_for(trainer._steering.place.backend.name), list[Any]()

    def wait() -> None:
        if not values:
            values.extend(unit.item.value for unit in _units(trainer))
        meter.wait(values)

    return wait


def count(block: Block, trainer: Trainer, step: Callable[[], Any], *, detour: bool) -> Counts:
    """Observe steps of a trainer that has taken its first, against the policy that `block` shows.

    A detour changes the policy and back, which also shows whether state is given up.
    """
    trained, meter = Block(trainer._steering.place), meter_for(block.engine)
    units = list(_units(trainer))
    on_change = on_return = None
    flags = trained.get_trainable()
    if detour and (other := _neighbour(flags)):
        trained.set_trainable(other)
        on_change = meter.observe(trained.native, step).compilations
        units += _units(trainer)
        trained.set_trainable(flags)
        on_return = meter.observe(trained.native, step).compilations
    step()  # a change to any model's policy makes every trainer look at its own again
    cost = meter.observe(trained.native, step)
    trainable = {p.path: p for p in block.parameters() if p.trainable}
    allowed = sum(p.size * np.dtype(p.dtype).itemsize for p in trainable.values())
    read = trainer._steering.stepper.read_state
    held, wasted = sum(array.nbytes for array in read("").values()), 0
    for key, unit in {unit.key: unit for unit in (*units, *_units(trainer))}.items():
        parameter = trainable.get(block[unit.item.path].path)
        for array in read(key).values():
            held += array.nbytes
            if parameter is None:
                wasted += array.nbytes
            elif (rows := parameter.trainable_rows) and array.shape == parameter.shape:
                wasted += array.nbytes - array[: len(rows)].nbytes
    return Counts(
        work=cost.work,
        unit=cost.unit,
        gradient_bytes=cost.gradient_bytes,
        optimizer_bytes=held,
        frozen_gradient_bytes=max(cost.gradient_bytes - allowed, 0),
        frozen_optimizer_bytes=wasted,
        compilations_per_step=cost.compilations,
        compilations_per_change=on_change,
        compilations_per_return=on_return,
    )


def _units(trainer: Trainer) -> list[Unit]:
    assert trainer._steering.work is not None
    return list(trainer._steering.work.units)


def _neighbour(flags: dict[str, Any]) -> dict[str, Any] | None:
    """These flags with the last frozen value released, or else with the first value frozen."""
    if frozen := [path for path, flag in flags.items() if flag is False]:
        return flags | {frozen[-1]: True}
    return flags | {next(iter(flags)): False} if len(flags) > 1 else None
