"""The JAX backend: its view, its builder and its runner, put together."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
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
from unifreeze_jax._ops import JaxArrays
from unifreeze_jax._own_loop._masks import Finder, split
from unifreeze_jax._own_loop._optimizer import build_optimizer
from unifreeze_jax._peers import find_peers
from unifreeze_jax._prefix._split import PrefixStepper
from unifreeze_jax._step._parallel import inference_arrays
from unifreeze_jax._view._pytree._model import TreeModel, is_model_tree
from unifreeze_jax._view._tracing import run, structure, values_in
from unifreeze_jax._view._view import module_of, view_module

# A model's last compiled functions, each with the `structure` that it was traced for.
_Predictors = list[tuple[Hashable, Callable[..., object]]]


class JaxRunner(Runner):
    own_loops = "Wrap a jitted step of your own with unifreeze_jax.fast(step, block, batch=...)."
    peers = staticmethod(find_peers)
    optimizer = staticmethod(build_optimizer)

    def __init__(self) -> None:
        # Compiled for each model, and dropped with it. Two, since adapters go off and on.
        self._predictors: WeakKeyDictionary[nnx.Module, _Predictors] = WeakKeyDictionary()

    def predict(self, layer: Layer, batch: Batch) -> object:
        arrays = inference_arrays(values_in(layer).values())
        packed = Packed.of(batch)
        module = module_of(layer)
        signature = structure(layer)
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
        self, layer: Layer, items: Sequence[Item], grads: object, norm_type: float
    ) -> dict[str, float]:
        if grads is None:
            raise EngineError("JAX keeps no gradients on the model. Call grad_norms(block, grads).")
        find = Finder(layer, items)
        sums: dict[str, jax.Array] = {}
        pairs = zip(jax.tree.leaves_with_path(grads), split(grads, find)[1], strict=True)
        for (keys, grad), slot in pairs:
            if slot is not None and (match := find(keys)):
                sums[match.item.path] = sums.get(match.item.path, 0) + np.asarray(slot.take(grad))
        return {item.path: norm(sums[item.path], norm_type) for item in items if item.path in sums}


def _predict(module: Callable[[], nnx.Module], arrays: list[jax.Array], packed: Packed) -> object:
    return run(view_module(module()), arrays, packed.unpack(), None)[0]


class JaxBackend(Backend):
    name = "jax"
    protocol = 1
    version = jax.__version__
    builder = JaxBuilder()
    runner = JaxRunner()
    arrays = JaxArrays()

    def view(self, native: object, forward: object = None) -> Layer | None:
        if not isinstance(native, nnx.Module):
            is_tree = is_model_tree(native, forward)
            return view_module(TreeModel.holding(native, forward)) if is_tree else None
        refuse_forward(forward, "an NNX module")
        return view_module(native)
