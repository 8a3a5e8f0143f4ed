"""How a tensor lies on a mesh.

A *placement* says what the ranks along one mesh axis hold, and a *layout* has one placement for each axis. In text,
``S0,R`` is a tensor whose dim 0 is split over the first axis, and which is replicated over the second.
"""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from colo.comm.mesh import Mesh, world_rank
from colo.comm.ranges import Ranges, take, total_length


class Shard(NamedTuple):
    """A tensor dim is split over a mesh axis as ``torch.chunk`` splits it.

    ``sections`` gives the proportions of a dim that is several things side by side, such as ``(1, 1, 1)`` for a fused
    query, key and value. Each section is then split on its own.
    """

    dim: int
    sections: tuple[int, ...] = ()

    def __str__(self) -> str:
        if not self.sections:
            return f"S{self.dim}"
        proportions = ":".join(map(str, self.sections))
        return f"S{self.dim}({proportions})"


class Whole(enum.StrEnum):
    """The states in which every rank of an axis holds a tensor of the full size."""

    REPLICATED = "R"
    PARTIAL_SUM = "P"  # the value is the sum over the ranks
    PARTIAL_GRAD = "G"  # the value is replicated, and its gradient is the sum over the ranks


REPLICATED = Whole.REPLICATED
PARTIAL_SUM = Whole.PARTIAL_SUM
PARTIAL_GRAD = Whole.PARTIAL_GRAD

Placement: TypeAlias = Shard | Whole
Layout: TypeAlias = tuple[Placement, ...]  # one placement for each mesh axis

# The placement of a tensor's value, and of its gradient, where that is not the tensor's own placement.
_OF_VALUE: dict[Placement, Placement] = {PARTIAL_GRAD: REPLICATED}
_OF_GRADIENT: dict[Placement, Placement] = {PARTIAL_GRAD: PARTIAL_SUM, PARTIAL_SUM: REPLICATED}


def value_layout(layout: Layout) -> Layout:
    """How the tensor itself lies, leaving out what ``layout`` says of its gradient."""
    return tuple(_OF_VALUE.get(placement, placement) for placement in layout)


def gradient_layout(layout: Layout) -> Layout:
    """How the tensor's gradient lies. Every term of a partial sum gets the sum's whole gradient."""
    return tuple(_OF_GRADIENT.get(placement, placement) for placement in layout)


def axes_of(layout: Layout, dim: int) -> tuple[int, ...]:
    """The axes that split ``dim``. The earlier axis makes the coarser cut."""
    axes = []
    for axis, placement in enumerate(layout):
        if isinstance(placement, Shard) and placement.dim == dim:
            axes.append(axis)
    return tuple(axes)


def describe(layout: Layout) -> str:
    """The layout as text, such as ``S0,R``."""
    return ",".join(map(str, layout))


def parse_layout(text: str) -> Layout:
    """The reverse of `describe`."""
    return tuple(_parse_placement(word) for word in text.split(","))


def _parse_placement(word: str) -> Placement:
    shard = re.fullmatch(r"S(?P<dim>\d+)(?:\((?P<sections>[\d:]+)\))?", word)
    if shard is None:
        return Whole(word)
    if shard["sections"] is None:
        return Shard(int(shard["dim"]))
    return Shard(int(shard["dim"]), tuple(map(int, shard["sections"].split(":"))))


def cut(size: int, cuts: Sequence[tuple[int, int]], sections: tuple[int, ...] = (), unit: int = 1) -> Ranges:
    """The indices that are left of a dim of ``size``, as one run for each section.

    Each ``(index, count)`` in ``cuts`` splits what is left into ``count`` chunks, and keeps chunk ``index``. Chunks are
    multiples of ``unit``, such as the width of an attention head.
    """
    proportions = sections or (1,)
    ranges = []
    section_start = 0
    for proportion in proportions:
        section_size = size * proportion // sum(proportions)
        # Both count units, within the section.
        start = 0
        length = section_size // unit
        for index, count in cuts:
            chunk = (length + count - 1) // count
            skipped = min(index * chunk, length)
            start += skipped
            length = min(chunk, length - skipped)
        ranges.append((section_start + start * unit, length * unit))
        section_start += section_size
    return tuple(ranges)


@dataclass(frozen=True)
class ShardingSpec:
    """Which tensor dim, if any, each axis of a mesh splits. Sizes need not divide."""

    mesh: Mesh
    placements: Layout

    def __post_init__(self) -> None:
        object.__setattr__(self, "placements", tuple(self.placements))
        if len(self.placements) != self.mesh.ndim:
            raise ValueError(f"mesh {self.mesh} has {self.mesh.ndim} axes, but {len(self.placements)} are placed")

    @classmethod
    def split(cls, mesh: Mesh, dims: Mapping[int, int | Sequence[int]] | None = None) -> ShardingSpec:
        """From the axes that split each dim: ``{0: (0, 1)}`` splits dim 0 over two axes, and ``{}`` replicates."""
        placements: list[Placement] = [REPLICATED] * mesh.ndim
        for dim, given in (dims or {}).items():
            axes = [given] if isinstance(given, int) else list(given)
            if dim < 0 or axes != sorted(axes):
                raise ValueError(f"dims count from 0 and list their axes in rising order, not {dim}: {given}")
            for axis in axes:
                if not 0 <= axis < mesh.ndim or placements[axis] is not REPLICATED:
                    raise ValueError(f"axis {axis} is not on mesh {mesh}, or already splits another dim")
                placements[axis] = Shard(dim)
        return cls(mesh, tuple(placements))

    def __repr__(self) -> str:
        return f"ShardingSpec({describe(self.placements)} on {self.mesh})"

    @property
    def split_axes(self) -> tuple[int, ...]:
        """The axes along which the ranks hold different elements."""
        return tuple(axis for axis in self.mesh.active_axes if isinstance(self.placements[axis], Shard))

    def ranges(self, dim: int, size: int, rank: int | None = None, unit: int = 1) -> Ranges:
        """The indices of ``dim`` that a rank holds, when the dim is cut only between multiples of ``unit``."""
        axes = axes_of(self.placements, dim)
        if not axes:
            return cut(size, (), unit=unit)
        coarsest = self.placements[axes[0]]
        assert isinstance(coarsest, Shard)
        here = self.mesh.coordinates(rank)
        cuts = [(here[axis], self.mesh.shape[axis]) for axis in axes]
        return cut(size, cuts, coarsest.sections, unit)

    def local_shape(
        self, shape: Sequence[int], rank: int | None = None, units: Sequence[int] | None = None
    ) -> tuple[int, ...]:
        """The shape of a rank's shard. ``units`` has, for each dim, the ``unit`` of `ranges`."""
        if rank is None:
            rank = world_rank()
        return _local_shape(self, tuple(shape), rank, tuple(units or ()))

    def largest_numel(self, shape: Sequence[int], units: Sequence[int] | None = None) -> int:
        """The number of elements in the largest shard, which is always rank 0's."""
        return math.prod(self.local_shape(shape, 0, units))

    def shard(self, full: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """A rank's shard of a whole tensor, as a view where it can be one."""
        split_dims = {placement.dim for placement in self.placements if isinstance(placement, Shard)}
        local = full
        for dim in split_dims:
            local = take(local, dim, self.ranges(dim, full.shape[dim], rank))
        return local


@functools.lru_cache(1 << 16)
def _local_shape(spec: ShardingSpec, shape: tuple[int, ...], rank: int, units: tuple[int, ...]) -> tuple[int, ...]:
    """Cached, because the planner asks about the same few shapes for every option of every operator."""
    sizes = []
    for dim, size in enumerate(shape):
        unit = units[dim] if units else 1
        sizes.append(total_length(spec.ranges(dim, size, rank, unit)))
    return tuple(sizes)
