"""Clipping, AdamW and the rounding of a weight to 16 bits, in one pass over memory."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 1024  # elements for each Triton program: eight to a thread, so that 16-bit loads are 16 bytes wide too


class Storage(enum.IntEnum):
    """What `launch`'s ``value`` and ``rest`` hold."""

    FP32 = 0  # the fp32 weight, and nothing
    SPLIT = 1  # the bf16 weight, and its int16 remainder
    BF16_MASTER = 2  # the bf16 weight, and its fp32 copy
    FP16_MASTER = 3  # the fp16 weight, and its fp32 copy


class Rates(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


def launch(
    storage: Storage,
    value: Tensor,
    rest: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    corrections: Tensor,
    index: int,
    divisor: Tensor,
    skip: Tensor,
    rates: Rates,
) -> None:
    """Update one weight by ``grad / divisor``, unless ``skip`` is not 0. All tensors are contiguous, on one device.

    Row ``index`` of the fp32 ``corrections`` holds 1 - beta1 ** step and 1 - beta2 ** step. ``divisor`` and ``skip``
    are fp32 scalars.
    """
    from colo.kernels.update_triton import adamw  # Triton is slow to import, and a CPU's torch comes without it

    if value.dtype is torch.bfloat16:
        value = value.view(torch.int16)
    count = grad.numel()
    adamw[(-(-count // BLOCK),)](
        *(value, rest, grad, exp_avg, exp_avg_sq, corrections, divisor, skip, index, count),
        # The differences are taken here, in double precision. In fp32, 1 - 0.999 is off in its fifth digit.
        *(rates.lr, 1 - rates.lr * rates.weight_decay, 1 - rates.beta1, rates.beta2, 1 - rates.beta2, rates.eps),
        STORAGE=int(storage),
        BLOCK=BLOCK,
    )
