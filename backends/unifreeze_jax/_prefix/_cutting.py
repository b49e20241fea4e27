"""A model's jaxpr, cut after its frozen prefix."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from unifreeze.backend import downstream, find_cut
from unifreeze.backend.bundled import across_examples
from unifreeze_jax._step._passes import bodies_of


class Graph:
    """A function of `(arrays, seed, inputs)`. Its nodes are the variables of its jaxpr."""

    def __init__(self, function: Callable[..., Any], arrays: Any, seed: Any, inputs: Any) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(arrays, seed, inputs)
        self._closed, self.treedef = closed, jax.tree.structure(shapes)
        self.constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        jaxpr, count, seeds = closed.jaxpr, len(arrays), len(jax.tree.leaves(seed))
        self.arrays, self.seeds = jaxpr.invars[:count], jaxpr.invars[count : count + seeds]
        self.data, self.outputs = jaxpr.invars[count + seeds :], jaxpr.outvars
        self.inputs: dict[Any, list[Any]] = {var: [] for var in (*jaxpr.constvars, *jaxpr.invars)}
        self._effects: list[Any] = []
        for equation in jaxpr.eqns:
            sources = [var for var in equation.invars if not isinstance(var, Literal)]
            self.inputs |= dict.fromkeys(equation.outvars, sources)
            self._effects += equation.outvars if equation.effects or _calls_back(equation) else []

    def cut(self, free: Sequence[int], size: int) -> Any:
        changing = [*(self.arrays[place] for place in free), *self.seeds, *self._effects]
        batched = downstream(self.inputs, (v for v in self.data if v.aval.shape[:1] == (size,)))
        changing += across_examples({v: getattr(v.aval, "shape", ()) for v in batched}, size)
        outputs = [var for var in self.outputs if not isinstance(var, Literal)]
        return find_cut(
            self.inputs,
            set(self.data),
            changing,
            outputs,
            lambda var: var.aval.shape[:1] == (size,),
        )

    def seeds_in_prefix(self, free: Sequence[int]) -> list[bool]:
        """For each seed, whether all its randomness meets the data before anything free does."""
        of_data = downstream(self.inputs, self.data)
        of_free = downstream(self.inputs, (self.arrays[place] for place in free))
        answers = []
        for seed in self.seeds:
            noise = downstream(self.inputs, [seed]) - of_data
            meetings = [var for var in of_data if not noise.isdisjoint(self.inputs[var])]
            answers.append(of_free.isdisjoint(meetings))
        return answers

    def part(self, nodes: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """The function that computes some variables from others."""
        jaxpr, wanted = self._closed.jaxpr, set(nodes)
        equations = [equation for equation in jaxpr.eqns if not wanted.isdisjoint(equation.outvars)]
        info = jaxpr.debug_info._replace(
            arg_names=("",) * len(inputs), result_paths=("",) * len(outputs)
        )
        part = jaxpr.replace(invars=inputs, outvars=outputs, eqns=equations, debug_info=info)
        return jaxpr_as_fun(ClosedJaxpr(part, self._closed.consts))


def _calls_back(equation: Any) -> bool:
    """What a Python function computes is not in the graph."""
    inner = (each for body in bodies_of(equation) for each in body.eqns)
    return "callback" in equation.primitive.name or any(map(_calls_back, inner))
