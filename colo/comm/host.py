"""Combine a small CPU tensor over many ranks, without touching a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Combine = Callable[[Tensor, Tensor], Tensor]


def recursive_doubling(
    tensor: Tensor, combine: Combine, ranks: Sequence[int], index: int, group: Any, tag: int
) -> Tensor:
    """An all-reduce in log2(ranks) exchanges, where gloo's ring takes one for each rank. ``index`` is this rank's.

    ``combine`` must commute, as a sum or a maximum does. Both ends of each exchange then get the same bits.
    """

    def exchange(member: int, sent: Tensor | None, receives: bool) -> Tensor:
        received = torch.empty_like(tensor)
        works: list[Any] = []
        if receives:
            works.append(dist.irecv(received, ranks[member], group, tag))
        if sent is not None:
            works.append(dist.isend(sent, ranks[member], group, tag))
        for work in works:
            work.wait()
        return received

    # Members beyond the largest power of two hand their tensor to one below it, and get the result back.
    doubling = 1 << (len(ranks).bit_length() - 1)
    if index >= doubling:
        return exchange(index - doubling, tensor, receives=True)
    has_guest = index + doubling < len(ranks)
    total = tensor
    if has_guest:
        total = combine(total, exchange(index + doubling, None, receives=True))
    distance = 1
    while distance < doubling:
        total = combine(total, exchange(index ^ distance, total, receives=True))
        distance *= 2
    if has_guest:
        exchange(index + doubling, total, receives=False)
    return total
