"""How the user's Optax transformation makes a trainer's updates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from unifreeze import EngineError
from unifreeze._dtypes import is_half
from unifreeze._errors import warn
from unifreeze.backend import Work
from unifreeze.backend._stepping import MASTER
from unifreeze_jax._peers import local
from unifreeze_jax._step._rules import master_of, widened
from unifreeze_jax._step._update import Arrays, Objective, Rule, Update

Params = dict[str, jax.Array]  # the trainable arrays by path, as the transformation sees them

_LOSS = "loss"


class _State(NamedTuple):
    inner: optax.OptState
    masters: Params
    loss: jax.Array  # the mean over the batches of the present update


class NativeUpdate(Update):
    """The user's Optax transformation, over a dict of the trainable arrays by path."""

    def __init__(self, tx: optax.GradientTransformation) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise EngineError(
                f"On JAX the optimizer is one of uf.optim or an Optax transformation such as "
                f"optax.adam(1e-3), not a {type(tx).__name__}."
            )
        super().__init__()
        self._tx = tx
        self._labels: dict[str, str] = {}
        self._known: set[str] = set()
        self._spare: dict[tuple[str | None, str], jax.Array] = {}

    def configure(self, work: Work, tensors: Arrays) -> None:
        old = self._spare | self._by_owner(self.state)
        paths = [unit.item.path for unit in work.units]
        self._labels = {
            f"{path}#{paths[:i].count(path)}" if unit.rows else path: unit.key
            for i, (path, unit) in enumerate(zip(paths, work.units, strict=True))
        }
        params = dict(zip(self._labels, tensors, strict=True))
        masters = {label: widened(t) for label, t in params.items() if is_half(t.dtype)}
        state = _State(self._tx.init(params | masters), masters, np.float32(0))
        # A copy, because a state that holds the values themselves could not be donated.
        self.state = jax.tree.map(jnp.copy, state)
        fresh = self._by_owner(self.state)
        keys = set(self._labels.values())
        shares = any(owner is None and name != _LOSS for owner, name in fresh)
        if old and keys - self._known and shares:
            warn(
                "This Optax state has one step count for all values, so it cannot take newly "
                "trainable ones and restarts. The optimizers of uf.optim do follow."
            )
            old = {(None, _LOSS): old[None, _LOSS]}
        self._known = keys | work.paused
        self._spare = {name: leaf for name, leaf in old.items() if name[0] in work.paused}
        self._refill([old.get(name, leaf).astype(leaf.dtype) for name, leaf in fresh.items()])

    def signature(self) -> tuple[str, ...]:
        return tuple(self._labels)

    def numbers(self, rates: Sequence[float]) -> None:
        return None

    def rule(self) -> Rule:
        return _OptaxRule(self._tx, list(self._labels))

    def read(self, key: str) -> dict[str, NDArray[np.generic]]:
        leaves = [] if key else jax.tree_util.tree_leaves_with_path(self.state)
        return {_name(path): np.array(local(leaf)) for path, leaf in leaves}

    def write(self, key: str, state: Mapping[str, NDArray[np.generic]]) -> None:
        if not key:
            fresh = self.read("").items()
            self._refill([jnp.array(state.get(name, leaf), leaf.dtype) for name, leaf in fresh])

    def _refill(self, leaves: Arrays) -> None:
        self.state = jax.tree.structure(self.state).unflatten(leaves)

    def _by_owner(self, state: _State) -> dict[tuple[str | None, str], jax.Array]:
        """The leaves of a state, each with the key of the unit that it belongs to, if any."""
        named = {}
        for path, leaf in jax.tree_util.tree_leaves_with_path(state):
            owners = (self._labels.get(getattr(part, "key", "")) for part in path)
            named[next(filter(None, owners), None), _name(path)] = leaf
        return named


def _name(path: jax.tree_util.KeyPath) -> str:
    """The name under which a leaf of a `_State` is saved."""
    start = {"inner": "", "masters": MASTER, "loss": _LOSS}[path[0].name]
    return start + jax.tree_util.keystr(path[1:])


class _OptaxRule(Rule):
    """An Optax transformation within a compiled step.

    A schedule-free one takes gradients at other values than those to evaluate. The model always
    holds the latter, so whatever evaluates, saves or freezes it gets those.
    """

    def __init__(self, tx: optax.GradientTransformation, labels: list[str]) -> None:
        self._tx = optax.with_extra_args_support(tx)
        self._labels = labels

    def gradient_point(self, values: Arrays, state: _State) -> Arrays:
        if not _schedule_free(state.inner):
            return values
        return self._like(values, self._params(values, state))

    def note(self, state: _State, loss: jax.Array, share: jax.Array | None) -> _State:
        loss = loss.astype(jnp.float32)
        if share is not None:
            loss = jnp.where(share == 1, loss, state.loss + share * (loss - state.loss))
        return state._replace(loss=loss)

    def apply(
        self, values: Arrays, grads: Arrays, state: _State, numbers: None, objective: Objective
    ) -> tuple[Arrays, _State]:
        params = self._params(values, state)
        updates, inner = self._update(values, params, grads, state, objective)
        moved = optax.apply_updates(params, updates)
        for label, (z, b1) in _schedule_free(inner).items():
            moved[label] = ((moved[label] - (1 - b1) * z) / b1).astype(moved[label].dtype)
        held = self._held(values, state)
        unused = (label for label, grad in zip(self._labels, grads, strict=True) if grad is None)
        moved |= {label: held[label] for label in unused}
        masters = {label: moved[label] for label in state.masters}
        return self._like(values, moved), _State(inner, masters, state.loss)

    def _update(
        self, values: Arrays, params: Params, grads: Arrays, state: _State, objective: Objective
    ) -> tuple[Params, optax.OptState]:
        def filled(grads: Arrays) -> Params:
            pairs = zip(self._labels, grads, strict=True)
            return {label: jnp.zeros_like(params[label]) if g is None else g for label, g in pairs}

        def value_fn(tried: Params) -> jax.Array:
            return objective.loss_at(self._like(values, tried)).astype(jnp.float32)

        extras = {"value": state.loss, "grad": filled(objective.grads), "value_fn": value_fn}
        try:
            return self._tx.update(filled(grads), state.inner, params, **extras)
        except (TypeError, ValueError, AttributeError) as error:
            raise EngineError(
                f"This Optax transformation cannot make an update: {error}. A Trainer gives it "
                "dicts of gradients and values, and value=, grad= and value_fn=. Use one that "
                "needs no more, or write your own loop."
            ) from error

    def _held(self, values: Arrays, state: _State) -> Params:
        """The model's values, with master copies in the place of 16-bit ones."""
        held = dict(zip(self._labels, values, strict=True))
        return held | {label: master_of(held[label], m) for label, m in state.masters.items()}

    def _params(self, values: Arrays, state: _State) -> Params:
        params = self._held(values, state)
        for label, (z, b1) in _schedule_free(state.inner).items():
            params[label] = (b1 * params[label] + (1 - b1) * z).astype(params[label].dtype)
        return params

    def _like(self, values: Arrays, params: Params) -> Arrays:
        pairs = zip(self._labels, values, strict=True)
        return [params[label].astype(value.dtype) for label, value in pairs]


def _schedule_free(state: optax.OptState) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The `z` and `b1` of each value that a schedule-free transformation trains, at any depth."""

    def is_one(part: object) -> bool:
        return isinstance(part, optax.contrib.ScheduleFreeState)

    found = filter(is_one, jax.tree.leaves(state, is_leaf=is_one))
    return {
        label: (z, each.b1)
        for each in found
        for label, z in each.z.items()
        if not isinstance(z, optax.MaskedNode)
    }
