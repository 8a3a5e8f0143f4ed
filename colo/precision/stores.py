"""Where the exact fp32 value of a weight lives, beside the tensor that the model computes with."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from colo.comm import pool

# On a CPU, several passes over a piece this long cost about one pass over memory.
_CPU_PIECE = 1 << 17
_HALF = 0x8000  # of a step between bf16 values, in fp32's bits


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    length = _CPU_PIECE if tensors[0].is_cpu else 1 << 26
    return zip(*(tensor.view(-1).split(length) for tensor in tensors), strict=True)


def _roundable_bits(value: Tensor) -> Tensor:
    """A copy. Rounding would carry some NaNs into infinity or zero, so all become the standard one."""
    return torch.nan_to_num(value, torch.nan, torch.inf, -torch.inf).view(torch.int32)


def split_bits(value: Tensor, high: Tensor, low: Tensor | None = None) -> None:
    """Round contiguous fp32 ``value`` into bf16 ``high``, ties away from zero. Int16 ``low`` gets the rest."""
    for piece, top, bottom in _pieces(value, high.view(torch.int16), high if low is None else low):
        bits = _roundable_bits(piece)
        if low is not None:
            bottom.copy_(bits)
        top.copy_(bits.add_(_HALF).bitwise_right_shift_(16))


def join_bits(high: Tensor, low: Tensor) -> Tensor:
    """The fp32 value that `split_bits` was given."""
    value = pool.empty_like(high, torch.float32)
    for piece, top, bottom in _pieces(value, high, low):
        piece.copy_(top).view(torch.int32).add_(bottom)
    return value


class Memory:
    """Where weights, their gradients and optimizer state rest between uses: by default, on the computing device."""

    offloaded = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def reserve(self, sizes_in_bytes: Sequence[int]) -> None:
        """Announce all the tensors that will travel, before the first is allocated."""

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, travels: bool = False) -> Tensor:
        """A tensor that ``travels`` is copied to or from the computing device in each step, if it is offloaded."""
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

    def widened(self) -> Tensor:
        """`value` in fp32."""
        return pool.cast(self.value, torch.float32)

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
            split_bits(self._here(exact), self.value)
        else:
            self.value.copy_(exact)

    def _here(self, exact: Tensor) -> Tensor:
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
        split_bits(self._here(exact), self.value, self.remainder)


class InterleavedStore(Store):
    """The halves of a `SplitStore` side by side, for a CPU that widens the weight for every product anyway.

    Each word is the exact value's bits plus half a bf16 step, which makes its upper half the rounded weight. Widening
    is then one mask, and an update needs no copy.
    """

    in_place = False

    def __init__(self, shape: Sequence[int], memory: Memory) -> None:
        self._words = memory.allocate(shape, torch.int32)
        super().__init__(self._words[..., None].view(torch.bfloat16)[..., int(sys.byteorder == "little")])

    def read(self) -> Tensor:
        return (self._words - _HALF).view(torch.float32)

    def write(self, exact: Tensor) -> None:
        torch.add(_roundable_bits(exact.to("cpu", torch.float32)), _HALF, out=self._words)

    def widened(self) -> Tensor:
        return torch.bitwise_and(self._words, -2 * _HALF, out=pool.empty_like(self._words)).view(torch.float32)

    @contextmanager
    def opened(self) -> Iterator[Tensor]:
        # A CPU's arithmetic makes no NaN that rounding would change.
        self._words.sub_(_HALF)
        try:
            yield self._words.view(torch.float32)
        finally:
            self._words.add_(_HALF)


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
