"""What every architecture gives `load`, and the parts of a config that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from unifreeze import nn
from unifreeze._errors import CheckpointError, DataError, require_whole
from unifreeze.backend import Array
from unifreeze.nn._module import Setting

Config = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]

COUNT: Setting = "a whole number above 0", lambda n: type(n) is int and n > 0
NUMBER: Setting = "a number", lambda x: type(x) in (int, float)
TOKEN: Setting = "a token's id, or null", lambda n: n is None or type(n) is int

_ACTIVATIONS = {
    "relu": nn.ReLU(),
    "tanh": nn.Tanh(),
    "gelu": nn.GELU(),
    **dict.fromkeys(("silu", "swish"), nn.SiLU()),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), nn.GELU("tanh")),
}


@dataclass(frozen=True)
class Architecture:
    """A spec, and how the published weights fit it."""

    spec: nn.Spec
    stored_as: Mapping[str, str] = field(default_factory=dict)  # each value's path in the file
    unused: frozenset[str] = frozenset()  # what the file holds that the model rightly leaves out
    ties: Mapping[str, str] = field(default_factory=dict)  # each alias, and the value's own path
    new: tuple[str, ...] = ()  # the layers that the file does not fill
    name: str = ""  # the class of transformers that computes the same
    config: Config = field(default_factory=dict)

    def is_new(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{layer}.") for layer in self.new)


class NotOurs(CheckpointError):
    """None of our families computes a model. `what` completes "This model ..." with the reason."""

    def __init__(self, message: str, what: str = "") -> None:
        super().__init__(message)
        self.what = what


def refuse(what: str) -> NoReturn:
    raise NotOurs(
        f"This model {what}, which uf.load cannot build. "
        "Load it with transformers and call uf.wrap(model, was_loaded=True).",
        what,
    )


def require(config: Config, **only: object) -> None:
    """Refuses a config that sets one of these options to another value."""
    for name, value in only.items():
        given = config.get(name)
        if given is not None and given != value:
            refuse(f"has {name}={given!r:.60}")


def activation(name: str) -> nn.Spec:
    """The spec for a config's `hidden_act`."""
    if name not in _ACTIVATIONS:
        refuse(f'uses the activation "{name}"')
    return _ACTIVATIONS[name]


def heads_of(config: Config, heads: str, width: str) -> int:
    """The checked number of attention heads, given the config's keys for it and for the width."""
    require_whole(heads, config[heads], 1, CheckpointError)
    if config[width] % config[heads]:
        raise ValueError(f"{heads} does not divide {width}")
    return config[heads]


def with_aliases(config: Config, **aliases: str) -> Config:
    """The config as transformers reads it, with each alias in place of a family's own key."""
    return {**config, **{own: config[alias] for own, alias in aliases.items() if alias in config}}


def require_sequences(
    input_ids: Array,
    attention_mask: Array | None = None,
    position_ids: Array | None = None,
    most: int | None = None,
) -> None:
    """Refuses inputs that are not (batch, tokens) alike, or that have more than `most` tokens."""
    shape = tuple(input_ids.shape)
    if len(shape) != 2:
        raise DataError(
            f"The model takes token ids of shape (batch, tokens), not {shape}. "
            "For one sequence, pass ids[None]."
        )
    if attention_mask is not None and tuple(attention_mask.shape) != shape:
        raise DataError(
            f"The model takes an attention_mask of shape {shape}, not "
            f"{tuple(attention_mask.shape)}. Give one number for each token."
        )
    if position_ids is not None and tuple(position_ids.shape) not in (shape, (1, shape[1])):
        raise DataError(
            f"The model takes position_ids of shape {shape}, not {tuple(position_ids.shape)}. "
            "Give one number for each token."
        )
    if most is not None and shape[1] > most:
        raise DataError(
            f"The model has {most} positions, but the sequences have {shape[1]} tokens. "
            f"Cut them, as with tokenizer(..., truncation=True, max_length={most})."
        )
