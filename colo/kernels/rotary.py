"""The rotary position embedding, without the negated and the joined copy that its formula makes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from colo.kernels.elementwise import times


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of features i and i + width / 2 of x [..., width]. The tables broadcast to x."""
    if torch.compiler.is_compiling():  # the compiler fuses it by itself
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin
    return _Rotate.apply(x, cos, sin)


class _Rotate(torch.autograd.Function):
    """The map is linear in x, so backward is its transpose: the opposite turn, with the sine's halves swapped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, -1)
        return _turn(x, cos, first_sin, second_sin, sign=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _turn(grad, cos, second_sin, first_sin, sign=-1), None, None


def _turn(x: Tensor, cos: Tensor, sin_for_first: Tensor, sin_for_second: Tensor, sign: int) -> Tensor:
    first, second = x.chunk(2, -1)
    result = times(x, cos)
    first_result, second_result = result.chunk(2, -1)
    first_result.addcmul_(second, sin_for_first, value=-sign)
    second_result.addcmul_(first, sin_for_second, value=sign)
    return result
