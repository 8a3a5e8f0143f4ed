"""Values and gradients between neighbouring stages. Both ends work out the shapes, so they may change freely.

An NCCL send does not end until its receive runs, and much that a pass does can wait for the whole device, such as
loading a kernel. A rank that sat on an unmatched send could so wait for a peer that waits for it. Therefore both ends
start each transfer at the same tick of the timetable, before any pass of a later tick.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from colo.comm import groups
from colo.comm.collectives import Group
from colo.comm.flat import movable
from colo.comm.mesh import world_rank
from colo.pipeline.timetable import Message, Timetable
from colo.tensor import Mesh


def connect(mesh: Mesh, device: torch.device) -> None:
    """Collective. NCCL runs a group's transfers in order, so each direction between two ranks gets its own group."""
    rings = {mesh.peers((0,), rank) for rank in range(mesh.size)}
    pairs = sorted({tuple(sorted((ring[at - 1], ring[at]))) for ring in rings for at in range(len(ring))})
    for lane in ("up", "down"):
        groups.make_groups(pairs, lane)
        # NCCL connects each direction of a pair on its first use, and blocks the host until both ends arrive.
        for pair in pairs:
            source, target = pair if lane == "up" else pair[::-1]
            if world_rank() == source:
                dist.send(torch.zeros(1, device=device), target, groups.process_group(pair, lane))
            elif world_rank() == target:
                dist.recv(torch.zeros(1, device=device), source, groups.process_group(pair, lane))


class Transport:
    """The messages of one step."""

    def __init__(
        self, mesh: Mesh, timetable: Timetable, device: torch.device, buffers: Callable[[Message], list[Tensor]]
    ) -> None:
        ring = Group.over(mesh, (0,) if timetable.stages > 1 else ())
        self._ring, self._device, self._buffers = ring.ranks, device, buffers
        self._transfers = timetable.transfers[ring.index]
        self._outbox: dict[Message, Sequence[Tensor]] = {}
        self._posted: dict[Message, tuple[list[Tensor], list[Any]]] = {}
        self._sent: dict[Message, list[Any]] = {}

    def start_transfers(self, passes_done: int) -> None:
        """Start the sends and receives that are due after so many of this rank's passes."""
        for message in self._transfers[passes_done]:
            source, target = self._holder(message.source), self._holder(message.stage)
            group = self._group(source, target)
            if source == world_rank():
                tensors = [t.detach().contiguous() for t in self._outbox.pop(message) if t.numel()]
                self._sent[message] = [dist.isend(movable(tensor), target, group) for tensor in tensors]
            else:
                tensors = self._buffers(message)
                self._posted[message] = tensors, [dist.irecv(movable(t), source, group) for t in tensors if t.numel()]

    def send(self, message: Message, tensors: Sequence[Tensor]) -> None:
        """It leaves with the next `start_transfers`."""
        self._outbox[message] = tensors

    def receive(self, message: Message) -> list[Tensor]:
        tensors, works = self._posted.pop(message)
        for work in works:
            work.wait()
        return tensors

    def settle(self, message: Message | None = None) -> None:
        """Wait until one sent message, or all, has left, and let go of its tensors."""
        for sent in list(self._sent) if message is None else [message]:
            for work in self._sent.pop(sent):
                work.wait()

    def _holder(self, stage: int) -> int:
        return self._ring[stage % len(self._ring)]

    def _group(self, source: int, target: int) -> Any:
        if self._device.type == "cpu":
            return groups.host_group()
        return groups.process_group((min(source, target), max(source, target)), "up" if source < target else "down")
