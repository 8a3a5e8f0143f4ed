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

_CHECKSUM_CHUNK = 1 << 22  # elements that are cast to int64 at a time


def require_equal_replicas(weights: Mapping[str, Weight], plan: Plan) -> None:
    """Collective: raise on every rank if any two replicas of a shard differ.

    A save takes each element from one replica, so it would hide a model that has drifted apart.
    """
    if world_size() == 1:
        return
    # Weights that the same stages hold, split along the same axes, have their replicas on the same ranks.
    by_placement: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Weight]] = defaultdict(list)
    for name, weight in weights.items():
        by_placement[plan.holders(name), weight.spec.split_axes].append(weight)

    numbers = {name: number for number, name in enumerate(plan.entries)}
    drifted = torch.zeros(len(numbers), dtype=torch.uint8)  # one flag for each weight of the whole model
    for holders, split_axes in sorted(by_placement):
        group = _replicas(plan, holders, split_axes)
        if group.size > 1:
            members = by_placement[holders, split_axes]
            checksums = torch.stack([_checksum(weight.read()) for weight in members]).cpu()  # [members, 2]
            drifted[[numbers[weight.name] for weight in members]] = group.differs(checksums).any(1).byte()

    drifted_anywhere = Group.world().maximum(drifted).tolist()
    names = [name for name, number in numbers.items() if drifted_anywhere[number]]
    if names:
        raise SharedError(
            f"The ranks' copies of {names[0]} differ ({len(names)} of {len(numbers)} weights do), so they no longer "
            "train one model, and it is not saved. The usual causes are an optimizer that draws random numbers, code "
            "that changes a weight on some ranks only, and a faulty device. Resume from the last checkpoint."
        )


def _replicas(plan: Plan, holders: tuple[int, ...], split_axes: tuple[int, ...]) -> Group:
    """The ranks that hold the same shard as this one, at each of the pipeline's positions ``holders``."""
    mesh = plan.stage_mesh
    replicated_axes = set(mesh.active_axes) - set(split_axes)
    ranks_in_stage = mesh.peers(replicated_axes, world_rank() % mesh.size)
    ranks = []
    for position in holders:
        for rank_in_stage in ranks_in_stage:
            ranks.append(position * mesh.size + rank_in_stage)
    return Group(tuple(ranks))


def _checksum(master: Tensor) -> Tensor:
    """The sums of the bits as integers and of their squares, which wrap. In the first alone, errors could cancel."""
    sums = torch.zeros(2, dtype=torch.long, device=master.device)
    for chunk in master.reshape(-1).view(torch.int32).split(_CHECKSUM_CHUNK):
        bits = chunk.long()
        sums += torch.stack([bits.sum(), (bits * bits).sum()])
    return sums
