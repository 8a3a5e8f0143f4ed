"""Where the exact fp32 value of a weight lives, beside the tensor that the model computes with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Allocate: TypeAlias = Callable[[Sequence[int], torch.dtype], Tensor]

# On a CPU, several passes over a piece this long cost about one pass over memory.
_CPU_PIECE = 1 << 17


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    length = _CPU_PIECE if tensors[0].is_cpu else 1 << 26
    return zip(*(tensor.view(-1).split(length) for tensor in tensors), strict=True)


def split_bits(value: Tensor, high: Tensor, low: Tensor | None = None) -> None:
    """Round contiguous fp32 ``value`` into bf16 ``high``, ties away from zero. Int16 ``low`` gets the rest."""
    for piece, top, bottom in _pieces(value, high.view(torch.int16), high if low is None else low):
        # Rounding would carry some NaNs into infinity or zero, so all become the standard one.
        bits = torch.nan_to_num(piece, torch.nan, torch.inf, -torch.inf).view(torch.int32)
        if low is not None:
            bottom.copy_(bits)
        top.copy_(bits.add_(0x8000).bitwise_right_shift_(16))


def join_bits(high: Tensor, low: Tensor) -> Tensor:
    """The fp32 value that `split_bits` was given."""
    value = torch.empty_like(high, dtype=torch.float32)
    for piece, top, bottom in _pieces(value, high, low):
        piece.copy_(top).view(torch.int32).add_(bottom)
    return value


class Memory:
    """Where weights, their gradients and optimizer state rest between uses: by default, on the computing device."""

    offloaded = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def holds(self, tensor: Tensor) -> bool:
        return True

    def release(self, *tensors: Tensor) -> None:
        """Say that these will not be needed for a while. They stay valid."""


class Store:
    """A weight that is kept as it is used."""

    in_place = True  # whether changing what `read` returns changes the whole store

    def __init__(self, value: Tensor) -> None:
        self.value = value

    @property
    def tensors(self) -> list[Tensor]:
        return [self.value]

    def read(self) -> Tensor:
        return self.value

    def write(self, exact: Tensor) -> None:
        self.value.copy_(exact)


class RoundedStore(Store):
    """A bf16 weight and nothing else. That is all that an adapter's frozen base keeps."""

    in_place = False

    def __init__(self, shape: Sequence[int], allocate: Allocate) -> None:
        super().__init__(allocate(shape, torch.bfloat16))

    def read(self) -> Tensor:
        return self.value.float()

    def write(self, exact: Tensor) -> None:
        split_bits(self._here(exact), self.value)

    def _here(self, exact: Tensor) -> Tensor:
        return exact.to(self.value.device, torch.float32).contiguous()


class SplitStore(RoundedStore):
    """The bf16 weight and a signed 16-bit remainder: 4 bytes."""

    def __init__(self, shape: Sequence[int], allocate: Allocate) -> None:
        super().__init__(shape, allocate)
        self.remainder = allocate(shape, torch.int16)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.value, self.remainder]

    def read(self) -> Tensor:
        return join_bits(self.value, self.remainder)

    def write(self, exact: Tensor) -> None:
        split_bits(self._here(exact), self.value, self.remainder)


class MasterStore(RoundedStore):
    """The bf16 weight and an fp32 copy: 6 bytes."""

    def __init__(self, shape: Sequence[int], allocate: Allocate) -> None:
        super().__init__(shape, allocate)
        self.master = allocate(shape, torch.float32)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.value, self.master]

    def read(self) -> Tensor:
        return self.master

    def write(self, exact: Tensor) -> None:
        if exact.data_ptr() != self.master.data_ptr():
            self.master.copy_(exact)
        split_bits(self.master, self.value)
