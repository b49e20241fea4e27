"""The three parts of the protocol, put together."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import jax
import numpy as np
from flax import nnx

from unifreeze import EngineError
from unifreeze.backend import Backend, Batch, Item, Layer, Meter, Runner, Setup, Stepper
from unifreeze.backend._refusals import refuse_forward
from unifreeze.backend._stepping import norm
from unifreeze_jax._arrays import Packed
from unifreeze_jax._build._builder import JaxBuilder
from unifreeze_jax._functions import JaxArrays
from unifreeze_jax._own_loop._masks import Finder, split
from unifreeze_jax._own_loop._optimizer import build_optimizer
from unifreeze_jax._peers import find_peers
from unifreeze_jax._prefix._split import PrefixStepper
from unifreeze_jax._step._parallel import alone
from unifreeze_jax._view._pytree._model import TreeModel, is_model_tree
from unifreeze_jax._view._tracing import run, structure, values_in
from unifreeze_jax._view._view import module_of, view_module


class JaxRunner(Runner):
    peers, optimizer = staticmethod(find_peers), staticmethod(build_optimizer)

    def __init__(self) -> None:
        # Compiled for each model, and dropped with it. Two, since adapters go off and on.
        self._predictors: WeakKeyDictionary[Any, list[tuple[Any, Any]]] = WeakKeyDictionary()

    def predict(self, layer: Layer, batch: Batch) -> Any:
        arrays, packed = alone(list(values_in(layer).values())), Packed.of(batch)
        module, signature = module_of(layer), structure(layer)
        compiled = self._predictors.setdefault(module, [])
        function = next((function for known, function in compiled if known == signature), None)
        if function is None:
            function = jax.jit(partial(_predict, ref(module)))
            compiled[:] = [*compiled[-1:], (signature, function)]
        try:
            output = function(arrays, packed)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it branches on its data
            output = _predict(ref(module), arrays, packed)
        return jax.tree.map(np.array, output)

    def stepper(self, setup: Setup) -> Stepper:
        return PrefixStepper(setup)

    def meter(self) -> Meter:
        from unifreeze_jax._bench._counts import JaxMeter  # only benchmarks pay for its imports

        return JaxMeter()

    def grad_norms(
        self, layer: Layer, items: Sequence[Item], grads: Any, norm_type: float
    ) -> dict[str, float]:
        if grads is None:
            raise EngineError("JAX keeps no gradients on the model. Call grad_norms(block, grads).")
        find = Finder(layer, items)
        sums: dict[str, Any] = {}
        pairs = zip(jax.tree.leaves_with_path(grads), split(grads, find)[1], strict=True)
        for (keys, grad), slot in pairs:
            if slot is not None and (match := find(keys)):
                sums[match.item.path] = sums.get(match.item.path, 0) + np.asarray(slot.take(grad))
        return {item.path: norm(sums[item.path], norm_type) for item in items if item.path in sums}


def _predict(module: Any, arrays: list[Any], packed: Packed) -> Any:
    return run(view_module(module()), arrays, packed.unpack(), None)[0]


class JaxBackend(Backend):
    name = "jax"
    protocol = 1
    version = jax.__version__
    builder = JaxBuilder()
    runner = JaxRunner()
    arrays = JaxArrays()

    def view(self, native: Any, forward: Any = None) -> Layer | None:
        if not isinstance(native, nnx.Module):
            is_tree = is_model_tree(native, forward)
            return view_module(TreeModel.holding(native, forward)) if is_tree else None
        refuse_forward(forward, "an NNX module")
        return view_module(native)
