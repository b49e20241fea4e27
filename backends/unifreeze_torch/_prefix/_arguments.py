"""What a call of a model takes and gives."""

from typing import Any

import torch

from unifreeze.backend import leaves_in


def tensors_in(arguments: Any) -> list[Any]:
    """Those in containers, and in the attributes of a plain object such as a batch of graphs."""
    found = []
    for leaf in leaves_in(arguments):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            found += filter(torch.is_tensor, vars(leaf).values())
    return found


def batch_size(inputs: list[Any]) -> int:
    """The length that most inputs have, or that of the largest. A wrong guess only misses."""
    lengths = [len(tensor) for tensor in inputs]
    ranked = ((lengths.count(len(tensor)), tensor.numel(), len(tensor)) for tensor in inputs)
    return max(ranked, default=(0, 0, 0))[2]


def is_decoder_cache(thing: Any) -> bool:
    bases = type(thing).__mro__
    return any(c.__name__ == "Cache" and c.__module__.startswith("transformers") for c in bases)


def past_keys(output: Any) -> list[Any]:
    """A decoder gives the keys and values of every layer with each output, wanted or not."""
    level, tensors = list(filter(is_decoder_cache, leaves_in(output))), list[Any]()
    for _ in range(3):  # two caches in one, their layers, and the tensors of those
        level = leaves_in([vars(part) for part in level if hasattr(part, "__dict__")])
        tensors += filter(torch.is_tensor, level)
        level = [part for part in level if not torch.is_tensor(part)]
    return tensors
