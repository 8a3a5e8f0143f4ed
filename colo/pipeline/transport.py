"""Values and gradients between neighbouring stages. Both ends work out the shapes, so they may change freely."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from colo.planner.timetable import Action, Timetable
from colo.tensor import Mesh, groups
from colo.tensor.mesh import world_rank

Message = tuple[bool, int, int]  # whether it flows forward, the stage that it is for, and the micro-batch


def message_from(action: Action) -> Message:
    return action.kind == "F", action.stage + (1 if action.kind == "F" else -1), action.micro_batch


def connect(mesh: Mesh) -> None:
    """Collective. NCCL runs a group's transfers in order, so each direction between two ranks gets its own group."""
    rings = [mesh.peers((0,), rank) for rank in range(mesh.size)]
    pairs = sorted({tuple(sorted((ring[at - 1], ring[at]))) for ring in rings for at in range(len(ring))})
    for lane in ("up", "down"):
        groups.make_groups(pairs, lane)
        # NCCL connects a pair on first use and blocks until both ends arrive, which a schedule cannot promise.
        for pair in (pair for pair in pairs if world_rank() in pair):
            transfer, peer = (dist.send, pair[1]) if world_rank() == pair[0] else (dist.recv, pair[0])
            transfer(torch.zeros(1, device="cuda"), peer, groups.process_group(pair, lane))


class Transport:
    """The messages of one step. They are matched by order, so receives are posted in the sender's order."""

    def __init__(
        self, mesh: Mesh, timetable: Timetable, device: torch.device, buffers: Callable[[Message], list[Tensor]]
    ) -> None:
        self._ring, self._device, self._buffers = mesh.peers((0,)), device, buffers
        self._unposted: dict[int, deque[Message]] = defaultdict(deque)
        self._posted: dict[Message, tuple[list[Tensor], list[Any]]] = {}
        self._sent: dict[Message, list[Any]] = {}
        stages = timetable.stages
        for position, row in enumerate(timetable.rows):
            for message in (message_from(action) for action in row if action.kind != "W"):
                if 0 <= message[1] < stages and self._holder(message[1]) == world_rank():
                    self._unposted[self._ring[position]].append(message)

    def send(self, message: Message, tensors: Sequence[Tensor]) -> None:
        peer = self._holder(message[1])
        group = self._group(world_rank(), peer)
        self._sent[message] = [dist.isend(t.detach().contiguous(), peer, group) for t in tensors if t.numel()]

    def receive(self, message: Message) -> list[Tensor]:
        peer = self._holder(message[1] + (-1 if message[0] else 1))
        while message not in self._posted:
            self._post(peer)
        tensors, works = self._posted.pop(message)
        for work in works:
            work.wait()
        # gloo moves nothing until the receive is posted, so post the next one before computing.
        if self._device.type == "cpu" and self._unposted[peer] and not self._posted:
            self._post(peer)
        return tensors

    def settle(self, message: Message | None = None) -> None:
        """Wait until one sent message, or all, has left, and let go of its tensors."""
        for sent in list(self._sent) if message is None else [message]:
            for work in self._sent.pop(sent):
                work.wait()

    def _post(self, peer: int) -> None:
        message = self._unposted[peer].popleft()
        tensors, group = self._buffers(message), self._group(peer, world_rank())
        self._posted[message] = tensors, [dist.irecv(tensor, peer, group) for tensor in tensors if tensor.numel()]

    def _holder(self, stage: int) -> int:
        return self._ring[stage % len(self._ring)]

    def _group(self, source: int, target: int) -> Any:
        if self._device.type == "cpu":
            return groups.host_group()
        return groups.process_group((min(source, target), max(source, target)), "up" if source < target else "down")
