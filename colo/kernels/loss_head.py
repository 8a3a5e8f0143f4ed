"""The output projection and its cross-entropy as one operator, which never holds all the logits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.kernels.products import add_product, wide_product

if TYPE_CHECKING:
    from colo.kernels.operators import Window

# A softmax over many classes is below fp16's normal range, so its slopes are kept this many times larger.
_FP16_BOOST = 2.0**14


def chunk_rows(rows: int, classes: int, on_cpu: bool) -> int:
    """Each chunk reads the whole weight again and makes its ranks meet, so chunks are few, and equally long."""
    most = max(256, (1 << (24 if on_cpu else 28)) // classes)
    return math.ceil(rows / math.ceil(rows / most)) if rows else 1


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int,
    window: Window | None = None,
    group: Group | None = None,
    values: Tensor | None = None,
) -> Tensor:
    """The summed loss. Where ``group`` shares the classes and this rank has ``window``, the ranks' results add up.

    With ``values``, those are the weight's, in any precision, and ``weight`` only receives the fp32 gradient.
    """
    return _apply(x.flatten(0, -2), weight, bias, labels.flatten(), ignored, window, group, values)


@torch.compiler.disable
def _apply(*arguments: Any) -> Tensor:
    return _FusedHead.apply(*arguments, torch.is_grad_enabled())


class _FusedHead(torch.autograd.Function):
    """The gradients are made in forward, while each chunk's logits are at hand. Only a lone chunk, which is often the
    smaller, is kept in place of the weight's.

    Backward must never read the weight: ranks can differ in their number of chunks, and would gather it out of step.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        labels: Tensor,
        ignored: int,
        window: Any,
        group: Any,
        values: Tensor | None,
        train: bool,
    ) -> Tensor:
        kind, ctx.shape, ctx.rows = x.device.type, x.shape, None
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        start, classes = (window.start, window.total) if window else (0, len(weight))
        counted = labels != ignored
        torch._assert_async((~counted | ((labels >= 0) & (labels < classes))).all(), "a label is outside the classes")
        # Dropping rows needs their number, which on a GPU would mean waiting for it.
        if x.is_cpu and not counted.all():
            ctx.rows = counted.nonzero()[:, 0]
            x, labels, counted = x[ctx.rows], labels[ctx.rows], counted[ctx.rows]
        step, total = chunk_rows(len(x), classes, x.is_cpu), x.new_zeros((), dtype=torch.float32)
        grads = ctx.grads = _Gradients()
        needs_x, needs_weight, needs_bias = (train and needed for needed in ctx.needs_input_grad[:3])
        boost = ctx.boost = _FP16_BOOST if dtype is torch.float16 else 1.0
        with torch.autocast(kind, enabled=False):
            x, matrix = x.to(dtype), (weight if values is None else values).to(dtype)
            for rows, targets, keep in zip(
                x.split(step), (labels - start).split(step), counted.split(step), strict=True
            ):
                logits = wide_product(rows, matrix.T)
                loss, slopes = _loss_and_slopes(logits if bias is None else logits.add_(bias), targets, keep, group)
                del logits
                total, slopes = total + loss, _counted_rows(slopes, keep, boost, dtype)
                if needs_x:
                    grads.x.append(wide_product(slopes, matrix))
                if needs_bias:
                    grads.bias = slopes.sum(0, dtype=torch.float32) + (0 if grads.bias is None else grads.bias)
                if needs_weight and len(x) > step:
                    grads.add_to_weight(slopes, rows)
                elif needs_weight:
                    ctx.save_for_backward(slopes, rows)
                del slopes
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        grads, ctx.grads = ctx.grads, None
        saved = ctx.saved_tensors
        if saved and ctx.boost == 1:
            # Scaling the rows spares a pass over the weight's gradient. In fp16 they could underflow.
            grads.add_to_weight(saved[0], saved[1] * scale)
        else:
            scale = scale / ctx.boost
            if saved:
                grads.add_to_weight(*saved)
            if grads.weight is not None:
                grads.weight.mul_(scale)
        x_grad = torch.cat(grads.x).mul_(scale) if grads.x else None
        if x_grad is not None and ctx.rows is not None:
            x_grad = x_grad.new_zeros(ctx.shape).index_copy_(0, ctx.rows, x_grad)
        if grads.weight is not None:
            grads.weight.is_disposable = True
        return x_grad, grads.weight, None if grads.bias is None else grads.bias * scale, *[None] * 6


def _loss_and_slopes(logits: Tensor, targets: Tensor, counted: Tensor, group: Group | None) -> tuple[Tensor, Tensor]:
    """This rank's share of the summed loss, and its gradient for each logit of a counted row. Uses up ``logits``."""
    here = (counted & (targets >= 0) & (targets < logits.shape[1]))[:, None]
    targets = targets[:, None].where(here, 0)
    picked, top = logits.gather(1, targets).where(here, 0.0), logits.amax(1, keepdim=True)
    slopes = torch.softmax(logits, 1, out=logits) if logits.is_cpu else logits.softmax(1)
    log_sum = top - slopes.amax(1, keepdim=True).log()
    if group:
        overall = group.stack(log_sum).logsumexp(0)
        slopes.mul_((log_sum - overall).exp())
        log_sum = overall
    # The rank that has the target counts the whole of that row's loss.
    return (log_sum - picked).where(here, 0.0).sum(), slopes.scatter_add_(1, targets, -here.float())


def _counted_rows(slopes: Tensor, counted: Tensor, boost: float, dtype: torch.dtype) -> Tensor:
    """The slopes times ``boost`` in ``dtype``, and 0 in the rows that do not count, in one pass."""
    if slopes.is_cpu and boost == 1:  # where those rows have been dropped
        return slopes.to(dtype)
    result = slopes if dtype is torch.float32 else torch.empty_like(slopes, dtype=dtype)
    return torch.mul(slopes, counted[:, None] * boost, out=result)


class _Gradients:
    def __init__(self) -> None:
        self.x: list[Tensor] = []
        self.weight: Any = None
        self.bias: Any = None

    def add_to_weight(self, slopes: Tensor, rows: Tensor) -> None:
        if self.weight is None:
            self.weight = wide_product(slopes.T, rows)
        else:
            add_product(self.weight, slopes.T, rows)
