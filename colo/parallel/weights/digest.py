"""A 64-bit digest of a tensor's content that is the same on every layout.

It is the sum, modulo 2**64, of each element's bits times a multiplier that depends on the element's place in the whole
tensor. So each rank adds up its own shard, and the ranks' terms add up to the digest. The multipliers are odd, which
means that a change to any one element changes the sum. It guards against mistakes, and not against forgery.

Checkpoints hold these digests, so the arithmetic may never change.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from colo.tensor import ShardingSpec

# How many elements are cast to int64 at a time. On a CPU they stay in the cache.
_CPU_PIECE = 1 << 17
_GPU_PIECE = 1 << 24


def digest_term(shard: Tensor, spec: ShardingSpec, shape: tuple[int, ...], device: torch.device) -> int:
    """This rank's term of the digest of an fp32 tensor of ``shape``, as a signed number. ``device`` does the work."""
    if not shard.numel():
        return 0
    # An element's multiplier is the product of one for each of its indices. They are formed for rows and for columns.
    by_dim = [_multipliers(spec, dim, size) for dim, size in enumerate(shape)]
    of_columns = by_dim.pop() if by_dim else torch.ones(1, dtype=torch.long)
    of_rows = torch.ones(1, dtype=torch.long)
    for multipliers in by_dim:
        of_rows = torch.outer(of_rows, multipliers).flatten()
    of_rows, of_columns = of_rows.to(device), of_columns.to(device)

    bits = shard.detach().contiguous().view(len(of_rows), len(of_columns)).view(torch.int32)
    rows_at_a_time = max((_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // len(of_columns), 1)
    row_sums = [piece.to(device).long().mul_(of_columns).sum(1) for piece in bits.split(rows_at_a_time)]
    return int(torch.cat(row_sums).mul_(of_rows).sum())


def _multipliers(spec: ShardingSpec, dim: int, size: int) -> Tensor:
    """An odd int64 for each of this rank's indices of a dim, by the mixing function of SplitMix64."""
    runs = [np.arange(start, start + length, dtype=np.uint64) for start, length in spec.ranges(dim, size)]
    mixed = (np.concatenate(runs) + np.uint64((dim + 1) << 48)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed = (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)
    return torch.from_numpy(mixed.view(np.int64))
