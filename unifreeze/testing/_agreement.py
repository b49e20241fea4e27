"""`assert_engines_agree`: one model, trained alike on every engine."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._engines import backend_named, engines
from unifreeze._errors import UnifreezeError, require_whole
from unifreeze._parameter import Parameter
from unifreeze._state import along
from unifreeze._training._trainer import Trainer
from unifreeze.data._batches import split_batch

_ByEngine = Mapping[str, NDArray[np.generic]]


def assert_engines_agree(
    make_block: Callable[[str], Block],
    batch: object,
    steps: int = 3,
    *,
    loss: str | Callable[[Any, Any], Any] = "cross_entropy",
    optimizer: Any = None,
    atol: float = 1e-4,
) -> None:
    """Train a model on each engine that works, and fail at the first path and step that differ.

    It compares what is frozen, the losses and the values, before the first step and after each.
    With fewer than two engines there is nothing to compare, and the test is skipped.

    Args:
        make_block: Gives the model on the engine that it is called with, always with the same
            values. Leave dropout out, since each engine draws masks of its own.
        batch: An `(x, y)` pair as `Trainer.step` takes it, or a dict that holds the targets too.
        steps: How many steps to take on that batch.
        loss: As for `Trainer`.
        optimizer: One of `uf.optim`, as for `Trainer`.
        atol: By how much two losses or numbers may differ. Frozen values may not change at all.
    """
    __tracebackhide__ = True
    require_whole("steps", steps, 0)
    x, y = split_batch(batch)
    names = [name for name in engines() if backend_named(name).runner is not None]
    if len(names) < 2:
        pytest.skip(f"Comparing takes two engines, and {len(names)} can train here.")
    blocks = {name: _made(make_block, name) for name in names}
    trainers = {name: Trainer(b, loss=loss, optimizer=optimizer) for name, b in blocks.items()}
    values = _compare(blocks, "before the first step", atol)
    for step in range(1, steps + 1):
        losses = {name: np.array(float(trainer.step(x, y))) for name, trainer in trainers.items()}
        _require_close("The loss", losses, f"at step {step}", atol)
        before = values
        values = _compare(blocks, f"after step {step}", atol)
        for name, block in blocks.items():
            for path in (parameter.path for parameter in block.parameters() if parameter.frozen):
                if values[path][name].tobytes() != before[path][name].tobytes():
                    raise AssertionError(f'"{path}" is frozen, but step {step} moved it on {name}.')


def _made(make_block: Callable[[str], Block], engine: str) -> Block:
    block = make_block(engine) if callable(make_block) else None
    if not isinstance(block, Block) or block.engine != engine:
        raise UnifreezeError(
            f'make_block("{engine}") must give a Block on {engine}, '
            "as in lambda engine: uf.build(spec, engine=engine)."
        )
    return block


def _compare(blocks: Mapping[str, Block], when: str, atol: float) -> dict[str, _ByEngine]:
    """Fails if states or values differ between engines. Returns the values, by path."""
    __tracebackhide__ = True
    found = {name: {p.path: p for p in block.parameters()} for name, block in blocks.items()}
    values: dict[str, _ByEngine] = {}
    for path in dict.fromkeys(path for each in found.values() for path in each):
        states = {name: _state(each.get(path)) for name, each in found.items()}
        if len(set(states.values())) > 1:
            told = "; ".join(f"on {name} it is {state}" for name, state in states.items())
            raise AssertionError(f'"{path}" differs {when}: {told}.')
        values[path] = {name: each[path].numpy() for name, each in found.items()}
        _require_close(f'"{path}"', values[path], when, atol)
    return values


def _state(parameter: Parameter | None) -> str:
    if parameter is None:
        return "missing"
    rows = parameter.trainable_rows
    state = "frozen" if parameter.frozen else "not frozen"
    if rows:
        state = f"trainable in rows {rows}"
    return f"{state}{along(parameter.trainable_axis or 0)}, of shape {parameter.shape}"


def _require_close(what: str, arrays: _ByEngine, when: str, atol: float) -> None:
    __tracebackhide__ = True
    for first, second in itertools.combinations(arrays, 2):
        a, b = (arrays[name].astype(np.complex128) for name in (first, second))
        # Equal infinities agree, as in a mask. NaN agrees with nothing.
        gap = np.abs(a[a != b] - b[a != b]).max(initial=0)
        if not gap <= atol:
            raise AssertionError(
                f"{what} differs {when}: by {gap:.3g} between {first} and {second}, "
                f"where atol is {atol:g}."
            )
