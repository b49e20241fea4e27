"""One pass over a data set at inference, and the metrics of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unifreeze._engines import runner_of
from unifreeze._errors import DataError, UnifreezeError
from unifreeze._training._distributed import EVALUATION, EVALUATION_END
from unifreeze._training._losses import score, wanted_of
from unifreeze._training._train_state import TrainState
from unifreeze._tree._shape_check import IndexCheck, shape_check
from unifreeze.backend import Batch, PrefixRunner, leaves_in, map_leaves
from unifreeze.data._batches import Arrays, BatchIndices, Stream
from unifreeze.losses import CrossEntropy
from unifreeze.losses._causal import in_parts
from unifreeze.losses._cross_entropy import IGNORED

Measures = Mapping[str, Callable[[Any, Any], Any]]


def read_measures(metrics: Any) -> Measures:
    named = isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)
    if metrics is not None and not (named and all(map(callable, metrics.values()))):
        raise UnifreezeError('metrics takes functions (outputs, y) by name, as in {"f1": f1}.')
    if "loss" in (metrics or ()):
        raise UnifreezeError('A metric cannot be named "loss". Give it another name.')
    return dict(metrics or {})


def evaluate(
    state: TrainState, runner: PrefixRunner, data: Arrays | Stream, measures: Measures
) -> dict[str, float]:
    backend, processes, loss = state.place.backend, state.processes, state.loss
    total, weights, hits, counted = 0.0, 0.0, 0, 0
    check_indices, kept = IndexCheck(state.place), list[Any]()
    wanted = None if measures else wanted_of(loss, state.place, False)  # metrics get the logits
    work = state.current_work()
    for whole in data.batches(None):
        processes.all_gather(EVALUATION)
        indices = processes.part(whole, False)
        if not indices.size:
            raise DataError("The batch holds no example. Pass at least one.")
        check_indices(whole.source)
        with shape_check(state.place, whole.source), in_parts(wanted):
            mean, logits = runner.evaluate(
                work, state.place.runnable(), indices.batch, indices.rows
            )
        labels = indices.labels(loss)
        y = map_leaves(lambda x: backend.to_numpy(x) if hasattr(x, "shape") else x, labels)
        if measures:
            kept.append(_examples(state, indices, logits, y))
        if indices.stand_in:
            continue
        scored = score(loss, logits, y if isinstance(y, np.ndarray) else None)
        # Weighting by the targets that count makes the result independent of the batch size.
        weight: float = scored[1] if scored else indices.size
        weight = loss._count(y) if isinstance(loss, CrossEntropy) else weight
        total, weights = total + mean * weight, weights + weight
        if scored:
            hits, counted = hits + scored[0], counted + scored[1]
    heard = processes.all_gather(EVALUATION_END, (total, weights, hits, counted))
    sums = [sum(each) for each in zip(*heard, strict=True)]
    figures = {"loss": sums[0] / (sums[1] or 1)}
    figures |= {"accuracy": sums[2] / sums[3]} if sums[3] else {}
    if measures:
        outputs, y = _whole_set(state, kept)
        figures |= {name: _number(name, measure(outputs, y)) for name, measure in measures.items()}
    return figures


def _examples(state: TrainState, indices: BatchIndices, logits: Any, y: Any) -> Any:
    """The outputs, the targets, and the examples' places in their set. A stand-in has none."""
    if logits is None:  # the output is several arrays, which a stepper does not hand over
        fed = Batch(indices.batch.inputs, indices.batch.named)
        logits = runner_of(state.place.backend).predict(state.place.runnable(), fed)
    places = np.zeros(indices.size, int) if indices.rows is None else indices.rows
    return logits, y, np.full_like(places, -1) if indices.stand_in else places


def _whole_set(state: TrainState, kept: Sequence[Any]) -> tuple[Any, Any]:
    """All batches of all processes, joined in the order of the data."""
    form, count = kept[0], len(leaves_in(kept[0]))
    if isinstance(form[1], list) or any(len(leaves_in(batch)) != count for batch in kept):
        raise DataError("metrics needs outputs and targets that are arrays, in every batch alike.")
    arrays = [at for at, leaf in enumerate(leaves_in(form)) if np.ndim(leaf)]
    own = [leaves[at] for leaves in map(leaves_in, kept) for at in arrays]
    heard = [array for each in state.processes.gather(own) for array in each]
    fills = [0] * len(leaves_in(form[0])) + [IGNORED] * len(leaves_in(form[1:]))
    columns = {at: _padded(heard[n :: len(arrays)], fills[at]) for n, at in enumerate(arrays)}
    places = columns[arrays[-1]]
    order = np.argsort(places, kind="stable")[(places < 0).sum() :]
    leaves = (columns[at][order] if at in columns else None for at in range(count))
    return map_leaves(lambda _: next(leaves), form)[:2]


def _padded(parts: Sequence[NDArray[Any]], fill: int) -> NDArray[Any]:
    """Batches of sequences may differ in length."""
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
