"""What an export takes over from the files of its base."""

import re
from pathlib import Path

from unifreeze._checkpoint._sources import locate, without_commit
from unifreeze._checkpoint._weights import Weights, faults_of
from unifreeze._errors import CheckpointError
from unifreeze._export._companions import Contents, is_companion, is_companion_folder
from unifreeze._export._subject import Arrays, Subject

_POOLED, _MASK = ("bert", "roberta", "xlm-roberta", "vit"), r"embeddings\.mask_token$"


def companions_of(source: str) -> Contents:
    """Every companion of a base, which is a folder or an id with its commit."""
    if not source:
        return {}
    repo, commit = without_commit(source)
    if Path(source).is_absolute():
        files = _in_folder(Path(source))
    else:
        from unifreeze._export._snapshots import fetch_companions  # slow to import

        files = fetch_companions(repo, commit)
    contents = {}
    for name, file in files.items():
        with faults_of(file):
            contents[name] = file.read_bytes()
    if any(b'"auto_map"' in data for name, data in contents.items() if name.endswith(".json")):
        return contents
    return {name: data for name, data in contents.items() if not name.endswith(".py")}


def _in_folder(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise CheckpointError(f'The base "{folder}" is no longer there.')
    if not (folder / "config.json").is_file():  # then it is no model's folder
        return {}
    with faults_of(folder):
        paths = list(folder.iterdir())
        below = [x for path in paths if is_companion_folder(path.name) for x in path.rglob("*")]
    files = {path.relative_to(folder).as_posix(): path for path in paths + below if path.is_file()}
    return {name: path for name, path in files.items() if is_companion(name)}


def left_out(model: Subject) -> Arrays:
    """The base's values that transformers' class holds, though its output does not use them."""
    pooled = model.name.endswith("Model") and model.config.get("model_type") in _POOLED
    if not (model.source and (pooled or model.name.startswith("Dinov2"))):
        return {}
    try:
        weights = Weights(locate(model.source).weights)
    except CheckpointError as error:
        if not pooled:  # a mask token starts at zero, and serves only in pretraining
            return {}
        raise CheckpointError(f"The export needs the pooler of its base. {error}") from None
    pattern = r"pooler\.dense\.\w+$" if pooled else _MASK
    prefix = next(iter(model.values)).partition("embeddings.")[0]
    ends = ((name, re.search(pattern, name)) for name in weights.arrays)
    return {prefix + end[0]: weights.read(name) for name, end in ends if end}
