"""The part of one dim that a rank holds."""

from typing import TypeAlias

import torch

# The start and the length of each run of indices. A plain shard is one run, and that of a fused QKV weight is three.
Ranges: TypeAlias = tuple[tuple[int, int], ...]


def total_length(ranges: Ranges) -> int:
    return sum(length for _, length in ranges)


def take(tensor: torch.Tensor, dim: int, ranges: Ranges) -> torch.Tensor:
    """These runs of ``dim``, side by side. One run gives a view, and several give a copy."""
    pieces = [tensor.narrow(dim, start, length) for start, length in ranges]
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(pieces, dim)
