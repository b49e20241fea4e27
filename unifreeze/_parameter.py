"""`Parameter`: a live view of one value."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._dtypes import numpy_type
from unifreeze._errors import DataError, SelectionError, require_whole
from unifreeze._policy._rules import Rule, parse_axis
from unifreeze._policy._selectors import Selectable
from unifreeze._state import choose, explain
from unifreeze._tree._axes import axis_of
from unifreeze._tree._commit import Changes, commit
from unifreeze._tree._decide import decide, turned
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Use
from unifreeze._tree._types import make_room


class Parameter(Selectable):
    """One value of a model: a weight, a statistic or a buffer. Get it from a `Block`.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> bias = net.freeze("body")["body.bias"]
        >>> bias.shape, bias.role, bias.frozen
        ((8,), 'bias', True)
    """

    def __init__(self, place: Place, use: Use) -> None:
        self._place: Place = place.at(use.node.path, use.node.layer)
        self._use = use

    @property
    def path(self) -> str:
        """The dotted path from the root of the model."""
        return self._use.path

    @property
    def aliases(self) -> tuple[str, ...]:
        """The other paths of a tied value."""
        return tuple(use.path for use in self._ties() if use.path != self.path)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of `numpy()`, or None while a lazy layer has none."""
        return self._live().value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""
        return numpy_type(self._live().value.dtype)

    @property
    def size(self) -> int:
        """The number of elements, or 0 while a lazy layer has none."""
        shape = self.shape
        return 0 if shape is None else math.prod(shape)

    @property
    def role(self) -> str:
        """weight, bias, norm_weight, norm_bias, embedding, statistic, buffer or other."""
        return self._live().role

    @property
    def was_loaded(self) -> bool:
        """Whether it came from a load. Training does not clear this."""
        return self._live().entry.record.loaded

    @property
    def trainable(self) -> bool:
        """Whether some of it gets gradients. Never true of statistics and buffers."""
        entry = self._live().entry
        return entry.learnable and entry.state.free

    @property
    def frozen(self) -> bool:
        """Whether none of it may change."""
        return not self._live().entry.state.free

    @property
    def trainable_rows(self) -> list[int] | None:
        """The rows that train, or None unless rows differ."""
        rows = self._live().entry.state.rows
        return None if rows is None else list(rows)

    @property
    def trainable_axis(self) -> int | None:
        """The axis along which `trainable_rows` lie, or None unless rows differ."""
        state = self._live().entry.state
        return None if state.rows is None else state.axis

    @property
    def reason(self) -> str:
        """One sentence on which default, call or rule put it in its state."""
        entry = self._live().entry
        return explain(entry.record, entry.state, entry.learnable)

    @property
    def native(self) -> Any:
        """The engine's own object."""
        return self._live().value.native

    def numpy(self) -> NDArray[Any]:
        """A copy of the value."""
        self._known_shape()
        return self._use.value.read()

    def assign(self, array: Any) -> None:
        """Overwrite the value, frozen or not, with a NumPy or native array of its shape."""
        shape = self._known_shape()
        array = self._place.backend.to_numpy(array)
        if array.shape != shape or array.dtype.kind in "OSU":
            raise DataError(
                f'"{self.path}" takes numbers of shape {shape}, '
                f"not {array.dtype} of shape {array.shape}."
            )
        make_room(self._use.entry, array)
        self._use.value.write(array.astype(self.dtype, copy=False))
        # The commit stops a running fit from using what it computed from the old value.
        commit({self._use.entry: self._use.entry.record})

    def grow(self, n: int, *, axis: int | str | None = None) -> Parameter:
        """Append `n` trainable rows along `axis`, each the mean of the old ones. Ties are kept.

        In a model of transformers, the config's `vocab_size` and labels follow.

        Args:
            n: How many to add.
            axis: As for `Block.freeze`. "out" adds classes to a head. An embedding needs none.

        Example:
            >>> table = uf.build(uf.nn.Embedding(5, 2), engine="torch").freeze()["weight"]
            >>> table.grow(2).trainable_rows
            [5, 6]
        """
        shape = self._known_shape()
        if not shape or not self._use.entry.learnable:
            raise DataError(f'"{self.path}" cannot grow: only learnable values with rows can.')
        if self._use.kind == "norm" and any(u.role == "statistic" for u in self._use.node.uses):
            raise DataError(f'"{self.path}" cannot grow without its statistics. Replace the norm.')
        require_whole("The number of new rows", n, 1, DataError)
        uses = self._ties()
        at = axis_of(self._use, parse_axis(axis))
        if at is None or not self._use.value.takes_rows(at):
            raise DataError(f'"{self.path}" cannot grow along the axis {axis!r}. Name another.')
        entry = uses[0].entry
        old = self.numpy()
        record = turned(self._use, entry.record, at)
        # The mean keeps the new tokens' logits among the old ones, so outputs barely move.
        mean = old.mean(axis=at, keepdims=True, dtype=np.float64).astype(old.dtype)
        grown = np.concatenate([old, mean.repeat(n, axis=at)], axis=at)
        for use in uses:
            use.value.resize(grown)
        if at == 0:
            self._place.backend.note_growth(self._place.root, self._use.value, shape[0])
        rows = frozenset(range(shape[at], shape[at] + n))
        commit({entry: choose(record, True, f'grow({n}) on "{self.path}"', rows, at)})
        return self

    def freeze(self, *, rows: object = None, axis: int | str | None = None) -> Parameter:
        """Freeze the value, or some of its rows."""
        return self._apply(Rule.of(False, (), rows, axis))

    def unfreeze(self, *, rows: object = None, axis: int | str | None = None) -> Parameter:
        """Release the value, or some of its rows."""
        return self._apply(Rule.of(True, (), rows, axis))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        state = "frozen" if self.frozen else "free"
        if self.trainable:
            state = "trainable"
        return f"<Parameter {self.path} {self.shape} {self.dtype} {self.role}, {state}>"

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self._place, self._use.name)

    @property
    def _key(self) -> Hashable:
        return self._use.value.identity

    def _live(self) -> Use:
        """Its use, from a new scan if other code has untied or replaced the value."""
        self._place.layer()  # raises if the layer has left the model
        use = self._use
        try:
            tied = len({other.value.identity for other in use.entry.uses}) == 1
        except KeyError:  # other code has reparametrised it
            tied = False
        if not tied:
            self._ties()
        return self._use

    def _ties(self) -> list[Use]:
        """Its uses in the model as it is now, which takes a new scan."""
        self._use = _find(self._place, self._use.name)
        return self._use.entry.uses

    def _known_shape(self) -> tuple[int, ...]:
        shape = self.shape
        if shape is None:
            raise DataError(f'"{self.path}" has no data until its layer has run. Call the model.')
        return shape

    def _apply(self, rule: Rule) -> Parameter:
        use = self._live()
        changes: Changes = {}
        decide(rule, {use.entry: use}, f'{rule} on "{self.path}"', changes)
        commit(changes)
        return self


def _find(place: Place, name: str) -> Use:
    for use in place.scope().node.uses:
        if use.name == name:
            return use
    raise SelectionError(
        f'The value "{name}" has left "{place.path}". Take it from the model again.'
    )


def _reopen(place: Place, name: str) -> Parameter:
    return Parameter(place, _find(place, name))
