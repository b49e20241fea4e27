"""Which value each equation of a step belongs to, and which backward work is needless."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from unifreeze.backend import Item
from unifreeze.backend._meter import Origin, Tally
from unifreeze_jax._step._passes import CALLS, flops_of, is_backward, nbytes_of
from unifreeze_jax._view._values import jax_value

# A value with some rows written is still that value. Under `grad`, a write begins with a mask.
_WRITES = "scatter", "dynamic_update_slice", "select_n"


@dataclass(frozen=True, eq=False)
class _Gradient:
    nbytes: int
    products: int


@dataclass(frozen=True)
class _Flow:
    """What is known of one array of a jaxpr.

    Attributes:
        origin: The last value on its way.
        row: Which row of that value it is, inside a `scan` over stacked layers.
        trains: Whether it depends on a trainable value.
        backward: Whether the backward pass made it.
        products: A bit for each product of the backward pass that it depends on.
        gradients: The arrays of the backward pass that it is, or is made from without a product
            or a scalar on the way, as an updated value and its optimizer state are.
    """

    origin: Origin | None = None
    row: int | None = None
    trains: bool = False
    backward: bool = False
    products: int = 0
    gradients: frozenset["_Gradient"] = frozenset()

    @property
    def path(self) -> str:
        """The path of the value that it is, or ""."""
        return self.origin.path if self.origin and self.origin.is_value else ""


class _Place(NamedTuple):
    """What the equations around a jaxpr say about it."""

    times: int = 1
    backward: bool = False
    recomputes: bool = False  # it is a forward pass that `jax.checkpoint` runs again


class ValueTracker(Tally):
    """Reads a step's programs.

    Attributes:
        needless_rows: The frozen rows of stacked layers in which backward work is needless.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        super().__init__(items)
        self.needless_rows: set[int] = set()
        self._items = {item.path: item for item in items}
        self._by_shape: dict[Hashable, str] = {}  # the last value on the way of each result
        self._by_row_shape: dict[Hashable, str] = {}

    def read(
        self, closed: ClosedJaxpr, inputs: Sequence[object], paths: Mapping[int, str]
    ) -> Callable[[Sequence[str]], None]:
        """Counts a program that is called on some arrays. `paths` has the values' by their ids.

        The function that it gives counts the backward pass. That takes, for each result of the
        program, the path of the value that it belongs to, or "".
        """
        reader = _Reader(self, self._items, paths)
        results = reader.run(closed, list(map(reader.flow_of, inputs)), _Place())
        for aval, flow in zip(closed.out_avals, results, strict=True):
            reader.note_use(flow)
            if flow.origin:
                self._by_shape.setdefault((aval.shape, aval.dtype), flow.origin.path)
                self._by_row_shape[aval.shape[1:], aval.dtype] = flow.origin.path
        return partial(reader.count_backward, results)

    def likely_origin(self, shape: tuple[int, ...], dtype: object) -> str:
        """The last value on the way of a result like this array, or like a piece of it."""
        joined = self._by_row_shape.get((shape[1:], dtype), "")
        return self._by_shape.get((shape, dtype), joined)


class _Reader:
    """Follows one program, and a `scan` over stacked layers row by row."""

    def __init__(
        self, tally: ValueTracker, items: Mapping[str, Item], paths: Mapping[int, str]
    ) -> None:
        self._tally, self._items, self._paths = tally, items, paths
        self._found: set[str] = set()  # the values that are known among the program's arrays
        self._products: list[tuple[_Flow, int, bool]] = []  # value, FLOPs, whether recomputed
        self._needed: dict[str, set[int | None]] = {}  # rows that a wanted gradient must cross
        self._gradients: set[_Gradient] = set()  # those that leave the backward pass

    def flow_of(self, array: object) -> _Flow:
        if id(array) not in self._paths:
            return _Flow()
        path = self._paths[id(array)]
        self._found.add(path)
        return _Flow(Origin(0, path, is_value=True), trains=self._items[path].trainable)

    def note_use(self, flow: _Flow) -> None:
        """Notes an array that is used outside the backward pass. One from there is a gradient."""
        if flow.backward:
            self._gradients |= flow.gradients

    def count_backward(self, results: Sequence[_Flow], owners: Sequence[str]) -> None:
        """Counts the live products, and the gradients of frozen values.

        A gradient is a value's if it ends in the results for that value and for no other. Any
        other is wanted, as that of a prompt or an input.
        """
        counts = self._tally.counts
        ends: dict[_Gradient, set[str]] = defaultdict(set)
        for flow, owner in zip(results, owners, strict=True):
            for gradient in flow.gradients if owner else ():
                ends[gradient].add(owner)
        owned = {each: self._items[paths.pop()] for each, paths in ends.items() if len(paths) == 1}
        idle = set()
        for gradient, item in owned.items():
            if not item.trainable:
                counts.frozen_gradient_bytes[item.path] += gradient.nbytes
            if not item.trainable or (item.state.rows and item.path in self._found):
                idle.add(gradient)
        wanted = reduce(or_, (gradient.products for gradient in self._gradients - idle), 0)
        live = _joined(results).products
        for bit, (value, flops, recomputes) in enumerate(self._products):
            if not live >> bit & 1:
                continue
            path = self._tally.in_product(value.path)
            counts.backward_work[path] += flops
            if not (recomputes or wanted >> bit & 1 or self._is_needed(value)):
                counts.needless_work[path] += flops
                if value.row is not None and self._items[value.path].state.rows:
                    self._tally.needless_rows.add(value.row)

    def _is_needed(self, value: _Flow) -> bool:
        rows = self._needed.get(value.path)
        if rows is None:  # its forward product was not seen
            return True
        return bool(rows) and (value.row is None or None in rows or value.row in rows)

    def run(self, body: Jaxpr | ClosedJaxpr, given: Sequence[_Flow], place: _Place) -> list[_Flow]:
        jaxpr = getattr(body, "jaxpr", body)
        # A branch or a loop takes its own operands first, and those of its body last.
        known = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))
        constants = map(self.flow_of, getattr(body, "consts", ()))
        known.update(zip(jaxpr.constvars, constants, strict=False))

        def read(var: Var | Literal) -> _Flow:
            return self.flow_of(var.val) if isinstance(var, Literal) else known.get(var, _Flow())

        for equation in jaxpr.eqns:
            recomputes = "rematted_computation" in str(equation.source_info.name_stack)
            backward = place.backward or is_backward(equation)
            here = _Place(place.times, backward, place.recomputes or recomputes)
            results = self._results(equation, list(map(read, equation.invars)), here)
            known.update(zip(equation.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: JaxprEqn, operands: list[_Flow], place: _Place) -> list[_Flow]:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, operands, place)
        if name == "while":
            return self.run(params["body_jaxpr"], _sharing_training(operands, operands), place)
        if name == "cond":
            branches = (self.run(branch, operands, place) for branch in params["branches"])
            return list(map(_joined, zip(*branches, strict=True)))
        if name in CALLS or name.endswith("map"):
            return self.run(params.get("jaxpr") or params["call_jaxpr"], operands, place)
        return [self._computed(equation, operands, place)] * len(equation.outvars)

    def _computed(self, equation: JaxprEqn, operands: list[_Flow], place: _Place) -> _Flow:
        result = replace(_joined(operands), backward=place.backward)
        pairs = list(zip(equation.invars, operands, strict=True))
        # A scalar is left out, so that a value which is only scaled stays that value.
        origins = [flow.origin for var, flow in pairs if flow.path or _has_axes(var.aval)]
        value = next((flow for flow in reversed(operands) if flow.path), None)
        if equation.primitive.name.startswith(_WRITES):
            shape = equation.outvars[0].aval.shape
            if written := [flow for var, flow in pairs if flow.path and var.aval.shape == shape]:
                value = written[0]
                origins = [value.origin]
        flops = flops_of(equation) * place.times
        largest = max((nbytes_of(var.aval) for var in equation.outvars), default=0)
        if place.backward:
            origin = self._tally.follow(origins, flops)
            if value and flops:
                result = replace(result, products=result.products | 1 << len(self._products))
                self._products.append((value, flops, place.recomputes))
            gradients = frozenset([_Gradient(largest, result.products)])
        else:
            for flow in operands:
                self.note_use(flow)
            carries = not flops and any(_has_axes(var.aval) for var in equation.outvars)
            gradients = result.gradients if carries else frozenset()
            origin = self._tally.count_forward(origins, flops, largest)
            if value and flops:
                self._needed.setdefault(value.path, set())
                if result.trains:
                    self._needed[value.path].add(value.row)
        return replace(result, origin=origin, row=value.row if value else None, gradients=gradients)

    def _scan(self, equation: JaxprEqn, operands: list[_Flow], place: _Place) -> list[_Flow]:
        params, length = equation.params, equation.params["length"]
        fixed, count = params["num_consts"], params["num_carry"]
        constants, carry = operands[:fixed], operands[fixed : fixed + count]
        stacks = list(zip(equation.invars, operands, strict=True))[fixed + count :]
        turns: Sequence[tuple[int | None, int]] = [(None, 1), (None, length - 1)][:length]
        if any(flow.path for _, flow in stacks):
            turns = [(row, 1) for row in range(length)][:: -1 if params["reverse"] else 1]
        stacked = []
        for row, times in turns:
            rows = [self._row_of(flow, var.aval.shape, row) for var, flow in stacks]
            # A turn in which anything trains is differentiated whole, since all share one body.
            carry = _sharing_training(carry, [*constants, *carry, *rows])
            inside = place._replace(times=place.times * times)
            results = self.run(params["jaxpr"], [*constants, *carry, *rows], inside)
            carry = results[:count]
            stacked.append(results[count:])
        return [*carry, *map(_joined, zip(*stacked, strict=True))]

    def _row_of(self, stack: _Flow, shape: tuple[int, ...], row: int | None) -> _Flow:
        if not stack.path:
            return stack
        item = self._items[stack.path]
        value = jax_value(item.value)
        axis, stored = value.stored_axis(item.state.axis), value.get().shape
        # Linen moves the axis of the layers to the front.
        if item.state.rows and shape == (stored[axis], *stored[:axis], *stored[axis + 1 :]):
            return replace(stack, row=row, trains=row in item.state.rows)
        return replace(stack, row=row)


def _joined(flows: Iterable[_Flow]) -> _Flow:
    """The flow of an array that depends on all of these, with the origin of the last."""
    whole = _Flow()
    for flow in flows:
        trains, backward = whole.trains or flow.trains, whole.backward or flow.backward
        products, gradients = whole.products | flow.products, whole.gradients | flow.gradients
        whole = _Flow(flow.origin, None, trains, backward, products, gradients)
    return whole


def _sharing_training(flows: Sequence[_Flow], among: Sequence[_Flow]) -> list[_Flow]:
    """The flows, of which all but values train if any among the others does."""
    trains = any(flow.trains for flow in among)
    return [flow if flow.path else replace(flow, trains=trains) for flow in flows]


def _has_axes(aval: AbstractValue) -> bool:
    return bool(getattr(aval, "shape", ()))  # a token has no shape
