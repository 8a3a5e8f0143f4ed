"""A rank's share of a tensor: where its starting value comes from, and the view that checkpoints read and write."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from colo.tensor.spec import ShardingSpec

# A rectangular block of a shard: where it starts in the whole tensor, and the slices that pick it out of the shard.
Box: TypeAlias = tuple[tuple[int, ...], tuple[slice, ...]]


class WeightSource(ABC):
    """The starting values of a model whose parameters are on meta, by name, on the CPU."""

    @abstractmethod
    def __call__(self, name: str) -> Tensor:
        """The whole tensor."""

    def read_share(self, name: str, spec: ShardingSpec) -> Tensor:
        """This rank's share, which may be a view of the whole. A source that can read less overrides this."""
        return spec.shard(self(name))


@dataclass(frozen=True)
class LocalShard:
    """This rank's share of a weight, a buffer or some optimizer state, however that is stored.

    What ``read`` returns may be the live storage, so copy it before the next step.
    """

    shape: tuple[int, ...]  # of the whole tensor
    dtype: torch.dtype
    spec: ShardingSpec
    read: Callable[[], Tensor]
    write: Callable[[Tensor], object]

    @classmethod
    def of(cls, tensor: Tensor, spec: ShardingSpec, shape: tuple[int, ...]) -> LocalShard:
        """For a share that is stored as one plain tensor."""
        return cls(shape, tensor.dtype, spec, lambda: tensor, tensor.copy_)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.spec.local_shape(self.shape)

    @property
    def primary(self) -> bool:
        """Whether this rank is the first of those that hold the same elements, and so the one to save them."""
        split_axes = self.spec.split_axes
        for axis, position in enumerate(self.spec.mesh.coordinates()):
            if axis not in split_axes and position != 0:
                return False
        return True

    @property
    def boxes(self) -> list[Box]:
        """The blocks of the whole tensor that are here. A shard has several only if a dim has sections."""
        return boxes_of(self.spec, self.shape)


def boxes_of(spec: ShardingSpec, shape: tuple[int, ...]) -> list[Box]:
    """`LocalShard.boxes`, for any tensor of this shape and layout."""
    runs_by_dim = [_placed_runs(spec, dim, size) for dim, size in enumerate(shape)]
    boxes = []
    for runs in itertools.product(*runs_by_dim):
        starts = tuple(start for start, _ in runs)
        slices = tuple(in_shard for _, in_shard in runs)
        boxes.append((starts, slices))
    return boxes


def _placed_runs(spec: ShardingSpec, dim: int, size: int) -> list[tuple[int, slice]]:
    """For each of this rank's runs of a dim: its start in the whole tensor, and its slice of the shard."""
    runs = []
    offset = 0
    for start, length in spec.ranges(dim, size):
        # An empty run makes no box, unless the whole tensor is empty and would otherwise have none at all.
        if length > 0 or size == 0:
            runs.append((start, slice(offset, offset + length)))
            offset += length
    return runs
