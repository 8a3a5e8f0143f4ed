"""Lay tensors out for a backend's collectives, which take one flat buffer with an equal part for each member.

A tensor that is split evenly along its first dim already is such a buffer, and is not copied. Any other costs a copy or
two of the whole, never one for each member.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from colo.comm.ranges import Ranges, total_length

# From this size on, a collective of its own costs less than copying a tensor into a shared buffer and out again.
ALONE_BYTES = 1 << 23
_NOT_IN_NCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


def share_buffers(sizes_in_bytes: Sequence[int]) -> list[list[int]]:
    """Which tensors travel together, by their index: each large one alone, then all the small ones."""
    buffers = []
    small = []
    for index, size in enumerate(sizes_in_bytes):
        if size >= ALONE_BYTES:
            buffers.append([index])
        else:
            small.append(index)
    if small:
        buffers.append(small)
    return buffers


def pack(tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
    """A contiguous [rows, n] buffer with row r of each tensor side by side. One contiguous tensor is only viewed."""
    pieces = [tensor.reshape(rows, tensor.numel() // rows) for tensor in tensors]
    if len(pieces) == 1:
        return pieces[0].contiguous()
    return torch.cat(pieces, 1)


def unpack(buffer: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The reverse of `pack`: views of a [rows, n] buffer, each of shape [rows, *shape]."""
    pieces = buffer.split([torch.Size(shape).numel() for shape in shapes], 1)
    return [piece.view(len(buffer), *shape) for piece, shape in zip(pieces, shapes, strict=True)]


def movable(buffer: Tensor) -> Tensor:
    """A contiguous tensor's memory, flat, in a dtype that NCCL can move."""
    flat = buffer.view(-1)
    if flat.dtype in _NOT_IN_NCCL:
        return flat.view(torch.uint8)
    return flat


class _PaddedOrder(NamedTuple):
    """The indices that lead from a whole dim to all members' padded parts side by side, and back."""

    to_padded: Tensor  # [members * longest]: the index in the whole of each padded place, or 0 for padding
    to_whole: Tensor  # [total]: the padded place of each index in the whole


class EqualParts:
    """A dim that is split over a group's members, with each part padded to the longest.

    ``ranges`` has the runs of indices that each member holds. A *stack* is all members' padded parts, as one tensor of
    shape [members, *padded part]. That is what an all-gather writes and a reduce-scatter reads.
    """

    def __init__(self, dim: int, ranges: Sequence[Ranges]) -> None:
        self.dim = dim
        self.lengths = [total_length(runs) for runs in ranges]
        self.longest = max(self.lengths)
        self.total = sum(self.lengths)
        self._ranges = ranges
        self._is_chunked = _is_chunked(ranges, self.longest)
        self._orders: dict[torch.device, _PaddedOrder] = {}

    def pad(self, part: Tensor) -> Tensor:
        return _padded_to(part, self.dim, self.longest)

    def trim(self, padded: Tensor, member: int) -> Tensor:
        """The reverse of `pad`, for this member's part."""
        return padded.narrow(self.dim, 0, self.lengths[member]).contiguous()

    def stack(self, whole: Tensor) -> Tensor:
        """The stack of a whole tensor's parts."""
        members = len(self.lengths)
        if self._is_chunked:
            padded = _padded_to(whole, self.dim, members * self.longest)
        else:
            padded = whole.index_select(self.dim, self._order_on(whole.device).to_padded)
        return padded.unflatten(self.dim, (members, self.longest)).movedim(self.dim, 0)

    def join(self, stacked: Tensor) -> Tensor:
        """The reverse of `stack`: the whole tensor, contiguous."""
        padded = stacked.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        if self._is_chunked:
            return padded.narrow(self.dim, 0, self.total).contiguous()
        return padded.index_select(self.dim, self._order_on(padded.device).to_whole)

    def _order_on(self, device: torch.device) -> _PaddedOrder:
        if device not in self._orders:
            to_padded = torch.zeros(len(self.lengths) * self.longest, dtype=torch.long)
            to_whole = torch.empty(self.total, dtype=torch.long)
            for member, runs in enumerate(self._ranges):
                place = member * self.longest
                for start, length in runs:
                    to_padded[place : place + length] = torch.arange(start, start + length)
                    to_whole[start : start + length] = torch.arange(place, place + length)
                    place += length
            self._orders[device] = _PaddedOrder(_uploaded(to_padded, device), _uploaded(to_whole, device))
        return self._orders[device]


def _is_chunked(ranges: Sequence[Ranges], longest: int) -> bool:
    """Whether the dim is split as ``torch.chunk`` splits it, so that all the padding comes after its last index."""
    for member, runs in enumerate(ranges):
        if len(runs) != 1:
            return False
        start, length = runs[0]
        if length > 0 and start != member * longest:
            return False
    return True


def _padded_to(tensor: Tensor, dim: int, length: int) -> Tensor:
    if tensor.shape[dim] == length:
        return tensor
    padding_shape = list(tensor.shape)
    padding_shape[dim] = length - tensor.shape[dim]
    return torch.cat([tensor, tensor.new_zeros(padding_shape)], dim)


def _uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        # A copy from memory that is not pinned would make the host wait.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
