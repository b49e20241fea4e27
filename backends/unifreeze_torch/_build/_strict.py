"""torch's layers, made to refuse the inputs that other engines refuse.

Under torch.fx an input is no `Tensor`, and has no shape to check.
"""

from torch import Tensor, nn

from unifreeze import DataError


class Conv1d(nn.Conv1d):
    """torch's own takes a matrix for one example, and so mixes the examples of a batch."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.checked(input))

    def checked(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.dim() != 3:
            raise _misfit(self, f"(batch, {self.in_channels}, length)", x)
        return x


class GroupNorm(nn.GroupNorm):
    """Without a weight, torch's own takes any number of channels."""

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.dim() > 1 and input.size(1) != self.num_channels:
            raise _misfit(self, f"(batch, {self.num_channels}, ...)", input)
        return super().forward(input)


def class_for(name: str, has_values: bool) -> type[nn.Module]:
    """The class that a spec of this name is built as."""
    if name == "GroupNorm" and not has_values:
        return GroupNorm
    return Conv1d if name == "Conv1d" else getattr(nn, name)


def _misfit(layer: nn.Module, wanted: str, x: Tensor) -> DataError:
    return DataError(
        f"{type(layer).__name__} takes {wanted}, but gets shape {tuple(x.shape)}. "
        "Put the channels on axis 1."
    )
