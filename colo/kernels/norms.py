"""RMS norm, and a batch norm whose rows may lie on several ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm.collectives import Group
from colo.kernels import triton_launch
from colo.kernels.elementwise import add, times
from colo.kernels.products import autocast_dtype
from colo.kernels.triton_launch import Tile

_WIDEST_FUSED = 8192  # the kernels hold a whole row in registers, and a wider one would not fit
_BACKWARD_PROGRAMS = 512  # enough to fill a GPU. Each leaves a term of the weight's gradient


def rms_norm(x: Tensor, weight: Tensor, eps: float, narrows: bool = False) -> Tensor:
    """x [..., features] over its root mean square, times a weight [features].

    If it ``narrows``, the result is in autocast's dtype, which is all that its readers want.
    """
    result, _ = residual_rms_norm(x, None, weight, eps, narrows)
    return result


def residual_rms_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, narrows: bool = False
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of the residual ``x + branch``, or of x alone. It also gives that residual, for its other readers.

    On a GPU one kernel adds and normalises. In backward, another adds the norm's gradient to that of the other readers.
    """
    if branch is not None and branch.itemsize > x.itemsize:  # a model may add them either way round
        x, branch = branch, x
    dtype = torch.promote_types(x.dtype, weight.dtype)
    if narrows:
        dtype = autocast_dtype(x, otherwise=dtype)
    operands = [x, weight] if branch is None else [x, branch, weight]
    if triton_launch.suits(*operands) and x.dtype is torch.float32 and len(weight) <= _WIDEST_FUSED:
        return _ResidualRMSNorm.apply(x, branch, weight, eps, dtype)
    if branch is not None:
        x = add(x, branch)
    if x.is_cpu and not torch.compiler.is_compiling():
        return _RMSNorm.apply(x, weight, eps).to(dtype), x
    return F.rms_norm(x, x.shape[-1:], weight, eps).to(dtype), x


class _ResidualRMSNorm(torch.autograd.Function):
    """The host's side of the two kernels. It keeps the residual, and each row's inverse root mean square."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        total = None
        if branch is not None:
            branch, total = branch.contiguous(), torch.empty_like(x)
        result, inverse_rms = torch.empty_like(x, dtype=dtype), x.new_empty(x.shape[:-1])
        rows, width = inverse_rms.numel(), len(weight)
        tile = Tile.across(width, whole=True)
        reads = [x, branch, weight.contiguous()]
        triton_launch.launch("rms_norm", tile.count(rows), tile, reads, [total, result, inverse_rms], rows, width, eps)

        residual = x if total is None else total
        ctx.save_for_backward(residual, weight, inverse_rms)
        ctx.branch_dtype = None if branch is None else branch.dtype
        ctx.set_materialize_grads(False)
        if not any(ctx.needs_input_grad[:2]):  # only the weight trains
            ctx.mark_non_differentiable(residual)
        return result, residual

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, residual_grad: Tensor | None) -> Any:
        _, needs_branch_grad, needs_weight_grad = ctx.needs_input_grad[:3]
        if grad is None:
            return residual_grad, residual_grad if needs_branch_grad else None, None, None, None
        residual, weight, inverse_rms = ctx.saved_tensors
        rows, width = inverse_rms.numel(), len(weight)
        tile = Tile.across(width, whole=True)
        programs = min(tile.count(rows), _BACKWARD_PROGRAMS)

        x_grad = torch.empty_like(residual)
        narrow_grad = weight_terms = None
        if needs_branch_grad and ctx.branch_dtype is not x_grad.dtype:  # autograd would cast it in a pass of its own
            narrow_grad = torch.empty_like(residual, dtype=ctx.branch_dtype)
        if needs_weight_grad:
            weight_terms = residual.new_empty(programs, width)
        if residual_grad is not None:
            residual_grad = residual_grad.contiguous()
        reads = [grad.contiguous(), residual_grad, residual, weight.contiguous(), inverse_rms]
        triton_launch.launch(
            "rms_norm_backward", programs, tile, reads, [x_grad, narrow_grad, weight_terms], rows, width
        )

        branch_grad = None
        if needs_branch_grad:
            branch_grad = x_grad if narrow_grad is None else narrow_grad
        return x_grad, branch_grad, None if weight_terms is None else weight_terms.sum(0), None, None


class _RMSNorm(torch.autograd.Function):
    """Keeps one tensor of the input's size. On the CPU, torch's own is a chain of operators that keeps two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        inverse_rms = mean_square.add_(eps).rsqrt_()  # [..., 1]
        normed = times(x, inverse_rms)
        ctx.save_for_backward(normed, weight, inverse_rms)
        return times(normed, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """With g = grad * weight, the gradient of x is (g - normed * mean(g * normed)) * inverse_rms."""
        normed, weight, inverse_rms = ctx.saved_tensors
        features = len(weight)
        grad_times_normed = times(grad, normed).reshape(-1, features)
        along_normed = (grad_times_normed @ weight).view(inverse_rms.shape)  # the sum of g * normed
        x_grad = times(grad, weight).addcmul_(normed, along_normed, value=-1 / features).mul_(inverse_rms)
        weight_grad = grad_times_normed.sum(0) if ctx.needs_input_grad[1] else None
        return x_grad, weight_grad, None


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
    """Batch norm of x [rows, channels, ...] in training: the result, and the new running mean and variance.

    With a ``group``, the statistics are those of all its ranks, which together have ``count`` values of each channel.
    """
    # A graph's operators leave their arguments alone.
    running_mean = running_mean.clone()
    running_var = running_var.clone()
    if group is None:
        result = F.batch_norm(x, running_mean, running_var, weight, bias, training=True, momentum=momentum, eps=eps)
        return result, running_mean, running_var

    other_dims = [0, *range(2, x.ndim)]
    per_channel = (-1, *[1] * (x.ndim - 2))  # the shape in which a vector [channels] broadcasts to x
    mean = _AllReduce.apply(x.sum(other_dims), group) / count
    centred = x - mean.view(per_channel)
    variance = _AllReduce.apply(centred.square().sum(other_dims), group) / count
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    result = centred * scale.view(per_channel)
    if bias is not None:
        result = result + bias.view(per_channel)

    unbiased_variance = variance.detach() * (count / max(count - 1, 1))
    return result, running_mean.lerp_(mean.detach(), momentum), running_var.lerp_(unbiased_variance, momentum)


class _AllReduce(torch.autograd.Function):
    """The sum over a group. Each rank uses it for its own rows, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.sum_of(x).wait()[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.group.sum_of(grad).wait()[0], None
