"""From a published model's config and weights to its spec."""

from collections.abc import Mapping
from typing import Any

from unifreeze._errors import CheckpointError
from unifreeze._models._architecture import Architecture, Shapes
from unifreeze._models._bert import bert
from unifreeze._models._resnet import timm_resnet, transformers_resnet

__all__ = ["Architecture", "recognise"]


def recognise(source: str, config: Mapping[str, Any], shapes: Shapes) -> Architecture:
    try:
        resnet = timm_resnet(config, shapes) or transformers_resnet(config, shapes)
        model = Architecture(resnet) if resnet else bert(config, shapes)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(
            f'The config and weights of "{source}" do not describe a whole model ({error!r}). '
            "Download or save it again."
        ) from None
    if model is not None:
        return model
    name = config.get("architecture") or config.get("model_type")
    found = f'is a "{name}" model' if name else "does not say what model it is"
    raise CheckpointError(
        f'"{source}" {found}, and uf.load builds only ResNets and BERT encoders. Make the model '
        "with its own library, then call uf.wrap(model, was_loaded=True)."
    )
