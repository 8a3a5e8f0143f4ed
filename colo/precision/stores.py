"""Where the exact fp32 value of a weight lives, beside the tensor that the model computes with.

| Store          | The model computes with | Also kept          | Bytes an element |
|----------------|-------------------------|--------------------|------------------|
| `Store`        | fp32                    | Nothing            | 4                |
| `RoundedStore` | bf16 or fp16            | Nothing            | 2                |
| `SplitStore`   | bf16                    | An int16 remainder | 4                |
| `MasterStore`  | bf16 or fp16            | The fp32 value     | 6                |
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from colo.comm import pool

# The bit operations below take several passes. On a CPU, a piece this long stays in the cache for all of them.
_CPU_PIECE = 1 << 17
_GPU_PIECE = 1 << 26  # which only bounds the temporaries
_HALF = 0x8000  # half the distance between neighbouring bf16 values, in fp32's bits


def split_bits(value: Tensor, high: Tensor, low: Tensor | None = None) -> None:
    """Round contiguous fp32 ``value`` into bf16 ``high``, with ties away from zero. Int16 ``low`` gets the remainder.

    A bf16 number is the upper 16 bits of an fp32 one, so as integers ``value == (high << 16) + low``. Where ``high``
    was rounded up, the lower 16 bits of ``value`` read as a negative int16, which is just the remainder.
    """
    high_pieces = _pieces(high.view(torch.int16))
    low_pieces = () if low is None else _pieces(low)
    for index, piece in enumerate(_pieces(value)):
        bits = _roundable_bits(piece)
        if low is not None:
            low_pieces[index].copy_(bits)  # which keeps the lower 16 bits
        high_pieces[index].copy_(bits.add_(_HALF).bitwise_right_shift_(16))


def join_bits(high: Tensor, low: Tensor) -> Tensor:
    """The fp32 value that `split_bits` was given."""
    value = pool.empty_like(high, torch.float32)
    for piece, high_piece, low_piece in zip(_pieces(value), _pieces(high), _pieces(low), strict=True):
        piece.copy_(high_piece).view(torch.int32).add_(low_piece)
    return value


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_CPU_PIECE if tensor.is_cpu else _GPU_PIECE)


def _roundable_bits(value: Tensor) -> Tensor:
    """A copy, as int32. Rounding would carry some NaNs into infinity or zero, so all become the standard one."""
    return torch.nan_to_num(value, torch.nan, torch.inf, -torch.inf).view(torch.int32)


class Memory:
    """Where weights, their gradients and optimizer state are kept between uses.

    This base class keeps them on the computing device. Offload's subclasses keep them on the host or on disk.
    """

    offloaded = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def reserve(self, sizes_in_bytes: Sequence[int]) -> None:
        """Announce all the tensors that will travel, before the first is allocated."""

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, travels: bool = False) -> Tensor:
        """An uninitialised tensor. Under offload, one that ``travels`` is copied to or from the GPU in each step."""
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor is in this memory already."""
        return True

    def release(self, *tensors: Tensor) -> None:
        """Say that these will not be needed for a while. They stay valid."""


class Store:
    """This rank's shard of one weight. ``value`` is what the model computes with.

    This base class is for an fp32 weight, whose ``value`` is exact.
    """

    in_place = True  # whether changing what `read` returns changes the whole store

    def __init__(self, value: Tensor) -> None:
        self.value = value

    @property
    def tensors(self) -> list[Tensor]:
        """All the memory that the store holds."""
        return [self.value]

    def read(self) -> Tensor:
        """The exact value, in fp32. It may be the live storage."""
        return self.value

    def write(self, exact: Tensor) -> None:
        """Set the exact value, and with it ``value``."""
        self.value.copy_(exact)

    @contextmanager
    def opened(self) -> Iterator[Tensor]:
        """The exact value, for an update to change. Meanwhile `value` may hold anything."""
        exact = self.read()
        yield exact
        if not self.in_place:
            self.write(exact)


class RoundedStore(Store):
    """A 16-bit weight and nothing else. That is all that an adapter's frozen base keeps."""

    in_place = False

    def __init__(self, shape: Sequence[int], memory: Memory, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(memory.allocate(shape, dtype, travels=True))

    def read(self) -> Tensor:
        return self.value.float()

    def write(self, exact: Tensor) -> None:
        if self.value.dtype is torch.bfloat16:
            # torch's own cast sends ties to even. This rounds as a `SplitStore` does.
            split_bits(self._splittable(exact), self.value)
        else:
            self.value.copy_(exact)

    def _splittable(self, exact: Tensor) -> Tensor:
        return exact.to(self.value.device, torch.float32).contiguous()


class SplitStore(RoundedStore):
    """The bf16 weight and a signed 16-bit remainder: 4 bytes."""

    def __init__(self, shape: Sequence[int], memory: Memory) -> None:
        super().__init__(shape, memory)
        self.remainder = memory.allocate(shape, torch.int16)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.value, self.remainder]

    def read(self) -> Tensor:
        return join_bits(self.value, self.remainder)

    def write(self, exact: Tensor) -> None:
        split_bits(self._splittable(exact), self.value, self.remainder)


class MasterStore(RoundedStore):
    """The 16-bit weight and an fp32 copy: 6 bytes."""

    def __init__(self, shape: Sequence[int], memory: Memory, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(shape, memory, dtype)
        self.master = memory.allocate(shape, torch.float32)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.value, self.master]

    def read(self) -> Tensor:
        return self.master

    def write(self, exact: Tensor) -> None:
        if exact is not self.master:
            self.master.copy_(exact)
        super().write(self.master)
