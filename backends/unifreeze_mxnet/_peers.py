"""The workers of a `dist_sync` kvstore."""

import atexit
import os
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np

from unifreeze.backend import Peers

_FIRST_KEY = 1 << 20  # above those that a Gluon trainer of the user's would take


def find_peers(start: bool) -> Peers | None:
    launched = os.environ.get("DMLC_ROLE") == "worker"
    if not launched or not (start or _connect.cache_info().currsize):
        return None
    peers = _connect()
    return peers if peers.size > 1 else None


@cache
def _connect() -> "MxnetPeers":
    peers = MxnetPeers(mx.kv.create("dist_sync"))
    atexit.register(peers.leave)
    return peers


class MxnetPeers(Peers):
    """The servers hold no optimizer, so they only add. Each worker updates its own values."""

    def __init__(self, store: Any) -> None:
        self.rank, self.size = store.rank, store.num_workers
        self._store = store
        self._keys: dict[int, int] = {}

    def leave(self) -> None:
        """Only a store that is freed before the engine stops lets the servers end."""
        mx.nd.waitall()
        del self._store

    def total(self, flat: Any) -> Any:
        """The sum of a flat float32 array over all workers."""
        if flat.size not in self._keys:
            self._keys[flat.size] = _FIRST_KEY + len(self._keys)
            self._store.init(self._keys[flat.size], mx.nd.zeros_like(flat))
        summed = mx.nd.empty(flat.shape, flat.context)
        self._store.push(self._keys[flat.size], flat)
        self._store.pull(self._keys[flat.size], out=summed)
        return summed

    def gather(self, message: bytes) -> list[bytes]:
        rows = np.zeros((self.size, len(message)), np.float32)
        rows[self.rank] = np.frombuffer(message, np.uint8)
        heard = self.total(mx.nd.array(rows.ravel())).asnumpy().reshape(rows.shape)
        return [row.astype(np.uint8).tobytes() for row in heard]
