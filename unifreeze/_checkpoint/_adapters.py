"""The ranks and scales of LoRA adapters, in a model and in a file. Their arrays do not say them."""

from collections.abc import Collection, Iterator

from unifreeze._checkpoint._weights import Weights
from unifreeze._edit._replace import low_rank_of, require_adapters_on
from unifreeze._tree._scan import Node, Scope, join
from unifreeze.backend import LowRank
from unifreeze.nn._containers import Container

_LAST = "lora_B.weight"
_SCALE = "lora_scale"


def adapters_in(scope: Scope) -> dict[str, tuple[int, float]]:
    """The rank and scale of each adapter in a model, by the path of its last factor."""
    require_adapters_on(scope.node.layer, "save or load its adapters")
    found: dict[str, tuple[int, float]] = {}
    for node in scope.nodes:
        own = dict(node.layer.adapters())
        if (wiring := low_rank_of(node)) and (uses := node.children["lora_B"].uses):
            shape = uses[0].value.shape or (0,)
            rank = shape[-1] if len(shape) == 3 else shape[:2][-1]  # a stack's layers come first
            own[_LAST] = rank, float(wiring.scale)
        found |= {scope.relative(join(node.path, path)): each for path, each in own.items()}
    return {path: each for path, each in found.items() if path in scope.paths}


def saved_scales(weights: Weights) -> dict[str, float]:
    """The scale of each adapter in a file, by the name of its last factor."""
    manifest = weights.manifest
    if manifest is None:  # `save_pretrained` stores them as arrays
        names = (name for name in weights.arrays if name.endswith(f".{_SCALE}"))
        return {name.removesuffix(_SCALE) + _LAST: weights.read(name).item() for name in names}
    listed = {path: scale for path, (_, scale) in manifest.adapters.items()}
    return dict(_scales_in(manifest.spec, "")) | listed  # version 1 has them only in the spec


def has_parts_of_lora(weights: Weights) -> bool:
    """Whether `save_pretrained` wrote a file from a model with our LoRA."""
    return any(name.endswith(f".{_SCALE}") for name in weights.arrays)


def merged_names(scope: Scope, held: Collection[str]) -> set[str]:
    """The names that a file may add to an adapted layer, for readers that know no LoRA."""
    paths = (scope.relative(node.path) for node in scope.nodes if low_rank_of(node))
    whole = (path for path in paths if join(path, "base_layer.weight") in held)
    return {join(path, name) for path in whole for name in ("weight", "bias", _SCALE)}


def is_fused(node: Node) -> bool:
    """Whether an adapter is on a map that its parent computes. Release 0.1 adapted no such map."""
    return bool(low_rank_of(node)) and not node.children["base_layer"].all_uses()


def _scales_in(spec: object, path: str) -> Iterator[tuple[str, float]]:
    if isinstance(spec, Container):
        if isinstance(spec._wiring, LowRank):
            yield join(path, _LAST), spec._wiring.scale
        for name, part in spec._parts.items():
            yield from _scales_in(part, join(path, name))
