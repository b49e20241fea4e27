"""The processes of a `jax.distributed` run."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from unifreeze.backend import Peers


def find_peers(start: bool) -> Peers | None:
    """The other processes, once the user has called `jax.distributed.initialize`."""
    # We cannot start them, since that must come before any array is made.
    return JaxPeers() if jax.process_count() > 1 else None


class JaxPeers(Peers):
    shards_batches = True

    def __init__(self) -> None:
        self.rank = jax.process_index()
        self.size = jax.process_count()

    def gather(self, message: bytes) -> list[bytes]:
        heard = multihost_utils.process_allgather(np.frombuffer(message, np.uint8))
        return [row.tobytes() for row in heard]


def spans_processes(array: object) -> bool:
    return not getattr(array, "is_fully_addressable", True)


def local(array: jax.Array) -> jax.Array:
    """An array that this process can use alone. For a sharded one, every process must ask."""
    if isinstance(array, jax.core.Tracer) or not spans_processes(array):
        return array
    if array.is_fully_replicated:
        return array.addressable_data(0)
    return multihost_utils.process_allgather(array, tiled=True)
