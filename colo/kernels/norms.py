"""RMS norm, and a batch norm whose rows may lie on several ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm.collectives import Group
from colo.kernels.elementwise import times


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [..., features] over its root mean square, times a weight [features]."""
    if x.is_cpu and not torch.compiler.is_compiling():
        return _RMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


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
