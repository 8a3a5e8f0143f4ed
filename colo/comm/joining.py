"""The process that a rank runs in: its device and its peers."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo.comm import groups
from colo.comm.mesh import world_rank, world_size
from colo.errors import ColoError

_Result = TypeVar("_Result")


def join_ranks(device_type: str) -> torch.device:
    """This rank's device. Under torchrun, the process group is started if the caller has not started it."""
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ColoError("device=cuda, but PyTorch finds no GPU here. Use device=cpu.")
    on_gpu = device_type != "cpu" and torch.cuda.is_available()
    if on_gpu and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    if dist.is_initialized():
        groups.host_group()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def on_first_rank(work: Callable[[], _Result]) -> _Result:
    """Collective. One rank works and all get its result or its error, since a timed solver's answers could differ."""
    if world_size() == 1:
        return work()
    box: list[Any] = [None]
    if world_rank() == 0:
        try:
            box = [work()]
        except ColoError as error:
            box = [error]
    dist.broadcast_object_list(box, 0, groups.host_group(), device=torch.device("cpu"))
    if isinstance(box[0], ColoError):
        raise box[0]
    return box[0]
