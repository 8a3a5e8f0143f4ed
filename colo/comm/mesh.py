"""A grid of ranks, and this process's place among them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist

from colo.errors import ColoError


def world_size() -> int:
    """The number of ranks. A process with no process group is a world of one."""
    return dist.get_world_size() if dist.is_initialized() else 1


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@dataclass(frozen=True)
class Mesh:
    """A grid of ranks in row-major order, so that the last axis joins neighbours. In a 2x4 mesh, rank 6 is at (1, 2).

    A mesh holds no process group. One that is smaller than the world repeats across it, as the mesh of each pipeline
    stage does.
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if not 1 <= len(self.shape) <= 3 or min(self.shape) < 1:
            raise ColoError(
                f"mesh={self} is not a mesh. Give one to three sizes of 1 or more, such as 2, 2x4 or 2x2x2."
            )

    @classmethod
    def parse(cls, text: str | int | Mesh) -> Mesh:
        """The mesh that is written as on the command line, such as ``2x4``."""
        if not re.fullmatch(r"\d+(x\d+)*", str(text)):
            raise ColoError(f"mesh={text} is not a mesh. Write its sizes as N, AxB or AxBxC, such as 2x4, or auto.")
        return cls(tuple(int(size) for size in str(text).split("x")))

    def __str__(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def active_axes(self) -> tuple[int, ...]:
        """The axes that have more than one rank."""
        return tuple(axis for axis, size in enumerate(self.shape) if size > 1)

    def stride(self, axis: int) -> int:
        """The difference between the ranks of two neighbours on this axis."""
        return math.prod(self.shape[axis + 1 :])

    def coordinates(self, rank: int | None = None) -> tuple[int, ...]:
        """Where a rank, by default this one, sits on each axis."""
        if rank is None:
            rank = world_rank()
        return tuple(rank // self.stride(axis) % size for axis, size in enumerate(self.shape))

    def peers(self, axes: Iterable[int], rank: int | None = None) -> tuple[int, ...]:
        """The ranks that differ from a rank, by default this one, only on ``axes``. They include it, and are sorted."""
        if rank is None:
            rank = world_rank()
        here = self.coordinates(rank)
        # For each axis, what to add to the rank to reach each position on that axis.
        offsets = []
        for axis in sorted(axes):
            stride = self.stride(axis)
            offsets.append([(position - here[axis]) * stride for position in range(self.shape[axis])])
        return tuple(rank + sum(combination) for combination in itertools.product(*offsets))


@dataclass(frozen=True)
class AutoMesh(Mesh):
    """``mesh=auto``: all ranks on one axis, until the planner has chosen the shape.

    It also chooses a pipeline and offload where there is none, unless that group is named in ``ruled_out``.
    """

    ruled_out: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return "auto"
