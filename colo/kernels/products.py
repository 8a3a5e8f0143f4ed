"""Matrix products: a linear layer, products of 16-bit operands with an fp32 result, and those of a layer's experts."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from colo import compat
from colo.comm import pool


def autocast_dtype(x: Tensor, otherwise: torch.dtype) -> torch.dtype:
    """The dtype in which autocast would run a product on x's device, or ``otherwise`` if it is off."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return otherwise


def as_rows(x: Tensor) -> Tensor:
    """[..., features] as the matrix [rows, features]."""
    if x.ndim == 2:
        return x
    if x.ndim > 2:
        return x.flatten(0, -2)
    return x[None]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """x [..., in] times a weight [out, in], or [in, out] if ``transposed``, plus a bias [out]."""
    if not transposed:
        return F.linear(x, weight, bias)
    product = as_rows(x) @ weight if bias is None else torch.addmm(bias, as_rows(x), weight)
    return product.view(*x.shape[:-1], product.shape[-1])


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` in fp32, outside autograd. A GPU sums in fp32 anyway, and writes that out with no extra pass."""
    if left.is_cuda and left.dtype is not torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    if left.dtype is torch.float16:  # the result may be beyond its range
        return pool.product(left.float(), right.float())
    return pool.cast(pool.product(left, right), torch.float32)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add ``left @ right`` to ``total`` in place, which is in fp32 or in their own dtype."""
    if left.dtype is total.dtype:
        return total.addmm_(left, right)
    if left.is_cuda:
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    if left.dtype is torch.bfloat16:
        return total.add_(left @ right)
    return total.add_(wide_product(left, right))


def grouped_product(
    x: Tensor, weight: Tensor, offsets: Tensor, otherwise: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Each expert's run of rows of x [rows, in] times its matrix in weight [experts, in, out], in autocast's dtype.

    Autocast itself does not know this operator. ``offsets`` [experts] has the end of each run. ``otherwise`` is the
    model's own function, for operands that torch's refuses.
    """
    dtype = autocast_dtype(x, otherwise=torch.float32)
    # torch's kernel wants each row of a matrix to start on 16 bytes.
    is_aligned = weight.ndim == 3 and weight.shape[1] % 8 == 0 and weight.shape[2] % 8 == 0
    if is_aligned and dtype is not torch.float32:
        return compat.grouped_mm(x.to(dtype).contiguous(), weight.to(dtype), offsets)
    return otherwise(x.float(), weight.float(), offsets).to(dtype)
