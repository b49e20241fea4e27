"""What PEFT's `adapter_config.json` says. It names layers as transformers holds them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from unifreeze._errors import CheckpointError

_FOLLOWED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "task_type"),
}
# These tell where the adapter came from, or serve only an option that is refused.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
_CHOICES = {
    "peft_type": ("LORA",),
    "bias": ("none", "all", "lora_only"),
    # The other ways to start an adapter change the base's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_HEADS = {
    "SEQ_CLS": ["classifier", "score"],
    "TOKEN_CLS": ["classifier", "score"],
    "QUESTION_ANS": ["qa_outputs"],
}


class AdapterConfig:
    """An adapter's options. Any that is set and would not be followed is refused."""

    def __init__(self, options: Mapping[str, Any], source: object) -> None:
        if options.get("num_virtual_tokens"):  # every kind of prompt has it, and none can merge
            raise CheckpointError(
                f'The adapter "{source}" is a prompt ({options.get("peft_type")!s:.40}), and '
                "load_adapter takes only LoRA. Open it with PEFT's PeftModel.from_pretrained, and "
                "call uf.wrap. A prompt of uf.recipes.prompt_tuning comes back through block.save "
                "and uf.load."
            )
        for name, value in options.items():
            if not _is_followed(name, value):
                raise CheckpointError(
                    f'The adapter "{source}" has {name}={value!r:.40}, which load_adapter does not '
                    "implement. Merge it with PEFT's merge_and_unload, and load the merged model."
                )
        self._options = options
        self.bias: str = options.get("bias", "none")
        self.ties_adapters = bool(options.get("ensure_weight_tying"))
        self.dropout = float(options.get("lora_dropout") or 0)
        if not 0 <= self.dropout < 1:
            raise ValueError(f"lora_dropout is {self.dropout}")
        self.tokens: list[int] | dict[str, list[int]] = options.get("trainable_token_indices") or []
        self.described: Mapping[str, Any] = options.get("auto_mapping") or {}
        targets = options.get("target_modules")
        # PEFT writes the names that it has found. Only a config made by hand leaves them open.
        self.names_targets = bool(targets) and str(targets).lower() != "all-linear"

    def rank(self, layer: str) -> int:
        return int(self._by_pattern("rank_pattern", "r", layer))

    def alpha(self, layer: str) -> float:
        """The layer's alpha, such that its scale is `alpha / rank` also under rsLoRA."""
        alpha = float(self._by_pattern("alpha_pattern", "lora_alpha", layer))
        return alpha * math.sqrt(self.rank(layer)) if self._options.get("use_rslora") else alpha

    def adapts(self, layer: str) -> bool:
        """Whether PEFT would put LoRA on this layer."""
        targets = self._options["target_modules"]
        excluded = self._options.get("exclude_modules")
        if not _is_among(layer, targets) or _is_among(layer, excluded or []):
            return False
        return isinstance(targets, str) or layer in targets or self._is_in_a_chosen_block(layer)

    def saves(self, layer: str) -> bool:
        """Whether the adapter holds this layer whole."""
        heads = _HEADS.get(self._options.get("task_type") or "", [])
        saved = [*(self._options.get("modules_to_save") or []), *heads]
        return any(f".{name}." in f".{layer}." for name in saved)

    def rows(self, layer: str) -> list[int]:
        """The tokens that were trained. A tied output layer may have no entry of its own."""
        rows = self.tokens
        if isinstance(rows, dict):
            rows = next((listed for end, listed in rows.items() if _is_among(layer, [end])), [])
        if len(set(rows)) < len(rows) or not all(type(row) is int and row >= 0 for row in rows):
            raise ValueError(f"trainable_token_indices has {rows}")
        return rows

    def _by_pattern(self, patterns: str, default: str, layer: str) -> float:
        for pattern, number in (self._options.get(patterns) or {}).items():
            if _compiled(rf"(.*\.)?({pattern})").fullmatch(layer):
                return number
        return self._options.get(default, 8)

    def _is_in_a_chosen_block(self, layer: str) -> bool:
        chosen = self._options.get("layers_to_transform")
        if chosen is None or chosen == []:
            return True
        lists = self._options.get("layers_pattern") or [r"(?<=\.)[^.]*"]  # any but the first name
        for name in [lists] if isinstance(lists, str) else lists:
            if found := _compiled(rf"(?:^|\.){name}\.(?P<block>\d+)\.").search(layer):
                return int(found["block"]) in ([chosen] if isinstance(chosen, int) else chosen)
        return False


def _is_followed(name: str, value: object) -> bool:
    if name in _CHOICES:
        return value in _CHOICES[name]
    # PEFT turns a variant on for an empty table of its options. Only LoftQ's is empty when off.
    unset = not value and (value != {} or name == "loftq_config")
    return unset or name in _FOLLOWED or name in _WITHOUT_EFFECT


def _is_among(layer: str, names: str | Iterable[str]) -> bool:
    """Whether a path matches `names`: one regular expression, or a list of the ends of paths."""
    if isinstance(names, str):
        return bool(_compiled(names).fullmatch(layer))
    return any(f".{layer}".endswith(f".{name}") for name in names)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
