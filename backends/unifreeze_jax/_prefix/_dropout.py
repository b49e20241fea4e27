"""Which dropout `frozen_dropout=False` switches off.

A dropout goes off if its input lies in the frozen prefix, and the nearest layer around it that
holds values has a frozen one. So that of a new head stays on. A user's `Module` that reads
`self.training` counts as a dropout, but keeps its mode if any of its values trains.

A scan has one call for all its layers. In its leading frozen rows, call `n` counts as call `~n`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import jax
from jax.extend.core import JaxprEqn, Var

from unifreeze import EngineError
from unifreeze.backend import Item, downstream
from unifreeze_jax._prefix._cutting import Graph, Node
from unifreeze_jax._prefix._dropout_calls import READ_MODE, DropoutCalls, Path, calls_around
from unifreeze_jax._step._passes import bodies_of
from unifreeze_jax._step._scans import LEADING, OnLeading

T = TypeVar("T")

_DRAWS = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform"}
_ADAPTERS_OWN = "lora_dropout"


@dataclass(frozen=True)
class _Draw:
    """Random numbers, where they meet the examples.

    Attributes:
        calls: The calls in which they were drawn, the outermost first. The last can stop them.
        place: Of the equation in which they meet.
    """

    calls: tuple[int, ...]
    place: int


def frozen_dropouts(graph: Graph, traced: DropoutCalls) -> frozenset[int]:
    """The calls to switch off, from a graph with all dropout on and the calls of its trace."""
    of_data = downstream(graph.inputs, graph.data)
    draws = _draws(graph, of_data)
    off = {draw.calls[-1] for draw in draws if draw.calls}
    holders = _values_by_layer(graph.items)
    paths = {call: traced.paths[max(call, ~call)] for call in off}
    frozen = {call: _frozen_around(path, holders, graph) for call, path in paths.items()}
    for call, path in paths.items():
        values = (graph.items[var] for var in holders.get(path, ()))
        if path in traced.modules and any(item.trainable for item in values):
            frozen[call] = []
    stops = [node for node in graph.stops if node not in graph.seeds]
    while True:  # a dropout that stays on ends the prefix for those after it
        staying = [draw for draw in draws if off.isdisjoint(draw.calls[-1:])]
        noisy = [node for draw in staying for node in graph.nodes_of(draw.place)]
        blocked = downstream(graph.inputs, stops + noisy)
        # The flag of an outer layer may reach the layers in it.
        stay_on = {call for draw in staying for call in draw.calls}
        for draw in draws:
            if off.isdisjoint(draw.calls[-1:]):
                continue
            if graph.nodes_of(draw.place)[0] in blocked or not frozen[draw.calls[-1]]:
                stay_on.add(draw.calls[-1])
        if off.isdisjoint(stay_on):
            return frozenset(off)
        off -= stay_on


def with_dropout_off(off: frozenset[int], run: Callable[[DropoutCalls, OnLeading | None], T]) -> T:
    """Traces a model with some calls' dropout off.

    For calls that are off in a scan's leading rows only, it runs twice. The results of those rows
    come from the first run, and all else from the second.
    """
    leading = {~call for call in off if call < 0}
    everywhere = {call for call in off if call >= 0}
    if not leading:
        return run(DropoutCalls(everywhere), None)
    without_dropout: list[list[jax.Array]] = []

    def record(scan: JaxprEqn, results: list[jax.Array]) -> list[jax.Array]:
        without_dropout.append(results)
        return results

    def replay(scan: JaxprEqn, results: list[jax.Array]) -> list[jax.Array]:
        recorded = without_dropout.pop(0) if without_dropout else []
        if leading.isdisjoint(calls[-1] for calls in _drawn_in(scan, ()) if calls):
            return results
        if [each.shape for each in recorded] != [each.shape for each in results]:
            raise EngineError(
                "The model's scan gives other results without dropout than with it, so its "
                "frozen layers cannot run without. Leave frozen_dropout=False out."
            )
        return recorded

    run(DropoutCalls(everywhere | leading), record)
    return run(DropoutCalls(everywhere), replay)


def _draws(graph: Graph, of_data: set[Node]) -> set[_Draw]:
    draws: set[_Draw] = set()
    carried: dict[Node, set[tuple[int, ...]]] = {}  # by the nodes that no example has reached
    for place, equation in enumerate(graph.equations):
        nodes = graph.nodes_of(place)
        noise = set(_drawn_in(equation, ()))
        if LEADING in str(equation.source_info.name_stack):
            noise = {tuple(~call for call in calls) for calls in noise}
        for operand in graph.inputs[nodes[0]]:
            noise.update(carried.get(operand, ()))
        if nodes[0] in of_data:
            draws.update(_Draw(calls, place) for calls in noise)
        else:
            carried |= dict.fromkeys(nodes, noise)
    return draws


def _drawn_in(equation: JaxprEqn, outer: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """For each draw in an equation, the calls around it."""
    if equation.primitive.name in _DRAWS or equation.params.get("name") == READ_MODE:
        yield outer + calls_around(equation)
    for body in bodies_of(equation):
        calls = outer + calls_around(equation)
        for inner in body.eqns:
            yield from _drawn_in(inner, calls)


def _values_by_layer(items: Mapping[Var, Item]) -> dict[Path, list[Var]]:
    """For each layer that holds values, its own and those below it."""
    holders: dict[Path, list[Var]] = {}
    for var, item in items.items():
        for path in (item.path, *item.aliases):
            names = tuple(path.split("."))
            for depth in range(len(names)):
                holders.setdefault(names[:depth], []).append(var)
    return holders


def _frozen_around(path: Path, holders: Mapping[Path, list[Var]], graph: Graph) -> list[Var]:
    """The frozen values that can make a layer's dropout a frozen one."""
    if path[-1:] == (_ADAPTERS_OWN,):
        return []
    if any(var in graph.moving for var in holders.get(path, ())):
        return []  # its flag may hold its norms' statistics too
    while path and path not in holders:
        path = path[:-1]
    return [var for var in holders.get(path, ()) if not graph.items[var].state.free]
