"""torch's global settings that change a result by more than rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_FULL = "highest", "ieee", "none"


class Settings(NamedTuple):
    """The settings that a `forward` may change between recording an op and computing it."""

    default_dtype: torch.dtype
    products: str | None  # their precision, or None if it was set for each backend

    @staticmethod
    def now() -> "Settings":
        try:
            products = torch.get_float32_matmul_precision()
        except RuntimeError:  # which torch raises once the backends differ
            products = None
        return Settings(torch.get_default_dtype(), products)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = Settings.now()
        self._take_over_from(before)
        try:
            yield
        finally:
            before._take_over_from(self)

    def _take_over_from(self, other: "Settings") -> None:
        if self.default_dtype != other.default_dtype:
            torch.set_default_dtype(self.default_dtype)
        if self.products and other.products and self.products != other.products:
            torch.set_float32_matmul_precision(self.products)


def precisions(device: torch.device) -> list[str]:
    """With what precision float32 products, convolutions and recurrent layers are computed."""
    backends: Any = torch.backends  # whose members are made at run time
    if not hasattr(backends.cudnn, "conv"):  # before torch 2.9
        convolutions = "tf32" if device.type == "cuda" and backends.cudnn.allow_tf32 else "ieee"
        return [torch.get_float32_matmul_precision(), convolutions]
    if device.type == "cuda":
        kinds = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    else:
        kinds = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    return ["ieee" if kind.fp32_precision in _FULL else kind.fp32_precision for kind in kinds]


def is_reduced(precision: str) -> bool:
    return precision not in _FULL
