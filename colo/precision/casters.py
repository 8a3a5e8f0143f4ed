"""The precisions that a user chooses between."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from colo import compat
from colo.errors import ColoError
from colo.precision.loss_scale import GREATEST_SCALE, LEAST_SCALE, LossScale
from colo.precision.stores import MasterStore, Memory, RoundedStore, SplitStore, Store


def is_matrix(owner: nn.Module, shape: Sequence[int]) -> bool:
    """Whether a weight belongs to a product, a convolution or an embedding, and is no bias, scale or norm."""
    if type(owner).__name__.endswith("Norm"):
        return False
    # A scale of shape [1, channels, 1, 1] is a vector.
    long_dims = sum(size > 1 for size in shape)
    return long_dims >= 2


@dataclass(frozen=True)
class Precision:
    """How weights are stored, and in which dtype the model multiplies. This base class does it all in fp32."""

    name: ClassVar[str]
    dtype: ClassVar[torch.dtype] = torch.float32  # of the matrices that the model computes with
    exact_bytes: ClassVar[int] = 4  # for each element of a matrix that is stored exactly

    def store(self, shape: Sequence[int], matrix: bool, exact: bool, memory: Memory) -> Store:
        """Storage for one weight. Only a ``matrix`` is kept in 16 bits.

        Unless it is ``exact``, it keeps only the bits that the model computes with, which is enough for a frozen one.
        """
        return Store(memory.allocate(shape, torch.float32, travels=True))

    def loss_scale(self, device: torch.device) -> LossScale | None:
        """A new loss scale, or None if the gradients do not underflow without one."""
        return None

    def is_emulated(self, device_type: str) -> bool:
        """Whether weights are stored in bf16 but multiplied in fp32."""
        return False

    def is_native(self, device_type: str) -> bool:
        """Whether products are in 16 bits."""
        return self.dtype is not torch.float32 and not self.is_emulated(device_type)

    def autocast(self, device_type: str) -> AbstractContextManager[Any]:
        """The context in which the model's forward runs."""
        if not self.is_native(device_type):
            return nullcontext()
        # Autocast's cache would keep a 16-bit copy of each fp32 weight that it casts, until the context ends.
        return torch.autocast(device_type, self.dtype, cache_enabled=False)


@dataclass(frozen=True)
class FP32(Precision):
    """Everything in fp32."""

    name = "fp32"


@dataclass(frozen=True)
class BF16(Precision):
    """bf16 matrices with a 16-bit remainder each, so that updates are exact fp32 with no second copy.

    ``native`` forces bf16 products on or off. By default they are used where the hardware has them.
    """

    native: bool | None = None

    name = "bf16"
    dtype = torch.bfloat16

    def store(self, shape: Sequence[int], matrix: bool, exact: bool, memory: Memory) -> Store:
        if not matrix:
            return super().store(shape, matrix, exact, memory)
        if not exact:
            return RoundedStore(shape, memory)
        return self._exact_store(shape, memory)

    def is_emulated(self, device_type: str) -> bool:
        if self.native is not None:
            return not self.native
        if device_type == "cuda":
            # A plan for GPUs may be made where there is none. It then assumes one that has bf16.
            return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
        return not compat.cpu_has_bf16()

    def _exact_store(self, shape: Sequence[int], memory: Memory) -> Store:
        return SplitStore(shape, memory)


@dataclass(frozen=True)
class BF16Master(BF16):
    """bf16 matrices with a separate fp32 master copy."""

    name = "bf16_master"
    exact_bytes = 6

    def _exact_store(self, shape: Sequence[int], memory: Memory) -> Store:
        return MasterStore(shape, memory)


@dataclass(frozen=True)
class FP16(Precision):
    """fp16 matrices with an fp32 master copy and a dynamic loss scale, for GPUs without bf16.

    The scale starts at ``initial_scale``. It halves after a step whose gradient overflows, and doubles after
    ``growth_interval`` steps in a row without one.
    """

    initial_scale: float = 65536.0
    growth_interval: int = 2000

    name = "fp16"
    dtype = torch.float16
    exact_bytes = 6

    def __post_init__(self) -> None:
        if not LEAST_SCALE <= self.initial_scale <= GREATEST_SCALE:
            raise ColoError(
                f"precision.initial_scale={self.initial_scale} must be from {LEAST_SCALE:g} to {GREATEST_SCALE:g}."
            )
        if not self.growth_interval >= 1:
            raise ColoError(f"precision.growth_interval={self.growth_interval} must be 1 or more steps.")

    def store(self, shape: Sequence[int], matrix: bool, exact: bool, memory: Memory) -> Store:
        if not matrix:
            return super().store(shape, matrix, exact, memory)
        if not exact:
            return RoundedStore(shape, memory, self.dtype)
        return MasterStore(shape, memory, self.dtype)

    def loss_scale(self, device: torch.device) -> LossScale:
        return LossScale(self.initial_scale, self.growth_interval, device)
