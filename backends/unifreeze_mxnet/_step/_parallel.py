"""Data-parallel steps: one message a step, with the trainable gradients alone."""

from collections.abc import Sequence
from typing import Any

from mxnet import nd

from unifreeze.backend import Share
from unifreeze_mxnet._peers import MxnetPeers
from unifreeze_mxnet._step._update import Pairs


def join(
    peers: MxnetPeers,
    share: Share,
    loss: Any,
    pairs: Pairs,
    used: Sequence[bool],
    statistics: Sequence[Any],
) -> tuple[Any, Pairs]:
    """The joined batch's loss, and those of `pairs` that any worker used, with its gradients.

    Moving statistics are averaged in place.
    """
    grads = [grad for _, grad in pairs.values()]
    part = share.sizes[peers.rank] / sum(share.sizes)
    parts = [loss * share.weight, nd.array(used, loss.context)]
    parts += [
        g * share.weight if on else nd.zeros_like(g) for g, on in zip(grads, used, strict=True)
    ]
    parts += [array * part for array in statistics]
    flat = nd.concat(*(each.reshape(-1).astype("float32", copy=False) for each in parts), dim=0)
    flat, at = peers.total(flat), 1 + len(used)
    for array in (*grads, *statistics):
        flat[at : at + array.size].reshape(array.shape).copyto(array)
        at += array.size
    users = flat[1 : 1 + len(used)].asnumpy()
    return flat[:1].copy(), {key: pairs[key] for key, n in zip(pairs, users, strict=True) if n}
