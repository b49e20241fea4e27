"""A user's step in two compiled halves: its frozen prefix, and all the rest."""

from collections import Counter
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from unifreeze._digests import joined_digest
from unifreeze._dtypes import is_half
from unifreeze.backend import Array, Batch, Cut
from unifreeze.backend._cut import Prefix
from unifreeze_jax._own_loop._step_graph import StepGraph
from unifreeze_jax._prefix._array_digests import ArrayDigests, numeric_settings
from unifreeze_jax._prefix._compiled import CompiledPart
from unifreeze_jax._prefix._cutting import Node
from unifreeze_jax._prefix._liveness import variables_among


class CutStep(Prefix):
    """The halves of a step for one form of arguments. It holds none of their arrays.

    Args:
        graph: The step.
        cut: Where its prefix ends.
        traced: The step before its calls were inlined, which says what it donates.
        digests: Those of the frozen arrays.

    Attributes:
        values: The places among the operands of the frozen arrays that the prefix reads.
        half: Whether some of the prefix computes in 16 bits.
    """

    def __init__(
        self, graph: StepGraph, cut: Cut[Node], traced: Jaxpr, digests: ArrayDigests
    ) -> None:
        places = {var: place for place, var in enumerate(traced.invars)}
        in_prefix, in_rest = set(cut.prefix), set(cut.rest)
        values = graph.values_in(cut.prefix)
        # The first input of a batch gives its size.
        inputs = [var for var in graph.data if var in in_prefix]
        inputs.sort(key=lambda var: not graph.has_rows(var))
        operands = [var for var in traced.invars if var in in_rest]
        spared = {*values, *graph.data, *graph.handed_back.values()}
        donated = _reusable(_donated(traced) - spared, operands, variables_among(graph.outputs))

        self.values = [places[var] for var in values]
        self.half = any(is_half(var.aval.dtype) for var in in_prefix if isinstance(var, Var))
        self._inputs = [places[var] for var in inputs]
        self._operands = [places[var] for var in operands]
        self._handed_back = {at: places[var] for at, var in graph.handed_back.items()}
        self._digests = digests
        self._digest = joined_digest([graph.digest(cut), numeric_settings()])
        self._prefix = CompiledPart(graph.part(cut.prefix, [*values, *inputs], cut.edge))
        rest = graph.part(cut.rest, [*operands, *cut.edge], graph.outputs)
        self._rest = CompiledPart(rest, donated)

    def batch(self, operands: Sequence[jax.Array]) -> Batch:
        """The prefix's inputs. Its frozen arrays are the target, which no example's key holds."""
        given = (operands[place] for place in self._inputs)
        # A key holds only arrays, and `jit` also traces Python's numbers.
        inputs = tuple(each if isinstance(each, jax.Array) else np.asarray(each) for each in given)
        return Batch(inputs, {}, [operands[place] for place in self.values])

    def recipe(self, batch: Batch) -> bytes:
        return joined_digest([self._digest, *map(self._digests.of, batch.target)])

    def features(self, batch: Batch) -> list[jax.Array]:
        return self._prefix(*batch.target, *batch.inputs)

    def results(self, operands: Sequence[jax.Array], features: Sequence[Array]) -> list[jax.Array]:
        """The step's arrays. The frozen ones are handed back as they came, with no copy."""
        results = self._rest(*(operands[place] for place in self._operands), *features)
        for at, place in self._handed_back.items():
            array = operands[place]
            results.insert(at, array if isinstance(array, jax.Array) else jnp.array(array))
        return results


def _donated(traced: Jaxpr) -> set[Var]:
    """The arguments that the step's `jit` donates."""
    pairs = (
        pair
        for call in traced.eqns
        for pair in zip(call.invars, call.params.get("donated_invars", ()), strict=False)
    )
    return set(variables_among([var for var, is_donated in pairs if is_donated]))


def _reusable(donated: Collection[Var], operands: Sequence[Var], outputs: list[Var]) -> list[int]:
    """The places of the donated operands whose memory a result can take. JAX warns of others."""
    wanted = Counter((var.aval.shape, var.aval.dtype) for var in outputs)
    places = []
    for place, var in enumerate(operands):
        form = var.aval.shape, var.aval.dtype
        if var in donated and wanted[form]:
            wanted[form] -= 1
            places.append(place)
    return places
