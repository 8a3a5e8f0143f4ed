"""Lay tensors out for a backend's collectives, which take one flat buffer with an equal part for each member.

A tensor that is split evenly along its first dim already is such a buffer, and is not copied. Any other costs a copy or
two of the whole, never one for each member.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# From this size on, a collective of its own costs less than copying a tensor into a shared buffer and out again.
ALONE_BYTES = 1 << 23
_NOT_IN_NCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


def share_buffers(sizes_in_bytes: Sequence[int]) -> list[list[int]]:
    """Which tensors travel together, by their index: each large one alone, then all the small ones."""
    buffers, small = [], []
    for index, size in enumerate(sizes_in_bytes):
        if size >= ALONE_BYTES:
            buffers.append([index])
        else:
            small.append(index)
    return [*buffers, small] if small else buffers


def pack(tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
    """A contiguous [rows, n] buffer with row r of each tensor side by side. One contiguous tensor is only viewed."""
    pieces = [tensor.reshape(rows, tensor.numel() // rows) for tensor in tensors]
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, 1)


def unpack(buffer: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of a [rows, n] buffer, each of shape [rows, *shape]."""
    pieces = buffer.split([torch.Size(shape).numel() for shape in shapes], 1)
    return [piece.view(len(buffer), *shape) for piece, shape in zip(pieces, shapes, strict=True)]


def movable(buffer: Tensor) -> Tensor:
    """A contiguous tensor's memory, flat, in a dtype that NCCL can move."""
    flat = buffer.view(-1)
    return flat.view(torch.uint8) if flat.dtype in _NOT_IN_NCCL else flat


class EqualParts:
    """A dim that is split over a group's members, with each part padded to the longest.

    ``ranges`` has, for each member, the start and length of each run of indices that it holds.
    """

    def __init__(self, dim: int, ranges: Sequence[Sequence[tuple[int, int]]]) -> None:
        self.dim, self._ranges = dim, ranges
        self.lengths = [sum(length for _, length in runs) for runs in ranges]
        self.longest, self.total = max(self.lengths), sum(self.lengths)
        # As torch.chunk splits: all the padding then comes after the last index.
        self._is_chunked = all(
            len(runs) == 1 and (runs[0][0] == member * self.longest or not runs[0][1])
            for member, runs in enumerate(ranges)
        )
        self._indices: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def pad(self, part: Tensor) -> Tensor:
        return _lengthened(part, self.dim, self.longest)

    def trim(self, padded: Tensor, member: int) -> Tensor:
        return padded.narrow(self.dim, 0, self.lengths[member]).contiguous()

    def stack(self, whole: Tensor) -> Tensor:
        """[members, *padded part], from the whole tensor."""
        members = len(self.lengths)
        if self._is_chunked:
            padded = _lengthened(whole, self.dim, members * self.longest)
        else:
            padded = whole.index_select(self.dim, self._indices_on(whole.device)[0])
        return padded.unflatten(self.dim, (members, self.longest)).movedim(self.dim, 0)

    def join(self, stacked: Tensor) -> Tensor:
        """The contiguous whole tensor, from [members, *padded part]."""
        padded = stacked.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        if self._is_chunked:
            return padded.narrow(self.dim, 0, self.total).contiguous()
        return padded.index_select(self.dim, self._indices_on(padded.device)[1])

    def _indices_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The index in the whole of each padded place (0 for padding), and the padded place of each index."""
        if device not in self._indices:
            sources = torch.zeros(len(self.lengths) * self.longest, dtype=torch.long)
            places = torch.empty(self.total, dtype=torch.long)
            for member, runs in enumerate(self._ranges):
                place = member * self.longest
                for start, length in runs:
                    sources[place : place + length] = torch.arange(start, start + length)
                    places[start : start + length] = torch.arange(place, place + length)
                    place += length
            if device.type == "cuda":
                sources, places = sources.pin_memory(), places.pin_memory()
            self._indices[device] = sources.to(device, non_blocking=True), places.to(device, non_blocking=True)
        return self._indices[device]


def _lengthened(tensor: Tensor, dim: int, length: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor
