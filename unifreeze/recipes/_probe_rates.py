"""The rates at which training goes on from a linear probe without undoing it."""

from dataclasses import dataclass

import numpy as np

from unifreeze._block import Block
from unifreeze.optim import AdamW
from unifreeze.recipes._base import factors_in, scope_of
from unifreeze.recipes._linear_fit import Floats, Linear
from unifreeze.recipes._probe import last_linear, pooler_of

PRETRAINED_RATE = 1e-4
ADAPTER_RATE = 1e-3
# A probe's weights are as large as its features are small, so its rate is a share of them.
_HEAD_SHARE = 1e-3
_MOST_SHIFT = 0.05  # of the outputs' spread, by which one step of the head may move them
_SAMPLE_SIZE = 512  # examples, on which that is measured
_POOLER_SHARE = 0.03  # of the pretrained layers' rate. All of the probe's features hang on it.
_LONGEST_WARMUP = 100  # steps


@dataclass(frozen=True)
class WarmupAndDecay:
    """A factor that rises to 1 within the first epoch, and is 1/n after n epochs.

    It does not depend on the number of epochs, so a short run is the start of a longer one.
    """

    batches: int  # of an epoch

    def __call__(self, step: int) -> float:
        warmup = min(self.batches, _LONGEST_WARMUP)
        return min((step + 1) / warmup, 1.0, self.batches / (step + 1))


def head_rate_of(head: Linear, features: Floats) -> float:
    """The rate for a last layer that a probe has fitted to these features.

    Adam moves each weight by about the rate, so a step can move an output by the rate times the
    sum of the features' sizes. Where features hardly vary, that is far more than the outputs do.
    """
    sample = features[:: -(-len(features) // _SAMPLE_SIZE)]
    reach = np.abs(sample).sum(axis=1).mean() + 1  # the bias has a feature of 1
    spread = np.sqrt(head(sample).var(axis=0).mean())
    size = np.sqrt(np.mean(np.square(head.weight)))
    return float(min(_HEAD_SHARE * size, _MOST_SHIFT * spread / reach))


def trains_head_alone(block: Block) -> bool:
    """Whether nothing may change but the last linear layer."""
    head = last_linear(block).values
    free = [value for value in block.parameters() if not value.frozen and value.role != "buffer"]
    return bool(free) and all(value in head for value in free)


def optimizer_after_probe(block: Block, lr: float | None, batches: int, head_rate: float) -> AdamW:
    """The optimizer for a block that has been probed, and has its policy.

    Args:
        block: The model.
        lr: The rate of pretrained layers and adapters, or of the last layer if that trains alone.
        batches: How many an epoch has.
        head_rate: What `head_rate_of` gave.
    """
    if trains_head_alone(block):
        return AdamW(lr or head_rate, weight_decay=0.0)
    scope = scope_of(block)
    groups: dict[object, dict[str, float]] = {}
    if adapters := sorted(scope.relative(scope.entries[e].path) for e in factors_in(scope)):
        groups[tuple(adapters)] = {"lr": lr or ADAPTER_RATE}
    if pooler := pooler_of(block):
        groups[pooler.path] = {"lr": _POOLER_SHARE * (lr or PRETRAINED_RATE)}
    groups[last_linear(block).path] = {"lr": head_rate, "weight_decay": 0.0}
    return AdamW(lr or PRETRAINED_RATE, groups=groups, lr_scale=WarmupAndDecay(batches))
