"""An adapter's rank and scale, which its arrays mean nothing without."""

from collections.abc import Collection, Iterator
from typing import Any

from unifreeze._checkpoint._weights import Weights
from unifreeze._edit._replace import low_rank_of, require_adapters_on
from unifreeze._tree._scan import Node, Scope, join
from unifreeze.backend import LowRank
from unifreeze.nn._containers import Container

_LAST, _SCALE = "lora_B.weight", "lora_scale"


def adapters_in(scope: Scope) -> dict[str, tuple[int, float]]:
    """By the path of the last factor."""
    require_adapters_on(scope.node.layer, "save or load its adapters")
    found: dict[str, tuple[int, float]] = {}
    for node in scope.nodes:
        own = dict(node.layer.adapters())
        if (wiring := low_rank_of(node)) and (uses := node.children["lora_B"].uses):
            own[_LAST] = (uses[0].value.shape or (0,))[:2][-1], float(wiring.scale)
        found |= {scope.relative(join(node.path, path)): each for path, each in own.items()}
    return {path: each for path, each in found.items() if path in scope.paths}


def saved_scales(weights: Weights) -> dict[str, float]:
    """Version 1 has them only in the spec of a built model, and `save_pretrained` as arrays."""
    if (manifest := weights.manifest) is None:
        names = (name for name in weights.arrays if name.endswith(f".{_SCALE}"))
        return {name.removesuffix(_SCALE) + _LAST: weights.read(name).item() for name in names}
    listed = {path: scale for path, (_, scale) in manifest.adapters.items()}
    return dict(_scales_in(manifest.spec, "")) | listed


def merged_names(scope: Scope, held: Collection[str]) -> set[str]:
    """What a file may hold of an adapted layer beside its parts, for readers that know no LoRA."""
    paths = (scope.relative(node.path) for node in scope.nodes if low_rank_of(node))
    whole = (path for path in paths if join(path, "base_layer.weight") in held)
    return {join(path, name) for path in whole for name in ("weight", "bias", _SCALE)}


def is_fused(node: Node) -> bool:
    """Whether it adapts a map that its parent computes, which release 0.1 left without one."""
    return bool(low_rank_of(node)) and not node.children["base_layer"].all_uses()


def _scales_in(spec: Any, path: str) -> Iterator[tuple[str, float]]:
    if isinstance(spec, Container):
        if isinstance(spec._wiring, LowRank):
            yield join(path, _LAST), spec._wiring.scale
        for name, part in spec._parts.items():
            yield from _scales_in(part, join(path, name))
