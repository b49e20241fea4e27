"""`Sequences` as padded batches for one model, and the few widths that they come in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from unifreeze._digests import array_digest, joined_digest
from unifreeze._errors import DataError
from unifreeze._models._padding import Holds, Reader, follow_tokens, padding_id
from unifreeze._tree._commit import layers_in
from unifreeze._tree._place import Place
from unifreeze._tree._shape_check import IndexCheck
from unifreeze.backend import Batch, Layer, Rows, input_names, leaves_in, map_leaves
from unifreeze.backend._step import Loss
from unifreeze.backend._texts import Texts
from unifreeze.data._batches import (
    Arrays,
    BatchIndices,
    Stream,
    is_own_loss,
    make_batch,
    read_data,
    reads_labels,
    take,
)
from unifreeze.data._sequences import (
    MASK,
    Numbers,
    Ragged,
    Sequences,
    is_by_token,
    labelled_padding,
)
from unifreeze.losses._causal import CausalLM
from unifreeze.losses._cross_entropy import IGNORED
from unifreeze.nn._module import module_of

# An engine that compiles does so for each width, so each list weighs its number against its waste.
BATCH_WIDTHS = (16, 24, *(width << doubled for doubled in range(20) for width in (32, 40, 48)))
TEXT_WIDTHS = (16, *BATCH_WIDTHS[1::2])  # for texts that are grouped by their lengths
_LAST_WIDTHS = tuple(16 << doubled for doubled in range(21))  # for an epoch's one smaller batch
_NEARLY = 0.9  # a width that is this near to the longest example gives way to that one's length


def rounded_up(lengths: Numbers, widths: Sequence[int], longest: int) -> Numbers:
    """The least width for each length. None exceeds `longest`, which the model may not exceed."""
    choices = np.array([*(width for width in widths if width < _NEARLY * longest), longest])
    return choices[np.searchsorted(choices, np.minimum(lengths, longest))]


@dataclass(frozen=True, eq=False)
class PaddedColumn:
    """A ragged column at one width. It has a shape, and indexing it by rows pads them."""

    ragged: Ragged
    fill: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.ragged), self.width, *self.ragged.values.shape[1:]

    def __getitem__(self, rows: Rows) -> Numbers:
        return self.ragged.padded(rows, self.width, self.fill)


@dataclass(frozen=True, kw_only=True)
class Padded(Arrays):
    """Sequences whose batches are each padded to a width of their own.

    Attributes:
        tokens: The model's main input.
        read_by: What reads the output's masked positions, if it has any: "the loss", say, or "".
        rounds_up: Whether batches come in a few widths, which depend on the whole set. Otherwise
            each is as wide as its longest example.
    """

    tokens: Ragged
    read_by: str
    rounds_up: bool = False

    def fingerprint(self) -> str:
        parts: list[str | bytes] = [str((self.batch_size, list(self.whole.named)))]
        for column in (*self.whole.named.values(), *leaves_in(self.whole.target)):
            if isinstance(column, PaddedColumn):
                parts += map(array_digest, (column.ragged.values, column.ragged.lengths))
            elif column is not None:
                parts.append(array_digest(column))
        return joined_digest(parts).hex()

    def batches(self, order: "np.random.Generator | None") -> Iterator[BatchIndices]:
        for indices in super().batches(order):
            assert indices.rows is not None
            is_last = indices.size != self.batch_size
            widths = _LAST_WIDTHS if is_last else BATCH_WIDTHS
            fit = partial(_fitted, indices.rows, widths if self.rounds_up else None)
            named = {name: fit(column) for name, column in self.whole.named.items()}
            # The width is the whole batch's, also for a process that takes only some of its rows.
            yield BatchIndices(Batch((), named, map_leaves(fit, self.whole.target)), indices.rows)

    def inputs(self, rows: Rows, width: int) -> Batch:
        """The model's inputs for some examples, cut or padded to a width."""
        named = {
            name: replace(column, width=width) if isinstance(column, PaddedColumn) else column
            for name, column in self.whole.named.items()
        }
        return Batch((), take(named, rows))

    def output_of(self, model: Layer) -> Holds | Reader:
        """What a model gives for these examples, if it is known to ignore their padding."""
        for column in self.whole.named.values():
            if not (isinstance(column, PaddedColumn) and is_by_token(column.ragged, self.tokens)):
                return Reader("")
        return follow_tokens(model, Holds.IDS if self.tokens.values.ndim == 1 else Holds.VECTORS)

    def texts(self, spare: int) -> Texts:
        """The examples grouped by length, at widths that leave each `spare` masked positions."""
        longest = self.tokens.longest
        needed = np.minimum(self.tokens.lengths + spare, longest)
        widths = rounded_up(needed, TEXT_WIDTHS, longest)
        # A group has half the tokens of a usual batch, so that one which is not full wastes little.
        tokens = self.batch_size * int(np.median(widths)) // 2
        sizes = {}
        for width, count in zip(*np.unique(widths, return_counts=True), strict=True):
            sizes[int(width)] = int(min(max(tokens // width, 1), count, self.batch_size))
        return Texts(needed, widths, sizes, self.inputs, self.obstacle)

    def obstacle(self, model: Layer) -> str:
        """Why the results may depend on a batch's width, or an empty string."""
        output = self.output_of(model)
        if isinstance(output, Reader):
            return str(output)
        if self.read_by and output is not Holds.POOLED:
            return f"{self.read_by} may read the output's masked positions"
        return ""


def read_examples(
    place: Place,
    data: object,
    loss: Loss | None,
    batch_size: int,
    passes: int = 1,
    measured: bool = False,
    skip_padding: bool | None = None,
) -> Arrays | Stream:
    """Like `read_data`, and pads `Sequences` for a model. `measured` if metrics get its output."""
    sequences = sequences_in(data)
    if sequences is None:
        return read_data(data, loss, batch_size, passes)
    padded = padded_for(place, sequences, loss, batch_size, measured and not skip_padding)
    is_unread = skip_padding is not False and not padded.obstacle(place.runnable())
    return replace(padded, rounds_up=is_unread)


def sequences_in(data: object) -> Sequences | None:
    """The data if it is `Sequences`, a pair of those and their targets, or torch's `Subset`."""
    if (type(data).__module__, type(data).__name__) == ("torch.utils.data.dataset", "Subset"):
        whole = sequences_in(vars(data)["dataset"])
        return whole[np.asarray(vars(data)["indices"], np.intp)] if whole else None
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Sequences):
        return data[0]._labelled(data[1])
    return data if isinstance(data, Sequences) else None


def padded_for(
    place: Place, sequences: Sequences, loss: Loss | None, batch_size: int, measured: bool = False
) -> Padded:
    """Sequences as a model and a loss take them. Without a loss, the labels are left out."""
    model = place.runnable()
    token = padding_id(model)
    labels = leaves_in(sequences._nest)
    fills = dict.fromkeys(labels, IGNORED) | {"input_ids": token, "decoder_input_ids": token}
    if sequences._tokens.values.ndim == 1 and sequences._tokens.values.dtype.kind == "i":
        fills[sequences._main] = token
    columns = {
        name: PaddedColumn(held, fills.get(name, 0), held.longest)
        if isinstance(held, Ragged)
        else held
        for name, held in sequences._columns.items()
    }
    y = None
    if loss is None:
        columns = {name: column for name, column in columns.items() if name not in labels}
    elif sequences._nest != "labels":
        y = map_leaves(columns.pop, sequences._nest)
    else:
        _check_labels(sequences, loss, model)
        if is_own_loss(loss) and not _takes(model, "labels"):
            y = columns.pop("labels", None)
    read_by = "a metric" if measured else ""
    padded = Padded(
        make_batch(columns, y, loss),
        len(sequences),
        batch_size,
        tokens=sequences._tokens,
        read_by=read_by if reads_labels(loss) else "the loss",
    )
    IndexCheck(place)(padded.inputs(_extremes(sequences), padded.tokens.longest))
    return padded


def _fitted(rows: Rows, widths: Sequence[int] | None, column: object) -> object:
    """A column at the least of some widths that holds these rows, or at their longest."""
    if not isinstance(column, PaddedColumn):
        return column
    ragged = column.ragged
    longest = ragged.lengths[rows].max(initial=1)
    width = rounded_up(longest, widths, ragged.longest) if widths else longest
    return replace(column, width=int(width))


def _takes(model: Layer, name: str) -> bool:
    """Whether some layer declares an input, in the engine's code or in a `Module`'s."""
    declared = (layer.inputs + input_names(module_of(layer).forward) for layer in layers_in(model))
    return any(name in names for names in declared)


def _check_labels(sequences: Sequences, loss: Loss, model: Layer) -> None:
    """Refuses labels by token that padding would turn into wrong targets."""
    labels, tokens = sequences._columns.get("labels"), sequences._tokens
    if not isinstance(labels, Ragged) or is_own_loss(loss):
        return
    if loss in ("mse", "binary_cross_entropy") and labels.lengths.min() < labels.longest:
        raise DataError(
            f'The loss "{loss}" would count the labels of padding. Pass a function that leaves '
            "out those of -100: loss=lambda outputs, y: ..."
        )
    takes_classes = loss == "cross_entropy" or isinstance(loss, CausalLM)
    if takes_classes and _labels_padding(sequences) and not _takes(model, "decoder_input_ids"):
        raise labelled_padding()
    # The targets of a decoder, or of a model of speech, have lengths of their own.
    model_aligns = loss == "model" and sequences._main != "input_ids"
    if not (is_by_token(labels, tokens) or model_aligns or _takes(model, "decoder_input_ids")):
        row = int((labels.lengths != tokens.lengths).argmax())
        raise DataError(
            f"Example {row} has {tokens.lengths[row]} tokens and {labels.lengths[row]} labels. "
            "Give it one label, or one for each token, with -100 for those that do not count."
        )


def _labels_padding(sequences: Sequences) -> bool:
    """Whether an example has kept its padding, and has a label that counts at a padded end."""
    labels, mask = sequences._columns["labels"], sequences._columns[MASK]
    if not (isinstance(labels, Ragged) and isinstance(mask, Ragged) and is_by_token(labels, mask)):
        return False
    ends = np.concatenate([mask.starts, mask.starts + mask.lengths - 1])
    return bool((labels.values[ends[mask.values[ends] == 0]] != IGNORED).any())


def _extremes(sequences: Sequences) -> Rows:
    """The examples with each column's least, greatest and first broken number, to check for all."""
    rows = [sequences._tokens.lengths.argmin()]  # which has the padding's id
    for column in sequences._columns.values():
        if isinstance(column, Ragged) and column.values.ndim == 1 and column.values.size:
            values = column.values
            places = [values.argmin(), values.argmax()]
            if values.dtype.kind == "f":
                places.append((values != values.round()).argmax())
            rows += list(np.searchsorted(column.starts, places, side="right") - 1)
    return np.unique(rows)
