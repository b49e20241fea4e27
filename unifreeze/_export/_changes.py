"""What an adapter must hold beside LoRA: all that trains, or that differs from its base."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._deltas import keep
from unifreeze._checkpoint._digests import digests_of
from unifreeze._checkpoint._origins import origin_of
from unifreeze._checkpoint._sources import locate, without_commit
from unifreeze._checkpoint._weights import Weights
from unifreeze._edit._replace import linear_form
from unifreeze._engines import builder_of
from unifreeze._errors import CheckpointError, listing
from unifreeze._export._subject import Subject
from unifreeze._models._architecture import Config
from unifreeze._models._renames import modern, other_names
from unifreeze._state import Baseline
from unifreeze._tree._place import Place

INSTEAD = 'Use format="transformers", or block.save(path, delta=True).'
# transformers draws these anew where a file lacks them. They serve only to mask inputs in training.
_MASKS = "masked_spec_embed", "mask_token"

Baselines = Callable[[str, NDArray[np.generic]], Baseline]  # of the array at a path


def changes_of(model: Subject, place: Place) -> tuple[list[str], dict[str, list[int]]]:
    """The layers to store whole, and for embeddings the rows to store."""
    config, baselines = _base_of(model)
    states = dict(zip(model.scope.entries, model.scope.items(), strict=True))
    layers: dict[str, None] = {}  # a set that keeps its order
    tokens: dict[str, list[int]] = {}
    with_rows = set()
    for path, use in model.values.items():
        state = states[use.entry].state
        layer = path.rpartition(".")[0]
        if use.entry in with_rows or (path.endswith(_MASKS) and not state.free):
            continue
        array = use.value.read()
        kept = keep(array, baselines(path, array), state)
        if kept and kept.rows and _takes_rows(model, place, path, config):
            tokens[layer] = list(kept.rows)
            with_rows.add(use.entry)
        elif not kept or kept.rows:
            layers[layer] = None
    # PEFT takes these names as endings, so that "classifier" means "pre_classifier" too.
    owners = {path.rpartition(".")[0]: use.node for path, use in model.values.items()}
    layers |= {path: None for path in owners if path.endswith(tuple(filter(None, layers)))}
    beyond = [p for p in layers if p in model.adapters or not p or owners[p].children]
    beyond += [path for path in tokens if path in layers]
    if beyond:
        raise CheckpointError(
            f"The own values of {listing([path or model.name for path in beyond])} train, or "
            "differ from the base's. An adapter cannot hold those of a layer that has LoRA or "
            f"other layers in it. {INSTEAD}"
        )
    return list(layers), tokens


def _takes_rows(model: Subject, place: Place, path: str, config: Config) -> bool:
    """Whether PEFT's trainable tokens would compute what this table does.

    They look rows up as a plain embedding does, and tie the output layer if the base's config says.
    """
    use = model.values[path]
    if use.kind != "embedding":
        return False
    if model.stock and not linear_form(builder_of(place.backend), use.node.layer):
        return False
    alike = {p: x for p, x in model.values.items() if x.value.shape == use.value.shape}
    holders = [p.rpartition(".")[0] for p, other in alike.items() if other.entry is use.entry]
    if any(holder in model.adapters for holder in holders):
        return False
    if config.get("tie_word_embeddings", len(holders) > 1):
        return len(holders) == len(alike) <= 2
    return len(holders) == 1


def _base_of(model: Subject) -> tuple[Config, Baselines]:
    """The config of the base that PEFT will start from, and what that holds at each path."""
    if model.stock and model.source:
        return _stock_base(model)
    weights = cache(lambda: Weights(locate(model.source).weights))

    def baselines(path: str, array: NDArray[np.generic]) -> Baseline:
        entry = model.values[path].entry
        baseline = entry.record.baseline or Baseline()
        homes = baseline.source, str(Path(baseline.source).parent)
        if model.source and baseline.source and model.source not in homes:  # a tuned file
            first = next(p for p, use in model.values.items() if use.entry is entry)
            return _in_file(weights(), first, array)
        return baseline

    return origin_of(model.scope.node).get("config", model.config), baselines


def _stock_base(model: Subject) -> tuple[Config, Baselines]:
    """Reads the base of a wrapped model, which other code may have changed before we saw it."""
    assert model.stock is not None
    config, read = model.stock.base(*without_commit(model.source))

    def baselines(path: str, array: NDArray[np.generic]) -> Baseline:
        theirs = read(path)
        if theirs is None or theirs.shape != array.shape:
            return Baseline()
        return Baseline(digests_of(theirs.astype(array.dtype, copy=False)))

    return config, baselines


def _in_file(base: Weights, path: str, array: NDArray[np.generic]) -> Baseline:
    """The baseline of the base's array for a path. Its name may differ by a head's prefix."""
    names = {modern(name): name for name in base.arrays}
    names = {name.partition(".")[2]: stored for name, stored in names.items()} | names
    spellings = (x for name in (path, *other_names(path)) for x in (name, name.partition(".")[2]))
    found = next((names[x] for x in spellings if "." in x and x in names), None)
    if found is None:
        return Baseline()
    return Baseline(digests_of(base.read(found).astype(array.dtype)))
