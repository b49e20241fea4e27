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
from unifreeze_jax._peers import local
from unifreeze_jax._rules import change, moment_names

# (values, gradients with None for the unused, state, numbers of this step) -> (values, state)
Apply = Callable[[list[Any], list[Any], Any, Any], tuple[list[Any], Any]]


class Update:
    """`uf.optim`. `state` is the pytree that passes through the compiled step."""

    def __init__(self) -> None:
        self.state: Any = []
        self._units: Sequence[Unit] = ()
        self._counts = np.zeros(0)
        self._resting: dict[str, dict[str, Any]] = {}
        self._names: list[tuple[str, ...]] = []
        self._values: dict[str, Any] = {}

    def configure(self, work: Work, tensors: list[Any]) -> None:
        held = self._resting | {u.key: self._held(i) for i, u in enumerate(self._units)}
        self._resting = {key: held[key] for key in work.paused if key in held}
        self._values = {key: self._values[key] for key in work.paused if key in self._values}
        self._values |= {unit.key: unit.item.value for unit in work.units}
        self._units = work.units
        self._options = [work.groups[unit.group] for unit in work.units]
        self._names = [moment_names(options) for options in self._options]
        self._groups = np.array([unit.group for unit in work.units])
        self._betas = np.array([options.betas for options in self._options])
        olds = [held.get(unit.key, {}) for unit in work.units]
        self._counts = np.array([old.get("step", 0) for old in olds], np.float64)
        self.state = [
            tuple(old[name] if name in old else _zeros_like(tensor) for name in names)
            for old, names, tensor in zip(olds, self._names, tensors, strict=True)
        ]

    def signature(self) -> Any:
        """All that `function` depends on. Rates arrive as numbers, so they compile nothing."""
        return tuple(replace(options, lr=0.0) for options in self._options)

    def numbers(self, rates: Sequence[float]) -> NDArray[Any]:
        """Each unit's rate and bias corrections, made on the host in double precision."""
        numbers = np.empty((len(self._counts), 3), np.float32)
        numbers[:, 0] = np.asarray(rates)[self._groups]
        numbers[:, 1:] = 1 - self._betas ** (self._counts[:, None] + 1)
        return numbers

    def advance(self, state: Any) -> None:
        self.state = state
        self._counts += 1

    def function(self) -> Apply:
        options = self._options

        def apply(values: list[Any], grads: list[Any], state: Any, numbers: Any) -> Any:
            values, state = list(values), list(state)
            for i, grad in enumerate(grads):
                if grad is not None:
                    corrections = numbers[i, 1], numbers[i, 2]
                    step, state[i] = change(
                        options[i], values[i], grad, state[i], numbers[i, 0], corrections
                    )
                    values[i] = (values[i] + step).astype(values[i].dtype)
            return values, state

        return apply

    def read(self, key: str) -> dict[str, NDArray[Any]]:
        index = self._index(key)
        held = self._resting.get(key, {}) if index is None else self._held(index)
        outward = self._values[key].outward if key in self._values else np.array
        return {n: np.array(v, np.float32) if n == "step" else outward(v) for n, v in held.items()}

    def write(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        index = self._index(key)
        inward = self._values[key].inward if key in self._values else np.asarray
        held = {n: float(v) if n == "step" else jnp.array(inward(v)) for n, v in state.items()}
        if index is None:
            self._resting[key] = held
            return
        self._counts[index] = held.get("step", 0)
        fresh = zip(self._names[index], self.state[index], strict=True)
        self.state[index] = tuple(held.get(name, zeros) for name, zeros in fresh)

    def _index(self, key: str) -> int | None:
        return next((i for i, unit in enumerate(self._units) if unit.key == key), None)

    def _held(self, index: int) -> dict[str, Any]:
        held = dict(zip(self._names[index], self.state[index], strict=True))
        return held | {"step": self._counts[index]} if "exp_avg" in held else held


def _zeros_like(tensor: Any) -> Any:
    # Made on the host, because jnp.zeros compiles a program for every shape.
    sharding = tensor.sharding if getattr(tensor, "committed", False) else None
    return jax.device_put(np.zeros(tensor.shape, tensor.dtype), sharding, may_alias=False)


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
        self.state = jax.tree.map(
            jnp.copy, self._tx.init(dict(zip(self._labels, tensors, strict=True)))
        )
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
        self._refill([old.get(name, leaf) for name, leaf in fresh.items()])

    def signature(self) -> Any:
        return tuple(self._labels)

    def numbers(self, rates: Sequence[float]) -> Any:
        return None

    def function(self) -> Apply:
        labels, tx = list(self._labels), self._tx

        def apply(values: list[Any], grads: list[Any], state: Any, numbers: Any) -> Any:
            pairs = list(zip(labels, values, grads, strict=True))
            params = {label: value for label, value, _ in pairs}
            filled = {label: jnp.zeros_like(v) if g is None else g for label, v, g in pairs}
            updates, state = tx.update(filled, state, params)
            moved = optax.apply_updates(params, updates)
            return [value if g is None else moved[label] for label, value, g in pairs], state

        return apply

    def read(self, key: str) -> dict[str, NDArray[Any]]:
        leaves = [] if key else jax.tree_util.tree_leaves_with_path(self.state)
        return {jax.tree_util.keystr(path): np.array(local(leaf)) for path, leaf in leaves}

    def write(self, key: str, state: Mapping[str, NDArray[Any]]) -> None:
        if not key:
            self._refill([jnp.array(state.get(n, fresh)) for n, fresh in self.read("").items()])

    def _refill(self, leaves: list[Any]) -> None:
        self.state = jax.tree.structure(self.state).unflatten(leaves)

    def _by_owner(self, state: Any) -> dict[tuple[str | None, str], Any]:
        """The leaves of a state, each with the key of the unit that it belongs to, if any."""
        named = {}
        for path, leaf in jax.tree_util.tree_leaves_with_path(state):
            owners = (self._labels.get(getattr(part, "key", "")) for part in path)
            named[next(filter(None, owners), None), jax.tree_util.keystr(path)] = leaf
        return named
