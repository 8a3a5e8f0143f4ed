"""The rotary position embedding, without the negated and the joined copy that its formula makes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from colo.comm import pool
from colo.kernels import triton_launch
from colo.kernels.elementwise import times
from colo.kernels.products import autocast_dtype
from colo.kernels.triton_launch import Tile


def rotate(x: Tensor, cos: Tensor, sin: Tensor, narrows: bool = False) -> Tensor:
    """Turn each pair of features i and i + width / 2 of x [..., width]. The tables broadcast to x.

    If it ``narrows``, the result is rounded to autocast's dtype as it is written, which spares its reader a cast.
    """
    dtype = torch.promote_types(x.dtype, cos.dtype)
    if narrows:
        dtype = autocast_dtype(x, otherwise=dtype)
    if torch.compiler.is_compiling():  # the compiler fuses it by itself
        first, second = x.chunk(2, -1)
        return (x * cos + torch.cat((-second, first), -1) * sin).to(dtype)
    return _Rotate.apply(x, cos, sin, dtype)


class _Rotate(torch.autograd.Function):
    """The map is linear in x, so backward is its transpose: the opposite turn, with the sine's halves swapped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.x_dtype = x.dtype
        return _turn(x, cos, sin, dtype, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, ctx.x_dtype, backward=True), None, None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
    if x.ndim == 4 and triton_launch.suits(x, cos, sin):
        cos, sin = cos.expand_as(x), sin.expand_as(x)
        if cos.stride() == sin.stride() and x.stride(3) == cos.stride(3) == 1:
            return _turn_in_one_pass(x, cos, sin, dtype, backward)
    first, second = x.chunk(2, -1)
    first_sin, second_sin = sin.chunk(2, -1)
    sign = 1
    if backward:
        first_sin, second_sin, sign = second_sin, first_sin, -1
    straight = times(x, cos)  # in the tables' precision, so that the result is rounded only once
    result = straight if straight.dtype is dtype else pool.empty_in_order(straight, dtype)
    first_straight, second_straight = straight.chunk(2, -1)
    first_result, second_result = result.chunk(2, -1)
    torch.addcmul(first_straight, second, first_sin, value=-sign, out=first_result)
    torch.addcmul(second_straight, first, second_sin, value=sign, out=second_result)
    return result


def _turn_in_one_pass(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
    """All three have the same 4 dims. The result lies in x's order, which is mostly [rows, length, heads, width]."""
    order = sorted(range(3), key=x.stride, reverse=True)
    result = torch.empty_permuted(x.shape, (*order, 3), dtype=dtype, device=x.device)
    outer, middle, inner = (x.shape[dim] for dim in order)
    rows, half = outer * middle * inner, x.shape[3] // 2
    strides = *map(x.stride, order), *map(cos.stride, order)
    tile = Tile.across(half, whole=True)
    tile = tile._replace(rows=max(tile.rows // 4, 1))  # a program holds six tiles
    triton_launch.launch(
        "rotate", tile.count(rows), tile, [x, cos, sin], [result], rows, middle, inner, half, *strides, backward
    )
    return result
