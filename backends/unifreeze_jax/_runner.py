"""The step part of the protocol."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import jax
import numpy as np

from unifreeze import EngineError
from unifreeze.backend import Batch, Feed, Item, Layer, Meter, Peers, Runner, Setup, Stepper
from unifreeze_jax._arrays import Packed
from unifreeze_jax._masks import Finder, split
from unifreeze_jax._own_loop import build_optimizer
from unifreeze_jax._parallel import alone
from unifreeze_jax._peers import find_peers
from unifreeze_jax._stepper import JaxStepper, norm
from unifreeze_jax._tracing import run, structure, values_in
from unifreeze_jax._view import module_of, view_module


class JaxRunner(Runner):
    def __init__(self) -> None:
        # Compiled for each model, and dropped with it.
        self._predictors: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()

    def predict(self, layer: Layer, batch: Batch) -> Any:
        arrays, packed = alone(list(values_in(layer).values())), Packed.of(batch)
        module, signature = module_of(layer), structure(layer)
        if module not in self._predictors or self._predictors[module][0] != signature:
            self._predictors[module] = signature, jax.jit(partial(_predict, ref(module)))
        try:
            output = self._predictors[module][1](arrays, packed)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it branches on its data
            output = _predict(ref(module), arrays, packed)
        return jax.tree.map(np.array, output)

    def stepper(self, setup: Setup) -> Stepper:
        return JaxStepper(setup)

    def peers(self, start: bool) -> Peers | None:
        return find_peers(start)

    def meter(self) -> Meter:
        from unifreeze_jax._counts import JaxMeter  # only benchmarks pay for its imports

        return JaxMeter()

    def optimizer(self, feed: Feed) -> Any:
        return build_optimizer(feed)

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
