"""Small messages between ranks, on the host, so that they never wait for a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo.errors import ColoError

T = TypeVar("T")


class SharedError(ColoError):
    """Raised on every rank at the same point, so the ranks can still talk to each other while they handle it."""


class Peers:
    """All ranks, over gloo. Works with no process group too. Creating one, and every method, is collective."""

    def __init__(self, *, own_group: bool = False) -> None:
        """A thread needs `own_group`: collectives from two threads on one group would cross."""
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.group: dist.ProcessGroup | None = None
        if self.size > 1 and (own_group or "gloo" not in dist.get_backend()):
            self.group = dist.new_group(backend="gloo")

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def maximum(self, values: list[int]) -> list[int]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0. Every rank gets its result or its ColoError, so that none is left waiting."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except ColoError as error:
                outcome = [error]
        if self.size > 1:
            dist.broadcast_object_list(outcome, src=0, group=self.group)
        if isinstance(outcome[0], ColoError):
            raise SharedError(str(outcome[0]))
        return outcome[0]

    def close(self) -> None:
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None
