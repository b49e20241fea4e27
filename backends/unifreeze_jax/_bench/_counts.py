"""What a step costs, read from the programs that it hands to XLA."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.stages import Compiled, Lowered, Wrapped
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Cost, Held, Item, Meter, Profile, Value
from unifreeze.backend._meter import growth
from unifreeze_jax._bench._by_value import ValueTracker
from unifreeze_jax._bench._owners import Owners
from unifreeze_jax._own_loop._fast import ItemFinder
from unifreeze_jax._step._gradients import Gradients
from unifreeze_jax._step._passes import Passes, bodies_of, multiply_adds, read_passes
from unifreeze_jax._step._program import Observer, observers
from unifreeze_jax._view._values import jax_value

Form = tuple[tuple[int, ...], object]  # an array's shape and type

_UNIT = "step FLOPs"
_MAKE_PURE = (
    "Pass it the model, the optimizer state and the batch as arguments, and let it return the "
    "new values and the loss as arrays."
)
_NEEDLESS = (
    "Differentiate by the trainable values alone, as unifreeze_jax.partition gives them. A scan is "
    "differentiated whole, so give its frozen rows a scan of their own, or use a Trainer."
)


class JaxMeter(Meter):
    """Both passes and the update are one program, so its FLOPs are counted whole."""

    def __init__(self, items: Sequence[Item] = ()) -> None:
        self._items = items

    def knowing(self, items: Sequence[Item]) -> Meter:
        return JaxMeter(items)

    def observe(self, native: object, step: Callable[[], object]) -> Cost:
        flops = gradient_bytes = compilations = 0

        def watched(function: Wrapped, *args: object, compiled: Compiled | None = None) -> object:
            nonlocal flops, gradient_bytes, compilations
            traced = function.trace(*args)
            flops += _flops(traced.lower()) + _repeated_flops(traced.jaxpr.jaxpr)
            before = len(_compiled())
            outputs = (compiled or function)(*args)
            compilations += len(_compiled()) - before
            parts = jax.tree.leaves(outputs, is_leaf=lambda part: isinstance(part, Gradients))
            gradients = jax.tree.leaves([part for part in parts if isinstance(part, Gradients)])
            gradient_bytes = max(gradient_bytes, sum(gradient.nbytes for gradient in gradients))
            return outputs

        with _our_programs(watched):
            step()
        return Cost(flops, _UNIT, gradient_bytes, compilations)

    def profile(self, native: object, step: Callable[[], object]) -> Profile:
        grown = growth(step, _live_bytes) if self._items else Counter()
        programs = _Programs(self._items)
        with _our_programs(programs.watch):
            step()
        return programs.profile(grown, programs.values())

    def observe_loop(
        self, native: object, step: Callable[..., object], args: Sequence[object]
    ) -> tuple[Cost, Profile]:
        owners = Owners(self._items)
        before = len(_compiled())
        first = _floats_in(self.bind(step, args)())
        copies = _copies_of(args)
        programs = _Programs(self._items, _paths_among(args, copies, self._items))
        with _our_programs(programs.watch):  # those of `fast`, whose cache a trace would not use
            results = step(*copies)
        compilations = (len(_compiled()) - before + 1) // 2
        _require_pure(args, first, _floats_in(results))
        changed = owners.of((results, [nnx.state(each) for each in _mutables_in(args)]))
        grown = growth(lambda: self.bind(step, args)(), _live_bytes) if self._items else Counter()
        if not programs.read:
            programs = _Programs(self._items, _paths_among(args, args, self._items))
            closed, inputs, changed = _jaxpr_of(step, args, owners)
            programs.add(closed, inputs, _lowered(closed), [array for array, _ in changed])
        flops = sum(_flops(lowered) + _repeated_flops(jaxpr) for jaxpr, lowered, _ in programs.read)
        size = sum(held.nbytes for *_, passes in programs.read for held in passes.gradients)
        cost = Cost(flops, _UNIT, size, compilations, (), _optax_state(args, owners))
        return cost, programs.profile(grown, {id(a): item.path for a, item in changed if item})

    def bind(self, step: Callable[..., object], args: Sequence[object]) -> Callable[[], object]:
        copies = _copies_of(args)
        return lambda: jax.block_until_ready(step(*copies))

    def wait(self, values: Sequence[Value]) -> None:
        jax.block_until_ready([jax_value(value).get() for value in values])


class _Programs:
    """The programs of one step. `paths` has the values among its arguments, by their ids."""

    def __init__(self, items: Sequence[Item], paths: Mapping[int, str] | None = None) -> None:
        self.read: list[tuple[Jaxpr, Lowered, Passes]] = []
        self._items, self._paths = items, paths or {}
        self._tracker = ValueTracker(items)
        # The references to results are weak, since a Trainer copies an array that others hold.
        self._pending: list[tuple[Callable[[Sequence[str]], None], list[weakref.ref[object]]]] = []

    def values(self) -> dict[int, str]:
        """The paths of the values, by the ids of the arrays that the model holds now."""
        return {id(jax_value(item.value).get()): item.path for item in self._items}

    def watch(self, function: Wrapped, *args: object, compiled: Compiled | None = None) -> object:
        traced = function.trace(*args)
        lowered = traced.lower()
        outputs = (compiled or function)(*args)
        self.add(traced.jaxpr, jax.tree.leaves(args), lowered, jax.tree.leaves(outputs))
        return outputs

    def add(
        self,
        closed: ClosedJaxpr,
        inputs: Sequence[object],
        lowered: Lowered,
        results: Sequence[object],
    ) -> None:
        self.read.append((closed.jaxpr, lowered, read_passes(closed.jaxpr)))
        if self._items:
            finish = self._tracker.read(closed, inputs, {**self._paths, **self.values()})
            self._pending.append((finish, list(map(weakref.ref, results))))

    def profile(self, grown: Counter[Form], owners: Mapping[int, str]) -> Profile:
        """`grown` is how a step changes the live bytes. `owners` has the results' paths by id."""
        flops = sum(passes.forward_flops for *_, passes in self.read)
        kept = max((passes.activation_bytes for *_, passes in self.read), default=0)
        peaks = (_peak(lowered) for _, lowered, _ in self.read)
        profile = Profile(flops, kept, max(filter(None, peaks), default=None))
        if not self._items:
            return profile
        for finish, results in self._pending:
            finish([owners.get(id(result()), "") for result in results])
        retained: Counter[str] = Counter()
        for form, size in grown.items():
            retained[self._tracker.likely_origin(*form)] += size
        counts = replace(self._tracker.counts, retained_bytes=+retained)
        return replace(
            profile,
            notes=(_NEEDLESS,) if counts.needless_work else (),
            retained_bytes=grown.total(),
            needless_rows=tuple(sorted(self._tracker.needless_rows)),
            by_value=counts,
        )


def _live_bytes() -> Counter[Form]:
    found: Counter[Form] = Counter()
    for array in jax.live_arrays():
        found[array.shape, array.dtype] += array.nbytes
    return found


def _copies_of(args: Sequence[object]) -> Sequence[object]:
    """Arguments that a step may donate. An NNX object is not copied, and takes the new arrays."""

    def copy(leaf: object) -> object:
        return jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf

    return jax.block_until_ready(jax.tree.map(copy, tuple(args), is_leaf=_is_mutable))


def _paths_among(
    args: Sequence[object], copies: Sequence[object], items: Sequence[Item]
) -> dict[int, str]:
    """The paths of the values among a step's arguments, by the ids of their copies."""
    find = ItemFinder(items)
    leaves = jax.tree.leaves_with_path(tuple(args), is_leaf=_is_mutable)
    pairs = zip(leaves, jax.tree.leaves(tuple(copies), is_leaf=_is_mutable), strict=True)
    return {id(copy): item.path for (keys, leaf), copy in pairs if (item := find(keys, leaf))}


@contextmanager
def _our_programs(observer: Observer) -> Iterator[None]:
    """Hands `observer` each call of a program that a Trainer or `fast` has compiled."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def _is_mutable(leaf: object) -> bool:
    return isinstance(leaf, nnx.Pytree)


def _mutables_in(args: Sequence[object]) -> list[nnx.Pytree]:
    return list(filter(_is_mutable, jax.tree.leaves(args, is_leaf=_is_mutable)))


def _arrays_in(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _floats_in(tree: object) -> list[NDArray[np.generic]]:
    """Copies of a tree's float arrays on the host, since a later call may delete them."""
    floats = (a for a in _arrays_in(tree) if jax.dtypes.issubdtype(a.dtype, np.floating))
    return [np.array(array) for array in floats]


def _require_pure(
    args: Sequence[object], first: list[NDArray[np.generic]], second: list[NDArray[np.generic]]
) -> None:
    """Refuses a step whose two calls differ. Tracing it would leave tracers in its hidden state."""
    if _mutables_in(args):
        return
    slack = 0 if jax.default_backend() == "cpu" else 1e-5  # only it adds in one order every time
    pairs = zip(first, second, strict=True)
    if not first or not all(np.allclose(a, b, slack, 0, equal_nan=True) for a, b in pairs):
        fault = "gives other results for the same arguments" if first else "returns no array"
        raise EngineError(f"On JAX the step must be traceable, and this one {fault}. {_MAKE_PURE}")


def _jaxpr_of(
    step: Callable[..., object], args: Sequence[object], owners: Owners
) -> tuple[ClosedJaxpr, list[object], list[tuple[jax.Array, Item | None]]]:
    """The step as a pure function, the arrays that it takes, and its results with their owners."""
    results: list[tuple[jax.Array, Item | None]] = []
    leaves, treedef = jax.tree.flatten(tuple(args), is_leaf=_is_mutable)
    graphdef, state = nnx.split(list(filter(_is_mutable, leaves)))
    arrays = {at: a for at, a in enumerate(leaves) if isinstance(a, jax.Array | np.ndarray)}

    def pure(arrays: dict[int, jax.Array], state: nnx.State) -> object:
        objects = nnx.merge(graphdef, state, copy=True)
        fresh = iter(objects)
        given = [
            next(fresh) if _is_mutable(x) else arrays.get(at, x) for at, x in enumerate(leaves)
        ]
        results.extend(owners.of((step(*treedef.unflatten(given)), nnx.state(objects))))
        return [array for array, _ in results]

    try:
        return jax.make_jaxpr(pure)(arrays, state), jax.tree.leaves((arrays, state)), results
    except Exception as error:  # code that reads values fails in any way on tracers
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise EngineError(
            f"On JAX the step must be traceable, and this one is not ({cause}). {_MAKE_PURE}"
        ) from error


def _lowered(closed: ClosedJaxpr) -> Lowered:
    """The step as one program, which reuses the buffers that the step's own jit donates."""
    jaxpr = closed.jaxpr
    donated: set[Var] = set()
    for equation in jaxpr.eqns:
        flags = zip(equation.invars, equation.params.get("donated_invars", ()), strict=False)
        donated.update(var for var, flag in flags if flag and not isinstance(var, Literal))
    # What the step closes over becomes an argument, or XLA would fold it at compile time.
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = dict.fromkeys(var for var in jaxpr.outvars if not isinstance(var, Literal))
    given = set(inputs)
    outputs = [var for var in made if var not in given]
    names = {"arg_names": ("",) * len(inputs), "result_paths": ("",) * len(outputs)}
    info = jaxpr.debug_info._replace(**names)
    whole = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, debug_info=info)
    places = [at for at, var in enumerate(inputs) if var in donated]
    program = jax.jit(jaxpr_as_fun(ClosedJaxpr(whole, [])), donate_argnums=places)
    avals = (var.aval for var in inputs)
    forms = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    with warnings.catch_warnings(action="ignore"):  # the user's own jit has said what it must
        return program.lower(*forms)


def _flops(lowered: Lowered) -> int:
    # XLA analyses unoptimised programs on the CPU only.
    return int((lowered.cost_analysis() or lowered.compile().cost_analysis()).get("flops", 0))


def _repeated_flops(jaxpr: Jaxpr, mapped: bool = False) -> int:
    """What XLA's count lacks: it has the body of a `scan` once, however long the scan is.

    A body that is `mapped` over devices cannot be lowered alone, so only its products count.
    """
    total = 0
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    for equation in live.eqns:
        name = equation.primitive.name
        bodies = list(bodies_of(equation))
        inside = [_repeated_flops(body, mapped or name.endswith("map")) for body in bodies]
        if name != "scan":
            total += max(inside) if name == "cond" else sum(inside)
            continue
        length, unroll = equation.params["length"], equation.params["unroll"]
        counted = min(length, unroll + length % unroll) if unroll else length
        if mapped:
            once = 2 * sum(map(multiply_adds, bodies[0].eqns)) - inside[0]
        else:
            once = _flops(_lowered(equation.params["jaxpr"]))
        total += (length - counted) * once + length * inside[0]
    return total


def _peak(lowered: Lowered) -> int | None:
    """The buffers that XLA plans for a program, less the arguments that it reuses."""
    plan = lowered.compile().memory_analysis()
    if plan is None:
        return None
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes


def _optax_state(args: Sequence[object], owners: Owners) -> list[Held] | None:
    def is_state(part: object) -> bool:
        built = isinstance(part, dict) and part.keys() == {"step", "values"}  # by uf.optim
        return built or (isinstance(part, tuple) and type(part).__module__.startswith("optax."))

    states = list(filter(is_state, jax.tree.leaves(args, is_leaf=is_state)))
    held = [Held(item and item.value.identity, a.shape, a.nbytes) for a, item in owners.of(states)]
    return held if states else None


@cache
def _compiled() -> list[float]:
    """The duration of each compilation so far. Older JAX cannot remove a listener, so one stays."""
    durations: list[float] = []

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.endswith("/backend_compile_duration"):
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return durations
