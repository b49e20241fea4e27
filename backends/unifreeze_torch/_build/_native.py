"""Making transformers' own models for `uf.load`. No code comes from a model's repository."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from unifreeze import CheckpointError
from unifreeze.backend import Layer, NoSuchHead, Transformers
from unifreeze_torch._arrays import to_tensor
from unifreeze_torch._build._stock import Arrays, in_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Config = Mapping[str, Any]

_SEED = 0  # of what a file lacks
_FIX = "Check its config.json, or upgrade transformers."
# Options that name code, kernels or other files to fetch, a local path, or the form of the output.
_DROPPED = re.compile(
    r"_?(attn|experts)_implementation\w*|auto_map|custom_pipelines|trust_remote_code"
    r"|transformers_weights|_?name_or_path|return_dict|torchscript"
)


class TorchTransformers(Transformers):
    def outline(self, config: Config, head: str) -> PreTrainedModel:
        with in_transformers("build this model", _FIX):
            options = _options_from(config)
            cls = None if head else _named_class(config, options)
            with torch.device("meta"):
                return cls(options) if cls else _with_head(options, head or _named_head(config))

    def load(
        self, outline: PreTrainedModel, arrays: Arrays, dtype: str, name: str, generation: Config
    ) -> tuple[PreTrainedModel, dict[str, set[str]]]:
        with in_transformers("load this model", _FIX, _SEED):
            model, report = type(outline).from_pretrained(
                None,
                config=outline.config,
                state_dict={path: to_tensor(array) for path, array in arrays.items()},
                dtype=getattr(torch, dtype),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,  # which it would download
            )
            if generation and model.can_generate():
                model.generation_config = type(model.generation_config)(**generation)
        model.name_or_path = model.config.name_or_path = name
        model.config.architectures = [type(model).__name__]
        return model, {
            "missing": set(report["missing_keys"]),
            "unexpected": set(report["unexpected_keys"]),
            "mismatched": {path for path, *_ in report["mismatched_keys"]},
        }

    def configs(self, layer: Layer) -> tuple[Config, Config]:
        model = layer.inner
        config = _cleaned(json.loads(model.config.to_json_string(use_diff=False)))
        if not model.can_generate():
            return config, {}
        return config, json.loads(model.generation_config.to_json_string())


def _cleaned(config: Config) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if not _DROPPED.fullmatch(str(name))}
    return {name: _cleaned(x) if isinstance(x, dict) else x for name, x in kept.items()}


def _options_from(config: Config) -> PreTrainedConfig:
    import transformers

    family = config.get("model_type")
    if family not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f'transformers {transformers.__version__} has no model of the type "{family!s:.60}", '
            "and uf.load runs no code that comes with a model. Upgrade transformers, or make the "
            "model yourself and call uf.wrap(model, was_loaded=True)."
        )
    # Only from a file does transformers read infinite numbers, and correct older configs.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_cleaned(config)), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _named_class(config: Config, options: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that the config names, if transformers has it for this type of model."""
    import transformers

    name = (config.get("architectures") or [""])[0]
    cls: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel in getattr(cls, "__mro__", ()):
        return cls if isinstance(options, cls.config_class) else None
    if name and config.get("auto_map"):
        raise CheckpointError(
            f"This model is a {name}, whose code comes with it, and uf.load runs no such code. "
            "Make the model yourself and call uf.wrap(model, was_loaded=True)."
        )
    return None


def _named_head(config: Config) -> str:
    """How the name of the config's class ends, as in "ForCausalLM". Empty for a bare model."""
    found = re.search(r"For[A-Z]\w+$", (config.get("architectures") or [""])[0])
    return found[0] if found else ""


def _with_head(options: PreTrainedConfig, head: str) -> PreTrainedModel:
    import transformers

    try:
        auto = getattr(transformers, f"AutoModel{head}")
        return auto.from_config(options, trust_remote_code=False)
    except (AttributeError, ValueError) as error:
        if "AutoModel" not in str(error):
            raise
        raise NoSuchHead(
            f'transformers has no AutoModel{head} for a "{options.model_type}" model. '
            "Choose another task or another model."
        ) from None
