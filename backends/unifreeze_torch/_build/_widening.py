"""torch's layers, for 16-bit values in a model that computes in float32."""

from torch import Tensor, nn
from torch.nn import functional

from unifreeze_torch._build import _strict
from unifreeze_torch._widened import WIDENS, wide, widened_linear


def widen(module: nn.Module) -> None:
    vars(module)[WIDENS] = True
    module.__class__ = _CLASSES.get(type(module), type(module))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return widened_linear(input, self.weight, self.bias)


class Conv1d(_strict.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(self.checked(input), wide(self.weight), wide(self.bias))


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, wide(self.weight), wide(self.bias))


class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return wide(super().forward(input))


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        values = wide(self.weight), wide(self.bias)
        return functional.group_norm(input, self.num_groups, *values, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        values = wide(self.weight), wide(self.bias)
        return functional.layer_norm(input, self.normalized_shape, *values, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, wide(self.weight), self.eps)


_CLASSES = {
    cls.__base__: cls for cls in (Linear, Conv1d, Conv2d, Embedding, GroupNorm, LayerNorm, RMSNorm)
}
