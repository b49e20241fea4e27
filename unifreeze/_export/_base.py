"""What an export takes over from the files of its base."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from unifreeze._checkpoint._sources import WEIGHT_NAMES, Files, locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._errors import CheckpointError, warn
from unifreeze._export._peft import Arrays
from unifreeze._export._subject import Subject

PREPROCESSOR = "preprocessor_config.json"
_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
_VOCABULARIES = (
    *("tokenizer.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("tokenizer.model", "sentencepiece.bpe.model"),
)
_POOLED, _MASK = ("bert", "roberta", "xlm-roberta", "vit"), r"embeddings\.mask_token$"


def base_of(model: Subject, quiet: bool) -> Files | None:
    """Where the tokenizer or preprocessor is."""
    if not model.source:
        return None
    try:
        if Path(model.source).is_dir():
            found = (Path(model.source, name) for name in WEIGHT_NAMES)
            return Files(next(filter(Path.is_file, found), Path(model.source, WEIGHT_NAMES[0])))
        return locate(model.source)
    except CheckpointError as error:
        if not quiet:
            warn(f"The export has no tokenizer or preprocessor, so save one into it. {error}")
        return None


def left_out(model: Subject, base: Files) -> Arrays:
    """The base's values that transformers' class holds, though its output does not use them."""
    pooled = model.name.endswith("Model") and model.config.get("model_type") in _POOLED
    if not ((pooled or model.name.startswith("Dinov2")) and base.weights.is_file()):
        return {}
    weights, pattern = Weights(base.weights), r"pooler\.dense\.\w+$" if pooled else _MASK
    prefix = next(iter(model.values)).partition("embeddings.")[0]
    ends = ((name, re.search(pattern, name)) for name in weights.arrays)
    return {prefix + end[0]: weights.read(name) for name, end in ends if end}


def companions(model: Subject, base: Files, target: Path) -> Iterator[tuple[str, bytes]]:
    """The base's tokenizer or preprocessor. The folder's own stays, as it may have new tokens."""
    own = (target / _VOCABULARIES[0]).exists()
    for_texts = (*_SETTINGS, "generation_config.json", *_VOCABULARIES * (not own))
    for name in for_texts if "vocab_size" in model.config else [PREPROCESSOR]:
        if (target / name).exists() or not (file := base.beside(name)):
            continue
        if own and name == _SETTINGS[0]:  # transformers would put its list before the folder's own
            settings = {k: x for k, x in base.config(name).items() if k != "added_tokens_decoder"}
            yield name, json.dumps(settings, indent=2).encode()
        else:
            yield name, file.read_bytes()
