"""Give this process its device, and join it to the other ranks."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from colo.comm import groups
from colo.errors import ColoError


def join_ranks(device_type: str) -> torch.device:
    """This rank's device, for a ``device_type`` of cpu, cuda or auto.

    Under torchrun, this starts the process group if the caller has not started it.
    """
    device = _choose_device(device_type)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if dist.is_initialized():
        # Its first call is collective, and here all ranks are sure to make it.
        groups.host_group()
    return device


def _choose_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if device_type == "cuda":
            raise ColoError("device=cuda, but PyTorch finds no GPU here. Use device=cpu.")
        return torch.device("cpu")
    # Some launchers show each rank only its own GPU, which is then number 0 whatever the rank.
    if "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())
