"""One call of a user's jitted step, as a pure function of a flat list of arrays."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr
from jax.tree_util import KeyPath, PyTreeDef

from unifreeze_jax._own_loop._masks import Frozen
from unifreeze_jax._view._pytree._index import is_equinox

Step = Callable[..., object]
Argument = int | str  # a position, or a keyword


class Uncut(Exception):
    """Why a step runs as it is written, in words that can follow a colon."""


@dataclass(frozen=True)
class Results:
    """All of what a step gives, but for its arrays."""

    treedef: PyTreeDef  # of its result, and the state of its NNX arguments afterwards
    constants: list[object]  # each leaf that is no array; None at the others


class Call:
    """A step with its arguments.

    Attributes:
        leaves: Those of the arguments. `nnx.jit` updates its modules in place, so under it they
            are taken out of the arguments, and their state comes last.
    """

    def __init__(self, step: Step, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._step = step
        self._nodes: list[object] = []
        self._graphdef = state = None
        tree = tuple(args), dict(kwargs)
        if type(step).__module__.startswith("flax."):
            tree = jax.tree.map(self._take_node, tree, is_leaf=_is_node)
            self._graphdef, state = nnx.split(self._nodes)
        self._tree = *tree, state
        self.leaves, self._treedef = jax.tree.flatten(self._tree)

    def kinds(self) -> Hashable:
        """What decides which of the leaves the step's `jit` traces."""
        numbers = (place for place, leaf in enumerate(self.leaves) if _is_number(leaf))
        others = (place for place, leaf in enumerate(self.leaves) if not _is_operand(leaf))
        return self._treedef, self._graphdef, tuple(numbers), tuple(others)

    def form(self, static: Collection[int]) -> tuple[object, ...]:
        """What decides the trace: the structure, the static leaves and the types of the others."""
        forms = (
            (type(leaf), leaf) if place in static else jax.typeof(leaf)
            for place, leaf in enumerate(self.leaves)
        )
        return self._treedef, self._graphdef, *forms

    def static_places(self) -> frozenset[int]:
        """The places of the leaves that the step's `jit` takes for constants."""
        leaves = dict(enumerate(self.leaves))
        static = {place for place, leaf in leaves.items() if not _is_operand(leaf)}
        numbers = {place for place, leaf in leaves.items() if _is_number(leaf)}
        if is_equinox(type(self._step)):
            return frozenset(static | {p for p in numbers if not isinstance(leaves[p], np.generic)})
        # A jitted function does not say which of its arguments are static. It refuses a tracer
        # there, since that has no hash. An argument with an array in it cannot be static either.
        unsure = [places for places in self.places().values() if places <= static | numbers]
        constant = static.union(*unsure)
        for places in unsure:
            if places & static or (places and not self._traces(constant - places)):
                static |= places
        return frozenset(static)

    def places(self) -> dict[Argument, set[int]]:
        """For each argument, the places of its leaves."""
        numbered = self._treedef.unflatten(range(len(self.leaves)))
        given = [*enumerate(numbered[0]), *numbered[1].items()]
        return {name: set(jax.tree.leaves(argument)) for name, argument in given}

    def paths(self) -> list[KeyPath]:
        """Where each leaf lies. Those of a partition's second part get their paths in the model."""
        pairs = jax.tree.leaves_with_path(self._tree, lambda part: isinstance(part, Frozen))
        return [(*keys, *inner) for keys, part in pairs for inner in _paths_in(part)]

    def trace(self, static: Collection[int]) -> tuple[ClosedJaxpr, Results]:
        """The step as a function of the leaves that are not static."""
        found = []

        def pure(*operands: jax.Array) -> list[jax.Array]:
            traced = iter(operands)
            leaves = [leaf if p in static else next(traced) for p, leaf in enumerate(self.leaves)]
            results, treedef = jax.tree.flatten(self._run(*self._treedef.unflatten(leaves)))
            found.append(Results(treedef, [None if _is_traced(r) else r for r in results]))
            return [result for result in results if _is_traced(result)]

        return jax.make_jaxpr(pure)(*self.operands(static)), found[0]

    def operands(self, static: Collection[int]) -> list[jax.Array]:
        return [leaf for place, leaf in enumerate(self.leaves) if place not in static]

    def finish(self, results: Results, arrays: Sequence[jax.Array]) -> object:
        """Gives what the step would have given, and updates what it would have updated."""
        given = iter(arrays)
        leaves = [next(given) if leaf is None else leaf for leaf in results.constants]
        output, state = results.treedef.unflatten(leaves)
        if self._nodes:
            nnx.update(self._nodes, state)
        return output

    def _take_node(self, part: object) -> object:
        if not _is_node(part):
            return part
        self._nodes.append(part)
        return _Node(len(self._nodes) - 1)

    def _traces(self, static: Collection[int]) -> bool:
        try:
            self.trace(static)
        except (TypeError, ValueError):
            return False
        return True

    def _run(
        self, args: Sequence[object], kwargs: Mapping[str, object], state: nnx.State | None
    ) -> tuple[object, nnx.State | None]:
        if self._graphdef is None:
            return self._step(*args, **kwargs), None
        nodes = nnx.merge(self._graphdef, state)
        args, kwargs = jax.tree.map(
            lambda part: nodes[part.place] if isinstance(part, _Node) else part,
            (args, kwargs),
            is_leaf=lambda part: isinstance(part, _Node),
        )
        output = self._step(*args, **kwargs)
        graphdef, after = nnx.split(nodes)
        if graphdef != self._graphdef:
            raise Uncut("it changes the attributes of its modules")
        own = {id(node) for _, node in nnx.iter_graph(nodes) if _is_node(node)}
        if any(id(node) in own for _, node in nnx.iter_graph([output])):
            raise Uncut("it returns modules or variables that it also updates in place")
        return output, after


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Node:
    """Stands for an NNX object among the arguments."""

    place: int


def _is_node(part: object) -> bool:
    return isinstance(part, nnx.Pytree | nnx.Variable)


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.Array)


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, Number | np.generic)


def _is_operand(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | Number | np.generic)


def _paths_in(part: object) -> Iterator[KeyPath]:
    if not isinstance(part, Frozen):
        yield ()
        return
    numbered = part.treedef.unflatten(range(len(part.arrays)))
    for keys, place in jax.tree.leaves_with_path(numbered):
        if part.arrays[place] is not None:
            yield keys
