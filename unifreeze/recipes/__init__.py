"""Fine-tuning methods. Each freezes what was loaded and trains a few values instead."""

from unifreeze.recipes._lora import lora, merge
from unifreeze.recipes._peft import load_adapter
from unifreeze.recipes._roles import bitfit, norm_tuning

__all__ = ["bitfit", "load_adapter", "lora", "merge", "norm_tuning"]
