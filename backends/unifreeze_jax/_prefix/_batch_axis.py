"""Following the batch axis through a jaxpr, and digesting what it computes for one example.

While examples stay apart, a graph does for each of them what it would do if its batch axis had a
length of 1. Digests are of that graph, so they agree between sizes of batch.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Number

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from unifreeze._digests import array_digest, joined_digest
from unifreeze.backend import Cause, Stop
from unifreeze_jax._peers import local
from unifreeze_jax._prefix._batch_rules import IDENTITIES, RULES, Lane, Shape
from unifreeze_jax._prefix._liveness import body_of, live_equations
from unifreeze_jax._random import HOST_SEED
from unifreeze_jax._step._passes import CALLS, bodies_of
from unifreeze_jax._widened import WIDENING

# These settings hold the size of the batch, and the results' shapes say all else that they do.
_UNDIGESTED = {"shape", "new_sizes", "limit_indices", "slice_sizes", "reps"}
# These place arrays on devices, or are the Python function behind a jaxpr that is digested.
_UNDIGESTED |= {"sharding", "out_sharding", "computation"}


@dataclass(frozen=True)
class BatchAxis:
    """Where an array has its examples.

    Attributes:
        axis: The axis, which a reshape may have merged with others.
        stride: The steps along it from one example to the next: T for `(B * T, D)`.
    """

    axis: int
    stride: int = 1


@dataclass(frozen=True)
class Fact:
    """What is known of an array.

    Attributes:
        digest: Of how it is computed. With a batch axis, of how one example's part is.
        batch: Its batch axis, or None if the whole batch shares it.
        uniform: For a shared array, each batch axis that would give all examples the same part,
            with that part's digest. `zeros((B, H))` has one, and `arange(B)` has none.
        stopped: It comes from a stop. What it meets is then not reported as a further one.
    """

    digest: bytes
    batch: BatchAxis | None = None
    uniform: Mapping[BatchAxis, bytes] = field(default_factory=dict)
    stopped: bool = False

    def part(self, batch: BatchAxis | None) -> bytes | None:
        """The digest of what each example gets of it along an axis, or with None of all of it.

        The result is None where the array cannot be read in that way.
        """
        if self.batch == batch:
            return self.digest
        if self.batch is not None or batch is None:
            return None
        return self.digest if self.stopped else self.uniform.get(batch)


STOPPED = Fact(b"", stopped=True)
Facts = list[Fact]


class _Stopped(Exception):
    """An equation may not be in a prefix."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class BatchTracker:
    """Applies the rules to the equations of a graph that was traced on one size of batch.

    A batch of 1 has nothing to keep apart and no axis that could be told from any other of that
    length, so all its arrays count as shared.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._stops: list[Stop] = []
        self._loop_depth = 0

    def argument(self, name: str, var: Var, has_rows: bool = False) -> Fact:
        """The fact of an argument of the graph, which `name` tells from the others."""
        batch = BatchAxis(0) if has_rows and self._size > 1 else None
        return Fact(joined_digest([name, self._form(var, batch)]), batch)

    def constant(self, value: ArrayLike) -> Fact:
        """The fact of a literal, or of an array that the model's code has closed over."""
        if not isinstance(value, Number) and not hasattr(type(value), "__array__"):
            return STOPPED  # a mutable reference, and reading one is an effect
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(local(value))
        uniform = {}
        for axis, length in enumerate(array.shape):
            if length == self._size > 1:
                first = array.take([0], axis)
                if np.broadcast_to(first, array.shape).tobytes() == array.tobytes():
                    uniform[BatchAxis(axis)] = array_digest(first)
        return Fact(array_digest(array), uniform=uniform)

    def follow(self, equations: Sequence[JaxprEqn], facts: dict[Var, Fact]) -> dict[int, Stop]:
        """Adds the equations' results to `facts`, and gives the stops by the equations' places."""
        stops = {}
        for place, equation in enumerate(equations):
            self._stops.clear()
            self._step(equation, facts)
            if self._stops:
                stops[place] = self._stops[0]
        return stops

    def _step(self, equation: JaxprEqn, facts: dict[Var, Fact]) -> None:
        operands = [self._read(var, facts) for var in equation.invars]
        try:
            results = self._results(equation, operands)
        except _Stopped as stopped:
            self._stops.append(Stop(stopped.cause, equation.primitive.name))
            results = [STOPPED] * len(equation.outvars)
        facts.update(zip(equation.outvars, results, strict=True))

    def _read(self, var: Var | Literal, facts: Mapping[Var, Fact]) -> Fact:
        if not isinstance(var, Literal):
            # An operand that is not needed may come from an equation that was left out.
            return facts.get(var, STOPPED)
        fact = self.constant(var.val)
        # A Python number does not show its type.
        return fact if var.aval.shape else Fact(joined_digest([fact.digest, str(var.aval.dtype)]))

    def _results(self, equation: JaxprEqn, operands: Facts) -> Facts:
        name = equation.primitive.name
        if name in CALLS:
            return self._call(equation, operands)
        if name in _CONTROL_FLOW:
            return _CONTROL_FLOW[name](self, equation, operands)
        if _has_effects(equation):
            draws = HOST_SEED in str(equation.source_info.name_stack)
            raise _Stopped(Cause.RANDOM if draws else Cause.READ)
        if name in IDENTITIES:
            return operands
        batched = any(operand.batch is not None for operand in operands)
        if not batched and any(operand.stopped for operand in operands):
            return [STOPPED] * len(equation.outvars)
        if name not in RULES:
            raise _Stopped(Cause.UNKNOWN)
        return self._batched(equation, operands) if batched else self._shared(equation, operands)

    def _batched(self, equation: JaxprEqn, operands: Facts) -> Facts:
        """The results of a primitive that reads examples, which must lie along one lane."""
        place, first = next((p, each.batch) for p, each in enumerate(operands) if each.batch)
        stopped = any(operand.stopped for operand in operands)
        for lane in RULES[equation.primitive.name](equation):
            stride = first.stride * lane.scale
            if lane.operands[place] != first.axis or stride.denominator != 1:
                continue
            batch = BatchAxis(lane.result, int(stride))
            if digests := self._digests_along(equation, operands, lane, batch):
                return [Fact(digest, batch, stopped=stopped) for digest in digests]
        raise _Stopped(Cause.MIXING)

    def _shared(self, equation: JaxprEqn, operands: Facts) -> Facts:
        """The results of a primitive that reads no example."""
        uniform = {}
        for lane in RULES[equation.primitive.name](equation):
            for stride in _strides(equation.outvars[0].aval.shape[lane.result], self._size):
                batch = BatchAxis(lane.result, stride)
                if digests := self._digests_along(equation, operands, lane, batch):
                    uniform[batch] = digests
        whole = self._digests(equation, [operand.digest for operand in operands], None)
        return [
            Fact(digest, uniform={batch: digests[place] for batch, digests in uniform.items()})
            for place, digest in enumerate(whole)
        ]

    def _digests_along(
        self, equation: JaxprEqn, operands: Facts, lane: Lane, batch: BatchAxis
    ) -> list[bytes] | None:
        """The digests of one example's results, or None if the batch does not fit the lane."""
        stride = batch.stride / lane.scale
        if stride.denominator != 1 or not self._fits(equation.outvars[0], batch):
            return None
        parts = []
        for operand, axis in zip(operands, lane.operands, strict=True):
            part = operand.part(None if axis is None else BatchAxis(axis, int(stride)))
            if part is None:
                return None
            parts.append(part)
        return self._digests(equation, parts, batch)

    def _digests(
        self, equation: JaxprEqn, operands: Sequence[bytes], batch: BatchAxis | None
    ) -> list[bytes]:
        settings = [
            f"{name}={self._spelled(setting)}"
            for name, setting in sorted(equation.params.items())
            if name not in _UNDIGESTED
        ]
        common = joined_digest([equation.primitive.name, repr(settings), *operands])
        return [
            joined_digest([common, str(place), self._form(var, batch)])
            for place, var in enumerate(equation.outvars)
        ]

    def _spelled(self, setting: object) -> str:
        """A setting as it is written in every process. That of a reduction may be a function."""
        if not isinstance(setting, Jaxpr | ClosedJaxpr):
            return repr(setting)
        body = getattr(setting, "jaxpr", setting)
        scalars = [self.argument(f"scalar {place}", var) for place, var in enumerate(body.invars)]
        return joined_digest([fact.digest for fact in self._body(setting, scalars)]).hex()

    def _fits(self, var: Var, batch: BatchAxis) -> bool:
        return var.aval.shape[batch.axis] % (self._size * batch.stride) == 0

    def _form(self, var: Var, batch: BatchAxis | None) -> str:
        """The type of an array, and the shape of one example's part."""
        shape = list(var.aval.shape)
        if batch is not None:
            shape[batch.axis] //= self._size
        return f"{var.aval.dtype}{shape}"

    def _body(self, body: Jaxpr | ClosedJaxpr, operands: Facts) -> Facts:
        jaxpr, constants = getattr(body, "jaxpr", body), getattr(body, "consts", ())
        if len(constants) != len(jaxpr.constvars) or len(operands) != len(jaxpr.invars):
            raise _Stopped(Cause.UNKNOWN)
        facts = dict(zip(jaxpr.constvars, map(self.constant, constants), strict=True))
        facts.update(zip(jaxpr.invars, operands, strict=True))
        for equation, _ in live_equations(jaxpr.eqns, jaxpr.outvars):
            self._step(equation, facts)
        return [self._read(var, facts) for var in jaxpr.outvars]

    def _call(self, equation: JaxprEqn, operands: Facts) -> Facts:
        if equation.params.get("name") == WIDENING and _keeps_shape_of_matrix(equation):
            # It reads the examples only to wait for them.
            matrix = operands[1]
            digest = joined_digest([WIDENING, matrix.digest, str(equation.outvars[0].aval.dtype)])
            return [replace(matrix, digest=digest, uniform={})]
        return self._body(body_of(equation), operands)

    def _cond(self, equation: JaxprEqn, operands: Facts) -> Facts:
        index, *arguments = operands
        branches = [self._body(branch, arguments) for branch in equation.params["branches"]]
        results = []
        for choices in zip(*branches, strict=True):
            batch = next((choice.batch for choice in choices if choice.batch), None)
            parts = [_required_part(choice, batch) for choice in choices]
            stopped = any(fact.stopped for fact in (index, *choices))
            results.append(Fact(joined_digest(["cond", index.digest, *parts]), batch, {}, stopped))
        return results

    def _scan(self, equation: JaxprEqn, operands: Facts) -> Facts:
        params = equation.params
        constants, first, stacks = _divided(operands, params["num_consts"], params["num_carry"])
        slices = [self._sliced(stack) for stack in stacks]

        def iterate(carry: Facts) -> Facts:
            return self._body(params["jaxpr"], [*constants, *carry, *slices])

        return self._loop(f"scan {params['length']} {params['reverse']}", first, iterate)

    def _while(self, equation: JaxprEqn, operands: Facts) -> Facts:
        params = equation.params
        of_test, of_body, first = _divided(operands, params["cond_nconsts"], params["body_nconsts"])

        def iterate(carry: Facts) -> Facts:
            (test,) = self._body(params["cond_jaxpr"], [*of_test, *carry])
            # Under vmap each example has a test of its own, and all wait for the last.
            _required_part(test, None)
            results = self._body(params["body_jaxpr"], [*of_body, *carry])
            return [*results, test]

        *results, test = self._loop("while", first, iterate)
        return [replace(fact, digest=joined_digest([fact.digest, test.digest])) for fact in results]

    def _sliced(self, stack: Fact) -> Fact:
        """What one iteration of a scan gets of an array."""
        if stack.batch is not None and stack.batch.axis == 0:
            raise _Stopped(Cause.MIXING)
        name = f"slice at depth {self._loop_depth}"
        uniform = {
            _moved(batch, -1): joined_digest([name, digest])
            for batch, digest in stack.uniform.items()
            if batch.axis > 0
        }
        batch = stack.batch and _moved(stack.batch, -1)
        return Fact(joined_digest([name, stack.digest]), batch, uniform, stack.stopped)

    def _loop(self, name: str, first: Facts, iterate: Callable[[Facts], Facts]) -> Facts:
        """The final carry and the stacked results. `iterate` gives the next carry and a result."""
        self._loop_depth += 1
        try:
            settled = _settled(first, iterate)
            carry = [
                Fact(f"carry {self._loop_depth} {place}".encode(), fact.batch, {}, fact.stopped)
                for place, fact in enumerate(settled)
            ]
            results = iterate(carry)
        finally:
            self._loop_depth -= 1
        parts = []
        for start, fact, end in zip(first, carry, results, strict=False):
            parts += [_required_part(start, fact.batch), _required_part(end, fact.batch)]
        common = joined_digest([name, str(self._loop_depth), *parts])
        stacked = map(_stacked, results[len(carry) :])
        return [
            Fact(joined_digest([common, fact.digest]), fact.batch, {}, fact.stopped)
            for fact in (*carry, *stacked)
        ]


_CONTROL_FLOW = {
    "cond": BatchTracker._cond,
    "scan": BatchTracker._scan,
    "while": BatchTracker._while,
}


def equations_in(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation, and all those inside it."""
    yield equation
    for body in bodies_of(equation):
        for inner in body.eqns:
            yield from equations_in(inner)


def _has_effects(equation: JaxprEqn) -> bool:
    """What a Python function computes is not in the graph, even if it is called pure."""
    return bool(equation.effects) or "callback" in equation.primitive.name


def _keeps_shape_of_matrix(widening: JaxprEqn) -> bool:
    """False under vmap, where each example gets a copy."""
    shape: Shape = widening.outvars[0].aval.shape
    return shape == widening.invars[1].aval.shape


def _settled(first: Facts, iterate: Callable[[Facts], Facts]) -> Facts:
    """A loop's carry once the examples, and any stop, have reached all that they ever will."""
    carry = first
    while True:
        reached = [
            replace(old, batch=old.batch or new.batch, stopped=old.stopped or new.stopped)
            for old, new in zip(carry, iterate(carry), strict=False)
        ]
        if reached == carry:
            return carry
        carry = reached


def _stacked(result: Fact) -> Fact:
    """The results of all iterations of a scan, along a new first axis."""
    batch = result.batch and _moved(result.batch, 1)
    return Fact(joined_digest(["stacked", result.digest]), batch, {}, result.stopped)


def _required_part(fact: Fact, batch: BatchAxis | None) -> bytes:
    if (part := fact.part(batch)) is None:
        raise _Stopped(Cause.MIXING)
    return part


def _moved(batch: BatchAxis, places: int) -> BatchAxis:
    return BatchAxis(batch.axis + places, batch.stride)


def _divided(facts: Facts, first: int, second: int) -> tuple[Facts, Facts, Facts]:
    return facts[:first], facts[first : first + second], facts[first + second :]


@cache
def _strides(length: int, size: int) -> Sequence[int]:
    """The strides with which a batch could lie along an axis."""
    if size == 1 or length % size:
        return ()
    rest = length // size
    small = [stride for stride in range(1, math.isqrt(rest) + 1) if rest % stride == 0]
    return sorted({*small, *(rest // stride for stride in small)})
