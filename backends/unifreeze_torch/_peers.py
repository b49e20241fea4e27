"""The processes of a `torchrun` launch."""

import os
from functools import cache

import torch
from torch import distributed

from unifreeze.backend import Peers


def find_peers(start: bool) -> Peers | None:
    """This run's other processes, if any. With `start`, it makes a launch's process group."""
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
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()

    def gather(self, message: bytes) -> list[bytes]:
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        heard = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(heard, own, group=_cpu_group(distributed.group.WORLD))
        return [each.numpy().tobytes() for each in heard]


def group_for(tensor: torch.Tensor) -> "distributed.ProcessGroup | None":
    """The group that can exchange a tensor. The default, None, may serve only the accelerator."""
    return _cpu_group(distributed.group.WORLD) if tensor.is_cpu else None


@cache
def _cpu_group(world: object) -> "distributed.ProcessGroup":
    """A group on the CPU for each default group, so that messages never wait for a GPU."""
    return distributed.new_group(backend="gloo")
