"""Data-parallel training over the workers of a `dist_sync` kvstore."""

import atexit
import os
from collections.abc import Sequence
from functools import cache

import mxnet as mx
import numpy as np
from mxnet import nd

from unifreeze.backend import Peers, Share

_FIRST_KEY = 1 << 20  # above those that a Gluon trainer of the user's would take


def find_peers(start: bool) -> Peers | None:
    """The workers of this run, if there are several. Only with `start` does it connect to them."""
    launched = os.environ.get("DMLC_ROLE") == "worker"
    connected = _connect.cache_info().currsize > 0
    if not launched or not (start or connected):
        return None
    peers = _connect()
    return peers if peers.size > 1 else None


@cache
def _connect() -> "MxnetPeers":
    peers = MxnetPeers(mx.kv.create("dist_sync"))
    atexit.register(peers.leave)
    return peers


class MxnetPeers(Peers):
    """The workers of a kvstore, whose servers only add. Each worker updates its own values."""

    def __init__(self, store: mx.kv.KVStore) -> None:
        self.rank = store.rank
        self.size = store.num_workers
        self._store = store
        self._keys: dict[int, int] = {}

    def leave(self) -> None:
        """Frees the store. The servers end only if that happens before the engine stops."""
        nd.waitall()
        del self._store

    def total(self, flat: nd.NDArray) -> nd.NDArray:
        """The sum of a flat float32 array over all workers."""
        if flat.size not in self._keys:
            self._keys[flat.size] = _FIRST_KEY + len(self._keys)
            self._store.init(self._keys[flat.size], nd.zeros_like(flat))
        summed = nd.empty(flat.shape, flat.context)
        self._store.push(self._keys[flat.size], flat)
        self._store.pull(self._keys[flat.size], out=summed)
        return summed

    def average(
        self,
        share: Share,
        losses: Sequence[nd.NDArray],
        grads: Sequence[nd.NDArray],
        used: Sequence[bool],
        statistics: Sequence[nd.NDArray],
    ) -> tuple[list[nd.NDArray], list[bool]]:
        """Averages gradients and moving statistics over all workers, in place and in one message.

        Returns the joined batch's loss and its parts, and which gradients any worker has `used`.
        """
        fraction = share.sizes[self.rank] / sum(share.sizes)
        parts = [*(loss * share.weight for loss in losses), nd.array(used, losses[0].context)]
        for grad, is_used in zip(grads, used, strict=True):
            parts.append(grad * share.weight if is_used else nd.zeros_like(grad))
        parts += [array * fraction for array in statistics]
        parts = [part.reshape(-1).astype("float32", copy=False) for part in parts]
        flat = self.total(nd.concat(*parts, dim=0))
        count = len(losses)
        at = count + len(used)
        for array in (*grads, *statistics):
            flat[at : at + array.size].reshape(array.shape).copyto(array)
            at += array.size
        users = flat[count : count + len(used)].asnumpy()
        return [flat[at : at + 1].copy() for at in range(count)], list(users > 0)

    def gather(self, message: bytes) -> list[bytes]:
        rows = np.zeros((self.size, len(message)), np.float32)
        rows[self.rank] = np.frombuffer(message, np.uint8)
        heard = self.total(nd.array(rows.ravel())).asnumpy().reshape(rows.shape)
        return [row.astype(np.uint8).tobytes() for row in heard]
