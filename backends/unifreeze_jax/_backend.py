"""The three parts of the protocol, put together."""

from typing import Any

import jax
from flax import nnx

from unifreeze import EngineError
from unifreeze.backend import Backend, Layer
from unifreeze_jax._builder import JaxBuilder
from unifreeze_jax._runner import JaxRunner
from unifreeze_jax._tree_model import TreeModel, is_model_tree
from unifreeze_jax._view import view_module


class JaxBackend(Backend):
    name = "jax"
    protocol = 1
    version = jax.__version__
    builder = JaxBuilder()
    runner = JaxRunner()

    def view(self, native: Any, forward: Any = None) -> Layer | None:
        if not isinstance(native, nnx.Module):
            is_tree = is_model_tree(native, forward)
            return view_module(TreeModel.holding(native, forward)) if is_tree else None
        if forward is not None:
            raise EngineError("forward= is for pytrees; an NNX module has its own. Leave it out.")
        return view_module(native)
