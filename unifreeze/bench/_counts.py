"""Counts of training steps. They have no noise, so they come before any timing."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TypeVar

from unifreeze._block import Block
from unifreeze._dtypes import numpy_type
from unifreeze._engines import backend_named, runner_of
from unifreeze._errors import EngineError, listing
from unifreeze._state import along
from unifreeze._training._train_state import TrainState
from unifreeze._training._trainer import Trainer
from unifreeze._tree._scan import collector_paused
from unifreeze.backend import ByValue, Cost, Held, Item, Meter, Profile, Unit, Value, snapshot
from unifreeze.backend._kernels import plain_kernels

Flag = TypeVar("Flag")  # of a value in `get_trainable`

# Engines revise how they count work and lay out memory, so these counts have a tolerance.
INEXACT = ("work", "forward_work", "activation_bytes", "peak_tensor_bytes", "retained_bytes")
FROZEN, FREE = "frozen", "free"  # in a policy, where other states say which rows are free
_ROWS = {FROZEN: 0, FREE: math.inf}
_TRIES = 3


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
    retained_bytes: int | None = None
    retained_nodes: int | None = None  # of autograd's graph
    needless_rows: tuple[int, ...] = ()  # of stacked layers
    notes: tuple[str, ...] = ()  # what is missing or partial, and why
    policy: dict[str, str] = field(default_factory=dict)  # each value's state
    by_layer: dict[str, dict[str, int]] = field(default_factory=dict)  # by count, then by path

    def faults(self) -> list[str]:
        """The costs that no policy may have, in words."""
        found = []
        if needless := self.by_layer.get("needless_work"):
            where = self.named(needless)
            if rows := self.needless_rows:
                where += f" in rows {rows[0]} to {rows[-1]}" if rows[1:] else f" in row {rows[0]}"
            found.append(
                f"the backward pass runs through {where}, where nothing trainable needs it "
                f"({sum(needless.values()):,} FLOPs)"
            )
        for name, what in (("gradient", "gradients"), ("optimizer", "optimizer state")):
            if size := getattr(self, f"frozen_{name}_bytes"):
                layers = self.by_layer.get(f"frozen_{name}_bytes")
                where = f" in {self.named(layers)}" if layers else ""
                found.append(f"{size:,} bytes of {what} for frozen values{where}")
        if times := self.compilations_per_step:
            found.append(f"{times:,} compilation{'s' * (times > 1)} in a step that changed nothing")
        return found

    def named(self, layers: Mapping[str, int]) -> str:
        """Some layers in a few words, by their numbers and then in the order of the step."""
        every = list(self.by_layer.get("forward_work") or map(layer_of, self.policy))
        in_order = {layer: layers[layer] for layer in (*every, *layers) if layer in layers}
        return named(in_order, every)


def layer_of(path: str) -> str:
    """The layer that holds a value. A value of the model itself stands for itself."""
    return path.rpartition(".")[0] or path


def named(paths: Mapping[str, int], among: Iterable[str]) -> str:
    """Some paths by their weights. A part of the model stands for them if it holds no others.

    A wrapper of the whole model says nothing, and a part with one child at fault too little.
    """
    every = {*among, *paths}
    mixed = {prefix for path in every - paths.keys() for prefix in _prefixes(path)}
    mixed.update(_shared_prefixes(every))
    groups = defaultdict(list)
    for path in paths:
        groups[next((part for part in _prefixes(path) if part not in mixed), path)].append(path)
    parts = Counter({_shared_prefixes(g)[-1]: sum(paths[p] for p in g) for g in groups.values()})
    return listing([f'"{part}"' for part, _ in parts.most_common()], most=3)


def _shared_prefixes(paths: Iterable[str]) -> list[str]:
    levels = zip(*map(_prefixes, paths), strict=False)
    return [level[0] for level in levels if len(set(level)) == 1]


def _prefixes(path: str) -> Iterator[str]:
    return accumulate(path.split("."), "{}.{}".format)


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

    def settled() -> None:
        step()
        train_state.finiteness.read_queued()  # or the losses that wait would count as retained

    settled()  # a plain one, after whatever came before
    for _ in range(_TRIES):  # a shuffled `fit` may still meet a new shape of batch
        cost = meter.observe(trained.native, settled)
        if not cost.compilations:
            break
    profile = meter.knowing(snapshot(trained)[1]).profile(trained.native, settled)
    trainable = {p.path: p for p in block.parameters() if p.trainable}
    allowed = sum(p.size * numpy_type(p.dtype).itemsize for p in trainable.values())
    given = cost.gradient_bytes if cost.gradients is None else _total(cost.gradients)
    read = train_state.stepper.read_state
    held = sum(array.nbytes for array in read("").values())
    wasted: Counter[str] = Counter()
    for key, unit in {unit.key: unit for unit in (*units, *_units(train_state))}.items():
        parameter = trainable.get(block[unit.item.path].path)
        for array in read(key).values():
            held += array.nbytes
            if parameter is None:
                wasted[unit.item.path] += array.nbytes
            elif (rows := parameter.trainable_rows) and array.shape == parameter.shape:
                unused = array.nbytes - array.take(rows, parameter.trainable_axis).nbytes
                wasted[unit.item.path] += unused
    beyond = Counter({"": max(given - allowed, 0)})  # the total tells of no value
    counts = _counts(snapshot(block)[1], cost, profile, held, beyond, wasted)
    return replace(counts, compilations_per_change=on_change, compilations_per_return=on_return)


@counting()
def count_loop(block: Block, step: Callable[..., object], args: Sequence[object]) -> Counts:
    """Observe a step of the user's own loop, which has been warmed up."""
    meter = meter_for(block.engine).knowing(snapshot(block)[1])
    cost, profile = meter.observe_loop(block.native, step, args)
    every = snapshot(block)[1]
    items = [item for item in every if item.value.nature == "learnable"]
    # What got a gradient was trainable at that time, as where a step alternates between two parts.
    trained = {gradient.owner for gradient in cost.gradients or ()}
    frozen = [i for i in items if not (i.trainable or i.paused or i.value.identity in trained)]
    frozen_gradients = held = frozen_state = None
    if cost.gradients is not None:
        seen = (profile.by_value or ByValue()).frozen_gradient_bytes
        frozen_gradients = Counter({item.path: seen[item.path] for item in frozen})
    if cost.optimizer_state is not None:
        held = _total(cost.optimizer_state)
        sizes: Counter[Hashable] = Counter()
        for array in cost.optimizer_state:
            sizes[array.owner] += array.nbytes
        frozen_state = Counter({item.path: sizes[item.value.identity] for item in frozen})
    return _counts(every, cost, profile, held, frozen_gradients, frozen_state)


def _counts(
    items: Sequence[Item],
    cost: Cost,
    profile: Profile,
    optimizer_bytes: int | None,
    frozen_gradients: Counter[str] | None,
    frozen_state: Counter[str] | None,
) -> Counts:
    profiled = {name: getattr(profile, name) for name in INEXACT[1:]}
    missing = [name.replace("_", " ") for name, number in profiled.items() if number is None]
    notes = [f"The engine gives no {', '.join(missing)} for this step."] if missing else []
    notes += profile.notes
    if optimizer_bytes is None:
        notes.append(
            "None of the engine's optimizers was seen, so optimizer bytes are not counted."
        )
    by_value: dict[str, Mapping[str, int]] = vars(profile.by_value or ByValue()) | {
        "frozen_gradient_bytes": frozen_gradients or {},
        "frozen_optimizer_bytes": frozen_state or {},
    }
    by_layer = {name: _by_layer(name, numbers) for name, numbers in by_value.items()}
    return Counts(
        work=cost.work,
        unit=cost.unit,
        gradient_bytes=cost.gradient_bytes,
        optimizer_bytes=optimizer_bytes,
        frozen_gradient_bytes=None if frozen_gradients is None else frozen_gradients.total(),
        frozen_optimizer_bytes=None if frozen_state is None else frozen_state.total(),
        compilations_per_step=cost.compilations,
        retained_nodes=profile.retained_nodes,
        needless_rows=profile.needless_rows,
        notes=tuple(notes),
        policy={item.path: _state_of(item) for item in items},
        by_layer={name: layers for name, layers in by_layer.items() if layers},
        **profiled,
    )


def _by_layer(name: str, by_value: Mapping[str, int]) -> dict[str, int]:
    """A count for each layer that has any of it, in the same order."""
    join = max if name.startswith("largest") else operator.add
    layers: dict[str, int] = {}
    for path, number in by_value.items():
        if path and number:
            layers[layer_of(path)] = join(layers.get(layer_of(path), 0), number)
    return layers


def _state_of(item: Item) -> str:
    if rows := item.state.rows:
        return f"{FREE} in {len(rows)} rows from {rows[0]} to {rows[-1]}{along(item.state.axis)}"
    return FREE if item.state.free else FROZEN


def free_rows(state: str) -> float:
    """How many rows a state of a policy leaves free."""
    return next((int(word) for word in state.split() if word.isdecimal()), _ROWS.get(state, 0))


def _total(arrays: Collection[Held]) -> int:
    return sum(array.nbytes for array in arrays)


def _units(train_state: TrainState) -> list[Unit]:
    assert train_state.work is not None
    return list(train_state.work.units)


def _neighbour(flags: dict[str, Flag]) -> dict[str, Flag | bool] | None:
    """These flags with the last frozen value released, or else with the first value frozen."""
    if frozen := [path for path, flag in flags.items() if flag is False]:
        return flags | {frozen[-1]: True}
    return flags | {next(iter(flags)): False} if len(flags) > 1 else None
