"""Gated activations, which keep less for backward than the formula does when it is spelt out."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm import pool
from colo.kernels import hints, triton_launch
from colo.kernels.elementwise import times
from colo.kernels.triton_launch import Tile, as_matrix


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
        if gate.ndim and triton_launch.suits(grad, gate, up):
            gate_grad, up_grad = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
            fused_gradients(grad, gate, up, None, as_matrix(gate_grad), as_matrix(up_grad))
            return gate_grad, up_grad
        gate_grad = times(grad, up)
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        up_grad = _silu(gate).to(grad.dtype).mul_(grad)
        return gate_grad, up_grad


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    if gate.ndim and triton_launch.suits(gate, up):
        return fused_result(gate, up, None)
    return _silu(gate).to(torch.result_type(gate, up)).mul_(up)


def _silu(x: Tensor) -> Tensor:
    return torch.ops.aten.silu.out(x, out=pool.empty_in_order(x))


def fused_result(gate: Tensor, up: Tensor, scales: Tensor | None) -> Tensor:
    """``silu(gate) * up`` in one kernel, outside autograd. ``scales`` is contiguous, and has a factor for each row."""
    result = gate.new_empty(gate.shape, dtype=torch.result_type(gate, up))
    gate, up = as_matrix(gate), as_matrix(up)
    rows, width = gate.shape
    tile = Tile.across(width)
    sizes = rows, width, gate.stride(0), up.stride(0)
    triton_launch.launch("gated_silu", tile.count(rows), tile, [gate, up, scales], [result], *sizes)
    return result


def fused_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, scales: Tensor | None, gate_grad: Tensor, up_grad: Tensor
) -> Tensor | None:
    """Backward for `fused_result`. It fills two matrices of equal strides, and returns the scales' gradient."""
    scales_grad = None if scales is None else torch.empty_like(scales)
    gate, up = as_matrix(gate), as_matrix(up)
    rows, width = gate.shape
    tile = Tile.across(width)
    reads = [grad.contiguous(), gate, up, scales]
    sizes = rows, width, gate.stride(0), up.stride(0), gate_grad.stride(0)
    triton_launch.launch(
        "gated_silu_backward", tile.count(rows), tile, reads, [gate_grad, up_grad, scales_grad], *sizes
    )
    return scales_grad
