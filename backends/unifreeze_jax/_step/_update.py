"""How a trainer's gradients become new values: PyTorch's arithmetic, or the user's Optax."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze.backend import Unit, Work
from unifreeze.backend.bundled import MASTER, MOMENTS, STEP, is_narrow, living_on
from unifreeze_jax._peers import local
from unifreeze_jax._step._rules import (
    corrections_at,
    master_of,
    state_names,
    state_type,
    stepped,
    widened,
)

# (values, gradients with None for the unused, state, numbers of this step) -> (values, state)
Apply = Callable[[list[Any], list[Any], Any, Any], tuple[list[Any], Any]]


class Update:
    """`uf.optim`. `state` is the pytree that passes through the compiled step."""

    def __init__(self) -> None:
        self.state: Any = []
        self._units: Sequence[Unit] = ()
        self._rates: tuple[Any, Any] = (None, None)
        self._resting: dict[str, dict[str, Any]] = {}
        self._names: list[tuple[str, ...]] = []
        self._values: dict[str, Any] = {}

    def configure(self, work: Work, tensors: list[Any]) -> None:
        held = self._resting | {u.key: self._held(i) for i, u in enumerate(self._units)}
        self._resting = living_on(held, work)
        self._values = living_on(self._values, work) | {u.key: u.item.value for u in work.units}
        self._units = work.units
        self._options = [work.groups[unit.group] for unit in work.units]
        self._names = list(map(state_names, self._options, tensors))
        olds = [self._resting.pop(unit.key, {}) for unit in work.units]
        moments = [
            tuple(_as_state(old.get(name), tensor) for name in names)
            for old, names, tensor in zip(olds, self._names, tensors, strict=True)
        ]
        self.state = moments, jax.device_put(np.array([o.get(STEP, 0) for o in olds], np.int32))

    def signature(self) -> Any:
        """All that `function` depends on. Rates arrive as numbers, so they compile nothing."""
        pairs = zip(self._units, self._options, strict=True)
        return tuple((unit.group, replace(options, lr=0.0)) for unit, options in pairs)

    def numbers(self, rates: Sequence[float]) -> Any:
        """The rates on the device. Sending them costs as much as a small step, so it is rare."""
        if rates != self._rates[0]:
            self._rates = rates, jax.device_put(np.array(rates, np.float32))
        return self._rates[1]

    def function(self) -> Apply:
        options, groups = self._options, [unit.group for unit in self._units]

        def apply(values: list[Any], grads: list[Any], state: Any, rates: Any) -> Any:
            counts = state[1] + np.array([grad is not None for grad in grads], np.int32)
            values, moments = list(values), list(state[0])
            first, second = corrections_at([o.betas for o in options], counts)
            for i, grad in enumerate(grads):
                if grad is not None:
                    values[i], moments[i] = stepped(
                        options[i],
                        values[i],
                        grad,
                        moments[i],
                        rates[groups[i]],
                        (first[i], second[i]),
                    )
            return values, (moments, counts)

        return apply

    def read(self, key: str) -> dict[str, NDArray[Any]]:
        index = self._index(key)
        held = self._resting.get(key, {}) if index is None else self._held(index)
        outward = self._values[key].outward if key in self._values else np.array
        return {n: np.array(v, np.float32) if n == STEP else outward(v) for n, v in held.items()}

    def write(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        index = self._index(key)
        inward = self._values[key].inward if key in self._values else np.asarray
        held = {n: float(v) if n == STEP else jnp.array(inward(v)) for n, v in state.items()}
        if index is None:
            self._resting[key] = held
            return
        moments, counts = self.state[0], np.array(local(self.state[1]))
        fresh = zip(self._names[index], moments[index], strict=True)
        moments[index] = tuple(held.get(name, zeros).astype(zeros.dtype) for name, zeros in fresh)
        counts[index] = held.get(STEP, 0)
        self.state = moments, jax.device_put(counts)

    def _index(self, key: str) -> int | None:
        return next((i for i, unit in enumerate(self._units) if unit.key == key), None)

    def _held(self, index: int) -> dict[str, Any]:
        held = dict(zip(self._names[index], self.state[0][index], strict=True))
        counts = np.array(local(self.state[1]))
        return held | {STEP: counts[index]} if MOMENTS[0] in held else held


def _as_state(old: Any, tensor: Any) -> Any:
    dtype = state_type(tensor)  # the model may have been cast since
    return zeros_like(tensor, dtype) if old is None else old.astype(dtype)


def zeros_like(tensor: Any, dtype: Any = None) -> Any:
    # Made on the host, because jnp.zeros compiles a program for every shape.
    sharding = tensor.sharding if getattr(tensor, "committed", False) else None
    return jax.device_put(np.zeros(tensor.shape, dtype or tensor.dtype), sharding, may_alias=False)


class NativeUpdate(Update):
    """The user's Optax transformation, over a dict of the trainable arrays by path."""

    def __init__(self, tx: Any) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise EngineError(
                f"On JAX the optimizer is one of uf.optim or an Optax transformation such as "
                f"optax.adam(1e-3), not a {type(tx).__name__}."
            )
        super().__init__()
        self._tx = tx
        self._labels: dict[str, str] = {}
        self._known: set[str] = set()
        self._spare: dict[Any, Any] = {}

    def configure(self, work: Work, tensors: list[Any]) -> None:
        old = self._spare | self._by_owner(self.state)
        paths = [unit.item.path for unit in work.units]
        self._labels = {
            f"{path}#{paths[:i].count(path)}" if unit.rows else path: unit.key
            for i, (path, unit) in enumerate(zip(paths, work.units, strict=True))
        }
        # A copy, because a state that holds the values themselves could not be donated.
        params = dict(zip(self._labels, tensors, strict=True))
        masters = {label: widened(t) for label, t in params.items() if is_narrow(t.dtype)}
        self.state = jax.tree.map(jnp.copy, (self._tx.init(params | masters), masters))
        fresh = self._by_owner(self.state)
        keys = set(self._labels.values())
        if old and keys - self._known and any(owner is None for owner, _ in fresh):
            warnings.warn(
                "This Optax state has one step count for all values, so it cannot take newly "
                "trainable ones and restarts. The optimizers of uf.optim do follow.",
                stacklevel=2,
            )
            old = {}
        self._known = keys | work.paused
        self._spare = {name: leaf for name, leaf in old.items() if name[0] in work.paused}
        self._refill([old.get(name, leaf).astype(leaf.dtype) for name, leaf in fresh.items()])

    def signature(self) -> Any:
        return tuple(self._labels)

    def numbers(self, rates: Sequence[float]) -> Any:
        return None

    def function(self) -> Apply:
        labels, tx = list(self._labels), self._tx

        def apply(values: list[Any], grads: list[Any], state: Any, numbers: Any) -> Any:
            pairs = list(zip(labels, values, grads, strict=True))
            params = {label: value for label, value, _ in pairs}
            params |= {label: master_of(params[label], held) for label, held in state[1].items()}
            filled = {k: jnp.zeros_like(params[k]) if g is None else g for k, _, g in pairs}
            updates, inner = tx.update(filled, state[0], params)
            moved = optax.apply_updates(params, updates)
            moved |= {label: params[label] for label, _, grad in pairs if grad is None}
            masters = {label: moved[label] for label in state[1]}
            return [moved[label].astype(v.dtype) for label, v, _ in pairs], (inner, masters)

        return apply

    def read(self, key: str) -> dict[str, NDArray[Any]]:
        leaves = [] if key else jax.tree_util.tree_leaves_with_path(self.state)
        return {_name(path): np.array(local(leaf)) for path, leaf in leaves}

    def write(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        if not key:
            fresh = self.read("").items()
            self._refill([jnp.array(state.get(name, leaf), leaf.dtype) for name, leaf in fresh])

    def _refill(self, leaves: list[Any]) -> None:
        self.state = jax.tree.structure(self.state).unflatten(leaves)

    def _by_owner(self, state: Any) -> dict[tuple[str | None, str], Any]:
        """The leaves of a state, each with the key of the unit that it belongs to, if any."""
        named = {}
        for path, leaf in jax.tree_util.tree_leaves_with_path(state):
            owners = (self._labels.get(getattr(part, "key", "")) for part in path)
            named[next(filter(None, owners), None), _name(path)] = leaf
        return named


def _name(path: Any) -> str:
    """Of a leaf of the pair of Optax's state and the master copies."""
    return MASTER * path[0].idx + jax.tree_util.keystr(path[1:])
