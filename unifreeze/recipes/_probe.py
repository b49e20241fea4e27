"""`linear_probe`, and the head of a model: its last linear layer and the features that it gets."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np

from unifreeze import nn
from unifreeze._block import Block
from unifreeze._edit._replace import assemble, linear_form, seeded
from unifreeze._engines import builder_of
from unifreeze._errors import DataError, PolicyError, SelectionError, require_whole
from unifreeze._parameter import Parameter
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node
from unifreeze.backend import Batch, LinearForm, main_output
from unifreeze.backend._step import Loss
from unifreeze.data._batches import make_batch, read_data
from unifreeze.data._padded import padded_for, sequences_in
from unifreeze.data._sequences import Ragged, Sequences
from unifreeze.recipes._base import scope_of, swap
from unifreeze.recipes._linear_fit import Floats, Linear, Numbers, Objective, fit_linear

_HEADS = "classifier", "pre_classifier", "head", "sequence_summary"  # as transformers names them
_SAMPLE_SIZE = 32
_POOLER_GAIN = 1 / 8  # so small that tanh and GELU are nearly linear


def linear_probe(
    block: Block, data: object, *, loss: Loss = "cross_entropy", batch_size: int = 32
) -> Block:
    """Fit the last linear layer to the features that it gets, with no rate to choose.

    The model runs once over the data, at inference. The fit is a regularised logistic or ridge
    regression on standardised features, and the standardising is folded into the layer. A new
    dense layer that transformers' text heads have before the last is set to pass its input on, and
    is frozen. Returns the block.

    Args:
        block: A model whose output is that of its last linear layer, which must be trainable.
        data: As for `Trainer.fit`.
        loss: "cross_entropy", a `uf.losses.CrossEntropy` with class weights,
            "binary_cross_entropy" for several labels at once, or "mse".
        batch_size: How many examples run at a time.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch").freeze("body")
        >>> x, y = np.eye(4), np.array([0, 1, 0, 1])
        >>> uf.recipes.linear_probe(net, (x, y)).predict(x).argmax(-1).tolist()
        [0, 1, 0, 1]
    """
    require_whole("batch_size", batch_size, 1)
    objective = Objective.of(loss)
    batches = batches_of(data, batch_size)
    first = next(batches)
    head = _last_to_run(block, first)
    if not head.trains:
        raise PolicyError(
            f'linear_probe would write to "{head.path}", which is frozen or partly so. Put a new '
            f'layer there with block.replace, or call block.unfreeze("{head.path}").'
        )
    pooler = pooler_of(block) if head.path == last_linear(block).path else None
    with ExitStack() as undo:
        if pooler and pooler.is_untrained:
            undo.callback(pooler.write, pooler.read())
            pass_through(pooler, head, first)
        else:
            pooler = None
        features, y = head.features(chain([first], batches), batch_size)
        head.write(fit_linear(features, y, objective, head.read().keeping(False)))
        undo.pop_all()
    if pooler:
        block.freeze(pooler.path)
    return block


@dataclass(frozen=True)
class Dense:
    """A linear layer of a block, whatever the engine's names and layout."""

    block: Block
    path: str  # relative to the block
    form: LinearForm

    @property
    def values(self) -> list[Parameter]:
        return (self.block[self.path] if self.path else self.block).parameters()

    @property
    def trains(self) -> bool:
        return all(value.trainable and value.trainable_rows is None for value in self.values)

    @property
    def is_untrained(self) -> bool:
        """Whether it is new and may train, and its bias is still zero as transformers draws it."""
        bias = self.read().bias
        is_new = not any(value.was_loaded for value in self.values)
        return is_new and self.trains and bias is not None and not bias.any()

    def read(self) -> Linear:
        weight, bias = self._weight_and_bias()
        matrix = weight.numpy().astype(np.float64)
        matrix = matrix.T if self.form.transposed else matrix
        return Linear(matrix, bias.numpy().astype(np.float64) if bias else None)

    def write(self, linear: Linear) -> None:
        weight, bias = self._weight_and_bias()
        weight.assign(
            np.ascontiguousarray(linear.weight.T) if self.form.transposed else linear.weight
        )
        if bias:
            bias.assign(linear.bias)

    def features(self, batches: Iterable[Batch], batch_size: int) -> tuple[Floats, Numbers]:
        """What this layer, the model's last, gets for each example, and the example's target."""
        features, targets = [], []
        with self._bypassed() as model:
            for batch in batches:
                features.append(self._vectors(model, batch, batch_size))
                targets.append(self.block._place.backend.to_numpy(batch.target))
        return np.concatenate(features), np.concatenate(targets)

    def sample_features(self, batch: Batch) -> Floats:
        """What this layer, the model's last, gets for a few examples of a batch."""
        with self._bypassed() as model:
            return self._vectors(model, _sample(self.block, batch), None)

    def require_last(self, batch: Batch) -> None:
        """Refuses a model that does more with this layer's output than to return it."""
        if self._ends_a_chain():
            return
        sample = _sample(self.block, batch)
        output = _output(self.block, sample, None)
        refusal = SelectionError(
            f'The model\'s output is not that of its last linear layer, "{self.path}", so a probe '
            "cannot fit it. Probe the part of the model that ends there, or use a Trainer."
        )
        with self._bypassed() as model:
            try:
                features = self._vectors(model, sample, None)
            except SelectionError:
                raise
            except Exception as cause:  # a later layer has got the wrong width
                raise refusal from cause
        expected = self.read()(features)
        if isinstance(output, np.ndarray) and output.shape == expected.shape:
            error = np.abs(output.astype(np.float64) - expected).max()
            if not error > 5e-2 * np.abs(expected).max():  # 16 bits may round that much
                return
        raise refusal

    def _weight_and_bias(self) -> tuple[Parameter, Parameter | None]:
        by_name = {value.path.rpartition(".")[2]: value for value in self.values}
        return by_name[self.form.weight], by_name.get("bias")

    def _ends_a_chain(self) -> bool:
        node = scope_of(self.block).node
        while node.children and node.layer.sequential and not node.layer.hooked:
            node = list(node.children.values())[-1]
        is_this = scope_of(self.block).relative(node.path) == self.path
        return is_this and isinstance(node.layer.notes.spec, nn.Linear) and not node.layer.hooked

    @contextmanager
    def _bypassed(self) -> Iterator[Block]:
        """The model with the identity in this layer's place."""
        place = self.block._place
        identity = assemble(nn.Identity(), place.backend, seeded(0))
        if not self.path:
            yield Block(Place(place.backend, identity, "", identity))
            return
        with ExitStack() as undo:
            undo.callback(place.seen.clear)  # or one layer would count as the other, rebuilt
            swap(
                place.scope().root, {self.block[self.path]._place.layer().identity: identity}, undo
            )
            place.seen.clear()
            yield self.block

    def _vectors(self, model: Block, batch: Batch, batch_size: int | None) -> Floats:
        found = _output(model, batch, batch_size)
        if isinstance(found, np.ndarray) and self.form.flatten_from == 1:
            found = found.reshape(len(found), -1)
        if not isinstance(found, np.ndarray) or found.shape[1:] != (self.form.inputs,):
            raise SelectionError(
                f'A probe needs a model that ends with "{self.path}", and gives that layer one '
                "vector for each example. Pool the tokens before it, or use a Trainer."
            )
        return found.astype(np.float32, copy=False)


def last_linear(block: Block) -> Dense:
    """The last linear layer that a model defines."""
    layers = _linear_layers(block)
    if not layers:
        raise SelectionError(
            f"{scope_of(block).title} has no linear layer that a probe can fit. Give it a head: "
            "uf.build(uf.nn.Sequential(base=block, head=uf.nn.Linear(width, classes)))."
        )
    return layers[-1]


def _last_to_run(block: Block, batch: Batch) -> Dense:
    """The linear layer whose output is the model's, wherever it is defined."""
    last = last_linear(block)
    if last._ends_a_chain():
        return last
    output = _output(block, _sample(block, batch), None)
    layers = []
    if isinstance(output, np.ndarray) and output.ndim == 2:
        layers = [x for x in _linear_layers(block) if x.form.outputs == output.shape[1]]
        if not output.any():  # a head of zeros, behind which any layer would pass for the last
            layers = [x for x in layers if not x.read().weight.any()]
    refusals = []
    for layer in reversed(layers or [last]):
        try:
            layer.require_last(batch)
            return layer
        except SelectionError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def pooler_of(block: Block) -> Dense | None:
    """The square dense layer that a text model's head has before its last layer, if any."""
    layers = _linear_layers(block)
    if len(layers) < 2 or not any(use.kind == "embedding" for use in scope_of(block).uses):
        return None
    pooler, head = layers[-2:]
    names = pooler.path.split(".")
    is_square = pooler.form.inputs == pooler.form.outputs == head.form.inputs
    in_head = "pooler" in names or names[0] in _HEADS
    return pooler if is_square and in_head else None


def pass_through(pooler: Dense, head: Dense, batch: Batch) -> None:
    """Sets a pooler to a small multiple of the identity, whose activation then loses nothing."""
    weight = _POOLER_GAIN * np.eye(pooler.form.inputs)
    zeros = np.zeros(len(weight))
    pooler.write(Linear(weight, zeros))
    above = head.sample_features(batch)
    if above.min() < 0:
        return
    # A ReLU follows. The opposite sign shows what it cuts off, and a bias lifts that above zero.
    pooler.write(Linear(-weight, zeros))
    signed = above - head.sample_features(batch)
    pooler.write(Linear(weight, 2 * signed.std(axis=0) - signed.min(axis=0)))


def batches_of(data: object, batch_size: int) -> Iterator[Batch]:
    """Labelled data in its own order. `Sequences` come whole, as the one input of one batch."""
    sequences = sequences_in(data)
    if sequences is None:
        return (each.batch for each in read_data(data, "mse", batch_size).batches(None))
    labels = make_batch(sequences._columns, None, "mse").target
    if isinstance(labels, Ragged):
        if labels.lengths.min() < labels.longest:
            raise DataError("A probe takes no labels by token. For those, use a Trainer.")
        labels = labels.padded(np.arange(len(labels)), labels.longest, 0)
    return iter([Batch((sequences,), {}, labels)])


def _linear_layers(block: Block) -> list[Dense]:
    scope = scope_of(block)
    builder = builder_of(block._place.backend)

    def is_one_matrix(node: Node, form: LinearForm) -> bool:
        shapes = {use.name: use.value.shape for use in node.uses}
        return not (form.like or form.layers) and len(shapes.get(form.weight) or ()) == 2

    forms = ((node, linear_form(builder, node.layer)) for node in scope.nodes if node.uses)
    return [
        Dense(block, scope.relative(node.path), form)
        for node, form in forms
        if form and is_one_matrix(node, form)
    ]


def _sample(block: Block, batch: Batch) -> Batch:
    """A batch as it is, or some examples from all over `Sequences`, padded."""
    if not (batch.inputs and isinstance(sequences := batch.inputs[0], Sequences)):
        return batch
    some = sequences[:: -(-len(sequences) // _SAMPLE_SIZE)]
    return next(padded_for(block._place, some, None, len(some)).batches(None)).batch


def _output(model: Block, batch: Batch, batch_size: int | None) -> object:
    if not (batch.inputs and isinstance(sequences := batch.inputs[0], Sequences)):
        return main_output(model.predict(*batch.inputs, **batch.named))
    order = np.argsort(sequences._tokens.lengths, kind="stable")  # which leaves little padding
    output = main_output(model.predict(sequences[order], batch_size=batch_size))
    return output[np.argsort(order)] if isinstance(output, np.ndarray) else output
