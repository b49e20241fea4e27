"""One call of a user's jitted step, as a pure function of a flat list of arrays."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr
from jax.tree_util import KeyPath, PyTreeDef, SequenceKey

from unifreeze_jax._own_loop._in_place import InPlace, is_node
from unifreeze_jax._own_loop._masks import Frozen, Tree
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
    """A step with its arguments. `last` is the `in_place` of an earlier call, to use again.

    Attributes:
        leaves: Those of the arguments, and then those of `in_place`.
        treedef: The structure of the arguments.
        in_place: Under `nnx.jit`, the NNX objects, which are taken out of the arguments.
    """

    def __init__(
        self,
        step: Step,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        last: InPlace | None,
    ) -> None:
        self._step = step
        self.in_place: InPlace | None = None
        self._tree = tuple(args), dict(kwargs)
        if type(step).__module__.startswith("flax."):
            self._tree, nodes = _without_nodes(self._tree)
            self.in_place = last if last and last.still_serves(nodes) else InPlace(nodes)
        self.leaves, self.treedef = jax.tree.flatten(self._tree)
        if self.in_place:
            self.leaves += self.in_place.leaves()

    def forms(self, static: Collection[int]) -> tuple[object, ...]:
        """The values of the leaves at the static places, and the types of the others."""
        return tuple(
            (type(leaf), leaf) if place in static else jax.typeof(leaf)
            for place, leaf in enumerate(self.leaves)
        )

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
        numbered = self.treedef.unflatten(range(self.treedef.num_leaves))
        given = [*enumerate(numbered[0]), *numbered[1].items()]
        return {name: set(jax.tree.leaves(argument)) for name, argument in given}

    def paths(self) -> list[KeyPath]:
        """Where each leaf lies. Those of a partition's second part get their paths in the model."""
        pairs = jax.tree.leaves_with_path(self._tree, lambda part: isinstance(part, Frozen))
        paths = [(*keys, *inner) for keys, part in pairs for inner in _paths_in(part)]
        if self.in_place:
            paths += [(SequenceKey(2), *keys) for keys in self.in_place.paths()]
        return paths

    def trace(self, static: Collection[int]) -> tuple[ClosedJaxpr, Results]:
        """The step as a function of the leaves that are not static."""
        found = []

        def pure(*operands: jax.Array) -> list[jax.Array]:
            traced = iter(operands)
            leaves = [leaf if p in static else next(traced) for p, leaf in enumerate(self.leaves)]
            results, treedef = jax.tree.flatten(self._run(leaves))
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
        if self.in_place:
            self.in_place.update(state)
        return output

    def _traces(self, static: Collection[int]) -> bool:
        try:
            self.trace(static)
        except Uncut:
            pass
        except Exception:  # if that is no static argument, the real trace raises it again
            return False
        return True

    def _run(self, leaves: Sequence[object]) -> tuple[object, list[object]]:
        """The step's result for other leaves, and the leaves of its NNX objects afterwards."""
        count = self.treedef.num_leaves
        args, kwargs = self.treedef.unflatten(leaves[:count])
        if self.in_place is None:
            return self._step(*args, **kwargs), []
        nodes = self.in_place.copies(leaves[count:])
        args, kwargs = jax.tree.map(
            lambda part: nodes[part.place] if isinstance(part, _Node) else part,
            (args, kwargs),
            is_leaf=lambda part: isinstance(part, _Node),
        )
        output = self._step(*args, **kwargs)
        after = self.in_place.leaves_of(nodes)
        if after is None:
            raise Uncut("it changes the attributes of its modules")
        own = {id(node) for _, node in nnx.iter_graph(nodes) if is_node(node)}
        if any(id(node) in own for _, node in nnx.iter_graph([output])):
            raise Uncut("it returns modules or variables that it also updates in place")
        return output, after


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Node:
    """Stands for an NNX object among the arguments."""

    place: int


def _without_nodes(tree: Tree) -> tuple[Tree, list[object]]:
    nodes: list[object] = []

    def take(part: object) -> object:
        if not is_node(part):
            return part
        nodes.append(part)
        return _Node(len(nodes) - 1)

    return jax.tree.map(take, tree, is_leaf=is_node), nodes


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
