"""How a tensor lies on a mesh."""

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
from colo.comm.ranges import Ranges, take


class Shard(NamedTuple):
    """A tensor dim is split over a mesh axis as ``torch.chunk`` splits it.

    ``sections`` gives the proportions of a dim that is several things side by side, such as ``(1, 1, 1)`` for a fused
    query, key and value. Each section is then split on its own.
    """

    dim: int
    sections: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"S{self.dim}" + (f"({':'.join(map(str, self.sections))})" if self.sections else "")


class Whole(enum.StrEnum):
    """The states in which every rank of an axis holds a tensor of the full size."""

    REPLICATED = "R"
    PARTIAL_SUM = "P"  # the value is the sum over the ranks
    PARTIAL_GRAD = "G"  # the value is replicated, and its gradient is the sum over the ranks


REPLICATED, PARTIAL_SUM, PARTIAL_GRAD = Whole.REPLICATED, Whole.PARTIAL_SUM, Whole.PARTIAL_GRAD
Placement: TypeAlias = Shard | Whole
Layout: TypeAlias = tuple[Placement, ...]  # one placement for each mesh axis


def value_layout(layout: Layout) -> Layout:
    return tuple(REPLICATED if placement is PARTIAL_GRAD else placement for placement in layout)


def gradient_layout(layout: Layout) -> Layout:
    dual: dict[Placement, Placement] = {PARTIAL_GRAD: PARTIAL_SUM, PARTIAL_SUM: REPLICATED}
    return tuple(dual.get(placement, placement) for placement in layout)


def axes_of(layout: Layout, dim: int) -> tuple[int, ...]:
    """The axes that split ``dim``. The earlier axis makes the coarser cut."""
    return tuple(axis for axis, at in enumerate(layout) if isinstance(at, Shard) and at.dim == dim)


def describe(layout: Layout) -> str:
    return ",".join(map(str, layout))


def parse_layout(text: str) -> Layout:
    """The reverse of `describe`."""
    placements: list[Placement] = []
    for word in text.split(","):
        if shard := re.fullmatch(r"S(\d+)(?:\(([\d:]+)\))?", word):
            placements.append(Shard(int(shard[1]), tuple(map(int, shard[2].split(":"))) if shard[2] else ()))
        else:
            placements.append(Whole(word))
    return tuple(placements)


def cut(size: int, cuts: Sequence[tuple[int, int]], sections: tuple[int, ...] = (), unit: int = 1) -> Ranges:
    """What is left of ``size`` indices after taking part ``index`` of ``count``, for each pair in ``cuts`` in turn."""
    ranges, base = [], 0
    for share in sections or (1,):
        whole = size * share // sum(sections or (1,))
        start, length = 0, whole // unit
        for index, count in cuts:
            chunk = -(-length // count)
            skipped = min(index * chunk, length)
            start, length = start + skipped, min(chunk, length - skipped)
        ranges.append((base + start * unit, length * unit))
        base += whole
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
        return tuple(axis for axis in self.mesh.active_axes if isinstance(self.placements[axis], Shard))

    def ranges(self, dim: int, size: int, rank: int | None = None, unit: int = 1) -> Ranges:
        """The indices of ``dim`` that a rank holds, when the dim is cut only between multiples of ``unit``."""
        axes, here = axes_of(self.placements, dim), self.mesh.coordinates(rank)
        sections = getattr(self.placements[axes[0]], "sections", ()) if axes else ()
        return cut(size, [(here[axis], self.mesh.shape[axis]) for axis in axes], sections, unit)

    def local_shape(
        self, shape: Sequence[int], rank: int | None = None, units: Sequence[int] | None = None
    ) -> tuple[int, ...]:
        """A rank's share of ``shape``. Rank 0's is the largest."""
        return _local_shape(self, tuple(shape), world_rank() if rank is None else rank, tuple(units or ()))

    def largest_numel(self, shape: Sequence[int], units: Sequence[int] | None = None) -> int:
        return math.prod(self.local_shape(shape, 0, units))

    def shard(self, full: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """A rank's share of a whole tensor, as a view where it can be one."""
        for dim in {at.dim for at in self.placements if isinstance(at, Shard)}:
            full = take(full, dim, self.ranges(dim, full.shape[dim], rank))
        return full


@functools.lru_cache(1 << 16)
def _local_shape(spec: ShardingSpec, shape: tuple[int, ...], rank: int, units: tuple[int, ...]) -> tuple[int, ...]:
    """Cached, because the planner asks about the same few shapes for every option of every operator."""
    ranges = (spec.ranges(dim, size, rank, units[dim] if units else 1) for dim, size in enumerate(shape))
    return tuple(sum(length for _, length in runs) for runs in ranges)
