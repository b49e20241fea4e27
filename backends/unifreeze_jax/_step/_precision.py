"""Computing in bfloat16, whatever types a model's own code comes up with."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun
from jax.extend.core.primitives import convert_element_type_p

from unifreeze.backend import Batch, Layer, map_leaves
from unifreeze_jax._view._tracing import run

_PRODUCTS = "dot_general", "conv_general_dilated"


def lowered(leaf: Any) -> Any:
    floats = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    return leaf.astype(jnp.bfloat16) if floats else leaf


def run_in(
    precision: str, layer: Layer, arrays: Any, batch: Batch, seed: Any, adapt: Any = None
) -> Any:
    """`run`, on weights that have been cast already."""
    if precision == "float32":
        return run(layer, arrays, batch, seed, adapt)

    def attempt(cast: Callable[[Any], Any]) -> Any:
        named = {n: x if n == "labels" else map_leaves(cast, x) for n, x in batch.named.items()}
        fed = replace(batch, inputs=map_leaves(cast, batch.inputs), named=named)
        return _with_low_products(lambda: run(layer, arrays, fed, seed, adapt))

    try:
        return attempt(_yielding)
    except TypeError:  # it calls a `lax` function, which takes one type only
        return attempt(lowered)


def _yielding(leaf: Any) -> Any:
    """Like a Python number, it is rounded only where it meets bfloat16. Indices stay exact."""
    if getattr(leaf, "dtype", None) != jnp.float32:
        return leaf
    return convert_element_type_p.bind(leaf, new_dtype=leaf.dtype, weak_type=True, sharding=None)


def _with_low_products(function: Callable[[], Any]) -> Any:
    """One float32 statistic or buffer would promote every product after it."""
    held: list[Any] = []

    def arrays() -> list[Any]:
        leaves, treedef = jax.tree.flatten(function())
        held[:] = treedef, [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    results = iter(jaxpr_as_fun(_rewritten(jax.make_jaxpr(arrays)()))())
    return held[0].unflatten([next(results) if leaf is None else leaf for leaf in held[1]])


def _rewritten(part: Any) -> Any:
    """A jaxpr, or a setting that may hold some, with the same types at its ends."""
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


def _low_product(equation: Any) -> list[Any]:
    def product(*operands: Any) -> Any:
        settings = equation.params | {"preferred_element_type": None}
        result = equation.primitive.bind(*map(lowered, operands), **settings)
        return result.astype(equation.outvars[0].aval.dtype)

    forms = (jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars)
    inner = jax.make_jaxpr(product)(*forms).jaxpr
    ends = zip((*inner.invars, *inner.outvars), (*equation.invars, *equation.outvars), strict=True)
    outer = dict(ends)

    def spliced(variables: Any) -> list[Any]:
        return [var if isinstance(var, Literal) else outer.get(var, var) for var in variables]

    return [e.replace(invars=spliced(e.invars), outvars=spliced(e.outvars)) for e in inner.eqns]
