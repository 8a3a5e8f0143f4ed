"""From a chunk of logits to each row's cross-entropy and its gradient. The ranks of a group may share the classes.

Here ``logits`` is [rows, this rank's classes], in fp32 and contiguous, and is used up. ``targets`` [rows] counts from
this rank's first class, so that of a row may lie outside.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.kernels import triton_launch
from colo.kernels.triton_launch import Tile


class RowLosses(NamedTuple):
    losses: Tensor  # [rows]: this rank's term of each
    gradient: Tensor | None  # of the logits
    log_sum_exp: Tensor  # [rows, 1], over the classes of all ranks


def losses_and_gradient(
    logits: Tensor, targets: Tensor, counted: Tensor, group: Group | None, boost: float, dtype: torch.dtype | None
) -> RowLosses:
    """The gradient is as `masked_and_boosted` gives it. With no ``dtype``, there is none."""
    # Each of these is [rows, 1].
    target_is_here = (counted & (targets >= 0) & (targets < logits.shape[1]))[:, None]
    places = targets[:, None].where(target_is_here, 0)
    target_logit = logits.gather(1, places).where(target_is_here, 0.0)

    has_kernels = triton_launch.suits(logits)
    if has_kernels:
        own_classes = logits.new_empty(len(logits), 1)
        _launch("log_sum_exp", [logits], own_classes)
    else:
        top_logit = logits.amax(1, keepdim=True)
        probabilities = torch.softmax(logits, 1, out=logits) if logits.is_cpu else logits.softmax(1)
        # The top probability is exp(top_logit - log_sum_exp), which gives the latter with no second exponential.
        own_classes = top_logit - probabilities.amax(1, keepdim=True).log()
    log_sum_exp = group.stack(own_classes).logsumexp(0) if group else own_classes
    # The rank that has the target counts the whole of that row's loss.
    losses = (log_sum_exp - target_logit).where(target_is_here, 0.0)[:, 0]

    if dtype is None:
        gradient = None
    elif has_kernels:
        gradient = softmax_gradient(logits, log_sum_exp, targets, counted, boost, dtype)
    else:
        if group:
            probabilities.mul_((own_classes - log_sum_exp).exp())
        gradient = masked_and_boosted(
            probabilities.scatter_add_(1, places, -target_is_here.float()), counted, boost, dtype
        )
    return RowLosses(losses, gradient, log_sum_exp)


def softmax_gradient(
    logits: Tensor, log_sum_exp: Tensor, targets: Tensor, factors: Tensor, boost: float, dtype: torch.dtype
) -> Tensor:
    """The softmax, less one at the target, times ``boost`` and each row's factor."""
    if triton_launch.suits(logits):
        gradient = _room_for(logits, dtype)
        _launch("softmax_gradient", [logits, log_sum_exp, targets.contiguous(), factors * boost], gradient)
        return gradient
    is_here = ((targets >= 0) & (targets < logits.shape[1]))[:, None]
    gradient = logits.sub_(log_sum_exp).exp_().scatter_add_(1, targets[:, None].where(is_here, 0), -is_here.float())
    return masked_and_boosted(gradient, factors, boost, dtype)


def masked_and_boosted(logits_grad: Tensor, factors: Tensor, boost: float, dtype: torch.dtype) -> Tensor:
    """The gradient in ``dtype``, times ``boost`` and each row's factor, such as whether it counts. One pass at most."""
    if logits_grad.is_cpu and boost == 1 and (factors == 1).all():
        return logits_grad.to(dtype)
    return torch.mul(logits_grad, factors[:, None] * boost, out=_room_for(logits_grad, dtype))


def _room_for(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits if dtype is torch.float32 else torch.empty_like(logits, dtype=dtype)


def _launch(kernel: str, reads: list[Tensor], result: Tensor) -> None:
    rows, classes = reads[0].shape
    tile = Tile.across(classes)
    triton_launch.launch(kernel, tile.count(rows), tile, reads, [result], rows, classes)
