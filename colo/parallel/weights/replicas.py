"""Check that the ranks which hold the same elements of a weight hold the same bits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.comm.mesh import world_rank, world_size
from colo.comm.peers import SharedError
from colo.parallel.weights.weight import Weight
from colo.planner.plan import Plan

_PIECE = 1 << 22


def require_equal_replicas(weights: Mapping[str, Weight], plan: Plan) -> None:
    """Collective. A save takes each element from one replica, so it would hide a model that has drifted apart."""
    if world_size() == 1:
        return
    numbers = {name: number for number, name in enumerate(plan.entries)}
    alike: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Weight]] = defaultdict(list)
    for name, weight in weights.items():
        alike[plan.holders(name), weight.spec.split_axes].append(weight)
    drifted = torch.zeros(len(numbers), dtype=torch.uint8)
    for holders, split_axes in sorted(alike):
        group, members = _replicas(plan, holders, split_axes), alike[holders, split_axes]
        if group.size > 1:
            checksums = torch.stack([_checksum(weight.read()) for weight in members]).cpu()
            drifted[[numbers[weight.name] for weight in members]] = group.differs(checksums).any(1).byte()
    flags = Group.world().maximum(drifted).tolist()
    if names := [name for name, number in numbers.items() if flags[number]]:
        raise SharedError(
            f"The ranks' copies of {names[0]} differ ({len(names)} of {len(numbers)} weights do), so they no longer "
            "train one model, and it is not saved. The usual causes are an optimizer that draws random numbers, code "
            "that changes a weight on some ranks only, and a faulty device. Resume from the last checkpoint."
        )


def _replicas(plan: Plan, holders: tuple[int, ...], split_axes: tuple[int, ...]) -> Group:
    mesh = plan.stage_mesh
    seats = mesh.peers(set(mesh.active_axes) - set(split_axes), world_rank() % mesh.size)
    return Group(tuple(holder * mesh.size + seat for holder in holders for seat in seats))


def _checksum(exact: Tensor) -> Tensor:
    """The sums of the bits as integers and of their squares, which wrap. In the first alone, errors could cancel."""
    sums = torch.zeros(2, dtype=torch.long, device=exact.device)
    for piece in exact.reshape(-1).view(torch.int32).split(_PIECE):
        bits = piece.long()
        sums += torch.stack([bits.sum(), (bits * bits).sum()])
    return sums
