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
from unifreeze._checkpoint._weights import ADAPTER_CONFIG, faults_of
from unifreeze._engines import builder_of, leads
from unifreeze._errors import CheckpointError
from unifreeze._export import _timm
from unifreeze._export._base import PREPROCESSOR, base_of, companions, left_out
from unifreeze._export._peft import Arrays, as_adapter
from unifreeze._export._subject import Subject, subject_of
from unifreeze._merging import merged_weight, require_linear
from unifreeze._surgery import linear_form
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
_IDENTITY = ("model_type", "hidden_size", "num_hidden_layers", "base_model_name_or_path")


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
    converts = _timm.is_timm(model.config)
    if converts and form == "peft":
        raise CheckpointError(
            'PEFT knows a ResNet of timm\'s by no class of transformers. Use format="transformers".'
        )
    config, arrays = as_adapter(model) if form == "peft" else _merged(model, place)
    if converts:
        config = _timm.config_of(config, {path: array.shape for path, array in arrays.items()})
        arrays = {_timm.renamed(path, "fc.weight" in arrays): x for path, x in arrays.items()}
    _require_same_model(target / config_name, config)
    base = base_of(model, quiet=bool(own_inputs))
    if base and form == "transformers" and model.scope.node.layer.notes.origin:
        arrays |= left_out(model, base)
    texts = own_inputs(config, arrays) if own_inputs else {}
    if not leads(place.backend):
        return
    with ExitStack() as stack:

        def draft(name: str) -> Path:
            return stack.enter_context(replacing(target / name))

        if form == "transformers" and not model.scope.node.layer.notes.origin:
            made = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model.scope.node.layer._publish(made, config, arrays)
            for file in made.iterdir():
                shutil.move(file, draft(file.name))
        else:
            draft(config_name).write_text(json.dumps(config, indent=2), encoding="utf-8")
            write_safetensors(draft(weights_name), arrays, {"format": "pt"})
        if converts and not own_inputs and (settings := model.config.get("pretrained_cfg")):
            base, texts = None, {PREPROCESSOR: json.dumps(_timm.preprocessor_of(settings))}
        for name, text in texts.items():
            draft(name).write_text(text, encoding="utf-8")
        if base and not own_inputs:
            for name, data in companions(model, base, target):
                draft(name).write_bytes(data)


def _require_same_model(file: Path, config: Mapping[str, Any]) -> None:
    """A later export may replace an earlier one. Another model's tokenizer would outlive it."""
    if not file.exists():
        return
    with faults_of(file):
        there = dict(json.loads(file.read_bytes()))
    for key in _IDENTITY:
        if key in there and key in config and there[key] != config[key]:
            raise CheckpointError(
                f'"{file.parent}" holds another model, whose {key} is {there[key]!s:.80}. '
                "Name another folder."
            )


def _merged(model: Subject, place: Place) -> tuple[dict[str, Any], Arrays]:
    """A tied value is stored once, unless LoRA on one of its layers makes them differ."""
    arrays, config, seen = dict[str, Any](), dict(model.config), set[Any]()
    bases = []
    adapted = {f"{path}.weight": node for path, node in model.adapters.items()}
    apart = {model.values[path].entry for path in adapted if path in model.values}
    for path, use in model.values.items():
        if use.entry in seen:
            if use.entry not in apart:
                continue
            config["tie_word_embeddings"] = False
        seen.add(use.entry)
        arrays[path] = model.read(path)
        if node := adapted.pop(path, None):
            form = linear_form(builder_of(place.backend), use.node.layer)
            assert form is not None
            arrays[path] = merged_weight(node, form, arrays[path])
            bases.append((use.node, form))
    require_linear(place, bases)
    if adapted:
        path = next(iter(adapted)).removesuffix(".weight")
        raise CheckpointError(
            f'The LoRA of "{path}" has no weight of its own. Call uf.recipes.merge first.'
        )
    return config, arrays
