"""LoRA's wiring, and the one that replaces it within `adapters_off`."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn, SupportsIndex

from unifreeze._errors import PolicyError, UnifreezeError
from unifreeze.backend._build import Children, Ops, Wiring


@dataclass(frozen=True)
class LowRank(Wiring):
    """`activation(base_layer(x) + scale * lora_B(lora_A(x)))`, where `activation` is optional.

    So is a `lora_dropout` before `lora_A`.
    """

    scale: float
    flatten_from: int = -1
    label = "LoRA"

    def __post_init__(self) -> None:
        if not math.isfinite(self.scale) or not isinstance(self.flatten_from, int):
            raise UnifreezeError(f"LoRA takes a finite scale and a whole axis, not {self}.")

    def forward(self, ops: Ops, children: Children, /, input: object, **named: object) -> object:
        output = children.call("base_layer", input, **named)
        if self.scale:
            output = ops.add_update(output, self._update(ops, children, input))
        return children.call("activation", output) if "activation" in children.names() else output

    def _update(self, ops: Ops, children: Children, input: object) -> object:
        flat = input if self.flatten_from == -1 else ops.flatten(input, self.flatten_from)
        if "lora_dropout" in children.names():
            flat = children.call("lora_dropout", flat)
        # Scaling is cheapest between the two, where there are only `rank` numbers a token.
        scaled = ops.lift(children.call("lora_A", flat)) * self.scale
        return children.call("lora_B", ops.lower(scaled))


@dataclass(frozen=True)
class SwitchedOff(LowRank):
    """What a group runs within `adapters_off`. Its scale is 0, and its notes keep the true one."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise switched_off_error("be pickled or copied")


def switched_off_error(action: str) -> PolicyError:
    return PolicyError(
        f"The model cannot {action} within uf.recipes.adapters_off, where its adapters do "
        "nothing. Do that outside the `with`."
    )


def update_of(down: Any, up: Any, scale: float, table: bool) -> Any:
    """LoRA's update as one array of any engine, in PyTorch's layouts. A `table` is an embedding."""
    if table:
        return down @ up.T * scale
    if up.ndim == 3:  # a stack of matrices
        return up @ down * scale
    product = up.reshape(up.shape[:2]) @ down.reshape(down.shape[0], -1)
    return product.reshape(up.shape[0], *down.shape[1:]) * scale
