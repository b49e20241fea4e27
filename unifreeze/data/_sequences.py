"""`Sequences`: examples of different lengths, held without their padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unifreeze._errors import DataError
from unifreeze.backend import Rows
from unifreeze.data._batches import in_native_order
from unifreeze.losses._cross_entropy import IGNORED

MASK = "attention_mask"
_IDS = "input_ids", "decoder_input_ids", "token_type_ids", "position_ids"
_OF_TOKENIZERS = MASK, *_IDS, "special_tokens_mask", "offset_mapping"

Numbers = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Ragged:
    """A column whose examples have lengths of their own. `values` holds them end to end."""

    values: Numbers
    lengths: NDArray[np.intp]

    @cached_property
    def starts(self) -> NDArray[np.intp]:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max())

    def __len__(self) -> int:
        return len(self.lengths)

    def example(self, row: int) -> Numbers:
        return self.values[self.starts[row] :][: self.lengths[row]]

    def padded(self, rows: Rows, width: int, fill: int) -> Numbers:
        """Some examples as one array, each cut to a width or filled up to it."""
        places = np.arange(width)
        real = places < self.lengths[rows, None]
        array = np.full((*real.shape, *self.values.shape[1:]), fill, self.values.dtype)
        array[real] = self.values[(self.starts[rows, None] + places)[real]]
        return array

    def __getitem__(self, rows: Rows) -> Ragged:
        return Ragged(np.concatenate([self.example(row) for row in rows]), self.lengths[rows])


class Sequences:
    """Examples of different lengths, for `fit`, `evaluate`, `predict` and `search`.

    Each batch is padded on the right: to one of a few widths if the model is known to ignore
    padding, and otherwise to its longest example. Token ids are padded with the model's own id,
    "labels" with -100 and other columns with 0, and the model gets an `attention_mask`.
    An index gives one example as a dict, and a slice or an array of indices gives a part.

    Args:
        columns: The model's inputs by name, and the targets as "labels". Each has a list or a
            number for each example. Padding that an "attention_mask" marks is taken off, unless
            a column as long as the padded texts may as well be a vector for each example.
            For a loss function, "labels" may be a dict or a tuple of such columns.

    Example:
        >>> texts = uf.data.Sequences(input_ids=[[5, 6, 7], [8], [9, 5]], labels=[0, 1, 0])
        >>> len(texts[:2]), texts[2]["input_ids"].tolist()
        (2, [9, 5])
    """

    # The labels' dicts and tuples, with the name of a column in the place of each array.
    _nest: object = "labels"

    def __init__(self, **columns: object) -> None:
        inputs = [name for name in columns if name not in (MASK, "labels")]
        if not inputs:
            raise DataError("Sequences needs an input, as in Sequences(**tokenizer(texts)).")
        self._main = "input_ids" if "input_ids" in columns else inputs[0]
        tokens = _ragged(self._main, _examples(self._main, columns[self._main]))
        held: dict[str, Ragged | Numbers] = {self._main: tokens}
        for name, column in columns.items():
            if name == "labels":
                self._nest = _add_labels(held, name, column, tokens)
            elif name != self._main:
                held[name] = _column(name, column, tokens)
        if MASK in held:
            held = _without_padding(held, self._main)
        else:
            held[MASK] = Ragged(np.ones(len(tokens.values), np.int64), tokens.lengths)
        self._columns = held
        if not self._tokens.lengths.all():
            raise _no_token(self._tokens.lengths)

    @property
    def _tokens(self) -> Ragged:
        tokens = self._columns[self._main]
        assert isinstance(tokens, Ragged)
        return tokens

    def __len__(self) -> int:
        return len(self._tokens)

    @overload
    def __getitem__(self, rows: int) -> dict[str, Numbers]: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | Numbers) -> Sequences: ...
    def __getitem__(self, rows: Any) -> dict[str, Numbers] | Sequences:
        if isinstance(rows, int | np.integer):
            return {
                name: column.example(int(rows)) if isinstance(column, Ragged) else column[rows]
                for name, column in self._columns.items()
            }
        chosen = np.arange(len(self))[rows]
        if not len(chosen):
            raise DataError("This part of the Sequences holds no example. Take at least one.")
        return self._holding({name: column[chosen] for name, column in self._columns.items()})

    def __repr__(self) -> str:
        lengths = self._tokens.lengths
        examples = f"{len(self):,} examples of {lengths.min()} to {lengths.max()} tokens"
        return f"<Sequences: {examples}, with {', '.join(self._columns)}>"

    def _labelled(self, y: object) -> Sequences:
        """The same examples with targets that were given beside them."""
        if "labels" in self._columns or self._nest != "labels":
            raise DataError('These Sequences hold "labels" already. Pass them without a y.')
        made = self._holding(dict(self._columns))
        made._nest = _add_labels(made._columns, "labels", y, self._tokens)
        return made

    def _holding(self, columns: dict[str, Ragged | Numbers]) -> Sequences:
        made = object.__new__(Sequences)
        made._main, made._nest, made._columns = self._main, self._nest, columns
        return made


def is_by_token(column: Ragged | Numbers, tokens: Ragged) -> bool:
    """Whether a column has one entry for each token."""
    return isinstance(column, Ragged) and np.array_equal(column.lengths, tokens.lengths)


def _add_labels(
    columns: dict[str, Ragged | Numbers], name: str, given: object, tokens: Ragged
) -> object:
    """Adds a column for each array of some targets. Gives their nest, with the columns' names."""
    if isinstance(given, Mapping):
        return {key: _add_labels(columns, f"{name}.{key}", given[key], tokens) for key in given}
    # A tuple with an entry for each example is one column.
    if isinstance(given, tuple | list) and given and len(given) != len(tokens):
        sizes = (
            len(x) if isinstance(x, Sized) else 0
            for x in given
            if not isinstance(x, Mapping | tuple)
        )
        if all(size == len(tokens) for size in sizes):
            parts = enumerate(given)
            return tuple(_add_labels(columns, f"{name}.{at}", x, tokens) for at, x in parts)
    columns[name] = _column(name, given, tokens)
    return name


def _column(name: str, given: object, tokens: Ragged) -> Ragged | Numbers:
    """A column as one array if all its examples have one shape, unless it follows the tokens."""
    examples = _examples(name, given)
    if len(examples) != len(tokens):
        raise DataError(
            f'"{name}" has {len(examples)} examples, where the input has {len(tokens)}. '
            "Make them equal."
        )
    shapes = [example.shape for example in examples]
    follows = [shape[:1] for shape in shapes] == [(length,) for length in tokens.lengths]
    if follows or len(set(shapes)) > 1:
        return _ragged(name, examples)
    return _signed(np.asarray(examples))


def _examples(name: str, given: Any) -> Sequence[Numbers] | Numbers:
    """Each example of a column, as an array of numbers."""
    if isinstance(given, str | Mapping) or not hasattr(given, "__len__"):
        raise DataError(
            f'"{name}" is a {type(given).__name__}. Give a list with an entry for each example.'
        )
    if not len(given):
        raise DataError("The data holds no example. Pass at least one.")
    if len(getattr(given, "shape", ())) > 1:
        return _numbers(name, given.asnumpy() if hasattr(given, "asnumpy") else given)
    return [_numbers(name, example) for example in given]


def _numbers(name: str, given: ArrayLike) -> Numbers:
    try:
        array = np.asarray(given)
    except ValueError:
        raise DataError(
            f'The tokens of an example in "{name}" differ in shape. Give them one shape.'
        ) from None
    if array.dtype.kind in "OSUMm":
        raise DataError(
            f'"{name}" holds {given!r:.40}, where numbers are needed. Tokenize texts, number the '
            "classes from 0, and leave out what the model does not take."
        )
    return _whole(name, array) if name in _IDS and array.dtype.kind == "f" else array


def _whole(name: str, ids: Numbers) -> Numbers:
    """Ids that came as floats, in a type that every engine takes for ids."""
    wrong = ids[~np.isfinite(ids) | (ids != ids.round())]
    if wrong.size:
        raise DataError(
            f'"{name}" holds {wrong[0]}, where whole numbers are needed. Pass token ids, '
            "or give other inputs another name."
        )
    return ids.astype(np.int64)


def _ragged(name: str, examples: Sequence[Numbers] | Numbers) -> Ragged:
    for row, example in enumerate(examples):
        if not example.ndim:
            raise DataError(
                f'Example {row} of "{name}" is one number, where a list is needed. '
                "For one text, pass tokenizer([text])."
            )
    filled = [example for example in examples if len(example)]  # NumPy takes [] for floats
    if len({example.shape[1:] for example in filled}) > 1:
        raise DataError(f'The examples of "{name}" differ in more than their length. Resize them.')
    values = np.concatenate(filled) if filled else np.zeros(0, np.int64)
    return Ragged(_signed(values), np.array([len(example) for example in examples], np.intp))


def _signed(array: Numbers) -> Numbers:
    """Whole numbers in a type that holds -100 and any token's id, and that every engine takes."""
    narrow = array.dtype.kind == "u" or (array.dtype.kind == "i" and array.itemsize < 4)
    return array.astype(np.int64) if narrow else np.asarray(in_native_order(array))


def _without_padding(
    columns: dict[str, Ragged | Numbers], main: str
) -> dict[str, Ragged | Numbers]:
    """The columns without the positions that the mask excludes at either end of an example."""
    mask, tokens = columns[MASK], columns[main]
    assert isinstance(tokens, Ragged)
    if not (isinstance(mask, Ragged) and is_by_token(mask, tokens) and mask.values.ndim == 1):
        raise DataError(f'"{MASK}" needs one number for each token. Mend it, or leave it out.')
    if (mask.values < 0).any():
        raise DataError(
            f"The {MASK} holds {mask.values.min()}, so it seems to be one that is added to the "
            "scores. Give 1 for each token and 0 for padding, or leave it out."
        )
    if mask.values.all():
        return columns
    kept = np.zeros(len(mask.values), bool)
    lengths = np.zeros_like(mask.lengths)
    for row, start in enumerate(mask.starts):
        if (real := start + np.flatnonzero(mask.example(row))).size:
            kept[real[0] : real[-1] + 1] = True
            lengths[row] = real[-1] + 1 - real[0]
    if not lengths.all():
        raise _no_token(lengths)
    following = {
        name: column
        for name, column in columns.items()
        if isinstance(column, Ragged) and is_by_token(column, tokens)
        if not name.startswith("decoder_")  # which may have been padded to the same width
    }
    by_token = {main, *_OF_TOKENIZERS}
    labels = following.get("labels")
    if labels and _are_by_token(labels.values, tokens.values, kept):
        by_token.add("labels")
        if (labels.values[~kept] != IGNORED).any():
            columns = columns | {"labels": _ignoring(labels, ~kept)}
    if tokens.lengths.min() == tokens.longest and following.keys() - by_token:
        # Such a column may as well be a vector for each example. As it was given, both are right.
        return columns
    if labels and "labels" not in by_token:
        raise labelled_padding()
    return columns | {name: Ragged(each.values[kept], lengths) for name, each in following.items()}


def _are_by_token(labels: Numbers, ids: Numbers, kept: NDArray[np.bool_]) -> bool:
    """Whether the labels of padding are ignored ones, or all labels that count copy the ids."""
    counted = labels != IGNORED
    copies = labels.shape == ids.shape and (labels == ids)[counted].all()
    return bool(copies or not counted[~kept].any())


def _ignoring(labels: Ragged, places: NDArray[np.bool_]) -> Ragged:
    values = labels.values.copy()
    values[places] = IGNORED
    return Ragged(values, labels.lengths)


def _no_token(lengths: NDArray[np.intp]) -> DataError:
    return DataError(f"Example {lengths.argmin()} has no token. Leave it out, or give it one.")


def labelled_padding() -> DataError:
    return DataError(
        f'"labels" has targets for the padding, where the {MASK} is 0. '
        "Set them to -100, or tokenize without padding."
    )
