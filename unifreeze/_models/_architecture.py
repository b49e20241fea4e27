"""What every architecture gives `load`, and the parts of a config that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from unifreeze import nn
from unifreeze._errors import CheckpointError

Shapes = Mapping[str, tuple[int, ...]]

_ACTIVATIONS = {
    "relu": nn.ReLU(),
    "tanh": nn.Tanh(),
    "gelu": nn.GELU(),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), nn.GELU("tanh")),
}


@dataclass(frozen=True)
class Architecture:
    """A spec, and how the published weights fit it."""

    spec: nn.Spec
    stored_as: Mapping[str, str] = field(
        default_factory=dict
    )  # paths that the file spells otherwise
    unused: frozenset[str] = frozenset()  # what the file holds that the model rightly leaves out


def activation(name: str) -> nn.Spec:
    """The spec for a config's `hidden_act`."""
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f'This model uses the activation "{name}", which uf.load cannot build. '
            "Load it with transformers and call uf.wrap(model, was_loaded=True)."
        )
    return _ACTIVATIONS[name]
