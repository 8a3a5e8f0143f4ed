"""Python objects and small numbers between the ranks. They travel on the host, so they never wait for a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo.comm import groups
from colo.comm.mesh import world_rank, world_size
from colo.errors import ColoError

T = TypeVar("T")


class SharedError(ColoError):
    """Raised on every rank at the same point, so the ranks can still talk to each other while they handle it."""


class Peers:
    """All ranks, over gloo. Creating one is collective, and so is every method. It works in a lone process too."""

    def __init__(self, *, own_group: bool = False) -> None:
        """A thread needs ``own_group``, because collectives from two threads on one group would cross."""
        self.rank = world_rank()
        self.size = world_size()
        self.group: dist.ProcessGroup | None = None  # None is torch's name for the default group
        self._owns_group = own_group and self.size > 1
        if self._owns_group:
            self.group = dist.new_group(backend="gloo")
        elif self.size > 1:
            self.group = groups.host_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.rank != 0:
            dist.gather_object(value, None, dst=0, group=self.group)
            return []
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values, dst=0, group=self.group)
        return values

    def maximum(self, values: list[int]) -> list[int]:
        """The largest of each of the values, over the ranks."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def broadcast(self, sender: int, make: Callable[[], T]) -> T:
        """What ``make`` gives on that rank, on every rank."""
        value: list[Any] = [make() if self.rank == sender else None]
        if self.size > 1:
            dist.broadcast_object_list(value, sender, self.group, device=torch.device("cpu"))
        return value[0]

    def on_first(self, work: Callable[[], T], *, keep_error_class: bool = False) -> T:
        """Run ``work`` on rank 0, and give every rank its result.

        It is for work that must happen once, such as writing a file, or whose answer could differ between ranks, as
        that of a solver with a time limit can. A `ColoError` is raised on every rank, so that none is left waiting.
        It becomes a `SharedError`, unless the caller tells errors apart and asks to ``keep_error_class``.
        """

        def attempt() -> T | ColoError:
            try:
                return work()
            except ColoError as error:
                return error

        outcome = self.broadcast(0, attempt)
        if not isinstance(outcome, ColoError):
            return outcome
        if keep_error_class:
            raise outcome
        raise SharedError(str(outcome))

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group(self.group)
            self._owns_group = False
            self.group = None
