"""A step's jaxpr, told apart into its forward and backward passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from unifreeze.backend import Held

# These only wrap a jaxpr, and hand it their operands as they are.
CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint"}
CALLS |= {"custom_jvp_call", "custom_vjp_call"}
# XLA computes these anew where they are used, so only their operand is kept.
_VIEWS = {"reshape", "transpose", "broadcast_in_dim", "squeeze", "copy", "stop_gradient"}


@dataclass(frozen=True)
class Passes:
    forward_flops: int
    activation_bytes: int
    gradients: list[Held]


@dataclass(eq=False)
class _Array:
    aval: Any
    equation: Any = None  # None for an argument or a constant
    operands: Sequence["_Array"] = ()
    backward: bool = False

    @property
    def nbytes(self) -> int:
        return int(self.aval.size * self.aval.dtype.itemsize) if hasattr(self.aval, "size") else 0


def read_passes(jaxpr: Any) -> Passes:
    """Work is counted as it is written. Memory is counted for what the outputs depend on."""
    steps: list[list[_Array]] = []  # the results of each equation
    outputs = _inline(jaxpr, [_Array(var.aval) for var in jaxpr.invars], False, steps)
    flops, inner_kept, gradients = 0, 0, list[Held]()
    live = set(outputs)
    leaving = {array for array in outputs if array.backward}
    kept: set[_Array] = set()
    for results in reversed(steps):
        equation, operands, backward = results[0].equation, results[0].operands, results[0].backward
        bodies = [] if backward else [read_passes(body) for body in bodies_of(equation)]
        if not backward:
            join: Any = max if equation.primitive.name == "cond" else sum
            inside = join([body.forward_flops for body in bodies] or [0])
            flops += _flops(equation) + inside * equation.params.get("length", 1)
        if live.isdisjoint(results):
            continue
        live.update(operands)
        for body in bodies:  # a loop that holds both passes, as one that accumulates gradients
            inner_kept, gradients = (
                max(inner_kept, body.activation_bytes),
                gradients + body.gradients,
            )
        crossing = [operand for operand in operands if operand.backward != backward]
        (kept if backward else leaving).update(map(_viewed, crossing) if backward else crossing)
    gradients += [Held(None, tuple(array.aval.shape), array.nbytes) for array in leaving]
    made = sum(array.nbytes for array in kept if array.equation is not None)
    return Passes(flops, max(made, inner_kept), gradients)


def _inline(jaxpr: Any, given: Sequence[_Array], backward: bool, steps: Any) -> list[_Array]:
    known = dict(zip(jaxpr.invars, given, strict=True))
    known |= {var: _Array(var.aval) for var in jaxpr.constvars}

    def read(var: Any) -> _Array:
        return _Array(var.aval) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        # The backward pass is what `grad` has transposed, and JAX names it so.
        transposed = backward or "transpose(" in str(equation.source_info.name_stack)
        if equation.primitive.name in CALLS:
            results = _inline(next(bodies_of(equation)), operands, transposed, steps)
        else:
            results = [_Array(var.aval, equation, operands, transposed) for var in equation.outvars]
            steps += [results] if results else []
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def bodies_of(equation: Any) -> Iterator[Any]:
    for setting in equation.params.values():
        for part in setting if isinstance(setting, tuple) else (setting,):
            if isinstance(part, ClosedJaxpr | Jaxpr):
                yield getattr(part, "jaxpr", part)


def multiply_adds(equation: JaxprEqn) -> int:
    """Of the products and convolutions in an equation. A `while` counts as one iteration."""
    bodies = [sum(map(multiply_adds, body.eqns)) for body in bodies_of(equation)]
    inside = max(bodies) if equation.primitive.name == "cond" else sum(bodies)
    return _flops(equation) // 2 + inside * equation.params.get("length", 1)


def _viewed(array: _Array) -> _Array:
    while array.equation is not None and array.equation.primitive.name in _VIEWS:
        array = array.operands[0]
    return array


def _flops(equation: Any) -> int:
    """Two for each term of each sum, as torch counts them."""
    name, layout = equation.primitive.name, equation.params.get("dimension_numbers")
    if name == "dot_general":
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in layout[0][0])
    elif name == "conv_general_dilated":
        filters = equation.invars[1].aval
        terms = filters.size // filters.shape[layout.rhs_spec[0]]
    else:
        return 0
    return int(2 * terms * equation.outvars[0].aval.size)
