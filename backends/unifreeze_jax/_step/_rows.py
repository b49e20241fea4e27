"""Training some rows of a value through a small side table."""

from collections.abc import Sequence
from functools import cache

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from unifreeze_jax._arrays import get_raw, set_raw
from unifreeze_jax._build._layers import Embedding
from unifreeze_jax._layout import Matrix
from unifreeze_jax._view._pins import subclass
from unifreeze_jax._view._view import modules_in


def take_rows(array: Array, rows: Sequence[int], axis: int) -> Array:
    return array[(slice(None),) * axis + (np.asarray(rows),)]


def put_rows(array: Array, rows: Sequence[int], axis: int, side: Array) -> Array:
    # XLA writes a slice in place. Reading by one would make it copy some whole arrays first.
    run = range(rows[0], rows[-1] + 1)
    index = slice(run.start, run.stop) if list(rows) == list(run) else np.asarray(rows)
    return jnp.asarray(array).at[(slice(None),) * axis + (index,)].set(side)


def shorten_lookups(
    model: nnx.Module, joined: Array, table: Array, rows: Sequence[int], sides: Sequence[Array]
) -> None:
    """Lets the embeddings that hold `joined` read `table` and its side tables instead.

    Where nothing else uses the joined table, XLA then drops it and its dense gradient.
    """
    for module in modules_in(model):
        name = {Embedding: "weight", nnx.Embed: "embedding"}.get(type(module))
        variable = vars(module).get(name or "")
        if name and get_raw(variable) is joined and not isinstance(variable, Matrix):
            places = np.full(len(table), -1, np.int32)
            places[np.asarray(rows)] = np.arange(len(rows))
            vars(module)["_side"] = lambda places=places: (table, places, jnp.concatenate(sides))
            method = "look_up" if name == "weight" else "__call__"
            object.__setattr__(module, "__class__", _patched(module.__class__, name, method))


@cache
def _patched(base: type[nnx.Module], name: str, method: str) -> type[nnx.Module]:
    def look_up(self: nnx.Module, ids: Array, *args: object, **kwargs: object) -> Array:
        table, places, side = self._side()
        variable = vars(self)[name]
        joined = get_raw(variable)
        set_raw(variable, table)
        vectors = getattr(base, method)(self, ids, *args, **kwargs)
        set_raw(variable, joined)
        at = jnp.asarray(places)[ids]
        trained = side[jnp.maximum(at, 0)].astype(vectors.dtype)
        return jnp.where((at >= 0)[..., None], trained, vectors)

    return subclass(base, **{method: look_up})
