"""Computing in bfloat16, whatever types a model's own code comes up with."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.extend.core.primitives import convert_element_type_p
from jax.tree_util import PyTreeDef

from unifreeze.backend import Batch, Layer, map_leaves
from unifreeze_jax._view._tracing import Adapt, Ran, run

_PRODUCTS = "dot_general", "conv_general_dilated"


def lowered(leaf: Array) -> Array:
    floats = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    return leaf.astype(jnp.bfloat16) if floats else leaf


def run_in(
    precision: str,
    layer: Layer,
    arrays: list[Array],
    batch: Batch,
    seed: Array,
    adapt: Adapt | None,
) -> Ran:
    """`run` in a precision, on weights that have been cast already."""
    if precision == "float32":
        return run(layer, arrays, batch, seed, adapt)

    def attempt(cast: Callable[[Array], Array]) -> Ran:
        named = {n: x if n == "labels" else map_leaves(cast, x) for n, x in batch.named.items()}
        fed = replace(batch, inputs=map_leaves(cast, batch.inputs), named=named)
        return _with_low_products(lambda: run(layer, arrays, fed, seed, adapt))

    try:
        return attempt(_weakly_typed)
    except TypeError:  # it calls a `lax` function, which takes one type only
        return attempt(lowered)


def _weakly_typed(leaf: Array) -> Array:
    """Makes float32 weakly typed, so it is rounded only where it meets bfloat16."""
    if getattr(leaf, "dtype", None) != jnp.float32:  # so indices stay exact
        return leaf
    return convert_element_type_p.bind(leaf, new_dtype=leaf.dtype, weak_type=True, sharding=None)


def _with_low_products(function: Callable[[], Ran]) -> Ran:
    """Runs a function with bfloat16 products. One float32 buffer would promote all after it."""
    treedef: PyTreeDef = None
    constants: list[object] = []  # the result's leaves, with None for the arrays

    def arrays() -> list[Array]:
        nonlocal treedef, constants
        leaves, treedef = jax.tree.flatten(function())
        constants = [None if isinstance(leaf, Array) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, Array)]

    results = iter(jaxpr_as_fun(_rewritten(jax.make_jaxpr(arrays)()))())
    return treedef.unflatten([next(results) if leaf is None else leaf for leaf in constants])


def _rewritten(part: object) -> object:
    """A jaxpr, or a setting that may hold some, with bfloat16 products and the same ends."""
    if type(part) is tuple:
        return tuple(map(_rewritten, part))
    if isinstance(part, ClosedJaxpr) and part.jaxpr is not part:
        return ClosedJaxpr(_rewritten(part.jaxpr), part.consts)
    if not isinstance(part, Jaxpr):
        return part
    equations = []
    for equation in part.eqns:
        types = {var.aval.dtype.name for var in equation.invars if hasattr(var.aval, "dtype")}
        if equation.primitive.name in _PRODUCTS and types - {"bfloat16"} == {"float32"}:
            equations += _low_product(equation)
        else:
            settings = {name: _rewritten(setting) for name, setting in equation.params.items()}
            equations.append(equation.replace(params=settings))
    return part.replace(eqns=equations)


def _low_product(equation: JaxprEqn) -> list[JaxprEqn]:
    def product(*operands: Array) -> Array:
        settings = equation.params | {"preferred_element_type": None}
        result = equation.primitive.bind(*map(lowered, operands), **settings)
        return result.astype(equation.outvars[0].aval.dtype)

    forms = (jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars)
    inner = jax.make_jaxpr(product)(*forms).jaxpr
    ends = zip((*inner.invars, *inner.outvars), (*equation.invars, *equation.outvars), strict=True)
    outer = dict(ends)

    def spliced(variables: Sequence[Var | Literal]) -> list[Var | Literal]:
        return [var if isinstance(var, Literal) else outer.get(var, var) for var in variables]

    return [e.replace(invars=spliced(e.invars), outvars=spliced(e.outvars)) for e in inner.eqns]
