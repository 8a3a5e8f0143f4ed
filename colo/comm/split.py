"""How one dim of a tensor is divided among the members of a group."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import Tensor

from colo.comm.flat import EqualParts
from colo.comm.ranges import Ranges, take, total_length


@dataclass(frozen=True)
class Split:
    """The indices of ``dim`` that each member of a group holds. Their numbers may differ, and may be zero.

    A *whole* is the full tensor. A *part* is one member's runs of indices, side by side in a tensor of its own.
    """

    dim: int
    ranges: tuple[Ranges, ...]  # for each member

    @functools.cached_property
    def equal_parts(self) -> EqualParts:
        """The same split with padding, which a backend's collectives need."""
        return EqualParts(self.dim, self.ranges)

    def views(self, whole: Tensor, member: int) -> list[Tensor]:
        """One view of the whole for each of a member's runs."""
        return [whole.narrow(self.dim, start, length) for start, length in self.ranges[member]]

    def runs(self, part: Tensor, member: int) -> list[Tensor]:
        """One view of a member's part for each of its runs. They line up with `views`."""
        lengths = [length for _, length in self.ranges[member]]
        return list(part.split(lengths, self.dim))

    def part(self, whole: Tensor, member: int) -> Tensor:
        return take(whole, self.dim, self.ranges[member])

    def whole_shape(self, part: Tensor) -> list[int]:
        shape = list(part.shape)
        shape[self.dim] = self.equal_parts.total
        return shape

    def part_shape(self, whole: Tensor, member: int) -> list[int]:
        shape = list(whole.shape)
        shape[self.dim] = total_length(self.ranges[member])
        return shape
