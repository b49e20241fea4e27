"""A base on Hugging Face: its companions, and the commit that a wrapped model came from."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub as hub
import numpy as np
from numpy.typing import NDArray

from unifreeze._checkpoint._digests import digests_of
from unifreeze._checkpoint._hub import fetch_beside, snapshots_folder
from unifreeze._checkpoint._sources import WEIGHT_NAMES
from unifreeze._checkpoint._weights import Weights
from unifreeze._dtypes import numpy_type
from unifreeze._errors import CheckpointError, listing
from unifreeze._export._companions import PREPROCESSOR, is_companion, prepares_inputs
from unifreeze._export._publishing import names_in

_PATIENCE = 10  # seconds
# What to ask a mirror for, if it gives no list of a model's files.
_USUAL = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "generation_config.json", "processor_config.json", PREPROCESSOR),
)


def fetch_companions(repo: str, commit: str | None) -> dict[str, Path]:
    """Gets the companions that the hub lists for a model, or offline those that are cached."""
    try:
        info = hub.model_info(repo, revision=commit, timeout=_PATIENCE)
    except Exception as error:  # each version of the client has other HTTP errors
        return _without_a_list(repo, commit, error)
    names = filter(is_companion, (file.rfilename for file in info.siblings or ()))
    return _fetch(repo, commit or str(info.sha), names)


def _without_a_list(repo: str, commit: str | None, error: Exception) -> dict[str, Path]:
    files: dict[str, Path] = {}
    if commit:
        cached = snapshots_folder(repo) / commit
        files = {name: cached / name for name in names_in(cached) if is_companion(name)}
        if getattr(error, "response", None) is not None:
            files |= _fetch(repo, commit, _USUAL)
    if not any(map(prepares_inputs, files)):
        raise CheckpointError(
            f'The base "{repo}" is no folder here, Hugging Face does not list its files '
            f"({type(error).__name__}), and no tokenizer or preprocessor of it is downloaded."
        )
    return files


def _fetch(repo: str, commit: str, names: Iterable[str]) -> dict[str, Path]:
    files = {name: fetch_beside(repo, name, commit) for name in names}
    return {name: file for name, file in files.items() if file}


def loaded_commit(repo: str, arrays: Iterable[NDArray[np.generic]], dtype: str) -> str | None:
    """The cached commit whose weights a model holds, since transformers keeps no note of it."""
    weights = {}
    for snapshot in sorted(snapshots_folder(repo).glob("*")):
        files = (snapshot / name for name in WEIGHT_NAMES)
        if file := next(filter(Path.is_file, files), None):
            weights[snapshot] = file
    if len(weights) > 1:
        held = {digests_of(array.astype(numpy_type(dtype))) for array in arrays}
        shared = {each: len(held & _digests_in(file, dtype)) for each, file in weights.items()}
        weights = {each: weights[each] for each in shared if shared[each] == max(shared.values())}
    if _differ(list(weights)):
        raise CheckpointError(
            f'The commits {listing([each.name for each in weights])} of "{repo}" fit this model '
            "equally well, and their tokenizers or configs differ. Say which one it was loaded "
            f'from, with model.name_or_path = "{repo}@COMMIT".'
        )
    newest = max(weights, key=lambda each: weights[each].lstat().st_mtime, default=None)
    return newest.name if newest else None


def _digests_in(file: Path, dtype: str) -> set[bytes]:
    """The digests of a file's arrays, unnamed, since transformers renames values as it loads."""
    weights = Weights(file)
    return {digests_of(weights.read(name).astype(numpy_type(dtype))) for name in weights.arrays}


def _differ(snapshots: list[Path]) -> bool:
    """Whether these commits disagree on their config or on a companion."""
    seen: dict[str, bytes] = {}
    for snapshot in snapshots if len(snapshots) > 1 else ():
        for name in names_in(snapshot):
            if is_companion(name) or name == "config.json":
                data = (snapshot / name).read_bytes()
                if seen.setdefault(name, data) != data:
                    return True
    return False
