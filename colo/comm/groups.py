"""torch.distributed's process groups and device meshes, made on demand for a `Mesh` and reused."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from colo import compat
from colo.comm.mesh import Mesh, world_size

_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _cache() -> dict[Any, Any]:
    return _made.setdefault(dist.group.WORLD, {})


def host_group() -> Any:
    """A group of all ranks that carries CPU tensors. The first call is collective."""
    if "host" not in _cache():
        has_gloo = "gloo" in dist.get_backend_config()
        _cache()["host"] = None if has_gloo else dist.new_group(backend="gloo", timeout=compat.world_timeout())
    return _cache()["host"]


def make_groups(rank_sets: Iterable[tuple[int, ...]], lane: str = "") -> None:
    """Collective, with the same sets on every rank. Groups in different lanes do not wait for each other."""
    for ranks in sorted(set(rank_sets)):
        if len(ranks) > 1 and (ranks, lane) not in _cache():
            _cache()[ranks, lane] = dist.new_group(list(ranks), timeout=compat.world_timeout())


def connect(mesh: Mesh) -> None:
    """Collective: make the group of every combination of the mesh's axes."""
    subsets = (axes for count in range(mesh.ndim) for axes in itertools.combinations(range(mesh.ndim), count + 1))
    make_groups(mesh.peers(axes, rank) for axes in subsets for rank in range(world_size()))


def process_group(ranks: tuple[int, ...], lane: str = "") -> Any:
    """The group that `make_groups` made for these ranks, or None."""
    return _cache().get((ranks, lane))


def device_mesh(shape: tuple[int, ...], device_type: str) -> DeviceMesh:
    """Collective on the first call for a shape."""
    if (device_type, shape) not in _cache():
        names = tuple(f"axis{axis}" for axis in range(len(shape)))
        _cache()[device_type, shape] = init_device_mesh(device_type, shape, mesh_dim_names=names)
    return _cache()[device_type, shape]
