"""Which equations of a jaxpr, and which of their operands, its results really depend on.

Flax and Equinox hand random keys to every `jit`, `remat` and `scan` whether these use them or not.
An unused key must not end the frozen prefix.
"""

from collections.abc import Collection, Sequence

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from unifreeze_jax._step._passes import CALLS


def live_equations(
    equations: Sequence[JaxprEqn], results: Sequence[Var | Literal]
) -> list[tuple[JaxprEqn, list[Var]]]:
    """The equations that lead to these results or have effects, each with the operands it needs."""
    live = set(variables_among(results))
    found = []
    for equation in reversed(equations):
        wanted = {place for place, var in enumerate(equation.outvars) if var in live}
        if wanted or equation.effects:
            places = sorted(_needed_operands(equation, wanted))
            operands = variables_among([equation.invars[place] for place in places])
            live.update(operands)
            found.append((equation, operands))
    return found[::-1]


def body_of(call: JaxprEqn) -> Jaxpr | ClosedJaxpr:
    """The jaxpr that one of `CALLS` runs."""
    return call.params["jaxpr" if "jaxpr" in call.params else "call_jaxpr"]


def variables_among(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _needed_operands(equation: JaxprEqn, results: set[int]) -> Collection[int]:
    name = equation.primitive.name
    if name == "scan":
        return _needed_by_scan(equation, results)
    # A custom derivative may read what the function itself does not.
    if name in CALLS and not name.startswith("custom_"):
        return _needed_arguments(body_of(equation), results)
    return range(len(equation.invars))


def _needed_by_scan(equation: JaxprEqn, results: set[int]) -> set[int]:
    """A carry that one iteration reads is a result that is wanted of the one before."""
    start, count = equation.params["num_consts"], equation.params["num_carry"]
    while True:
        needed = _needed_arguments(equation.params["jaxpr"], results)
        carried = {place for place in range(count) if start + place in needed}
        if carried <= results:
            return needed | {start + place for place in results if place < count}
        results = results | carried


def _needed_arguments(body: Jaxpr | ClosedJaxpr, results: set[int]) -> set[int]:
    jaxpr = getattr(body, "jaxpr", body)
    outputs = [jaxpr.outvars[place] for place in results]
    live = set(variables_among(outputs))
    for _, operands in live_equations(jaxpr.eqns, outputs):
        live.update(operands)
    return {place for place, var in enumerate(jaxpr.invars) if var in live}
