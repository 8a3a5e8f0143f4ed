"""torch.distributed's process groups and device meshes, made on demand for a `Mesh` and reused."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from colo import compat
from colo.comm.mesh import Mesh, world_size


@dataclass
class _WorldGroups:
    """What has been made under one default process group."""

    has_host_group: bool = False
    host_group: Any = None
    process_groups: dict[tuple[tuple[int, ...], str], Any] = field(default_factory=dict)  # by ranks and lane
    device_meshes: dict[tuple[str, tuple[int, ...]], DeviceMesh] = field(default_factory=dict)  # by device and shape


# A process may destroy its default group and start another. All that was made under the first is then of no use.
_by_world: weakref.WeakKeyDictionary[Any, _WorldGroups] = weakref.WeakKeyDictionary()


def _made() -> _WorldGroups:
    world = dist.group.WORLD
    if world not in _by_world:
        _by_world[world] = _WorldGroups()
    return _by_world[world]


def host_group() -> Any:
    """A group of all ranks that carries CPU tensors. The first call is collective.

    Where the default group can carry them, this is None, which is torch's name for that group.
    """
    made = _made()
    if not made.has_host_group:
        if "gloo" not in dist.get_backend_config():
            made.host_group = dist.new_group(backend="gloo", timeout=compat.world_timeout())
        made.has_host_group = True
    return made.host_group


def make_groups(rank_sets: Iterable[tuple[int, ...]], lane: str = "") -> None:
    """Make a process group for each set of ranks. It is collective, with the same sets on every rank.

    A group runs its operations in order. Traffic that must not wait for that order gets groups of its own, by naming
    another ``lane``.
    """
    process_groups = _made().process_groups
    for ranks in sorted(set(rank_sets)):
        if len(ranks) > 1 and (ranks, lane) not in process_groups:
            process_groups[ranks, lane] = dist.new_group(list(ranks), timeout=compat.world_timeout())


def connect(mesh: Mesh) -> None:
    """Collective: make the groups along every combination of the mesh's axes."""
    # torch needs every rank to take part in making every group, even those that it is not in.
    rank_sets = set()
    for count in range(1, mesh.ndim + 1):
        for axes in itertools.combinations(range(mesh.ndim), count):
            for rank in range(world_size()):
                rank_sets.add(mesh.peers(axes, rank))
    make_groups(rank_sets)


def process_group(ranks: tuple[int, ...], lane: str = "") -> Any:
    """The group that `make_groups` made for these ranks, or None."""
    return _made().process_groups.get((ranks, lane))


def device_mesh(shape: tuple[int, ...], device_type: str) -> DeviceMesh:
    """torch's own kind of mesh, which DTensor and FSDP2 need. The first call for a shape is collective."""
    device_meshes = _made().device_meshes
    if (device_type, shape) not in device_meshes:
        names = tuple(f"axis{axis}" for axis in range(len(shape)))
        device_meshes[device_type, shape] = init_device_mesh(device_type, shape, mesh_dim_names=names)
    return device_meshes[device_type, shape]
