"""Small elementwise operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from colo.comm import pool


def widen(x: Tensor) -> Tensor:
    """A cast to fp32 that the model asks for, of a value that autocast makes 16 bits wide."""
    return x.float()


def times(x: Tensor, factor: Tensor) -> Tensor:
    """``x * factor`` outside autograd, where the factor broadcasts to ``x``."""
    return torch.mul(x, factor, out=pool.empty_in_order(x, torch.result_type(x, factor)))


def add(left: Tensor, right: Tensor) -> Tensor:
    """The sum of two tensors of one shape, such as a residual and its branch."""
    if left.is_cpu and not torch.compiler.is_compiling():
        return _Add.apply(left, right)
    return left + right


class _Add(torch.autograd.Function):
    """Takes its result from the pool."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        return torch.add(left, right, out=pool.empty_in_order(left, torch.result_type(left, right)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad
