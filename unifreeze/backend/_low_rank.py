"""LoRA's wiring, and what it must know of a linear layer."""

import math
from dataclasses import dataclass
from typing import Any

from unifreeze._errors import UnifreezeError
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

    def forward(self, ops: Ops, children: Children, /, input: Any, **named: Any) -> Any:
        output = children.call("base_layer", input, **named)
        flat = input if self.flatten_from == -1 else ops.flatten(input, self.flatten_from)
        if "lora_dropout" in (names := children.names()):
            flat = children.call("lora_dropout", flat)
        # Scaling is cheapest between the two, where there are only `rank` numbers a token.
        narrow = ops.scale(children.call("lora_A", flat), self.scale)
        output = ops.add_update(output, children.call("lora_B", narrow))
        return children.call("activation", output) if "activation" in names else output
