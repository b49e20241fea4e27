"""Writing an export. All is checked and made before the first file takes its place."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from unifreeze._atomic import replacing
from unifreeze._checkpoint._formats._safetensors import write_safetensors
from unifreeze._checkpoint._key_matching import require_memory
from unifreeze._checkpoint._sources import Files, locate
from unifreeze._checkpoint._weights import ADAPTER_CONFIG
from unifreeze._engines import builder_of, leads
from unifreeze._errors import CheckpointError, warn
from unifreeze._export._peft import Arrays, as_adapter
from unifreeze._export._subject import Subject, subject_of
from unifreeze._surgery import linear_form, merged_weight
from unifreeze._tree._place import Place

# Each format's config and weights, and the files that would be opened in their place.
_FORMATS = {
    "transformers": (
        "config.json",
        "model.safetensors",
        (ADAPTER_CONFIG, "model.safetensors.index.json"),
    ),
    "peft": (ADAPTER_CONFIG, "adapter_model.safetensors", ("config.json",)),
}
_FOR_IMAGES = ("preprocessor_config.json",)
_FOR_TEXTS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "generation_config.json"),
)


def export(
    place: Place,
    folder: str | os.PathLike[str],
    form: str,
    own_inputs: Callable[[dict[str, Any], Arrays], Mapping[str, str]] | None = None,
) -> None:
    """`own_inputs` may amend the config and arrays, and gives files in place of the base's."""
    if form not in tuple(_FORMATS):
        raise CheckpointError(f'format takes "transformers" or "peft", not {form!r:.40}.')
    target, model = Path(folder).expanduser(), subject_of(place.scope())
    config_name, weights_name, rivals = _FORMATS[form]
    if Path(model.source).is_absolute() and target.resolve() == Path(model.source):
        raise CheckpointError(f'The model was loaded from "{target}". Export it to another folder.')
    if rival := next((name for name in rivals if (target / name).exists()), None):
        raise CheckpointError(f'"{target}" holds another model\'s {rival}. Name another folder.')
    for path, use in model.values.items():
        require_memory(path, use.value)
    config, arrays = as_adapter(model) if form == "peft" else _merged(model, place)
    texts = own_inputs(config, arrays) if own_inputs else {}
    if not leads(place.backend):
        return
    with ExitStack() as stack:

        def draft(name: str) -> Path:
            return stack.enter_context(replacing(target / name))

        if form == "transformers" and not model.scope.node.layer.notes.origin:
            made = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model.scope.node.layer.publish(made, config, arrays)
            for file in made.iterdir():
                shutil.move(file, draft(file.name))
        else:
            draft(config_name).write_text(json.dumps(config, indent=2), encoding="utf-8")
            write_safetensors(draft(weights_name), arrays, {"format": "pt"})
        for name, text in texts.items():
            draft(name).write_text(text, encoding="utf-8")
        for file in () if own_inputs else _companions(model):
            if not (target / file.name).exists():  # as a tokenizer with new tokens may
                shutil.copyfile(file, draft(file.name))


def _merged(model: Subject, place: Place) -> tuple[dict[str, Any], Arrays]:
    """A tied value is stored once, unless LoRA on one of its layers makes them differ."""
    arrays, config, seen = dict[str, Any](), dict(model.config), set[Any]()
    adapted = {f"{path}.weight": node for path, node in model.adapters.items()}
    apart = {model.values[path].entry for path in adapted if path in model.values}
    for path, use in model.values.items():
        if use.entry in seen:
            if use.entry not in apart:
                continue
            config["tie_word_embeddings"] = False
        seen.add(use.entry)
        arrays[path] = use.value.read()
        if node := adapted.pop(path, None):
            form = linear_form(builder_of(place.backend), use.node.layer)
            assert form is not None
            arrays[path] = merged_weight(node, form, arrays[path])
    if adapted:
        path = next(iter(adapted)).removesuffix(".weight")
        raise CheckpointError(
            f'The LoRA of "{path}" has no weight of its own. Call uf.recipes.merge first.'
        )
    return config, arrays


def _companions(model: Subject) -> list[Path]:
    """The base's tokenizer or preprocessor."""
    names = _FOR_TEXTS if "vocab_size" in model.config else _FOR_IMAGES
    if not model.source:
        return []
    try:
        local = Path(model.source).is_dir()
        files = Files(Path(model.source, "config.json")) if local else locate(model.source)
        return [path for name in names if (path := files.beside(name))]
    except CheckpointError as error:
        warn(f"The export has no tokenizer or preprocessor, so save one into it. {error}")
        return []
