"""From a published model's config and weights to its spec."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unifreeze._errors import CheckpointError
from unifreeze._models._resnet import Shapes, timm_resnet, transformers_resnet
from unifreeze.nn import Spec


@dataclass(frozen=True)
class Architecture:
    """A spec, and how the published weights fit it."""

    spec: Spec
    stored_as: Mapping[str, str] = field(
        default_factory=dict
    )  # paths that the file spells otherwise
    unused: frozenset[str] = frozenset()  # what the file holds that the model rightly leaves out


def recognise(source: str, config: Mapping[str, Any], shapes: Shapes) -> Architecture:
    try:
        spec = timm_resnet(config, shapes) or transformers_resnet(config, shapes)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(
            f'The config and weights of "{source}" do not describe a whole model ({error!r}). '
            "Download or save it again."
        ) from None
    if spec is not None:
        return Architecture(spec)
    name = config.get("architecture") or config.get("model_type")
    found = f'is a "{name}" model' if name else "does not say what model it is"
    raise CheckpointError(
        f'"{source}" {found}, and uf.load builds only ResNets. Make the model with its own '
        "library, then call uf.wrap(model, was_loaded=True)."
    )
