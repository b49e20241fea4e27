"""The jaxpr of a user's whole step, with its gradients and its update, ready to be cut."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from unifreeze.backend import Cause, Cut, Item, Stop, downstream
from unifreeze_jax._own_loop._recomputing import with_prefix_kept
from unifreeze_jax._prefix._cutting import JaxprGraph, Node
from unifreeze_jax._prefix._liveness import variables_among
from unifreeze_jax._step._passes import is_backward, multiply_adds

_DRAW = Stop(Cause.RANDOM, "dropout or another draw")
_KEEP_ZEROS = "broadcast_in_dim", "convert_element_type", "neg"


class StepGraph(JaxprGraph):
    """A step in which only the batch and the steady values may be in the prefix.

    Args:
        closed: The step, with its jitted calls inlined.
        items: The arguments that hold the block's values.
        steady: The arguments, of those or others, that should be the same at every step.
        batch: The arguments that hold examples.
        names: Each argument's name, for the plan.

    Attributes:
        size: The number of examples.
        handed_back: By their places, the results that are steady arguments as they came.
        trains: Whether it has a backward pass.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        items: Mapping[Var, Item],
        steady: Collection[Var],
        batch: Sequence[Var],
        names: Mapping[Var, str],
    ) -> None:
        data = [var for var in batch if not _is_key(var)]
        steady = [var for var in steady if var in items or not _is_random(var, names[var])]
        closed = with_prefix_kept(closed, steady, data)
        jaxpr = closed.jaxpr
        self.size = _batch_size(data)
        self.handed_back = _unchanged(jaxpr, [var for var in steady if var in items])
        outputs = [var for at, var in enumerate(jaxpr.outvars) if at not in self.handed_back]
        others = [var for var in steady if var not in items]
        super().__init__(closed, dict(items), data, outputs, self.size, others)
        for var in set(jaxpr.invars).difference(steady, data):
            self.stops[var] = _stop_at(var, items.get(var), names[var])
        self._name_norms()
        self._backward = {at for at, each in enumerate(self.equations) if is_backward(each)}
        self.trains = bool(self._backward)
        products = (n for at in self._products(backward=False) for n in self.nodes_of(at))
        self._costly = downstream(self.inputs, products)

    def without_data_at_edge(self, cut: Cut[Node]) -> Cut[Node]:
        """The same cut, in which the rest reads the batch itself and not from the cache."""
        edge = [var for var in cut.edge if var not in self.data]
        direct = [var for var in cut.edge if var in self.data]
        return Cut(self.sources_of(edge), edge, direct + cut.rest)

    def differentiates_prefix(self, cut: Cut[Node]) -> bool:
        """Whether the rest needs the input of a frozen layer only for that layer's gradient."""
        forward = self._products(backward=False)
        by_prefix = self._operands(forward, cut.prefix)
        by_rest = self._operands(forward, cut.rest)
        by_gradients = self._operands(self._products(backward=True), cut.rest)
        return bool((by_prefix & by_gradients & downstream(self.inputs, self.data)) - by_rest)

    def has_frozen_layers(self) -> bool:
        """Whether some product reads the batch before anything stops it."""
        frozen = downstream(self.inputs, self.data) - downstream(self.inputs, self.stops)
        return not frozen.isdisjoint(self._costly)

    def _work(self, place: int) -> int:
        return 0 if place in self._backward else super()._work(place)

    def _is_storable(self, var: Var) -> bool:
        """What is cheap is computed from the batch again, so that labels are no part of a key."""
        return var in self._costly and super()._is_storable(var)

    def _products(self, backward: bool) -> list[int]:
        """The places of the products and convolutions of one pass."""
        places = (at for at, each in enumerate(self.equations) if multiply_adds(each))
        return [at for at in places if (at in self._backward) == backward]

    def _operands(self, places: Sequence[int], among: Collection[Node]) -> set[Node]:
        nodes = {node for place in places for node in self.nodes_of(place)}.intersection(among)
        return {operand for node in nodes for operand in self.inputs[node]}

    def _name_norms(self) -> None:
        """A sum over the batch with the shape of some statistics is most likely their norm's."""
        statistics = (var for var, item in self.items.items() if item.value.nature == "statistic")
        shapes = {var.aval.shape for var in statistics if var.aval.shape}
        for var in (var for equation in self.equations for var in equation.outvars):
            if self.stops.get(var) == Stop(Cause.MIXING, "reduce_sum") and var.aval.shape in shapes:
                self.stops[var] = Stop(Cause.MOVING_NORM)


def _stop_at(var: Var, item: Item | None, name: str) -> Stop:
    if item is None:
        return _DRAW if _is_random(var, name) else Stop(Cause.CHANGING, name)
    if item.trainable:
        return Stop(Cause.TRAINABLE, item.path)
    if item.value.nature == "statistic":
        return Stop(Cause.MOVING_NORM, layer=item.path.rpartition(".")[0])
    return Stop(Cause.UNFROZEN, item.path) if item.state.free else Stop(Cause.CHANGING, name)


def _is_random(var: Var, name: str) -> bool:
    """Whether it is a key, a raw key, or the count of one of NNX's streams."""
    is_raw = var.aval.shape[-1:] == (2,) or "['count']" in name
    return _is_key(var) or (var.aval.dtype == np.uint32 and is_raw)


def _is_key(var: Var) -> bool:
    return bool(jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key))


def _batch_size(data: Sequence[Var]) -> int:
    """The length of the first axis that most of the elements share."""
    elements: Counter[int] = Counter()
    for var in data:
        if var.aval.shape:
            elements[var.aval.shape[0]] += var.aval.size
    return max(elements, key=elements.__getitem__, default=0)


def _unchanged(jaxpr: Jaxpr, steady: Collection[Var]) -> dict[int, Var]:
    """The results that are steady arguments, or those with an update of zeros added."""
    zeros: set[Var] = set()
    origins = {var: var for var in steady}

    def is_zero(atom: Var | Literal) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros

    def kept_operand(equation: JaxprEqn) -> Sequence[Var | Literal]:
        name, operands = equation.primitive.name, equation.invars
        if name in ("add", "sub") and is_zero(operands[1]):
            return operands[:1]
        return operands if name == "convert_element_type" else ()

    for equation in jaxpr.eqns:
        if equation.primitive.name in _KEEP_ZEROS and is_zero(equation.invars[0]):
            zeros.add(equation.outvars[0])
        for var in variables_among(kept_operand(equation)):
            if var in origins and var.aval == equation.outvars[0].aval:
                origins[equation.outvars[0]] = origins[var]
    results = ((at, var) for at, var in enumerate(jaxpr.outvars) if isinstance(var, Var))
    return {place: origins[var] for place, var in results if var in origins}
