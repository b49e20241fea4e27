"""Pinned statistics. BatchNorm moves them whatever `grad_req` says, unless it uses global ones.

Running it under `predict_mode` instead would give wrong input gradients.
"""

from typing import Any

from unifreeze_mxnet._family import retrace

_FLAG = "use_global_stats"


def is_pinned(block: Any) -> bool | None:
    """None for a layer that has no such switch."""
    options = vars(block).get("_kwargs", {})
    return bool(options[_FLAG]) if _FLAG in options else None


def pin(block: Any, pinned: bool) -> None:
    if is_pinned(block) not in (None, pinned):
        block._kwargs[_FLAG] = pinned
        retrace(block)
