"""A grid of ranks."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist

from colo.errors import ColoError


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@dataclass(frozen=True)
class Mesh:
    """Ranks in row-major order, so the last axis joins neighbours.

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
        if not re.fullmatch(r"\d+(x\d+)*", str(text)):
            raise ColoError(f"mesh={text} is not a mesh. Write its sizes as N, AxB or AxBxC, such as 2x4.")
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
        return math.prod(self.shape[axis + 1 :])

    def coordinates(self, rank: int | None = None) -> tuple[int, ...]:
        """Where a rank, by default this one, sits on each axis."""
        rank = world_rank() if rank is None else rank
        return tuple(rank // self.stride(axis) % size for axis, size in enumerate(self.shape))

    def peers(self, axes: Iterable[int], rank: int | None = None) -> tuple[int, ...]:
        """The ranks that differ from this one only on ``axes``, itself included, in order."""
        rank = world_rank() if rank is None else rank
        here = self.coordinates(rank)
        steps = [[(i - here[axis]) * self.stride(axis) for i in range(self.shape[axis])] for axis in sorted(axes)]
        return tuple(rank + sum(offsets) for offsets in itertools.product(*steps))
