"""From a published model's config and weights to its spec."""

from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Architecture, require
from unifreeze._models._bert import bert
from unifreeze._models._dinov2 import dinov2
from unifreeze._models._distilbert import distilbert
from unifreeze._models._gpt2 import gpt2
from unifreeze._models._llama import llama
from unifreeze._models._published import Published
from unifreeze._models._resnet import timm_resnet, transformers_resnet
from unifreeze._models._roberta import roberta
from unifreeze._models._vit import vit

__all__ = ["Architecture", "recognise"]

_FAMILIES = {
    "resnet": transformers_resnet,
    "vit": vit,
    "dinov2": dinov2,
    "bert": bert,
    "distilbert": distilbert,
    **dict.fromkeys(("roberta", "xlm-roberta"), roberta),
    "gpt2": gpt2,
    **dict.fromkeys(("llama", "qwen2", "qwen3"), llama),
}


def recognise(source: str, file: Published) -> Architecture:
    config = file.config
    try:
        family = _FAMILIES.get(config.get("model_type", ""))
        if family:
            require(config, quantization_config={}, pruned_heads={}, per_layer_config={})
            require(config, configuration_files=[], is_causal=family in (gpt2, llama))
        model = (family or timm_resnet)(file)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(
            f'The config and weights of "{source}" do not describe a whole model ({error!r}). '
            "Download or save it again."
        ) from None
    if model is not None:
        return model
    name = config.get("architecture") or config.get("model_type")
    found = f'is a "{name}" model' if name else "does not say what model it is"
    raise CheckpointError(
        f'"{source}" {found}, and uf.load builds only these: {", ".join(_FAMILIES)}. Make the '
        "model with its own library, then call uf.wrap(model, was_loaded=True)."
    )
