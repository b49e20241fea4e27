"""What a step costs, read from the programs that it hands to XLA."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.stages import Lowered, Wrapped
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Cost, Held, Meter, Profile, Value
from unifreeze_jax._step._gradients import Gradients
from unifreeze_jax._step._passes import bodies_of, multiply_adds, read_passes
from unifreeze_jax._step._program import Observer, observers
from unifreeze_jax._view._values import jax_value

_UNIT = "step FLOPs"
_MAKE_PURE = (
    "Pass it the model, the optimizer state and the batch as arguments, and let it return the "
    "new values and the loss as arrays."
)


class JaxMeter(Meter):
    """Both passes and the update are one program, so its FLOPs are counted whole."""

    def observe(self, native: object, step: Callable[[], object]) -> Cost:
        flops = gradient_bytes = compilations = 0
        compiled = _compiled()

        def watched(function: Wrapped, *args: object) -> object:
            nonlocal flops, gradient_bytes, compilations
            traced = function.trace(*args)
            flops += _flops(traced.lower()) + _repeated_flops(traced.jaxpr.jaxpr)
            before = len(compiled)
            outputs = function(*args)
            compilations += len(compiled) - before
            parts = jax.tree.leaves(outputs, is_leaf=lambda part: isinstance(part, Gradients))
            gradients = jax.tree.leaves([part for part in parts if isinstance(part, Gradients)])
            gradient_bytes = max(gradient_bytes, sum(gradient.nbytes for gradient in gradients))
            return outputs

        with _trainer_programs(watched):
            step()
        return Cost(flops, _UNIT, gradient_bytes, compilations)

    def profile(self, native: object, step: Callable[[], object]) -> Profile:
        flops = [0]
        kept = [0]
        peaks: list[int | None] = []

        def watched(function: Wrapped, *args: object) -> object:
            traced = function.trace(*args)
            passes = read_passes(traced.jaxpr.jaxpr)
            flops.append(passes.forward_flops)
            kept.append(passes.activation_bytes)
            peaks.append(_peak(traced.lower()))
            return function(*args)

        with _trainer_programs(watched):
            step()
        return Profile(sum(flops), max(kept), max(filter(None, peaks), default=None))

    def observe_loop(
        self, native: object, step: Callable[..., object], args: Sequence[object]
    ) -> tuple[Cost, Profile]:
        before = len(_compiled())
        results = [_floats_in(self.bind(step, args)()) for _ in range(2)]
        compilations = (len(_compiled()) - before + 1) // 2
        _require_pure(args, *results)
        closed = _jaxpr_of(step, args)
        passes = read_passes(closed.jaxpr)
        lowered = _lowered(closed)
        size = sum(held.nbytes for held in passes.gradients)
        state = _optax_state(args)
        flops = _flops(lowered) + _repeated_flops(closed.jaxpr)
        cost = Cost(flops, _UNIT, size, compilations, passes.gradients, state)
        return cost, Profile(passes.forward_flops, passes.activation_bytes, _peak(lowered))

    def bind(self, step: Callable[..., object], args: Sequence[object]) -> Callable[[], object]:
        def copy(
            leaf: object,
        ) -> object:  # the step may donate it. An NNX object takes the new array.
            return jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf

        copies = jax.block_until_ready(jax.tree.map(copy, tuple(args), is_leaf=_is_mutable))
        return lambda: jax.block_until_ready(step(*copies))

    def wait(self, values: Sequence[Value]) -> None:
        jax.block_until_ready([jax_value(value).get() for value in values])


@contextmanager
def _trainer_programs(observer: Observer) -> Iterator[None]:
    """Hands each jitted function that a Trainer calls, and its arguments, to `observer`."""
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


def _jaxpr_of(step: Callable[..., object], args: Sequence[object]) -> ClosedJaxpr:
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
        return jax.make_jaxpr(pure)(arrays, state)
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
