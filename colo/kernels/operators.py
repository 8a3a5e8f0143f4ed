"""The operators that graphs use besides aten's. Each works on local tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm import pool
from colo.comm.collectives import Group
from colo.kernels.attention import fused_attention
from colo.kernels.loss_head import linear_cross_entropy

__all__ = ["linear_cross_entropy"]


class Window(NamedTuple):
    """This rank's rows of a table that is split."""

    start: int
    length: int
    total: int


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    if not transposed:
        return F.linear(x, weight, bias)
    product = as_rows(x) @ weight if bias is None else torch.addmm(bias, as_rows(x), weight)
    return product.view(*x.shape[:-1], product.shape[-1])


def embedding(
    weight: Any,
    ids: Tensor,
    padding: int | None,
    window: Window | None = None,
    look_up: Callable[..., Tensor] = F.embedding,
) -> Tensor:
    """With a window, ids outside it give zeros, so that the ranks' results add up."""
    if window is None:
        return look_up(ids, weight, padding)
    torch._assert_async(((ids >= 0) & (ids < window.total)).all(), "an id is outside the embedding table")
    ids = ids - window.start
    outside = (ids < 0) | (ids >= window.length)
    padding = padding - window.start if padding is not None and 0 <= padding - window.start < window.length else None
    return look_up(ids.masked_fill(outside, 0), weight, padding).masked_fill(outside[..., None], 0.0)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    if not query.numel():
        # A rank without rows must still reach every operand in backward, or the others would wait for it.
        reached = sum(operand.sum() for operand in (query, key, value, mask) if operand is not None)
        dtype = torch.get_autocast_dtype(query.device.type) if torch.is_autocast_enabled(query.device.type) else None
        return (query.new_zeros(*query.shape[:-1], value.shape[-1]) + reached).to(dtype or query.dtype)
    grouped = query.ndim == 4 and key.shape[1] != query.shape[1]
    attend = F.scaled_dot_product_attention
    return fused_attention(attend, query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int, smoothing: float) -> Tensor:
    """The sum over all targets, with classes on the last dim."""
    rows = logits.flatten(0, -2).float()
    return F.cross_entropy(rows, labels.flatten(), ignore_index=ignored, reduction="sum", label_smoothing=smoothing)


def widen(x: Tensor) -> Tensor:
    """Where the model asks for fp32 of a value that autocast makes narrow."""
    return x.float()


def share_of_mean(x: Tensor, dims: list[int], keepdim: bool, count: int) -> Tensor:
    return x.sum(dims, keepdim) / count


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    group: Group | None = None,
    count: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result and the new running statistics. The group's ranks together have ``count`` values of each channel."""
    running_mean, running_var = running_mean.clone(), running_var.clone()
    if group is None:
        return F.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps), running_mean, running_var
    dims, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    mean = _SumOver.apply(x.sum(dims), group) / count
    centred = x - mean.view(shape)
    variance = _SumOver.apply(centred.square().sum(dims), group) / count
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    result = centred * factor.view(shape) + (0 if bias is None else bias.view(shape))
    unbiased = variance.detach() * (count / max(count - 1, 1))
    return result, running_mean.lerp_(mean.detach(), momentum), running_var.lerp_(unbiased, momentum)


class _SumOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.sum_of(x).wait()[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.group.sum_of(grad).wait()[0], None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu and not torch.compiler.is_compiling():
        return _RMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


class _RMSNorm(torch.autograd.Function):
    """On the CPU, torch's own is a chain of operators that keeps two copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        factor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        normed = _times(x, factor)
        ctx.save_for_backward(normed, weight, factor)
        return _times(normed, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        normed, weight, factor = ctx.saved_tensors
        both = _times(grad, normed).reshape(-1, len(weight))
        along = (both @ weight).view(factor.shape)
        x_grad = _times(grad, weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(factor)
        return x_grad, both.sum(0) if ctx.needs_input_grad[1] else None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding."""
    if torch.compiler.is_compiling():
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin
    return _Rotate.apply(x, cos, sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin.chunk(2, -1), sign=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin.chunk(2, -1)[::-1], sign=-1), None, None


def _turn(x: Tensor, cos: Tensor, sines: Sequence[Tensor], sign: int) -> Tensor:
    result = _times(x, cos)
    (first, second), (first_result, second_result) = x.chunk(2, -1), result.chunk(2, -1)
    first_result.addcmul_(second, sines[0], value=-sign)
    second_result.addcmul_(first, sines[1], value=sign)
    return result


def add(left: Tensor, right: Tensor) -> Tensor:
    """The sum of two tensors of one shape, such as a residual and its branch."""
    return _Add.apply(left, right) if left.is_cpu and not torch.compiler.is_compiling() else left + right


class _Add(torch.autograd.Function):
    """Takes its result from the pool."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        return torch.add(left, right, out=pool.empty_in_order(left, torch.result_type(left, right)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return F.silu(gate) * up
    result = _GatedSiLU.apply(gate, up)
    # These two are kept for backward anyway, so a linear layer need not keep the result as well.
    result.made_from = _gated, gate, up
    return result


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return _silu(gate).to(torch.result_type(gate, up)).mul_(up)


class _GatedSiLU(torch.autograd.Function):
    """Computes the activation again in backward, and so keeps two tensors instead of three."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        through = _times(grad, up)
        torch.ops.aten.silu_backward.grad_input(through, gate, grad_input=through)
        return through, _silu(gate).to(grad.dtype).mul_(grad)


def _silu(x: Tensor) -> Tensor:
    return torch.ops.aten.silu.out(x, out=pool.empty_in_order(x))


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """``x * factor``, where the factor broadcasts to ``x``."""
    return torch.mul(x, factor, out=pool.empty_in_order(x, torch.result_type(x, factor)))
