"""Fine-tuning methods. Each freezes what was loaded and trains a few values instead."""

from unifreeze.recipes._base import bitfit, norm_tuning
from unifreeze.recipes._lora import lora
from unifreeze.recipes._merge import merge
from unifreeze.recipes._peft import load_adapter
from unifreeze.recipes._probe import linear_probe
from unifreeze.recipes._prompt import prompt_tuning
from unifreeze.recipes._switch import adapters_off

__all__ = [
    "adapters_off",
    "bitfit",
    "linear_probe",
    "load_adapter",
    "lora",
    "merge",
    "norm_tuning",
    "prompt_tuning",
]
