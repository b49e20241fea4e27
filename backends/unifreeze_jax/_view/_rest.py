"""The NNX Variables of a module that hold no array, such as a count that is a Python number."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from unifreeze.backend._rest import Rest
from unifreeze_jax._arrays import get_raw, is_array, set_raw


class NnxRest(Rest):
    def __init__(self, owner: Any, variables: Mapping[str, Any]) -> None:
        super().__init__(owner)
        self._variables = variables

    def get(self) -> Any:
        held = {name: jax.tree.leaves(get_raw(v)) for name, v in sorted(self._variables.items())}
        return {name: [np.asarray(x) if is_array(x) else x for x in held[name]] for name in held}

    def put(self, tree: Any) -> None:
        for name, variable in self._variables.items():
            leaves = [jax.numpy.asarray(x) if is_array(x) else x for x in tree[name]]
            set_raw(variable, jax.tree.structure(get_raw(variable)).unflatten(leaves))
