"""Gated activations, which keep less for backward than the formula does when it is spelt out."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm import pool
from colo.kernels import hints
from colo.kernels.elementwise import times


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """``silu(gate) * up`` for two tensors of one shape, as in SwiGLU."""
    if torch.compiler.is_compiling():  # the compiler fuses it by itself
        return F.silu(gate) * up
    result = _GatedSiLU.apply(gate, up)
    # These two are kept for backward anyway, so a linear layer need not keep the result as well.
    hints.note_sources(result, _gated, gate, up)
    return result


class _GatedSiLU(torch.autograd.Function):
    """Computes the activation again in backward, and so keeps two tensors instead of three."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        gate_grad = times(grad, up)
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        up_grad = _silu(gate).to(grad.dtype).mul_(grad)
        return gate_grad, up_grad


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return _silu(gate).to(torch.result_type(gate, up)).mul_(up)


def _silu(x: Tensor) -> Tensor:
    return torch.ops.aten.silu.out(x, out=pool.empty_in_order(x))
