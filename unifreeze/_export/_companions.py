"""Companions, the files that go with a model's weights, and how they join an export's folder."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from unifreeze._checkpoint._weights import faults_of
from unifreeze._errors import CheckpointError
from unifreeze._export._publishing import Draft

Contents = dict[str, bytes]  # by the files' names

PREPROCESSOR = "preprocessor_config.json"
RECORD = ".unifreeze-export.json"  # the digests of the companions that an export has brought
_PROCESSOR = "processor_config.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
# Folders of companions, such as sentence-transformers' pooling or a second tokenizer.
_FOLDERS = re.compile(r"\d+_[A-Z]\w*|\w*tokenizer\w*|additional_chat_templates|language_model")
_KINDS = re.compile(
    r".*\.(json|txt|jinja|py|model|spm|codes|tokenizer|tiktoken|vocab|bpe)"
    r"|tokenizer\.model\..*|(LICEN[CS]E|NOTICE|USE_POLICY).*"
)
_OF_THE_BASE_ALONE = re.compile(
    r"config\.json|adapter_config\.json|.*\.index\.json|trainer_state\.json|.*results\.(json|txt)"
    r"|(train|test|dev|val|valid|validation|eval|data|dataset|predictions|logs?)([._-].*)"
)
_OF_A_TOKENIZER = re.compile(
    r"(?!audio_)[^/]*(token|vocab|merges|chat_template|\.model$|\.spm$|bpe)[^/]*"
    r"|additional_chat_templates/.*|(dict\.txt|(normalizer|emoji|byte_maps|word_\w+)\.json)"
)
_OF_ITS_SETTINGS = re.compile(rf"{_SETTINGS}|{_SPECIAL}|.*chat_template.*")


def is_companion(name: str) -> bool:
    """Whether an export takes a base's file: all but weights, the card, data and a run's logs."""
    if any(part.startswith(".") for part in name.split("/")):
        return False
    if "/" in name:
        return bool(_FOLDERS.fullmatch(name.partition("/")[0]))
    return bool(_KINDS.fullmatch(name) and not _OF_THE_BASE_ALONE.fullmatch(name))


def prepares_inputs(name: str) -> bool:
    """Whether a file is part of a tokenizer or a preprocessor."""
    return bool(_OF_A_TOKENIZER.fullmatch(name)) or name.endswith(_PROCESSOR)


def companions_in(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise CheckpointError(f'The base "{folder}" is no longer there.')
    if not (folder / "config.json").is_file():  # then it is no model's folder
        return {}
    with faults_of(folder):
        paths = list(folder.iterdir())
        below = [x for path in paths if _FOLDERS.fullmatch(path.name) for x in path.rglob("*")]
    files = {path.relative_to(folder).as_posix(): path for path in paths + below if path.is_file()}
    return {name: path for name, path in files.items() if is_companion(name)}


def users_files(folder: Path) -> set[str]:
    """The companions in a folder that are not as an earlier export has left them."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    names = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    return set(filter(is_companion, names)) - _brought_earlier(folder).keys()


def bring(draft: Draft, folder: Path, offered: Contents, own: Collection[str]) -> None:
    """Writes what fits beside the user's `own` files, and removes an earlier export's."""
    contents = _beside(own, offered)
    earlier = _brought_earlier(folder)
    kept = {name: earlier[name] for name in _part_of_own(own, earlier, folder)}
    contents = {name: data for name, data in contents.items() if name not in kept}
    draft.removed |= earlier.keys() - kept.keys() - contents.keys()
    for name, data in contents.items():
        (draft.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft.folder / name).write_bytes(data)
    digests = kept | {name: _digest(data) for name, data in contents.items()}
    (draft.folder / RECORD).write_text(json.dumps(digests, indent=2, sort_keys=True))


def _beside(own: Collection[str], offered: Contents) -> Contents:
    """Leaves out all that transformers would put before the user's tokenizer or preprocessor."""
    contents = {name: data for name, data in offered.items() if name not in own}
    if _SETTINGS in own:
        contents = {n: data for n, data in contents.items() if not _OF_ITS_SETTINGS.fullmatch(n)}
    if any(map(_is_vocabulary, own)):
        # The tokenizers library saves a vocabulary alone, which still needs the base's settings.
        contents = {name: data for name, data in contents.items() if not _is_vocabulary(name)}
        _drop_keys(contents, _SETTINGS, ["added_tokens_decoder"])
    if PREPROCESSOR in own:
        _drop_keys(contents, _PROCESSOR, ["image_processor", "feature_extractor"])
    return contents


def _part_of_own(own: Collection[str], earlier: Collection[str], folder: Path) -> set[str]:
    """The files of an earlier export that belong to a tokenizer which the user saved over it."""
    if _SETTINGS not in own and not any(map(_is_vocabulary, own)):
        return set()
    names = set(filter(_OF_A_TOKENIZER.fullmatch, earlier))
    if _SETTINGS not in own:
        return set(filter(_is_vocabulary, names))
    if _SPECIAL in names:
        with faults_of(folder / _SETTINGS):
            settings, special = (_read(folder / name) for name in (_SETTINGS, _SPECIAL))
        if all(key in settings for key in special if key.endswith("_token")):
            names.remove(_SPECIAL)  # it would undo the tokens that the settings name
    return names


def _is_vocabulary(name: str) -> bool:
    return bool(_OF_A_TOKENIZER.fullmatch(name) and not _OF_ITS_SETTINGS.fullmatch(name))


def _drop_keys(contents: Contents, name: str, keys: Collection[str]) -> None:
    if name in contents:
        with faults_of(Path(name)):
            settings = dict(json.loads(contents[name]))
        rest = {key: value for key, value in settings.items() if key not in keys}
        contents[name] = json.dumps(rest, indent=2).encode()


def _brought_earlier(folder: Path) -> Mapping[str, str]:
    """The digests of an earlier export's companions that nobody has changed since."""
    digests: Mapping[str, str] = {}
    with suppress(OSError, ValueError, TypeError):  # then all files count as the user's
        digests = _read(folder / RECORD)
    names = (name for name in digests if is_companion(name) and (folder / name).is_file())
    return {n: digests[n] for n in names if _digest((folder / n).read_bytes()) == digests[n]}


def _read(file: Path) -> dict[str, str]:
    return dict(json.loads(file.read_bytes()))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
