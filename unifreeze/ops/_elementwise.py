"""Operations on each element. Two operands broadcast, and one of them may be a number."""

from collections.abc import Callable

import numpy as np

from unifreeze._errors import DataError
from unifreeze.ops._dispatch import A, Operand, offers, run, type_name


def _unary(name: str, meaning: str) -> Callable[[A], A]:
    def operation(x: A, /) -> A:
        return run(name, (x,))

    _describe(operation, name, meaning)
    return operation


def _binary(name: str, meaning: str) -> Callable[[A | float, Operand], A]:
    def operation(x1: A | float, x2: Operand, /) -> A:
        return run(name, (x1, x2))

    _describe(operation, name, meaning)
    return operation


def _describe(operation: Callable[..., object], name: str, meaning: str) -> None:
    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = meaning


abs = _unary("abs", "`|x|`.")
negative = _unary("negative", "`-x`.")
exp = _unary("exp", "`e ** x`.")
expm1 = _unary("expm1", "`exp(x) - 1`, exact for small `x`.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + x)`, exact for small `x`.")
sqrt = _unary("sqrt", "The square root.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sign = _unary("sign", "-1, 0 or 1.")
floor = _unary("floor", "The next whole number below.")
ceil = _unary("ceil", "The next whole number above.")
isnan = _unary("isnan", "Where `x` is not a number.")
isfinite = _unary("isfinite", "Where `x` is neither infinite nor NaN.")
logical_not = _unary("logical_not", "`not x`.")
relu = _unary("relu", "`max(x, 0)`.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
silu = _unary("silu", "`x * sigmoid(x)`.")
stop_gradient = _unary("stop_gradient", "`x`, through which no gradient flows.")

add = _binary("add", "`x1 + x2`.")
subtract = _binary("subtract", "`x1 - x2`.")
multiply = _binary("multiply", "`x1 * x2`.")
divide = _binary("divide", "`x1 / x2`.")
floor_divide = _binary("floor_divide", "`x1 // x2`.")
remainder = _binary("remainder", "`x1 % x2`, with the sign of `x2`.")
pow = _binary("pow", "`x1 ** x2`.")
maximum = _binary("maximum", "The larger of two.")
minimum = _binary("minimum", "The smaller of two.")
equal = _binary("equal", "`x1 == x2`.")
not_equal = _binary("not_equal", "`x1 != x2`.")
less = _binary("less", "`x1 < x2`.")
less_equal = _binary("less_equal", "`x1 <= x2`.")
greater = _binary("greater", "`x1 > x2`.")
greater_equal = _binary("greater_equal", "`x1 >= x2`.")
logical_and = _binary("logical_and", "`x1 and x2`.")
logical_or = _binary("logical_or", "`x1 or x2`.")
matmul = _binary("matmul", "`x1 @ x2`, over any leading axes.")


def square(x: A, /) -> A:
    """`x * x`."""
    return multiply(x, x)


def gelu(x: A, /, *, approximate: str = "none") -> A:
    """The Gaussian error linear unit: exact, or with `approximate="tanh"` its tanh form."""
    if approximate not in ("none", "tanh"):
        raise DataError(f'approximate takes "none" or "tanh", not {approximate!r}.')
    return run("gelu", (x,), approximate)


def softplus(x: A, /) -> A:
    """`log(1 + exp(x))`, without its overflow."""
    x = multiply(x, 1.0)  # engines differ on whole numbers and truth values
    if offers(x, "softplus"):
        return run("softplus", (x,))
    # Not by `relu` and `abs`, whose kinks would give a wrong gradient at 0.
    positive = greater(x, 0)
    return add(where(positive, x, 0), log1p(exp(where(positive, negative(x), x))))


def where(condition: A, x1: Operand, x2: Operand, /) -> A:
    """`x1` where the condition holds, and `x2` elsewhere."""
    return run("where", (condition, x1, x2))


def clip(x: A, /, min: Operand | None = None, max: Operand | None = None) -> A:
    """`x`, held between two bounds."""
    x = x if min is None else where(less(x, min), min, x)
    return x if max is None else where(greater(x, max), max, x)


def astype(x: A, dtype: object, /) -> A:
    """`x` in another type: a name such as "float32", or an array's `dtype`."""
    return run("astype", (x,), type_name(dtype))


def full_like(x: A, /, fill_value: float) -> A:
    """One number, in the shape and type of `x`."""
    if isinstance(fill_value, list | tuple | np.ndarray) and np.ndim(fill_value):
        raise DataError(
            f"uf.ops.full_like takes one number, not {fill_value!r:.40}. "
            "Spread several with uf.ops.broadcast_to."
        )
    return run("full_like", (x,), fill_value)


def zeros_like(x: A, /) -> A:
    """Zeros in the shape and type of `x`."""
    return full_like(x, 0)


def ones_like(x: A, /) -> A:
    """Ones in the shape and type of `x`."""
    return full_like(x, 1)
