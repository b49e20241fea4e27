"""Where transformers 5 holds a layer under another name than its file does."""

import re

# From each name in files to the one in memory.
_ATTENTION = {
    "attention.attention.query.": "attention.q_proj.",
    "attention.attention.key.": "attention.k_proj.",
    "attention.attention.value.": "attention.v_proj.",
    "attention.output.dense.": "attention.o_proj.",
}
_VIT = _ATTENTION | {
    "encoder.layer.": "layers.",
    "intermediate.dense.": "mlp.fc1.",
    "output.dense.": "mlp.fc2.",
}
_TABLES = {"vit": _VIT, "dinov2": _ATTENTION | {"mlp.weights_out.": "mlp.down_proj."}}
JOINED = "mlp.weights_in"  # in memory, this is gate_proj and up_proj
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def modern(path: str) -> str:
    """The path with today's names for a norm's values, which old files call gamma and beta."""
    for old, new in _OLD_NAMES.items():
        if path.endswith(old):
            return path.removesuffix(old) + new
    return path


def in_memory(path: str, family: str) -> str:
    return _renamed(path, _TABLES.get(family, {}))


def other_names(path: str) -> list[str]:
    """What else a value may be called, in either direction."""
    tables = [*_TABLES.values(), *({b: a for a, b in table.items()} for table in _TABLES.values())]
    return [name for table in tables if (name := _renamed(path, table)) != path]


def _renamed(path: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        if old in path:
            path = re.sub(rf"(?<![^.]){re.escape(old)}", new, path)
    return path
