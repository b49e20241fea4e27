"""The processes of a `torchrun` launch."""

import os
from functools import cache
from typing import Any

import torch
from torch import distributed

from unifreeze.backend import Peers


def find_peers(start: bool) -> Peers | None:
    if not distributed.is_available():
        return None
    if start and not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        distributed.init_process_group()
    several = distributed.is_initialized() and distributed.get_world_size() > 1
    return TorchPeers() if several else None


class TorchPeers(Peers):
    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def gather(self, message: bytes) -> list[bytes]:
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        heard = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(heard, own, group=_host_group(distributed.group.WORLD))
        return [each.numpy().tobytes() for each in heard]


def group_for(tensor: Any) -> Any:
    """A process group that was made without a backend serves only the host's accelerator."""
    return _host_group(distributed.group.WORLD) if tensor.is_cpu else None


@cache
def _host_group(world: Any) -> Any:
    """Messages go between the hosts, so that they never wait for a GPU."""
    return distributed.new_group(backend="gloo")
