"""Accelerators, which queue their work and return before it is done."""

import time

import torch


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def wait_for(device: torch.device) -> None:
    """Returns once a device has done all the work that it was given."""
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def seconds_waiting(device: torch.device) -> float:
    """Waits for a device, and says how long that took."""
    start = time.perf_counter()
    wait_for(device)
    return time.perf_counter() - start
