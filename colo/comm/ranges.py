"""The part of one dim that a rank holds."""

from typing import TypeAlias

import torch

Ranges: TypeAlias = tuple[tuple[int, int], ...]  # the start and length of each run of indices


def take(tensor: torch.Tensor, dim: int, ranges: Ranges) -> torch.Tensor:
    pieces = [tensor.narrow(dim, start, length) for start, length in ranges]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
