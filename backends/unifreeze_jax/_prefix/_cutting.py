"""A model's jaxpr, cut after its frozen prefix."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from unifreeze._digests import joined_digest
from unifreeze.backend import Boundary, Cause, Cut, Item, Stop, boundary_of, downstream
from unifreeze.backend._narrowing import find_narrow_cut
from unifreeze_jax._prefix._batch_axis import STOPPED, BatchAxis, BatchTracker, Fact, equations_in
from unifreeze_jax._prefix._liveness import live_equations, variables_among
from unifreeze_jax._step._passes import multiply_adds

# A variable, or the place of an equation that is run only for its effect.
Node: TypeAlias = Var | int

_SUMS = "reduce_sum", "psum"


class JaxprGraph:
    """A jaxpr as a graph, with the operations that may not be in its frozen prefix.

    Args:
        closed: The traced function.
        items: The arguments that are the model's values.
        data: The arguments that hold the batch.
        outputs: The results that are wanted.
        size: The number of examples. An input whose first axis has that length holds them.
        others: Further arguments that a prefix may read as it reads frozen values.

    Attributes:
        inputs: For each node that the results depend on, the nodes that it is computed from.
        stops: The nodes that cannot be in the prefix, each with its reason. A subclass adds the
            arguments that change from step to step.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        items: dict[Var, Item],
        data: list[Var],
        outputs: list[Var | Literal],
        size: int,
        others: Sequence[Var] = (),
    ) -> None:
        jaxpr = closed.jaxpr
        self._closed = closed
        self._size = size
        self.items, self.data, self.outputs = items, data, outputs
        self._values = [*items, *others]

        live = live_equations(jaxpr.eqns, self.outputs)
        self.equations = [equation for equation, _ in live]
        self.inputs: dict[Node, list[Node]] = {var: [] for var in (*jaxpr.constvars, *jaxpr.invars)}
        for place, (_, operands) in enumerate(live):
            self.inputs |= dict.fromkeys(self.nodes_of(place), operands)

        self._tracker = BatchTracker(size)
        constants = map(self._tracker.constant, closed.consts)
        self._constants = dict(zip(jaxpr.constvars, constants, strict=True))
        self._facts = self._arguments(self._values)
        self.stops = self._at_nodes(self._tracker.follow(self.equations, self._facts))

    def nodes_of(self, place: int) -> list[Node]:
        """The nodes of the equation at this place."""
        return self.equations[place].outvars or [place]

    def has_rows(self, var: Var) -> bool:
        return var.aval.shape[:1] == (self._size,)

    def sources_of(self, nodes: Collection[Node], given: Collection[Node] = ()) -> list[Node]:
        """Some nodes and all that they need, in order, but for the given ones and their needs."""
        wanted = set(nodes).difference(given)
        for node in reversed(self.inputs):
            if node in wanted:
                wanted.update(source for source in self.inputs[node] if source not in given)
        return [node for node in self.inputs if node in wanted]

    def cut(self, changing: Collection[Node] = ()) -> Cut[Node]:
        """The best cut. `changing` has further nodes to keep out of the prefix."""
        wanted: list[Node] = variables_among(self.outputs)
        for place, equation in enumerate(self.equations):
            if equation.effects:
                wanted += self.nodes_of(place)
        work: dict[Node, int] = {}
        for place, equation in enumerate(self.equations):
            work |= dict.fromkeys(self.nodes_of(place), multiply_adds(equation))
        return find_narrow_cut(
            self.inputs,
            set(self.data),
            {*self.stops, *changing},
            wanted,
            self._is_storable,
            size=lambda var: var.aval.size,
            work=lambda node: work.get(node, 0),
        )

    def values_in(self, nodes: Collection[Node]) -> list[Var]:
        """Those of the model's values that are among some nodes."""
        among = set(nodes)
        return [var for var in self._values if var in among]

    def digest(self, cut: Cut[Node]) -> bytes:
        """A digest of the operations and constants that make one example's edge.

        The values are numbered within the prefix, so that another head changes nothing.
        """
        facts = self._arguments(self.values_in(cut.prefix))
        self._tracker.follow(self._equations_of(cut.prefix), facts)
        assert not any(facts[var].stopped for var in cut.edge), "a stop has no digest"
        return joined_digest([facts[var].digest for var in cut.edge])

    def boundary(self, cut: Cut[Node]) -> Boundary:
        in_prefix, in_rest = set(cut.prefix), set(cut.rest)
        work = {}
        skipped = set()
        for place in range(len(self.equations)):
            nodes = self.nodes_of(place)
            work[nodes[0]] = self._work(place)
            if in_rest.isdisjoint(nodes) and not in_prefix.isdisjoint(nodes):
                skipped.add(nodes[0])
        boundary = boundary_of(self.inputs, self.data, self.stops, work, skipped)
        read = [var for node in cut.prefix for var in self.inputs[node] if var in self.items]
        return replace(boundary, after=_layer_of(self.items[read[-1]]) if read else "")

    def part(
        self, nodes: Collection[Node], inputs: Sequence[Var], outputs: Sequence[Var | Literal]
    ) -> Callable[..., list[jax.Array]]:
        """The function that computes some variables from others."""
        jaxpr = self._closed.jaxpr
        equations = self._equations_of(nodes)
        known = {*jaxpr.constvars, *inputs}
        unread: list[Var] = []  # operands that an equation takes and does not need
        for equation in equations:
            unread += dict.fromkeys(v for v in variables_among(equation.invars) if v not in known)
            known.update(variables_among(equation.invars), equation.outvars)
        invars = [*inputs, *unread]
        info = jaxpr.debug_info._replace(
            arg_names=("",) * len(invars), result_paths=("",) * len(outputs)
        )
        part = jaxpr.replace(invars=invars, outvars=outputs, eqns=equations, debug_info=info)
        function = jaxpr_as_fun(ClosedJaxpr(part, self._closed.consts))

        def computed(*arrays: jax.Array) -> list[jax.Array]:
            return function(*arrays, *(jnp.zeros(v.aval.shape, v.aval.dtype) for v in unread))

        return computed

    def _work(self, place: int) -> int:
        """The forward work of the equation at this place."""
        return multiply_adds(self.equations[place])

    def _at_nodes(self, stops: Mapping[int, Stop]) -> dict[Node, Stop]:
        return {node: stop for place, stop in stops.items() for node in self.nodes_of(place)}

    def _equations_of(self, nodes: Collection[Node]) -> list[JaxprEqn]:
        wanted = set(nodes)
        places = enumerate(self.equations)
        return [equation for at, equation in places if not wanted.isdisjoint(self.nodes_of(at))]

    def _arguments(self, values: Sequence[Var]) -> dict[Var, Fact]:
        facts = self._constants | dict.fromkeys(self._closed.jaxpr.invars, STOPPED)
        for place, var in enumerate(values):
            facts[var] = self._tracker.argument(f"value {place}", var)
        for place, var in enumerate(self.data):
            kind = "rows" if self.has_rows(var) else "shared"
            facts[var] = self._tracker.argument(f"{kind} {place}", var, self.has_rows(var))
        return facts

    def _is_storable(self, var: Var) -> bool:
        """Whether it has one row for each example, in a type that NumPy holds."""
        if not self.has_rows(var) or jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.extended):
            return False
        return var.aval.size > 0 and (self._size == 1 or self._facts[var].batch == BatchAxis(0))


class Graph(JaxprGraph):
    """A traced function of `(values, seed, inputs)`, with what may not be in its frozen prefix.

    Args:
        closed: Its last results are the free statistics and buffers, as the call leaves them.
        items: The model's values, in the order of the arguments.
        seeded: Whether it takes a seed.
        size: The number of examples. An input whose first axis has that length holds them.
        written: The places of the values that other calls are known to write to.

    Attributes:
        moving: The free statistics, and the free buffers that some call writes to.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        items: Sequence[Item],
        seeded: bool,
        size: int,
        written: Collection[int],
    ) -> None:
        jaxpr = closed.jaxpr
        first_input = len(items) + 1 if seeded else len(items)
        values = dict(zip(jaxpr.invars[: len(items)], items, strict=True))
        super().__init__(closed, values, jaxpr.invars[first_input:], jaxpr.outvars, size)
        self.seeds: list[Var] = jaxpr.invars[len(items) : first_input]
        free = [var for var, item in self.items.items() if item.state.free and not item.trainable]
        afterwards = zip(free, self.outputs[len(self.outputs) - len(free) :], strict=True)
        self._afterwards = dict(afterwards)
        self.moving = {jaxpr.invars[place] for place in written}
        for var, after in self._afterwards.items():
            if after is not var or self.items[var].value.nature != "buffer":
                self.moving.add(var)
        self.stops = self._changing() | self.stops | self._at_nodes(dict(self._norm_reductions()))

    def _changing(self) -> dict[Node, Stop]:
        stops: dict[Node, Stop] = dict.fromkeys(self.seeds, Stop(Cause.DROPOUT))
        for var, item in self.items.items():
            if item.trainable:
                stops[var] = Stop(Cause.TRAINABLE, item.path)
            elif var in self.moving:
                stops[var] = Stop(Cause.MOVING_NORM, layer=_layer_of(item))
        return stops

    def _norm_reductions(self) -> Iterator[tuple[int, Stop]]:
        """The equations that reduce the batch to what a norm's statistics move towards."""
        norms = {
            after: _layer_of(self.items[var])
            for var, after in self._afterwards.items()
            if not isinstance(after, Literal)
        }
        of_data = downstream(self.inputs, self.data)
        for place in reversed(range(len(self.equations))):
            equation = self.equations[place]
            var = next((var for var in equation.outvars if var in norms), None)
            if var not in of_data or self._facts[var].batch is not None:
                continue
            if any(inner.primitive.name in _SUMS for inner in equations_in(equation)):
                yield place, Stop(Cause.MOVING_NORM, layer=norms[var])
            else:
                norms |= dict.fromkeys(self.inputs[var], norms[var])


def _layer_of(item: Item) -> str:
    return item.path.rpartition(".")[0]
