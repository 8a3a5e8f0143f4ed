"""Send values and gradients between neighbouring stages. Both ends work out the shapes, so they may change freely.

An NCCL send does not end until its receive runs, and much that a pass does can wait for the whole device, such as
loading a kernel. A rank that sat on an unmatched send could so wait for a peer that waits for it. Therefore both ends
start each transfer at the same tick of the timetable, before any pass of a later tick.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from colo.comm import groups
from colo.comm.collectives import Group
from colo.comm.flat import movable
from colo.comm.mesh import world_rank
from colo.pipeline.timetable import Message, Timetable
from colo.tensor import Mesh

# NCCL runs a group's transfers in order, so each direction between two ranks has a process group of its own.
_TO_HIGHER_RANK = "up"
_TO_LOWER_RANK = "down"


def connect(mesh: Mesh, device: torch.device) -> None:
    """Collective: make the process groups between the ranks of neighbouring stages, and use each once.

    NCCL connects each direction of a pair on its first use, and blocks the host until both ends arrive.
    """
    pairs = _neighbours(mesh)
    groups.make_groups(pairs, _TO_HIGHER_RANK)
    for lower, higher in pairs:
        _send_once(lower, higher, device)
    groups.make_groups(pairs, _TO_LOWER_RANK)
    for lower, higher in pairs:
        _send_once(higher, lower, device)


class _Receive(NamedTuple):
    buffers: list[Tensor]
    requests: list[Any]


class Transport:
    """The messages of one step. ``make_buffers`` gives the empty tensors that a message is received into."""

    def __init__(
        self, mesh: Mesh, timetable: Timetable, device: torch.device, make_buffers: Callable[[Message], list[Tensor]]
    ) -> None:
        pipeline_axes = (0,) if timetable.stages > 1 else ()
        pipeline = Group.over(mesh, pipeline_axes)
        self._ranks = pipeline.ranks  # by position
        self._transfers = timetable.transfers[pipeline.index]
        self._device = device
        self._make_buffers = make_buffers
        self._outbox: dict[Message, Sequence[Tensor]] = {}
        self._sends: dict[Message, list[Any]] = {}
        self._receives: dict[Message, _Receive] = {}

    def start_transfers(self, passes_done: int) -> None:
        """Start the sends and receives that are due after so many of this rank's passes."""
        for message in self._transfers[passes_done]:
            source = self._rank_of(message.source)
            target = self._rank_of(message.stage)
            group = groups.host_group() if self._device.type == "cpu" else _device_group(source, target)
            # Both ends leave out the tensors that have no elements.
            if source == world_rank():
                tensors = [tensor.detach().contiguous() for tensor in self._outbox.pop(message) if tensor.numel()]
                self._sends[message] = [dist.isend(movable(tensor), target, group) for tensor in tensors]
            else:
                buffers = self._make_buffers(message)
                requests = [dist.irecv(movable(buffer), source, group) for buffer in buffers if buffer.numel()]
                self._receives[message] = _Receive(buffers, requests)

    def send(self, message: Message, tensors: Sequence[Tensor]) -> None:
        """It leaves with the next `start_transfers`."""
        self._outbox[message] = tensors

    def receive(self, message: Message) -> list[Tensor]:
        """Wait for a message whose transfer has started."""
        buffers, requests = self._receives.pop(message)
        for request in requests:
            request.wait()
        return buffers

    def wait_for_send(self, message: Message) -> None:
        """Wait until the message has left, and let go of its tensors."""
        for request in self._sends.pop(message):
            request.wait()

    def wait_for_all_sends(self) -> None:
        for message in list(self._sends):
            self.wait_for_send(message)

    def _rank_of(self, stage: int) -> int:
        return self._ranks[stage % len(self._ranks)]


def _neighbours(mesh: Mesh) -> list[tuple[int, int]]:
    """Each pair of ranks that may exchange values, lower rank first. Interleaving joins the last to the first too."""
    pairs = set()
    for pipeline in {mesh.peers((0,), rank) for rank in range(mesh.size)}:
        for position, rank in enumerate(pipeline):
            before = pipeline[position - 1]
            pairs.add((min(before, rank), max(before, rank)))
    return sorted(pairs)


def _device_group(source: int, target: int) -> Any:
    if source < target:
        return groups.process_group((source, target), _TO_HIGHER_RANK)
    return groups.process_group((target, source), _TO_LOWER_RANK)


def _send_once(source: int, target: int, device: torch.device) -> None:
    if world_rank() == source:
        dist.send(torch.zeros(1, device=device), target, _device_group(source, target))
    elif world_rank() == target:
        dist.recv(torch.zeros(1, device=device), source, _device_group(source, target))
