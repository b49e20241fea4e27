"""Writing an export. All is checked and made before the first file takes its place."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unifreeze._checkpoint._formats._safetensors import write_safetensors
from unifreeze._checkpoint._key_matching import require_memory
from unifreeze._checkpoint._sources import without_commit
from unifreeze._checkpoint._weights import ADAPTER_CONFIG, faults_of
from unifreeze._edit._replace import require_adapters_on
from unifreeze._engines import is_main_process
from unifreeze._errors import CheckpointError
from unifreeze._export import _timm
from unifreeze._export._companions import (
    PREPROCESSOR,
    RECORD,
    Contents,
    bring,
    companions_in,
    prepares_inputs,
    users_files,
)
from unifreeze._export._merged import left_out, merged_values, type_to_open_in
from unifreeze._export._peft import as_adapter, as_prompt
from unifreeze._export._publishing import finish_interrupted, publishing
from unifreeze._export._subject import Arrays, Subject, subject_of
from unifreeze._models._architecture import Config
from unifreeze._models._mean_pooling import add_pooling_layer
from unifreeze._tree._place import Place


class _Names(NamedTuple):
    """The files of a format."""

    config: str
    weights: str
    rival: str  # the config that would be opened in their place


_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_FORMATS = {
    "transformers": _Names(_CONFIG, "model.safetensors", rival=ADAPTER_CONFIG),
    "peft": _Names(ADAPTER_CONFIG, "adapter_model.safetensors", rival=_CONFIG),
}
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_IDENTITY = "model_type", "hidden_size", "num_hidden_layers"
_BASE = "base_model_name_or_path"

OwnInputs = Callable[[dict[str, Any], Arrays], Mapping[str, str | bytes]]


def export(
    place: Place,
    folder: str | os.PathLike[str],
    form: str,
    overwrite: bool,
    own_inputs: OwnInputs | None = None,
) -> None:
    """Writes a model to a folder, in the format "transformers" or "peft".

    `own_inputs` may amend the config and the arrays. It gives the files of a tokenizer or a
    preprocessor, which take the place of the base's.
    """
    if form not in tuple(_FORMATS):
        raise CheckpointError(f'format takes "transformers" or "peft", not {form!r:.40}.')
    require_adapters_on(place.root, "be exported")
    target = Path(folder).expanduser()
    model = subject_of(place)
    if Path(model.source).is_absolute() and target.resolve() == Path(model.source):
        raise CheckpointError(f'The model was loaded from "{target}". Export it to another folder.')
    if is_main_process(place.backend):
        require_room(target, form, overwrite)
    config, arrays = _contents(model, place, form)
    if own_inputs:
        texts = own_inputs(config, arrays)
    elif _timm.is_timm(model.config) and (settings := model.config.get("pretrained_cfg")):
        texts = {PREPROCESSOR: json.dumps(_timm.preprocessor_of(settings))}
    else:
        texts = {}
    if not is_main_process(place.backend):
        return
    names = _FORMATS[form]
    _require_same_model(target / names.config, config)
    made = {name: x.encode() if isinstance(x, str) else x for name, x in texts.items()}
    with publishing(target) as draft:
        _require_free(target, form, overwrite)  # another export may have come between
        own = users_files(target)
        offered = _from_the_base(model.source, made, own)
        if model.stock and form == "transformers":
            model.stock.save(draft.folder, arrays, config["dtype"])
            generation = draft.folder / _GENERATION
            if generation.exists():
                made[_GENERATION] = generation.read_bytes()
                generation.unlink()
        else:
            (draft.folder / names.config).write_text(json.dumps(config, indent=2), encoding="utf-8")
            write_safetensors(draft.folder / names.weights, _each_once(arrays), {"format": "pt"})
        draft.removed.update(_weights_in(target))
        if draft.removed and not (target / RECORD).exists():
            own -= made.keys()  # they went with the weights that are being replaced
        bring(draft, target, offered | made, own)


def require_room(target: Path, form: str, overwrite: bool) -> None:
    """Refuses a folder in which an export would cost the user a model."""
    finish_interrupted(target)
    _require_free(target, form, overwrite)


def _require_free(target: Path, form: str, overwrite: bool) -> None:
    rival = _FORMATS[form].rival
    if (target / rival).exists():
        raise CheckpointError(f'"{target}" holds another model\'s {rival}. Name another folder.')
    if (weights := _weights_in(target)) and not overwrite:
        raise CheckpointError(
            f'"{target}" holds a model already, in {weights[0]}. Name another folder, or replace '
            "it with overwrite=True, which is --overwrite on the command line."
        )


def _weights_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name))


def _contents(model: Subject, place: Place, form: str) -> tuple[dict[str, Any], Arrays]:
    """The config and the arrays of an export."""
    for path, use in model.values.items():
        require_memory(path, use.value)
    if form == "peft" and _timm.is_timm(model.config):
        raise CheckpointError(
            'PEFT knows a ResNet of timm\'s by no class of transformers. Use format="transformers".'
        )
    if form == "peft" and model.pools_by_mean:
        raise CheckpointError(
            'An adapter cannot hold a head that takes the mean. Use format="transformers".'
        )
    if form == "peft":
        return as_prompt(model, place) if model.prompt else as_adapter(model, place)
    if model.prompt:
        raise CheckpointError(
            'A model of transformers has no place for a prompt. Use format="peft".'
        )
    config, arrays = dict(model.config), merged_values(model, place)
    dtype = type_to_open_in(model, arrays)
    if model.pools_by_mean:
        add_pooling_layer(config, arrays)
    if _timm.is_timm(config):
        config = _timm.config_of(config, {path: array.shape for path, array in arrays.items()})
        arrays = {_timm.renamed(path, "fc.weight" in arrays): x for path, x in arrays.items()}
    elif not model.stock:
        if "lm_head.weight" in arrays:
            config["tie_word_embeddings"] = arrays["lm_head.weight"] is next(iter(arrays.values()))
        arrays |= left_out(model)
    if "torch_dtype" in config:  # as transformers 4 calls it
        config["torch_dtype"] = dtype
    return config | {"dtype": dtype}, arrays


def _each_once(arrays: Arrays) -> Arrays:
    """The arrays without a tied `lm_head`, whose tie the config holds. Other ties stay copies."""
    if arrays.get("lm_head.weight") is next(iter(arrays.values())):
        return {path: array for path, array in arrays.items() if path != "lm_head.weight"}
    return arrays


def _from_the_base(source: str, made: Contents, own: set[str]) -> Contents:
    """The companions to take from the base. Its loss is no error if they would not be needed."""
    try:
        offered = _companions_of(source)
    except CheckpointError as error:
        if made or any(map(prepares_inputs, own)):
            return {}
        raise CheckpointError(
            f"{error} The export would have no tokenizer or preprocessor. Make the base "
            "available, or save yours into the folder first."
        ) from None
    return {name: data for name, data in offered.items() if not (made and prepares_inputs(name))}


def _require_same_model(file: Path, config: Config) -> None:
    """Refuses to replace the export of another model, whose tokenizer would stay behind."""
    if not file.exists():
        return
    with faults_of(file):
        there = dict(json.loads(file.read_bytes()))
        both = [key for key in (*_IDENTITY, _BASE) if there.get(key) and config.get(key)]
        if _BASE in both and Path(there[_BASE]).resolve() == Path(config[_BASE]).resolve():
            both.remove(_BASE)
    for key in both:
        if there[key] != config[key]:
            raise CheckpointError(
                f'"{file.parent}" holds another model, whose {key} is {there[key]!s:.80}. '
                "Name another folder."
            )


def _companions_of(source: str) -> Contents:
    """Every companion of a base, which is a folder or an id with its commit."""
    if not source:
        return {}
    repo, commit = without_commit(source)
    if Path(source).is_absolute():
        files = companions_in(Path(source))
    else:
        from unifreeze._export._hub import fetch_companions  # slow to import

        files = fetch_companions(repo, commit)
    contents = {}
    for name, file in files.items():
        with faults_of(file):
            contents[name] = file.read_bytes()
    if any(b'"auto_map"' in data for name, data in contents.items() if name.endswith(".json")):
        return contents
    return {name: data for name, data in contents.items() if not name.endswith(".py")}
