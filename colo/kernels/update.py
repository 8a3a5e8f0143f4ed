"""Clipping, AdamW and the rounding of a weight to 16 bits, in one pass over memory.

One launch updates many weights: it is given a table of their addresses, and each of Triton's programs looks up which
part of which weight is its own. This is the host's side, and `update_triton` has the kernel.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 1024  # elements at a time: eight to a thread, so that loads of 16-bit numbers are 16 bytes wide too
BLOCKS_PER_PROGRAM = 16


class Storage(enum.IntEnum):
    """How a weight is stored, which says what ``value`` and ``rest`` hold in `Tensors`."""

    FP32 = 0  # the fp32 weight, and nothing
    SPLIT = 1  # the bf16 weight, and its int16 remainder
    BF16_MASTER = 2  # the bf16 weight, and its fp32 master weight
    FP16_MASTER = 3  # the fp16 weight, and its fp32 master weight


class Rates(NamedTuple):
    """AdamW's hyperparameters for one parameter group."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Tensors(NamedTuple):
    """All that the update of one weight reads and writes. They are contiguous, and of one shape."""

    value: Tensor
    rest: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    @property
    def is_aligned(self) -> bool:
        """Whether the kernel can move all of them 16 bytes at a time."""
        return self.grad.numel() % 8 == 0 and all(tensor.data_ptr() % 16 == 0 for tensor in self)


def launch(
    storage: Storage, weights: Sequence[Tensors], corrections: Tensor, divisor: Tensor, skip: Tensor, rates: Rates
) -> None:
    """Update all these weights by ``grad / divisor`` in one kernel, unless ``skip`` is not 0.

    ``corrections`` [weights, 2] holds 1 - beta1 ** step and 1 - beta2 ** step. It and the two scalars are fp32.
    """
    from colo.kernels.update_triton import adamw  # Triton is slow to import, and a CPU's torch comes without it

    # A row for each weight: the first program that works on it, its number of elements, and its tensors' addresses.
    rows = []
    programs = 0
    for tensors in weights:
        count = tensors[0].numel()
        rows.append([programs, count, *(tensor.data_ptr() for tensor in tensors)])
        programs += math.ceil(count / (BLOCK * BLOCKS_PER_PROGRAM))
    table = torch.tensor(rows, pin_memory=skip.is_cuda).to(skip.device, non_blocking=True)
    adamw[(programs,)](
        table,
        len(rows),
        corrections,
        divisor,
        skip,
        lr=rates.lr,
        # The differences are taken here, in double precision. In fp32, 1 - 0.999 is off in its fifth digit.
        decay=1 - rates.lr * rates.weight_decay,
        one_minus_beta1=1 - rates.beta1,
        beta2=rates.beta2,
        one_minus_beta2=1 - rates.beta2,
        eps=rates.eps,
        STORAGE=int(storage),
        ALIGNED=all(Tensors(*tensors).is_aligned for tensors in weights),
        ROW_BITS=(len(rows) - 1).bit_length(),
        BLOCK=BLOCK,
        BLOCKS=BLOCKS_PER_PROGRAM,
    )
