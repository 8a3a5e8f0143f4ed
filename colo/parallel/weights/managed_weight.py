"""The state of one weight that colo gathers and reduces itself."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from colo import compat
from colo.comm.split import Split
from colo.parallel.weights.weight import Weight
from colo.planner.layouts import WeightLayout
from colo.tensor import Mesh, ShardingSpec
from colo.tensor.spec import cut, value_layout

_Key = TypeVar("_Key")


@dataclass(eq=False, kw_only=True)
class ManagedWeight(Weight):
    """A weight with two shapes: the shard that is stored, and the tensor that operators use.

    Under `zero` on 4 ranks, a [64, 16] weight is stored as [16, 16] and used as [64, 16]. Backward adds up
    ``unreduced_grad`` [64, 16] from this rank's rows, and a reduce-scatter turns that into ``grad`` [16, 16].
    """

    layout: WeightLayout
    unreduced_grad: Tensor | None = None  # fp32, in `used_shape`: what backward has given since the last reduction
    pending_uses: int = 0  # uses in forward that backward has yet to reach
    offloaded_grad: Tensor | None = None  # the buffer off the device that `grad` is, reused from step to step
    master_copy: Tensor | None = None  # the fp32 value of a 16-bit weight, while the caller's loop looks at it

    used_shape: tuple[int, ...] = field(init=False)
    used_numel: int = field(init=False)
    all_reduced_axes: tuple[int, ...] = field(init=False)  # along which the stored shard has replicas
    duplicates: int = field(init=False)  # how many ranks compute the same term of the gradient, which must count once

    def __post_init__(self) -> None:
        mesh = self.spec.mesh
        self.used_shape = ShardingSpec(mesh, value_layout(self.layout.used)).local_shape(self.shape)
        self.used_numel = math.prod(self.used_shape)
        self.all_reduced_axes = self.layout.all_reduced_axes(mesh)
        self.duplicates = math.prod(mesh.shape[axis] for axis in self.layout.averaged_axes(mesh))

    @functools.cached_property
    def split(self) -> Split:
        """Which rank stores which part of the weight as it is used."""
        return _stored_split(self.spec.mesh, self.layout.gathered_axes, self.layout.dim, self.used_shape)

    def open_master_copy(self) -> Tensor:
        """The fp32 value, for the caller to read or change between steps."""
        if self.master_copy is None:
            with torch.inference_mode(False):
                self.master_copy = self.read().clone()
        return self.master_copy

    def store_master_copy(self) -> None:
        """Store what the caller has made of the copy. It stays open for as long as the caller holds a view of it."""
        if self.master_copy is None:
            return
        super().write(self.master_copy)
        if not compat.has_other_holders(self.master_copy):
            self.master_copy = None

    def refresh_master_copy(self) -> None:
        if self.master_copy is not None:
            self.master_copy.copy_(self.read())

    def write(self, master: Tensor) -> None:
        super().write(master)
        if self.master_copy is not None:
            self.master_copy.copy_(master)


def group_by(weights: Iterable[ManagedWeight], key: Callable[[ManagedWeight], _Key]) -> dict[_Key, list[ManagedWeight]]:
    """Groups in the order of their first members, so that ranks with the same weights start the same collectives."""
    groups = defaultdict(list)
    for weight in weights:
        groups[key(weight)].append(weight)
    return groups


@functools.cache
def _stored_split(mesh: Mesh, axes: tuple[int, ...], dim: int, shape: tuple[int, ...]) -> Split:
    """Cached, since it takes a loop over the ranks and most weights share their shape with others."""
    ranges = []
    for rank in mesh.peers(axes, 0):
        here = mesh.coordinates(rank)
        ranges.append(cut(shape[dim], [(here[axis], mesh.shape[axis]) for axis in axes]))
    return Split(dim, tuple(ranges))
