"""NumPy's types by name, among them bfloat16 and the float8 types, which it lacks.

`ml_dtypes` teaches NumPy those, and can take a second to import. So every name that comes from a
file, a user or an engine goes through `numpy_type`. From then on all of NumPy takes that name.
"""

from typing import Any

import numpy as np


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """`np.dtype`, which also knows the types of `ml_dtypes`."""
    try:
        return np.dtype(dtype)
    except TypeError:
        import ml_dtypes  # noqa: F401

    return np.dtype(dtype)


def is_half(dtype: object) -> bool:
    """Whether a type of NumPy or of any engine, or its name, is a float of 16 bits."""
    return str(numpy_type(dtype) if isinstance(dtype, type) else dtype).endswith("float16")
