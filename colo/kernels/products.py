"""Matrix products of 16-bit operands."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from colo import compat
from colo.comm import pool


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` in fp32, outside autograd. A GPU sums in fp32 anyway, and writes that out with no extra pass."""
    if left.is_cuda and left.dtype is not torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    if left.dtype is torch.float16:  # the result may be beyond its range
        return pool.product(left.float(), right.float())
    return pool.cast(pool.product(left, right), torch.float32)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add ``left @ right`` to the fp32 ``total``."""
    if left.dtype is torch.float32:
        return total.addmm_(left, right)
    if left.is_cuda:
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    return total.add_(left @ right if left.dtype is torch.bfloat16 else wide_product(left, right))


def grouped_product(
    x: Tensor, weight: Tensor, offsets: Tensor, otherwise: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Each expert's run of rows of x [rows, in] times its matrix in weight [experts, in, out], in autocast's dtype.

    Autocast itself does not know this operator. ``otherwise`` is the model's own, for operands that torch's refuses.
    """
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    # torch's kernel wants each row of a matrix to start on 16 bytes.
    aligned = weight.ndim == 3 and weight.shape[1] % 8 == 0 and weight.shape[2] % 8 == 0
    if aligned and dtype is not torch.float32:
        return compat.grouped_mm(x.to(dtype).contiguous(), weight.to(dtype), offsets)
    return otherwise(x.float(), weight.float(), offsets).to(dtype)
