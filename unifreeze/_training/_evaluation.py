"""One pass over a data set at inference, and the metrics of it."""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unifreeze._engines import runner_of
from unifreeze._errors import DataError, UnifreezeError
from unifreeze._training._distributed import Doing
from unifreeze._training._losses import count_hits, without_logits
from unifreeze._training._position import Mean, add_each
from unifreeze._training._train_state import TrainState
from unifreeze._tree._shape_check import IndexCheck, shape_check
from unifreeze.backend import Batch, PrefixRunner, Rows, leaves_in, map_leaves
from unifreeze.backend._stepping import BaseStepper
from unifreeze.backend._structure import is_records
from unifreeze.data._batches import Arrays, BatchIndices, Stream, no_example
from unifreeze.losses import CrossEntropy
from unifreeze.losses._cross_entropy import IGNORED

Measure = Callable[[Any, Any], object]  # of the outputs and the targets
Measures = Mapping[str, Measure]


def read_measures(metrics: Measures | None) -> Measures:
    """Checks the user's argument `metrics`."""
    if metrics is None:
        return {}
    named = isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)
    if not (named and all(map(callable, metrics.values()))):
        raise UnifreezeError('metrics takes functions (outputs, y) by name, as in {"f1": f1}.')
    if "loss" in metrics:
        raise UnifreezeError('A metric cannot be named "loss". Give it another name.')
    return dict(metrics)


def metric_names(measures: Measures, validates: bool, parts: Collection[str] = ()) -> list[str]:
    """The metrics that an epoch of a `fit` may give, under a loss with these parts."""
    scores = ("loss", *parts, "accuracy", *measures) if validates else ()
    return ["loss", *parts, *(f"val_{name}" for name in scores)]


def require_own_names(measures: Measures, parts: Collection[str]) -> None:
    if both := [name for name in parts if name in measures]:
        raise UnifreezeError(f'"{both[0]}" names a metric and a part of the loss. Rename one.')


def evaluate(
    state: TrainState, runner: PrefixRunner, data: Arrays | Stream, measures: Measures
) -> dict[str, float]:
    """The loss and its parts, any accuracy, and the measures, over all processes."""
    place, processes, loss = state.place, state.processes, state.loss
    total = weights = hits = counted = 0.0
    parts: dict[str, Mean] = {}
    kept: list[_Examples] = []
    check_indices = IndexCheck(place)
    # Metrics get the logits, and another backend's stepper has only those to score.
    needs_logits = bool(measures) or not isinstance(state.stepper, BaseStepper)
    work = state.current_work()
    for number, whole in enumerate(data.batches(None)):
        processes.all_gather(Doing.EVALUATION)
        indices = processes.part(whole, training=False)
        if not indices.size:
            raise no_example()
        check_indices(whole.source)
        seed = _batch_seed(state, number)
        with shape_check(place, whole.source):
            state.targets.check_inputs(indices.batch)
            batch = indices.batch if needs_logits else without_logits(loss, indices.batch)
            layer = place.runnable()
            with state.stepper.seeded(layer, seed):
                mean, logits = runner.evaluate(work, layer, batch, indices.rows)
        own_parts = {name: float(part) for name, part in state.stepper.parts.items()}
        require_own_names(measures, own_parts)
        labels = indices.labels(loss)
        y = map_leaves(lambda x: place.backend.to_numpy(x) if hasattr(x, "shape") else x, labels)
        if measures:
            kept.append(_examples(state, indices, logits, y, seed))
        if indices.stand_in:
            add_each(parts, dict.fromkeys(own_parts, 0), 0)  # so that all processes know them
            continue
        # Weighting by the targets that count makes the result independent of the batch size.
        weight: float = indices.size
        if scored := count_hits(loss, logits, y if isinstance(y, np.ndarray) else None):
            batch_hits, weight = scored
            hits += batch_hits
            counted += weight
        if isinstance(loss, CrossEntropy):
            weight = loss._count(y)
        total += mean * weight
        weights += weight
        add_each(parts, own_parts, weight)
    sums = processes.all_sum(Doing.EVALUATION_END, (total, weights, hits, counted))
    total, weights, hits, counted = sums
    figures = {"loss": total / (weights or 1)}
    for name, part in sorted(parts.items()):
        total, weights = processes.all_sum(Doing.EVALUATION_END, (part.total, part.weight))
        figures[name] = total / (weights or 1)
    if counted:
        figures.setdefault("accuracy", hits / counted)
    if measures:
        joined = _whole_set(state, kept)
        for name, measure in measures.items():
            figures[name] = _number(name, measure(joined.outputs, joined.targets))
    return figures


def _batch_seed(state: TrainState, number: int) -> int:
    """The seed of a batch's noise. It is the same in each pass, so that epochs can be compared."""
    rank = state.setup.peers.rank if state.setup.peers else 0
    return zlib.crc32(b"evaluate %d %d %d" % (state.seed, number, rank)) >> 1


class _Examples(NamedTuple):
    """What the measures need of some examples."""

    outputs: object
    targets: object
    rows: Rows  # their places in the data set, or -1 for a stand-in


def _examples(
    state: TrainState, indices: BatchIndices, outputs: object, y: object, seed: int
) -> _Examples:
    if outputs is None:  # the output is several arrays, which a stepper does not hand over
        layer = state.place.runnable()
        inputs = Batch(indices.batch.inputs, indices.batch.named)
        with state.stepper.call_settings(layer), state.stepper.seeded(layer, seed):
            outputs = runner_of(state.place.backend).predict(layer, inputs)
    rows = np.zeros(indices.size, int) if indices.rows is None else indices.rows
    return _Examples(outputs, y, np.full_like(rows, -1) if indices.stand_in else rows)


def _whole_set(state: TrainState, kept: Sequence[_Examples]) -> _Examples:
    """All batches of all processes, joined in the order of the data."""
    first = kept[0]
    count = len(leaves_in(first))
    if is_records(first.targets) or any(len(leaves_in(batch)) != count for batch in kept):
        raise DataError("metrics needs outputs and targets that are arrays, in every batch alike.")
    arrays = [at for at, leaf in enumerate(leaves_in(first)) if np.ndim(leaf)]
    own = [leaves[at] for leaves in map(leaves_in, kept) for at in arrays]
    heard = [array for each in state.processes.gather(own) for array in each]
    outputs = len(leaves_in(first.outputs))
    columns = {
        at: _padded(heard[n :: len(arrays)], fill=0 if at < outputs else IGNORED)
        for n, at in enumerate(arrays)
    }
    rows = columns[arrays[-1]]
    order = np.argsort(rows, kind="stable")[(rows < 0).sum() :]  # without the stand-ins
    leaves = (columns[at][order] if at in columns else None for at in range(count))
    return map_leaves(lambda _: next(leaves), first)


def _padded(parts: Sequence[NDArray[np.generic]], fill: int) -> NDArray[Any]:
    """Joins batches, of which those with shorter sequences are filled up."""
    longest = np.max([part.shape for part in parts], axis=0)
    gaps = ([(0, 0), *((0, gap) for gap in (longest - part.shape)[1:])] for part in parts)
    return np.concatenate(
        [
            np.pad(part, gap, constant_values=fill) if np.any(gap) else part
            for part, gap in zip(parts, gaps, strict=True)
        ]
    )


def _number(name: str, result: Any) -> float:
    if np.size(result) != 1 or np.asarray(result).dtype.kind not in "biuf":
        raise UnifreezeError(f'The metric "{name}" gave {result!r:.60}. It must give one number.')
    return float(np.asarray(result).item())
