"""Layer kinds, and the role that a value has in a layer of each kind."""

KINDS = ("linear", "conv", "norm", "embedding", "attention")
ROLES = ("weight", "bias", "norm_weight", "norm_bias", "embedding", "statistic", "buffer", "other")

_SHIFTS = {"bias", "beta", "offset", "shift", "b", "in_proj_bias", "bias_k", "bias_v"}
_ROLE_OF_THE_REST = {"norm": "norm_weight", "embedding": "embedding"}


def role_of(nature: str, kind: str | None, name: str) -> str:
    """The layer's kind decides; the name only tells a layer's shift from its other values."""
    if nature != "learnable":
        return nature
    if kind is None:
        return "other"
    if name in _SHIFTS:
        return "norm_bias" if kind == "norm" else "bias"
    return _ROLE_OF_THE_REST.get(kind, "weight")
