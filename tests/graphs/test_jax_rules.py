"""What the rules of JAX's primitives call apart is apart, and the usual uses are accepted.

Every axis is as long as the batch, so that no shape can tell where the examples are.
"""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
pytest.importorskip("flax")

import jax.numpy as jnp  # noqa: E402
from jax import ad_checkpoint, lax  # noqa: E402

from unifreeze.backend import Cause  # noqa: E402
from unifreeze_jax._prefix._batch_axis import BatchTracker, equations_in  # noqa: E402
from unifreeze_jax._prefix._batch_rules import IDENTITIES, RULES  # noqa: E402

N = 4
ANY = 0, 1, 2
RNG = np.random.default_rng(0)
X = RNG.uniform(0.1, 0.9, (N, N, N)).astype("float32")
W = RNG.normal(size=(N, N)).astype("float32")
ORDER = [2, 0, 3, 1]
PICKS = np.array([3, 0, 0, 2])


def whole(x):
    return (x * 1000).astype("int32")


def indices(x):
    return jnp.abs(whole(x)) % 2


def tracked(function, size):
    """The first stop of a function of a batch, the facts of its results, and its primitives."""
    closed = jax.make_jaxpr(function)(X[:size])
    jaxpr, tracker = closed.jaxpr, BatchTracker(size)
    facts = dict(zip(jaxpr.constvars, map(tracker.constant, closed.consts), strict=True))
    facts[jaxpr.invars[0]] = tracker.argument("x", jaxpr.invars[0], has_rows=True)
    stop = next(iter(tracker.follow(jaxpr.eqns, facts).values()), None)
    names = {inner.primitive.name for each in jaxpr.eqns for inner in equations_in(each)}
    return stop, [facts[var] for var in jaxpr.outvars], names


def by_example(array, batch):
    """An array with its examples on the first axis, given where the rules say that they are."""
    array = np.moveaxis(np.asarray(array), batch.axis, 0)
    return np.moveaxis(array.reshape(-1, N, batch.stride, *array.shape[1:]), 1, 0)


def assert_apart(functions):
    """Each example keeps its result in another place, and beside an example of NaN."""
    run = jax.jit(lambda x: [jax.tree.leaves(function(x)) for function in functions])
    spoilt = X.copy()
    spoilt[1] = np.nan
    for function, *outputs in zip(functions, run(X), run(X[ORDER]), run(spoilt), strict=True):
        stop, facts, _ = tracked(function, N)
        assert stop is None
        for fact, *arrays in zip(facts, *outputs, strict=True):
            plain, moved, beside_nan = (by_example(array, fact.batch) for array in arrays)
            np.testing.assert_allclose(moved, plain[ORDER], rtol=1e-5, atol=1e-5)
            np.testing.assert_array_equal(beside_nan[[0, 2, 3]], plain[[0, 2, 3]])


def digests(function, size):
    stop, facts, _ = tracked(function, size)
    assert stop is None
    return [fact.digest for fact in facts]


def on_axis(function, axis):
    return lambda x: function(jnp.moveaxis(x, 0, axis))


def unary(name, prepare=lambda x: x):
    return [(lambda x: getattr(lax, name)(prepare(x)), ANY)]


def binary(name, prepare=lambda x: x):
    return [(lambda x: getattr(lax, name)(prepare(x), prepare(1 - x)), ANY)]


def over_an_axis(function):
    return [(lambda x: function(x, 0), (1, 2)), (lambda x: function(x, 2), (0, 1))]


def reduction(name, prepare=lambda x: x):
    return over_an_axis(lambda x, axis: getattr(lax, name)(prepare(x), (axis,)))


def window(start, operation):
    def pool(size=(1, 1, 1), strides=(1, 1, 1), padding="VALID", **dilation):
        return lambda x: lax.reduce_window(x, start, operation, size, strides, padding, **dilation)

    return [
        (pool(size=(1, 2, 1), padding="SAME"), (0, 2)),
        (pool(strides=(2, 1, 1), padding=[(0, 0), (0, 0), (1, -1)]), (1,)),
        (pool(base_dilation=(1, 1, 2)), (0, 1)),
    ]


def scatter(method):
    def write(x, where, values):
        return getattr(x.at[where], method)(values)

    return [
        (lambda x: write(x, np.s_[:, PICKS[:2]], x[:, :2] * 2), (0, 2)),
        (lambda x: write(x, np.s_[np.array([1, 0, 3, 2])], 0.5), (1, 2)),
        (jax.vmap(lambda x: write(x, indices(x[0, 0]), x[1] * 2)), (0,)),
    ]


def convolve(x, **groups):
    return lax.conv_general_dilated(
        x, np.stack([W, -W]), (1,), "SAME", dimension_numbers=("WNC", "WIO", "CWN"), **groups
    )


def bound(name):
    """Of a primitive that no function of `lax` gives."""
    found = vars(jax.extend.core.primitives).values()
    primitive = next(each for each in found if getattr(each, "name", None) == name)
    return [(lambda x: primitive.bind(x, 1 - x), ANY)]


def sharded(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("all",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return lax.with_sharding_constraint(x, sharding)


UNARY = """abs neg sign square sqrt rsqrt cbrt ceil floor round exp exp2 expm1 log log1p logistic
erf erfc erf_inv sin cos tan asin acos atan lgamma digamma sinh cosh tanh asinh atanh is_finite
stop_gradient optimization_barrier"""
BINARY = "add sub mul div rem max min pow atan2 complex eq ne lt le gt ge"
SHIFTS = "shift_left", "shift_right_logical", "shift_right_arithmetic"
CUMULATIVE = "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"

# For each primitive, functions of three axes, and the axes on which they keep a batch apart.
CASES = {
    **{name: unary(name) for name in UNARY.split()},
    **{name: binary(name) for name in BINARY.split()},
    **{name: unary(name, lambda x: x * (1 + 2j)) for name in ("conj", "real", "imag")},
    **{name: binary(name, lambda x: whole(x) % 7) for name in SHIFTS},
    **{name: binary(f"bitwise_{name}", whole) for name in ("and", "or", "xor")},
    **{name: bound(name) for name in ("add_any", "eq_to", "lt_to", "le_to")},
    **{name: over_an_axis(getattr(lax, name)) for name in CUMULATIVE},
    **{f"reduce_{name}": reduction(f"reduce_{name}") for name in ("sum", "prod", "max", "min")},
    **{f"reduce_{name}": reduction(f"reduce_{name}", whole) for name in ("and", "or", "xor")},
    "acosh": unary("acosh", lambda x: x + 1),
    "not": unary("bitwise_not", whole),
    "argmax": over_an_axis(jnp.argmax),
    "argmin": over_an_axis(jnp.argmin),
    "bitcast_convert_type": [
        (lambda x: lax.bitcast_convert_type(x, "uint8"), ANY),
        (lambda x: lax.bitcast_convert_type(whole(x[:, :, :2]).astype("int16"), "int32"), (0, 1)),
    ],
    "broadcast_in_dim": [
        (lambda x: lax.broadcast(x, (N,)), ANY),
        (lambda x: x * jnp.broadcast_to(x[:, :1], x.shape), (0, 2)),
    ],
    "clamp": [(lambda x: lax.clamp(0.3, x, 0.6), ANY)],
    "concatenate": over_an_axis(lambda x, axis: lax.concatenate([x, jnp.ones_like(x)], axis)),
    "conv_general_dilated": [(convolve, (1,)), (lambda x: convolve(x, batch_group_count=2), ())],
    "convert_element_type": [(whole, ANY)],
    "copy": [(jnp.copy, ANY)],
    "device_put": [(jax.device_put, ANY)],
    "dot_general": [
        (lambda x: x @ W, (0, 1)),
        (lambda x: jnp.tensordot(W, x, (1, 0)), (1, 2)),
        (lambda x: jnp.einsum("ibk,jbk->bij", x, x), (1,)),
        (lambda x: jnp.einsum("bij,bj->bi", x, W), (1,)),
    ],
    "dynamic_slice": [(lambda x: lax.dynamic_slice(x, (1, 1, 1), (len(x), 2, x.shape[2])), (0, 2))],
    "dynamic_update_slice": [(lambda x: lax.dynamic_update_slice(x, -x[:, :2], (1, 1, 1)), (0, 2))],
    "fft": [(jnp.fft.rfft, (0, 1)), (jnp.fft.fft2, (0,))],
    "gather": [
        (lambda x: jnp.take(W, indices(x), 0), ANY),
        (lambda x: x[PICKS], (1, 2)),
        (lambda x: jnp.take_along_axis(x, indices(x), 1), (0, 2)),
        (lambda x: x[:2, PICKS], (2,)),
    ],
    "integer_pow": [(lambda x: x**3, ANY)],
    "iota": over_an_axis(lambda x, axis: x + lax.broadcasted_iota("float32", x.shape, axis)),
    "name": [(lambda x: ad_checkpoint.checkpoint_name(x, "kept"), ANY)],
    "pad": [
        (lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]), (1, 2)),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (0, 0, 1)]), (0, 1)),
    ],
    "reduce": over_an_axis(lambda x, axis: lax.reduce(x, 0.0, lambda a, b: b + a, (axis,))),
    "reduce_precision": [(lambda x: lax.reduce_precision(x, 5, 3), ANY)],
    "reduce_window": window(0.0, lambda a, b: b + a),
    "reduce_window_max": window(-np.inf, lax.max),
    "reduce_window_min": window(np.inf, lax.min),
    "reduce_window_sum": window(0.0, lax.add),
    "reshape": [
        (lambda x: x.reshape(-1), ANY),
        (lambda x: x.reshape(-1, x.shape[2]).reshape(x.shape), ANY),
        (lambda x: x.reshape(len(x), 2, -1), (0, 2)),
        (lambda x: lax.reshape(x, (x.size,), (2, 0, 1)), ANY),
    ],
    "rev": over_an_axis(jnp.flip),
    "scatter": scatter("set"),
    "scatter-add": scatter("add"),
    "scatter-max": scatter("max"),
    "scatter-min": scatter("min"),
    "scatter-mul": scatter("mul"),
    "scatter-sub": scatter("subtract"),
    "select_n": [(lambda x: jnp.where(x > 0.5, x, 0), ANY)],
    "sharding_constraint": [(sharded, ANY)],
    "slice": [(lambda x: x[1:], (1, 2)), (lambda x: lax.slice_in_dim(x, 0, N, 2, 2), (0, 1))],
    "sort": over_an_axis(lambda x, axis: lax.sort((x, -x), axis)),
    "split": over_an_axis(lambda x, axis: jnp.split(x, 2, axis)),
    "squeeze": [(lambda x: x[:, :1].squeeze(1), (0, 2))],
    "stack": [(lambda x: jnp.stack([x, -x], 1), ANY)],
    "tile": [
        (lambda x: jnp.tile(x, (2, 1, 1)), ANY),
        (lambda x: x + jnp.tile(W, (len(x), 1, 1)), (0,)),
    ],
    "top_k": [(lambda x: lax.top_k(x, N), (0, 1))],
    "transpose": [(lambda x: x.transpose(1, 2, 0), ANY)],
    "unstack": over_an_axis(lambda x, axis: jnp.unstack(x, axis=axis)),
}
# Older JAX writes these with other primitives.
NEWER = {name for name in ("stack", "tile", "unstack") if not hasattr(lax, f"{name}_p")}


@pytest.mark.parametrize("name", sorted({*RULES, *IDENTITIES}))
def test_a_rule_accepts_the_axes_on_which_examples_stay_apart(name):
    accepted = []
    for function, axes in CASES[name]:
        for axis in ANY:
            moved = on_axis(function, axis)
            stop, _, primitives = tracked(moved, N)
            assert name in primitives | NEWER
            if axis not in axes:
                assert stop is not None and stop.cause is Cause.MIXING, axis
                continue
            assert digests(moved, N) == digests(moved, 2), axis
            accepted.append(moved)
    assert_apart(accepted)


def recurrent(first, over=1, **options):
    def run(x):
        def step(h, row):
            return jnp.tanh(row + h @ W), h

        return lax.scan(step, first(x), jnp.moveaxis(x, over, 0), **options)

    return run


def relay(last):
    """The examples reach one more part of the carry at each iteration."""

    def run(x):
        def step(carry, _):
            return (x, carry[0], last(carry[1])), None

        return lax.scan(step, (jnp.zeros_like(x),) * 3, length=3)[0]

    return run


def zeros(x):
    return jnp.zeros((len(x), N))


def centred(x):
    return x - x.mean(0)


def with_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: (function(*primals), *tangents))
    return custom


def with_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), None), lambda _, grad: (grad,))
    return custom


def in_scan(function):
    return lambda x: lax.scan(lambda h, _: (function(h), None), x, length=2)[0]


def in_while(function):
    def step(carry):
        return carry[0] + 1, function(carry[1])

    return lambda x: lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]


def in_cond(function):
    return lambda x: lax.cond(jnp.sum(W) < 99, function, jnp.zeros_like, x)


WRAPPERS = [jax.jit, jax.checkpoint, with_jvp, with_vjp, in_scan, in_while, in_cond]

APART = {
    "merged and split": lambda x: (x.reshape(-1, N) @ W).reshape(len(x), -1),
    "merged behind time": lambda x: (x.swapaxes(0, 1).reshape(-1, N) @ W).reshape(N, -1, N),
    "zeros": lambda x: x[:, 0] + zeros(x) @ W,
    "zeros of NumPy": lambda x: x + np.zeros(x.shape, "float32"),
    "merged zeros": lambda x: x.reshape(-1, N) + jnp.ones((len(x) * N, N)),
    "positions": lambda x: x + jnp.asarray(W)[jnp.broadcast_to(jnp.arange(N), x.shape[:2])],
    "recurrent": recurrent(zeros),
    "recurrent backwards": recurrent(zeros, reverse=True),
    "a relay": relay(jnp.sin),
    "reflected": lambda x: jnp.pad(x, [(0, 0), (1, 1), (0, 0)], "reflect"),
    "vmap": jax.vmap(lambda x: jax.nn.softmax(W @ x, 0)),
    **{wrap.__name__: wrap(lambda x: x - x.mean(1, keepdims=True)) for wrap in WRAPPERS},
}


@pytest.mark.parametrize("function", APART.values(), ids=APART)
def test_examples_are_followed_through_shapes_constants_and_bodies(function):
    assert_apart([function])
    assert digests(function, N) == digests(function, 3)


MIXING = {
    "split in pairs": lambda x: x.reshape(-1, N).reshape(2, -1, N),
    "merged and summed": lambda x: x.reshape(-1, N).cumsum(0),
    "two batch axes": lambda x: x + x.swapaxes(0, 1),
    "two strides": lambda x: x.reshape(-1, N) + x.swapaxes(0, 1).reshape(-1, N),
    "a constant by row": lambda x: x[:, 0] + W,
    "positions by row": lambda x: x[:, 0] + jnp.broadcast_to(jnp.arange(N), (N, N)).T,
    "merged positions by row": lambda x: x[:, 0].reshape(-1) + jnp.repeat(jnp.arange(N), N),
    "a table by row": lambda x: jnp.take_along_axis(W, indices(x[:, 0]), 1),
    "a start by example": lambda x: lax.dynamic_slice_in_dim(x, indices(x[0, 0, 0]), 2, 1),
    "a scan over examples": recurrent(zeros, over=0),
    "a first state by row": recurrent(lambda x: W),
    "a carry that turns": in_scan(lambda x: x.swapaxes(0, 1)),
    "a late mean": relay(centred),
    "a carry that grows by row": lambda x: lax.scan(
        lambda h, row: (h + W, row + h), zeros(x), x.swapaxes(0, 1)
    )[1],
    "stacked rows": lambda x: lax.scan(lambda h, rows: (h + rows, None), x[:, 0], X)[0],
    "branches that differ": in_cond(lambda x: x * 0 + X),
    "branches on two axes": lambda x: lax.cond(jnp.sum(W) < 99, jnp.transpose, jnp.sin, x) + x,
    "a loop as long as one example says": lambda x: lax.while_loop(
        lambda h: h[0].sum() < 99, lambda h: h * 2, x
    ),
    **{wrap.__name__: wrap(centred) for wrap in WRAPPERS},
}


@pytest.mark.parametrize("function", MIXING.values(), ids=MIXING)
def test_what_mixes_examples_or_tells_their_places_apart_stops(function):
    assert tracked(function, N)[0].cause is Cause.MIXING


@pytest.mark.parametrize("size", [1, N])
@pytest.mark.parametrize("wrap", [jax.jit, in_scan])
def test_unknown_primitives_and_callbacks_stop(wrap, size):
    def called_back(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    stop = tracked(wrap(lax.bessel_i0e), size)[0]
    assert (stop.cause, stop.name) == (Cause.UNKNOWN, "bessel_i0e")
    assert tracked(wrap(called_back), size)[0].cause is Cause.READ


def test_reading_a_mutable_reference_stops():
    reference = (getattr(jax, "new_ref", None) or jax.array_ref)(jnp.ones(N))
    assert tracked(lambda x: x + reference[...], N)[0].cause is Cause.READ


@pytest.mark.parametrize("name", ["merged and split", "zeros", "zeros of NumPy", "recurrent"])
def test_a_batch_of_one_has_the_digest_of_larger_ones(name):
    assert digests(APART[name], 1) == digests(APART[name], N)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(x),
        lambda x: x + jnp.full(x.shape, len(x)),
        lambda x: x + np.full(x.shape, len(x)),
        lambda x: x + jnp.ones(len(x)).sum(),
        lambda x: x[:, : len(x)],
        lambda x: jnp.roll(x, len(x), 1),
        lambda x: jnp.sin(x) if len(x) > 2 else jnp.cos(x),
        lambda x: lax.scan(lambda h, _: (h * 2, None), x, length=len(x))[0],
        lambda x: lax.while_loop(lambda c: c[0] < len(x), lambda c: (c[0] + 1, -c[1]), (0, x))[1],
        lambda x: lax.cond(len(x) > 2, jnp.sin, jnp.cos, x),
        lambda x: x.at[:, 0].apply(lambda each: each * len(x)),
    ],
)
def test_a_size_that_changes_the_results_stays_in_the_digest(function):
    assert len({digests(function, size)[0] for size in (2, N)}) == 2


def test_functions_that_differ_have_different_digests():
    def nested(pick):
        def outer(h, _):
            return lax.scan(lambda g, _: (pick(g, h) * 2, None), h, length=2)[0], None

        return lambda x: lax.scan(outer, x, length=2)[0]

    functions = [
        *APART.values(),
        *(function for cases in CASES.values() for function, axes in cases[:1] if 0 in axes),
        *(nested(pick) for pick in (lambda inner, outer: inner, lambda inner, outer: outer)),
        *(lambda x, start=start: x[:, start : start + 2] for start in (0, 1)),
        *(lambda x, way=way: jnp.dot(x, W, precision=way) for way in ("default", "highest")),
        lambda x: x @ -W,
    ]
    results = {}
    for function in functions:
        for place, digest in enumerate(digests(function, N)):
            results.setdefault(digest, []).append((function, place))
    for first, *others in results.values():
        for function, place in others:
            expected = jax.tree.leaves(first[0](X))[first[1]]
            np.testing.assert_array_equal(jax.tree.leaves(function(X))[place], expected)
    assert len(results) > len(functions) - 12
