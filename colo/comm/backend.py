"""Collectives on device tensors, through the backend's own: NCCL's, on GPUs.

Each function lays its tensors out in the buffers of `colo.comm.flat`, and starts one collective for each buffer. So the
work on one rank does not grow with the number of ranks. ``group`` is a torch process group with ``size`` members, and
``index`` is this rank's place in it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from colo import compat
from colo.comm import flat
from colo.comm.pending import Pending
from colo.comm.split import Split


def all_reduce(tensors: Sequence[Tensor], group: Any) -> Pending:
    works = []
    sums: dict[int, Tensor] = {}  # by position in `tensors`: [1, *shape]
    for positions in flat.share_buffers([tensor.nbytes for tensor in tensors]):
        bucket = [tensors[position] for position in positions]
        buffer = flat.pack(bucket)
        works.append(dist.all_reduce(buffer, group=group, async_op=True))
        views = flat.unpack(buffer, [tensor.shape for tensor in bucket])
        sums.update(zip(positions, views, strict=True))

    def in_order() -> list[Tensor]:
        return [sums[position][0] for position in range(len(tensors))]

    return Pending(works, in_order)


def all_gather(parts: Sequence[Tensor], splits: Sequence[Split], size: int, group: Any) -> Pending:
    padded = [split.equal_parts.pad(part) for part, split in zip(parts, splits, strict=True)]
    works = []
    stacks: dict[int, Tensor] = {}  # by position in `parts`: [members, *padded part]
    for positions in flat.share_buffers([size * part.nbytes for part in padded]):
        bucket = [padded[position] for position in positions]
        sent = flat.pack(bucket)
        received = sent.new_empty(size, sent.numel())
        works.append(compat.all_gather_single(flat.movable(received), flat.movable(sent), group=group, async_op=True))
        views = flat.unpack(received, [part.shape for part in bucket])
        stacks.update(zip(positions, views, strict=True))

    def join() -> list[Tensor]:
        return [split.equal_parts.join(stacks[position]) for position, split in enumerate(splits)]

    return Pending(works, join)


def reduce_scatter(wholes: Sequence[Tensor], splits: Sequence[Split], size: int, index: int, group: Any) -> Pending:
    works = []
    sums: dict[int, Tensor] = {}  # by position in `wholes`: [1, *padded part]
    for positions in flat.share_buffers([whole.nbytes for whole in wholes]):
        stacks = [splits[position].equal_parts.stack(wholes[position]) for position in positions]
        sent = flat.pack(stacks, rows=size)  # row m is for member m
        received = sent.new_empty(1, sent.shape[1])
        works.append(compat.reduce_scatter_single(received.view(-1), sent.view(-1), group=group, async_op=True))
        views = flat.unpack(received, [stack.shape[1:] for stack in stacks])
        sums.update(zip(positions, views, strict=True))

    def trim() -> list[Tensor]:
        return [split.equal_parts.trim(sums[position][0], index) for position, split in enumerate(splits)]

    return Pending(works, trim)


def all_to_all(part: Tensor, joined: Split, cut: Split, index: int, group: Any) -> Pending:
    # [members, *part], padded in both dims. Row m goes to member m, and row m of `received` comes from it.
    sent = cut.equal_parts.stack(joined.equal_parts.pad(part)).contiguous()
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(flat.movable(received), flat.movable(sent), group=group, async_op=True)

    def join() -> list[Tensor]:
        return [cut.equal_parts.trim(joined.equal_parts.join(received), index)]

    return Pending([work], join)


def exchange_rows(
    rows: Tensor, to_each: Sequence[int], received: Tensor, from_each: Sequence[int], group: Any
) -> Tensor:
    work = dist.all_to_all_single(received, rows, list(from_each), list(to_each), group=group, async_op=True)
    return Pending([work], lambda: [received]).wait()[0]


def broadcast(tensor: Tensor, source_rank: int, group: Any) -> Tensor:
    dense = tensor.contiguous()
    if dense.numel():
        dist.broadcast(flat.movable(dense), source_rank, group=group)
    if dense is not tensor:
        tensor.copy_(dense)
    return tensor
