"""A rank's share of a tensor: where its starting value comes from, and the view that checkpoints read and write."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from colo.tensor.spec import ShardingSpec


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
    """This rank's share of a named tensor. What ``read`` returns may be the live storage."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    spec: ShardingSpec
    read: Callable[[], Tensor]
    write: Callable[[Tensor], object]

    @classmethod
    def of(cls, tensor: Tensor, spec: ShardingSpec, shape: tuple[int, ...]) -> LocalShard:
        return cls(shape, tensor.dtype, spec, lambda: tensor, tensor.copy_)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.spec.local_shape(self.shape)

    @property
    def primary(self) -> bool:
        """True on one of the mesh's ranks that hold the same elements."""
        split = self.spec.split_axes
        return all(at == 0 for axis, at in enumerate(self.spec.mesh.coordinates()) if axis not in split)

    @property
    def boxes(self) -> list[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """For each block of the whole tensor that is here: where it starts there, and where it is in the shard."""
        return boxes_of(self.spec, self.shape)


def boxes_of(spec: ShardingSpec, shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """`LocalShard.boxes`, for any tensor of this shape and layout."""
    runs = []
    for dim, size in enumerate(shape):
        ranges = [run for run in spec.ranges(dim, size) if run[1] or not size]
        ends = itertools.accumulate(length for _, length in ranges)
        runs.append([(start, slice(end - length, end)) for (start, length), end in zip(ranges, ends, strict=True)])
    return [(tuple(run[0] for run in box), tuple(run[1] for run in box)) for box in itertools.product(*runs)]
