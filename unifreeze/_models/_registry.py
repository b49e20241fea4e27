"""From a published model's config and weights to its spec."""

import re
from collections.abc import Iterator

from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Architecture, Config, NotOurs, refuse, require
from unifreeze._models._bert import bert
from unifreeze._models._dinov2 import dinov2
from unifreeze._models._distilbert import distilbert
from unifreeze._models._gpt2 import gpt2
from unifreeze._models._llama import llama
from unifreeze._models._published import Published
from unifreeze._models._resnet import timm_resnet, transformers_resnet
from unifreeze._models._roberta import roberta
from unifreeze._models._vit import vit

__all__ = ["Architecture", "recognise", "require_loadable"]

_FAMILIES = {
    "resnet": transformers_resnet,
    "vit": vit,
    "dinov2": dinov2,
    "bert": bert,
    "distilbert": distilbert,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "data2vec-text"), roberta),
    "gpt2": gpt2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), llama),
}
# The most that options of these names may ask for, since each layer or label takes time to make.
_LIMITS = {
    re.compile(r"(^|_)(layers?|depths?|blocks?|stages|repeats|hidden_groups|block_sizes)$"): 2_000,
    re.compile(r"(experts|labels)$"): 1_000_000,
}


def recognise(source: str, file: Published) -> Architecture:
    """The spec of one of our families. Raises `NotOurs` for any other model."""
    config = file.config
    require_loadable(source, config)
    try:
        family = _FAMILIES.get(config.get("model_type", ""))
        if family:
            require(config, pruned_heads={}, per_layer_config={}, is_causal=family in (gpt2, llama))
        model = (family or timm_resnet)(file)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(
            f'The config and weights of "{source}" do not describe a whole model ({error!r}). '
            "Download or save it again."
        ) from None
    if model is not None:
        return model
    if "model_type" in config:
        refuse(f'is of the family "{config["model_type"]!s:.60}"')
    name = config.get("architecture")
    found = f'is a "{name}" model' if name else "does not say what model it is"
    raise NotOurs(
        f'"{source}" {found}, and uf.load builds only timm\'s plain ResNets and the models of '
        "transformers. Make the model with its own library, then call uf.wrap(model, "
        "was_loaded=True)."
    )


def require_loadable(source: str, config: Config) -> None:
    """Refuses a config that neither our families nor transformers' classes are built from."""
    for name in ("quantization_config", "configuration_files"):
        if config.get(name):
            raise CheckpointError(
                f'"{source}" has a {name}, which uf.load does not follow. '
                "Load it with transformers and call uf.wrap(model, was_loaded=True)."
            )
    for name, number in _whole_numbers(config):
        for pattern, most in _LIMITS.items():
            if number > most and pattern.search(name):
                raise CheckpointError(
                    f'The config of "{source}" has {name}={number}, and the limit is {most:,}. '
                    "Mend the config."
                )


def _whole_numbers(config: Config) -> Iterator[tuple[str, int]]:
    """Every whole number with its option's name, also in lists and in the configs of parts."""
    waiting = list(config.items())
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, int):
            yield name, value
        elif isinstance(value, list):
            waiting += [(name, each) for each in value]
        elif isinstance(value, dict) and name != "label2id":
            waiting += [(str(key), each) for key, each in value.items()]
