"""A step's jaxpr, told apart into its forward and backward passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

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
    aval: AbstractValue
    equation: JaxprEqn | None = None  # None for an argument or a constant
    operands: Sequence["_Array"] = ()
    backward: bool = False

    @property
    def nbytes(self) -> int:
        return nbytes_of(self.aval)


_Steps = list[tuple[JaxprEqn, list[_Array]]]  # each equation with its results


def read_passes(jaxpr: Jaxpr) -> Passes:
    """Counts the forward work as it is written, and the memory that the outputs depend on."""
    steps: _Steps = []
    outputs = _inline(jaxpr, [_Array(var.aval) for var in jaxpr.invars], False, steps)
    flops = inner_kept = 0
    gradients: list[Held] = []
    live = set(outputs)
    leaving = {array for array in outputs if array.backward}
    kept: set[_Array] = set()
    for equation, results in reversed(steps):
        operands = results[0].operands
        backward = results[0].backward
        bodies = [] if backward else [read_passes(body) for body in bodies_of(equation)]
        if not backward:
            counts = [body.forward_flops for body in bodies]
            inside = max(counts) if equation.primitive.name == "cond" else sum(counts)
            flops += flops_of(equation) + inside * equation.params.get("length", 1)
        if live.isdisjoint(results):
            continue
        live.update(operands)
        for body in bodies:  # a loop that holds both passes, as one that accumulates gradients
            inner_kept = max(inner_kept, body.activation_bytes)
            gradients += body.gradients
        crossing = [operand for operand in operands if operand.backward != backward]
        if backward:
            kept.update(map(_viewed, crossing))
        else:
            leaving.update(crossing)
    gradients += [Held(None, tuple(array.aval.shape), array.nbytes) for array in leaving]
    made = sum(array.nbytes for array in kept if array.equation is not None)
    return Passes(flops, max(made, inner_kept), gradients)


def _inline(jaxpr: Jaxpr, given: Sequence[_Array], backward: bool, steps: _Steps) -> list[_Array]:
    known = dict(zip(jaxpr.invars, given, strict=True))
    known |= {var: _Array(var.aval) for var in jaxpr.constvars}

    def read(var: Var | Literal) -> _Array:
        return _Array(var.aval) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        transposed = backward or is_backward(equation)
        if equation.primitive.name in CALLS:
            results = _inline(next(bodies_of(equation)), operands, transposed, steps)
        else:
            results = [_Array(var.aval, equation, operands, transposed) for var in equation.outvars]
            if results:
                steps.append((equation, results))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def is_backward(equation: JaxprEqn) -> bool:
    """The backward pass is what `grad` has transposed, and JAX names it so."""
    return "transpose(" in str(equation.source_info.name_stack)


def bodies_of(equation: JaxprEqn) -> Iterator[Jaxpr]:
    for setting in equation.params.values():
        for part in setting if isinstance(setting, tuple) else (setting,):
            if isinstance(part, ClosedJaxpr | Jaxpr):
                yield getattr(part, "jaxpr", part)


def multiply_adds(equation: JaxprEqn) -> int:
    """Counts the work of an equation's products and convolutions. A `while` counts once."""
    bodies = [sum(map(multiply_adds, body.eqns)) for body in bodies_of(equation)]
    inside = max(bodies) if equation.primitive.name == "cond" else sum(bodies)
    return flops_of(equation) // 2 + inside * equation.params.get("length", 1)


def nbytes_of(aval: AbstractValue) -> int:
    return int(aval.size * aval.dtype.itemsize) if hasattr(aval, "size") else 0


def _viewed(array: _Array) -> _Array:
    while array.equation is not None and array.equation.primitive.name in _VIEWS:
        array = array.operands[0]
    return array


def flops_of(equation: JaxprEqn) -> int:
    """The FLOPs of a product or a convolution: two for each term, as torch counts them."""
    name = equation.primitive.name
    layout = equation.params.get("dimension_numbers")
    if name == "dot_general":
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in layout[0][0])
    elif name == "conv_general_dilated":
        filters = equation.invars[1].aval
        terms = filters.size // filters.shape[layout.rhs_spec[0]]
    else:
        return 0
    return int(2 * terms * equation.outvars[0].aval.size)
