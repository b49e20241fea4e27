"""Keeping `jax.checkpoint` from computing the frozen prefix again in the backward pass."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from unifreeze_jax._prefix._inlining import inlined, is_recomputation
from unifreeze_jax._prefix._liveness import live_equations, variables_among


def with_prefix_kept(
    closed: ClosedJaxpr, steady: Collection[Var], data: Collection[Var]
) -> ClosedJaxpr:
    """The same step, whose checkpoints take what follows from the batch and steady values alone."""
    jaxpr = closed.jaxpr
    if not any(map(is_recomputation, jaxpr.eqns)):
        return closed
    live = live_equations(jaxpr.eqns, jaxpr.outvars)
    wanted = {*variables_among(jaxpr.outvars), *(var for _, needed in live for var in needed)}
    prefix = _Prefix({*jaxpr.constvars, *steady, *data}, set(data))
    equations = []
    for equation, _ in live:
        if is_recomputation(equation):
            equations.append(prefix.handed_to(equation, wanted))
        else:
            prefix.offer(equation)
            equations.append(equation)
    return ClosedJaxpr(jaxpr.replace(eqns=equations), closed.consts)


class _Prefix:
    """The equations so far that read nothing which changes, but for the batch."""

    def __init__(self, fixed: set[Var], of_data: set[Var]) -> None:
        self._fixed, self._of_data = fixed, of_data
        self._equations: dict[Hashable, list[JaxprEqn]] = defaultdict(list)

    def offer(self, equation: JaxprEqn) -> None:
        operands = variables_among(equation.invars)
        if equation.effects or not self._fixed.issuperset(operands):
            return
        self._fixed.update(equation.outvars)
        if not self._of_data.isdisjoint(operands):
            self._of_data.update(equation.outvars)
        self._equations[_key(equation, equation.invars)].append(equation)

    def handed_to(self, call: JaxprEqn, wanted: Collection[Var]) -> JaxprEqn:
        """A checkpoint that takes the prefix's results, and gives only the wanted ones."""
        closed = inlined(ClosedJaxpr(call.params["jaxpr"], ()))
        if closed.consts or call.effects:
            return call
        body = closed.jaxpr
        outside = dict(zip(body.invars, call.invars, strict=True))
        taken, own = list(body.invars), []
        for equation in body.eqns:
            operands = [v if isinstance(v, Literal) else outside.get(v, v) for v in equation.invars]
            alike = self._equations[_key(equation, operands)]
            twin = next((each for each in alike if each.params == equation.params), None)
            if twin:
                outside.update(zip(equation.outvars, twin.outvars, strict=True))
            if twin and self._of_data.issuperset(twin.outvars):
                taken += equation.outvars
            else:
                own.append(equation)

        places = [place for place, var in enumerate(call.outvars) if var in wanted]
        results = [body.outvars[place] for place in places]
        own = [equation for equation, _ in live_equations(own, results)]
        read = set(variables_among([*results, *(var for each in own for var in each.invars)]))
        # An operand that a call takes and does not need may have lost its equation.
        made = {*taken, *(var for each in own for var in each.outvars)}
        if not read <= made:
            return call
        taken = [var for var in taken if var in read]
        info = body.debug_info._replace(
            arg_names=("",) * len(taken), result_paths=("",) * len(results)
        )
        body = body.replace(invars=taken, outvars=results, eqns=own, debug_info=info)
        return call.replace(
            invars=[outside[var] for var in taken],
            outvars=[call.outvars[place] for place in places],
            params=call.params
            | {"jaxpr": body, "prevent_cse": bool(np.any(call.params["prevent_cse"]))},
        )


def _key(equation: JaxprEqn, operands: Sequence[Var | Literal]) -> Hashable:
    return equation.primitive, *(
        (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom
        for atom in operands
    )
