"""A jaxpr with its jitted calls spelled out, so that a cut may fall inside them.

The batch rules also look inside `scan`, `cond`, `while` and custom derivatives, but no cut does.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from unifreeze_jax._widened import WIDENING

_JITS = "jit", "pjit"
_REMATS = "remat2", "checkpoint"


def inlined(closed: ClosedJaxpr, checkpoints: bool = False) -> ClosedJaxpr:
    """The same function. Calls that place their arrays or have a rule of their own stay whole.

    `checkpoints` also spells out those of the forward pass, for a function with no `grad` to come.
    """
    constants: dict[Var, object] = {}
    equations: list[JaxprEqn] = []

    def add(
        body: ClosedJaxpr, operands: Sequence[Var | Literal], call: JaxprEqn | None
    ) -> list[Var | Literal]:
        # Calls may share a body, so each gets variables of its own.
        own = [Var(var.aval) for var in body.jaxpr.constvars]
        constants.update(zip(own, body.consts, strict=True))
        known = dict(zip(body.jaxpr.constvars + body.jaxpr.invars, [*own, *operands], strict=True))

        def read(atoms: Sequence[Var | Literal]) -> list[Var | Literal]:
            return [atom if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in body.jaxpr.eqns:
            named = equation if call is None else _within(call, equation)
            if _can_inline(equation):
                results = add(equation.params["jaxpr"], read(equation.invars), named)
            elif checkpoints and _is_checkpoint(equation) and not is_recomputation(equation):
                results = add(
                    ClosedJaxpr(equation.params["jaxpr"], ()), read(equation.invars), named
                )
            else:
                results = [Var(var.aval) for var in equation.outvars]
                equations.append(named.replace(invars=read(equation.invars), outvars=results))
            known.update(zip(equation.outvars, results, strict=True))
        return read(body.jaxpr.outvars)

    outputs = add(closed, closed.jaxpr.invars, None)
    jaxpr = closed.jaxpr.replace(constvars=list(constants), eqns=equations, outvars=outputs)
    return ClosedJaxpr(jaxpr, list(constants.values()))


def has_placement(equation: JaxprEqn) -> bool:
    """Whether it is a jitted call with shardings, or with options for the compiler."""
    if equation.primitive.name not in _JITS:
        return False
    params = equation.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    is_sharded = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    return is_sharded or bool(params.get("compiler_options_kvs"))


def is_recomputation(equation: JaxprEqn) -> bool:
    """Whether it is the backward pass of a `jax.checkpoint`, which runs its forward pass again."""
    return _is_checkpoint(equation) and bool(equation.params["differentiated"])


def _is_checkpoint(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _REMATS


def _can_inline(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _JITS:
        return False
    return equation.params["name"] != WIDENING and not has_placement(equation)


def _within(call: JaxprEqn, equation: JaxprEqn) -> JaxprEqn:
    """The equation under its call's names too, which tell the backward pass from the forward."""
    names = call.source_info.name_stack + equation.source_info.name_stack
    return equation.replace(source_info=equation.source_info.replace(name_stack=names))
