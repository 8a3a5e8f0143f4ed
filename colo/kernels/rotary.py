"""The rotary position embedding, without the negated and the joined copy that its formula makes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from colo.comm import pool
from colo.kernels.elementwise import times


def rotate(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Turn each pair of features i and i + width / 2 of x [..., width]. The tables broadcast to x.

    With a ``dtype``, the result is rounded to that as it is written, which spares its reader a cast.
    """
    if torch.compiler.is_compiling():  # the compiler fuses it by itself
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin
    return _Rotate.apply(x, cos, sin, dtype or torch.result_type(x, cos))


class _Rotate(torch.autograd.Function):
    """The map is linear in x, so backward is its transpose: the opposite turn, with the sine's halves swapped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.x_dtype = x.dtype
        first_sin, second_sin = sin.chunk(2, -1)
        return _turn(x, cos, first_sin, second_sin, 1, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _turn(grad, cos, second_sin, first_sin, -1, ctx.x_dtype), None, None, None


def _turn(
    x: Tensor, cos: Tensor, sin_for_first: Tensor, sin_for_second: Tensor, sign: int, dtype: torch.dtype
) -> Tensor:
    first, second = x.chunk(2, -1)
    straight = times(x, cos)  # in the tables' precision, so that the result is rounded only once
    result = straight if straight.dtype is dtype else pool.empty_in_order(straight, dtype)
    first_straight, second_straight = straight.chunk(2, -1)
    first_result, second_result = result.chunk(2, -1)
    torch.addcmul(first_straight, second, sin_for_first, value=-sign, out=first_result)
    torch.addcmul(second_straight, first, sin_for_second, value=sign, out=second_result)
    return result
