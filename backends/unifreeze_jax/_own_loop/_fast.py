"""`fast`: the cache, for a jitted step of the user's own."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import update_wrapper
from typing import Generic, ParamSpec, TypeVar, cast

import jax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import KeyPath

from unifreeze import Block, Cache, EngineError
from unifreeze._prefix._own_step import StepRun
from unifreeze.backend import Boundary, Cause, Item
from unifreeze.backend._graph_cache import GraphCache
from unifreeze.backend._meter import compiling
from unifreeze_jax._own_loop._arguments import Argument, Call, Results, Step, Uncut
from unifreeze_jax._own_loop._cut_step import CutStep
from unifreeze_jax._own_loop._in_place import InPlace
from unifreeze_jax._own_loop._masks import jax_snapshot
from unifreeze_jax._own_loop._step_graph import StepGraph
from unifreeze_jax._prefix._array_digests import ArrayDigests, numeric_settings
from unifreeze_jax._prefix._inlining import has_placement, inlined, is_recomputation
from unifreeze_jax._view._pytree._index import path_endings
from unifreeze_jax._view._values import jax_value

P = ParamSpec("P")
R = TypeVar("R")

_MOST_CHANGES = 2  # of a frozen array in steps in a row, after which it would only fill the cache
_WORTH_A_CHANGE = 0.05  # of the forward work
_GRADIENTS = (
    "it uses the gradients of frozen values, as a global norm of all gradients does. Take them by "
    "the first part of unifreeze_jax.partition, or pass them only to unifreeze_jax.masked"
)
_RECOMPUTED = (
    "jax.checkpoint computes its frozen layers again in a way that cannot be cut. Put the "
    "checkpoint around the trainable layers only. Or else "
)
_NO_ROWS = (
    "its frozen layers give no array with one row for each example. If it merges the batch's axis "
    "with another, as for several views, do that before the call"
)
_DROPOUT = "To let the prefix go on past its dropout, call the frozen layers as at inference."


def fast(
    step: Callable[P, R],
    block: Block,
    *,
    batch: int | str | Sequence[int | str],
    cache: str | Cache = "auto",
) -> "FastStep[P, R]":
    """Your jitted step, with its frozen prefix computed once for each example.

    The result is called like the step and gives what it gives. Where it cannot cache, it calls
    the step. Its `plan` says what was skipped, or why nothing was.

    Args:
        step: A function under `jax.jit`, `nnx.jit` or Equinox's `filter_jit`.
        block: The model, whose policy says which of the step's arrays are frozen.
        batch: The position or the name of the argument that holds the examples, or several.
        cache: "auto", "off", or a `uf.Cache` to share and to keep.
    """
    jax_snapshot(block)  # refuses what is no Block on JAX
    if not (callable(step) and hasattr(step, "lower")):
        raise EngineError(
            "fast takes a step under jax.jit, nnx.jit or equinox.filter_jit, since it does not run "
            "the step's Python code at each call. Jit the step, pass that, and bind any arguments "
            "afterwards, with functools.partial."
        )
    return FastStep(step, StepRun(block, cache), _batch_arguments(step, batch))


@dataclass
class _Route:
    """What becomes of the calls with one form of arguments.

    Attributes:
        size: The number of examples.
        trains: Whether the step has a backward pass.
        boundary: Where its prefix ends.
        cached: None if nothing is cached.
    """

    size: int
    trains: bool
    boundary: Boundary
    cached: "_Cached | None" = None


@dataclass
class _Routes:
    """Those for one structure of arguments. `static` has `jit`'s constants by the leaves' types."""

    static: dict[Hashable, frozenset[int]] = field(default_factory=dict)
    by_form: dict[Hashable, _Route | None] = field(default_factory=dict)


@dataclass
class _Cached:
    """A cut step with its cache. `names` has those of the frozen arrays that the prefix reads.

    `doubtful` has those that the block does not vouch for: other arguments, and second copies.
    """

    halves: CutStep
    cache: GraphCache
    results: Results
    names: list[str]
    doubtful: Collection[str]
    _digests: dict[str, bytes] = field(default_factory=dict)
    _changes: Counter[str] = field(default_factory=Counter)

    def restless(self, digests: Sequence[bytes]) -> list[str]:
        """Takes this step's digests, and names the arrays that are to leave the prefix."""
        last, self._digests = self._digests, dict(zip(self.names, digests, strict=True))
        changed = (name for name in last if last[name] != self._digests[name])
        self._changes = Counter({name: self._changes[name] + 1 for name in changed})
        changes = self._changes.items()
        return [name for name, count in changes if count > _MOST_CHANGES or name in self.doubtful]


class FastStep(Generic[P, R]):
    """What `fast` gives."""

    def __init__(self, step: Callable[P, R], run: StepRun, batch: Sequence[set[Argument]]) -> None:
        update_wrapper(self, step, updated=())
        self._step, self._run, self._batch = step, run, batch
        self._digests = ArrayDigests()
        self._routes: dict[Hashable, _Routes] = {}  # by the structure of the arguments
        self._in_place: InPlace | None = None  # of the last call
        self._in_place_number = 0
        self._numbers: dict[Hashable, int] = {}  # NNX's structures are slow to hash and compare
        self._restless: frozenset[str] = frozenset()
        self._notes: dict[str, None] = {}

    @property
    def plan(self) -> str:
        """What was skipped, what ended the prefix, and why any calls ran as they are written."""
        return self._run.describe(list(self._notes))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        self._require_batch(args, kwargs)
        if self._run.caches:
            self._run.refresh()
            call = Call(self._step, args, kwargs, self._in_place)
            route, operands = self._route_of(call)
            while route and route.cached and self._finds_restless(route.cached, operands):
                route, operands = self._route_of(call)
            if route and route.cached:
                return cast(R, self._from_cache(call, operands, route, route.cached))
            if route:
                self._run.phase(route.trains).add_call(route.size, route.boundary, skipped=0)
        return self._step(*args, **kwargs)

    def _require_batch(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        given = {*range(len(args)), *kwargs}
        for names in self._batch:
            if given.isdisjoint(names):
                raise EngineError(
                    f"batch= names the argument {min(names, key=str)!r}, which this call of the "
                    "step lacks. Positions count from 0."
                )

    def _finds_restless(self, cached: _Cached, operands: Sequence[jax.Array]) -> bool:
        """Whether some arrays have changed too often, which the next cut then leaves out."""
        arrays = (operands[place] for place in cached.halves.values)
        if restless := cached.restless([self._digests.of(array) for array in arrays]):
            self._restless = self._restless.union(restless)
            self._notes[f"The prefix leaves out {restless[0]}, which has changed."] = None
        return bool(restless)

    def _from_cache(
        self, call: Call, operands: Sequence[jax.Array], route: _Route, cached: _Cached
    ) -> object:
        batch = cached.halves.batch(operands)
        features, computed = cached.cache.features(batch, None)
        skipped = 0 if computed else route.boundary.share
        self._run.phase(route.trains).add_call(route.size, route.boundary, skipped)
        return call.finish(cached.results, cached.halves.results(operands, features))

    def _route_of(self, call: Call) -> tuple[_Route | None, list[jax.Array]]:
        """The route for a call, which is None if it cannot be traced and cut, and its operands."""
        try:
            state = self._run.policy, self._restless, _device_of(call.leaves), numeric_settings()
            routes = self._routes_of(call)
            kinds = tuple(map(type, call.leaves))
            if kinds not in routes.static:
                routes.static[kinds] = call.static_places()
            static = routes.static[kinds]
            key = call.forms(static), state
            if key not in routes.by_form:
                with compiling("Cutting the step"):
                    routes.by_form[key] = self._route_or_none(call, static)
            return routes.by_form[key], call.operands(static)
        except (Uncut, TypeError, ValueError) as reason:  # such as an argument that jit refuses
            self._note_uncut(reason)
            return None, []

    def _route_or_none(self, call: Call, static: Collection[int]) -> _Route | None:
        try:
            return self._new_route(call, static)
        except Uncut as reason:
            self._note_uncut(reason)
        except Exception as error:  # if the step itself is at fault, it now raises that itself
            self._note_uncut(f"tracing it raised {error!r:.200}")
        return None

    def _routes_of(self, call: Call) -> _Routes:
        if call.in_place and call.in_place is not self._in_place:
            numbers = self._numbers
            self._in_place_number = numbers.setdefault(call.in_place.structure, len(numbers))
            self._in_place = call.in_place
        return self._routes.setdefault((call.treedef, self._in_place_number), _Routes())

    def _new_route(self, call: Call, static: Collection[int]) -> _Route:
        traced, results = call.trace(static)
        if any(map(has_placement, traced.jaxpr.eqns)):
            raise Uncut("its jit has shardings or options for the compiler")
        for with_others in (True, False):  # one that is no part of the block may train
            graph, names, doubtful = self._graph_of(call, static, traced, with_others)
            cut = graph.cut()
            if not graph.differentiates_prefix(cut):
                break
        else:
            recomputes = any(map(is_recomputation, graph.equations))
            raise Uncut(_RECOMPUTED + _GRADIENTS if recomputes else _GRADIENTS)
        route = _Route(graph.size, graph.trains, graph.boundary(cut))
        if route.boundary.gains.get(Cause.RANDOM, 0) > _WORTH_A_CHANGE:
            self._notes[_DROPOUT] = None
        cut = graph.without_data_at_edge(cut)
        if not any(graph.has_rows(var) for var in graph.data if var in cut.prefix):
            is_frozen = graph.has_frozen_layers()
            self._note_uncut(_NO_ROWS if is_frozen else "no frozen layer comes first in it")
            return route
        halves = CutStep(graph, cut, traced.jaxpr, self._digests)
        cache = self._run.cache_of(halves, halves.half, graph.trains)
        read = [names[place] for place in halves.values]
        return replace(route, cached=_Cached(halves, cache, results, read, doubtful))

    def _graph_of(
        self, call: Call, static: Collection[int], traced: ClosedJaxpr, with_others: bool
    ) -> tuple[StepGraph, list[str], set[str]]:
        """The graph of a traced call, the name of each operand, and the doubtful names."""
        places = [place for place in range(len(call.leaves)) if place not in static]
        variables = dict(zip(places, traced.jaxpr.invars, strict=True))
        paths, arguments = call.paths(), call.places()
        names = {var: _name_of(paths[place]) for place, var in variables.items()}
        in_batch = {p for each in self._batch for name in each for p in arguments.get(name, ())}
        batch = [var for place, var in variables.items() if place in in_batch]
        if not any(var.aval.shape and var.aval.size for var in batch):
            raise Uncut("the arguments that batch= names hold no examples")
        find = ItemFinder(self._run.items)
        items = {
            var: item
            for place, var in variables.items()
            if place not in in_batch and (item := find(paths[place], call.leaves[place]))
        }
        copies = Counter(item.path for item in items.values())
        others = [var for p, var in variables.items() if p not in in_batch and var not in items]
        doubtful = [*others, *(var for var in items if copies[items[var].path] > 1)]
        steady = [var for var in items if _is_steady(items[var])] + (others if with_others else [])
        steady = [var for var in steady if names[var] not in self._restless]
        graph = StepGraph(inlined(traced, checkpoints=True), items, steady, batch, names)
        return graph, list(names.values()), {names[var] for var in doubtful}

    def _note_uncut(self, reason: object) -> None:
        self._notes[f"The step ran as it is written: {reason}."] = None


class ItemFinder:
    """Finds the block's value behind an argument's leaf: by its array, or by the end of its path.

    A wrong guess costs only time, since an entry is found by the contents of what the prefix reads.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self._by_array = {id(jax_value(item.value).get()): item for item in items}
        self._by_path = {path: item for item in items for path in (item.path, *item.aliases)}

    def __call__(self, keys: KeyPath, leaf: object) -> Item | None:
        if id(leaf) in self._by_array:
            return self._by_array[id(leaf)]
        for item in map(self._by_path.get, path_endings(keys)):
            if item and jax_value(item.value).get().shape == getattr(leaf, "shape", None):
                return item
        return None


def _is_steady(item: Item) -> bool:
    """A free buffer counts as steady until it is seen to change."""
    return not item.state.free or item.value.nature == "buffer"


def _name_of(keys: KeyPath) -> str:
    """A leaf as a user would reach it, such as `args[1].count`."""
    start = ("args", "kwargs", "modules")[keys[0].idx]
    return start + jax.tree_util.keystr(keys[1:])


def _device_of(leaves: Sequence[object]) -> Hashable:
    """The one device that holds a call's arrays, as a set. It is empty if all are on the host."""
    if jax.config.jax_disable_jit:
        raise Uncut("jit is disabled")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise Uncut("it was called inside another transformation, such as jit or scan")
    shardings = {leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array)}
    devices = frozenset(device for sharding in shardings for device in sharding.device_set)
    if len(devices) > 1:
        raise Uncut("its arrays lie on several devices")
    return devices


def _batch_arguments(step: Step, batch: Argument | Sequence[Argument]) -> list[set[Argument]]:
    """For each argument that holds examples, its position and its name, as far as it has them."""
    given = cast(list[Argument], list(batch) if isinstance(batch, tuple | list) else [batch])
    if not given or not all(
        type(each) is str or (type(each) is int and each >= 0) for each in given
    ):
        raise EngineError(
            "batch takes the position or the name of the argument that holds the examples, such as "
            f'2 or "x", or several of them, not {batch!r:.60}.'
        )
    parameters: Mapping[str, inspect.Parameter] = inspect.signature(step).parameters
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    positional = [name for name, each in parameters.items() if each.kind in kinds]
    both: list[set[Argument]] = [{place, name} for place, name in enumerate(positional)]
    return [next((names for names in both if each in names), {each}) for each in given]
