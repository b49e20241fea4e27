"""What a step costs, read from the programs that it hands to XLA."""

import gc
import warnings
import weakref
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
from unifreeze_jax._bench._by_value import ValueTracker
from unifreeze_jax._own_loop._fast import ItemFinder
from unifreeze_jax._step._gradients import Gradients
from unifreeze_jax._step._passes import Passes, bodies_of, multiply_adds, read_passes
from unifreeze_jax._step._program import Observer, observers
from unifreeze_jax._view._values import jax_value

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
        made = _arrays_left_by(step) if self._items else []
        programs = _Programs(self._items)
        with _our_programs(programs.watch):
            step()
        return programs.profile(made)

    def observe_loop(
        self, native: object, step: Callable[..., object], args: Sequence[object]
    ) -> tuple[Cost, Profile]:
        before = len(_compiled())
        first: list[NDArray[np.generic]] = []
        made = _arrays_left_by(lambda: first.extend(_floats_in(self.bind(step, args)())))
        copies = _copies_of(args)
        programs = _Programs(self._items, _paths_among(args, copies, self._items))
        with _our_programs(programs.watch):  # those of `fast`, whose cache a trace would not use
            second = _floats_in(step(*copies))
        compilations = (len(_compiled()) - before + 1) // 2
        _require_pure(args, first, second)
        if not programs.read:
            programs = _Programs(self._items, _paths_among(args, args, self._items))
            closed, inputs = _jaxpr_of(step, args)
            programs.add(closed, inputs, _lowered(closed))
        flops = sum(_flops(lowered) + _repeated_flops(jaxpr) for jaxpr, lowered, _ in programs.read)
        gradients = [held for *_, passes in programs.read for held in passes.gradients]
        size = sum(held.nbytes for held in gradients)
        cost = Cost(flops, _UNIT, size, compilations, gradients, _optax_state(args))
        return cost, programs.profile(made)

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

    def watch(self, function: Wrapped, *args: object, compiled: Compiled | None = None) -> object:
        traced = function.trace(*args)
        self.add(traced.jaxpr, jax.tree.leaves(args), traced.lower())
        return (compiled or function)(*args)

    def add(self, closed: ClosedJaxpr, inputs: Sequence[object], lowered: Lowered) -> None:
        self.read.append((closed.jaxpr, lowered, read_passes(closed.jaxpr)))
        if self._items:
            own = {id(jax_value(item.value).get()): item.path for item in self._items}
            self._tracker.read(closed, inputs, {**self._paths, **own})

    def profile(self, made: Sequence[weakref.ref[jax.Array]]) -> Profile:
        """`made` has the arrays that the step before this one left alive."""
        flops = sum(passes.forward_flops for *_, passes in self.read)
        kept = max((passes.activation_bytes for *_, passes in self.read), default=0)
        peaks = (_peak(lowered) for _, lowered, _ in self.read)
        profile = Profile(flops, kept, max(filter(None, peaks), default=None))
        if not self._items:
            return profile
        if _alive(made):
            gc.collect()
        counts = self._tracker.counts
        for array in _alive(made):
            path = self._tracker.results.get((array.shape, array.dtype), "")
            counts.retained_bytes[path] += array.nbytes
        return replace(
            profile,
            notes=(_NEEDLESS,) if counts.needless_work else (),
            retained_bytes=counts.retained_bytes.total(),
            by_value=counts,
        )


def _arrays_left_by(step: Callable[[], object]) -> list[weakref.ref[jax.Array]]:
    """Runs a step. The references are weak, since a Trainer copies an array that others hold."""
    old = weakref.WeakValueDictionary((id(array), array) for array in jax.live_arrays())
    step()
    return [weakref.ref(array) for array in jax.live_arrays() if id(array) not in old]


def _alive(references: Sequence[weakref.ref[jax.Array]]) -> list[jax.Array]:
    arrays = (reference() for reference in references)
    return [array for array in arrays if array is not None and not array.is_deleted()]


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
    if any(map(_is_mutable, jax.tree.leaves(args, is_leaf=_is_mutable))):
        return
    slack = 0 if jax.default_backend() == "cpu" else 1e-5  # only it adds in one order every time
    pairs = zip(first, second, strict=True)
    if not first or not all(np.allclose(a, b, slack, 0, equal_nan=True) for a, b in pairs):
        fault = "gives other results for the same arguments" if first else "returns no array"
        raise EngineError(f"On JAX the step must be traceable, and this one {fault}. {_MAKE_PURE}")


def _jaxpr_of(
    step: Callable[..., object], args: Sequence[object]
) -> tuple[ClosedJaxpr, list[object]]:
    """The step as a pure function, and the arrays that it takes."""
    leaves, treedef = jax.tree.flatten(tuple(args), is_leaf=_is_mutable)
    graphdef, state = nnx.split(list(filter(_is_mutable, leaves)))
    arrays = {at: a for at, a in enumerate(leaves) if isinstance(a, jax.Array | np.ndarray)}

    def pure(arrays: dict[int, jax.Array], state: nnx.State) -> object:
        objects = nnx.merge(graphdef, state, copy=True)
        fresh = iter(objects)
        given = [
            next(fresh) if _is_mutable(x) else arrays.get(at, x) for at, x in enumerate(leaves)
        ]
        return _arrays_in(step(*treedef.unflatten(given))), _arrays_in(nnx.state(objects))

    try:
        return jax.make_jaxpr(pure)(arrays, state), jax.tree.leaves((arrays, state))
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


def _optax_state(args: Sequence[object]) -> list[Held] | None:
    def is_state(part: object) -> bool:
        built = isinstance(part, dict) and part.keys() == {"step", "values"}  # by uf.optim
        return built or (isinstance(part, tuple) and type(part).__module__.startswith("optax."))

    states = list(filter(is_state, jax.tree.leaves(args, is_leaf=is_state)))
    return [Held(None, a.shape, a.nbytes) for a in _arrays_in(states)] if states else None


@cache
def _compiled() -> list[float]:
    """The duration of each compilation so far. Older JAX cannot remove a listener, so one stays."""
    durations: list[float] = []

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.endswith("/backend_compile_duration"):
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return durations
