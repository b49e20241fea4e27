"""Deltas: taking out of a value what its base holds, and putting that back."""

from functools import cache, partial
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._digests import (
    QuickBaseline,
    differing,
    digests_of,
    joint_digest,
    quick_digests_of,
    row_count,
    without,
)
from unifreeze._checkpoint._formats._stored import Stored
from unifreeze._checkpoint._manifest import Kept
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._dtypes import numpy_type
from unifreeze._errors import CheckpointError
from unifreeze._state import Baseline, Resolved

_BY_HAND = "Make the base model, then call block.load_weights(path) on it."


def keep(array: NDArray[np.generic], baseline: Baseline, state: Resolved) -> Kept | None:
    """What a delta may leave out of a value: the rows that are frozen and are as loaded."""
    if not baseline.digests:
        return None
    # Digests go by rows of the first axis, so only such rows can be free beside kept ones.
    if state.free and (state.rows is None or state.axis or array.ndim < 2):
        return None
    digests = digests_of(array)
    now = quick_digests_of(array) if isinstance(baseline, QuickBaseline) else digests
    # Free rows go in even if they are unchanged, so that the file still fits later in the run.
    rows = differing(now, baseline.digests).union(state.rows or ())
    if len(rows) == row_count(digests):
        return None
    digest = joint_digest(digests, rows)
    listed = tuple(sorted(rows))
    return Kept(array.shape, array.dtype.name, listed, digest, baseline.source, baseline.name)


def fill_in(
    delta: Weights, path: str, kept: Kept, base: NDArray[np.generic]
) -> NDArray[np.generic]:
    """The whole value, from the base's and the delta's rows. It may reuse `base`."""
    array = base.astype(kept.dtype, copy=False)
    if array.shape != kept.shape:  # rows were added
        array = np.resize(array, kept.shape)
    if joint_digest(digests_of(array), kept.rows) != kept.digest:
        made = f' It was made over "{kept.source}".' if kept.source else ""
        raise CheckpointError(
            f'"{delta.path}" is a delta over another base: "{path}" is not what it was when the '
            f"delta was saved.{made} Load that base first, unchanged and in the same type."
        )
    if kept.rows:
        array[list(kept.rows)] = delta.read(path)
    return array


def complete(delta: Weights, unnamed: Weights | None = None) -> Weights:
    """The whole model of a delta, filled in from the base that it names, or else from `unnamed`."""
    kept = delta.manifest.kept if delta.manifest else {}
    if not kept:
        return delta
    whole = Weights(delta.path)
    open_base = cache(partial(_open_base, delta.path))
    for path, part in kept.items():
        base = unnamed if unnamed and not part.source else open_base(part.source)
        found = base.arrays.get(part.name or path)
        if found is None or not _grows_into(found.shape, part):
            raise CheckpointError(
                f'"{delta.path}" is a delta over another base: "{base.path}" does not hold '
                f'its "{part.name or path}". {_BY_HAND}'
            )
        read = partial(_read_whole, delta, path, part, base)
        whole.arrays[path] = Stored(part.shape, numpy_type(part.dtype), read)
    return whole


def baseline_from(weights: Weights, source: str, name: str, array: NDArray[np.generic]) -> Baseline:
    """The baseline of an array just read. After a delta it is still the delta's own base."""
    if not (weights.manifest and weights.manifest.kept):
        return Baseline(digests_of(array), source, name)
    if (kept := weights.manifest.kept.get(name)) is None:
        return Baseline()
    return Baseline(without(digests_of(array), kept.rows), kept.source, kept.name)


def _read_whole(delta: Weights, path: str, kept: Kept, base: Weights) -> NDArray[np.generic]:
    return fill_in(delta, path, kept, base.read(kept.name or path))


def _grows_into(shape: tuple[int, ...], kept: Kept) -> bool:
    """Whether a base's array of this shape, with the delta's rows added, can be the kept value."""
    if len(shape) < 2 or len(kept.shape) < 2:
        return shape == kept.shape
    return shape[1:] == kept.shape[1:] and kept.shape[0] <= shape[0] + len(kept.rows)


def _open_base(delta: Path, source: str) -> Weights:
    """Opens the base that a delta names, or one of that name that was moved along with it."""
    if not source:
        raise CheckpointError(f'"{delta}" is a delta that does not name its base. {_BY_HAND}')
    path = PureWindowsPath(source)  # which splits at both kinds of slash
    if path.anchor and not Path(source).exists():
        near = delta.parent / path.name, delta.parent / path.parent.name / path.name
        source = next((str(base) for base in near if base.exists() and base != delta), source)
    try:
        try:
            return Weights(locate(source).weights)
        except CheckpointError:
            if path.anchor or "@" not in source:
                raise
            # Another commit may hold the same weights, which the digests then show.
            return Weights(locate(source.partition("@")[0]).weights)
    except CheckpointError as error:
        raise CheckpointError(
            f'"{delta}" is a delta, and its base cannot be opened. {error} Or: {_BY_HAND}'
        ) from None
