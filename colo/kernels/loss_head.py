"""The output projection and its cross-entropy as one operator, which never holds all the logits.

It goes through the rows in chunks. While a chunk's logits are at hand, forward already computes their gradient, and
from it the gradients of x, the weight and the bias. Backward only scales those by the gradient of the loss.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo import compat
from colo.comm.collectives import Group
from colo.kernels import hints
from colo.kernels.embedding import Window
from colo.kernels.products import add_product, autocast_dtype, wide_product
from colo.kernels.softmax import losses_and_gradient

# A softmax over many classes is below fp16's normal range, so the logits' gradient is kept this many times larger.
FP16_BOOST = 2.0**14
_CHUNK_LOGITS_ON_CPU = 2**24
_CHUNK_LOGITS_ON_GPU = 2**28
_CHUNK_ROWS_ALWAYS_ALLOWED = 256
_MOST_KEPT_SHARE = 0.9  # of the rows. To drop fewer would not repay gathering the rest
_ALIGNMENT = 64  # a GPU's fastest products want their sizes to be multiples of this


def chunk_rows(rows: int, classes: int, on_cpu: bool) -> int:
    """How many rows a chunk has.

    Each chunk reads the whole weight again and makes its ranks meet, so chunks are few, and equally long.
    """
    if not rows:
        return 1
    most_logits = _CHUNK_LOGITS_ON_CPU if on_cpu else _CHUNK_LOGITS_ON_GPU
    most_rows = max(_CHUNK_ROWS_ALWAYS_ALLOWED, most_logits // classes)
    chunks = math.ceil(rows / most_rows)
    return math.ceil(rows / chunks) if on_cpu else min(_aligned(math.ceil(rows / chunks)), rows)


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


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
    """The summed loss of x [..., features], a weight [classes, features], a bias [classes] and labels [...].

    Where ``group`` shares the classes and this rank has ``window`` of them, the ranks' results add up to the loss.
    With ``values``, those are the weight's, in any precision, and ``weight`` only receives the fp32 gradient.
    """
    loss, _ = _apply(x, weight, bias, labels, ignored, window, group, values, False)
    return loss


def linear_cross_entropy_argmax(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int,
    window: Window | None = None,
    group: Group | None = None,
    values: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `linear_cross_entropy`, and also each row's likeliest class [...], which all ranks of ``group`` get."""
    loss, classes = _apply(x, weight, bias, labels, ignored, window, group, values, True)
    return loss, classes.view(labels.shape)


@torch.compiler.disable
def _apply(x: Tensor, *arguments: Any) -> Any:
    # Inside an autograd.Function's forward, gradients are always off.
    return _FusedHead.apply(x.flatten(0, -2), *arguments, torch.is_grad_enabled())


@dataclass
class HeadGradients:
    """What forward leaves for backward: the fp32 gradients of the summed loss, times ``boost``."""

    boost: float
    x_shape: torch.Size
    classes: int  # of this rank. The logits may have more, as padding
    kept_rows: Tensor | None = None  # the indices of the rows that were projected, if others were dropped
    x_chunks: list[Tensor] = field(default_factory=list)
    weight: Tensor | None = None
    bias: Tensor | None = None

    def add_to_weight(self, logits_grad: Tensor, x: Tensor) -> None:
        if self.weight is None:
            self.weight = wide_product(logits_grad.T, x)
        else:
            add_product(self.weight, logits_grad.T, x)

    def add_to_bias(self, logits_grad: Tensor) -> None:
        share = logits_grad.sum(0, dtype=torch.float32)[: self.classes]
        self.bias = share if self.bias is None else self.bias + share

    def scaled_x(self, scale: Tensor) -> Tensor | None:
        if not self.x_chunks:
            return None
        x_grad = torch.cat(self.x_chunks).mul_(scale)
        if self.kept_rows is None:
            return x_grad
        return x_grad.new_zeros(self.x_shape).index_copy_(0, self.kept_rows, x_grad)


class _FusedHead(torch.autograd.Function):
    """Backward must never read the weight: ranks can differ in their number of chunks, and would gather out of step."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # [rows, features]
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,  # [...], one for each row
        ignored: int,
        window: Window | None,
        group: Group | None,
        values: Tensor | None,
        with_argmax: bool,
        grad_enabled: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.set_materialize_grads(False)  # or backward would fill a tensor of zeros for the classes
        dtype = autocast_dtype(x, otherwise=x.dtype)
        window = window or Window(start=0, length=len(weight), total=len(weight))
        needs_x, needs_weight, needs_bias = (grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        gradient_dtype = dtype if needs_x or needs_weight or needs_bias else None
        grads = ctx.grads = HeadGradients(FP16_BOOST if dtype is torch.float16 else 1.0, x.shape, window.length)

        most_targets = hints.most_targets(labels, ignored)
        labels = labels.flatten()
        counted = labels != ignored
        is_class = (labels >= 0) & (labels < window.total)
        compat.assert_on_device((~counted | is_class).all(), "a label is outside the classes")
        if not with_argmax and (kept := _rows_to_keep(counted, most_targets)) is not None:
            grads.kept_rows = kept
            x, labels, counted = x[kept], labels[kept], counted[kept]
        targets = labels - window.start

        rows_per_chunk = chunk_rows(len(x), window.total, x.is_cpu)
        total = x.new_zeros((), dtype=torch.float32)
        classes = []  # by chunk
        with torch.autocast(x.device.type, enabled=False):
            x = x.to(dtype)
            matrix = (weight if values is None else values).to(dtype)
            is_padded = x.is_cuda and dtype.itemsize == 2 and len(matrix) % 8 != 0
            if is_padded:
                # With rows that do not start on 16 bytes, each of the three products takes several times as long.
                matrix = F.pad(matrix, (0, 0, 0, _aligned(len(matrix)) - len(matrix)))
                targets = targets.where(targets < window.length, -1)
            chunks = [tensor.split(rows_per_chunk) for tensor in (x, targets, counted)]
            for x_chunk, targets_chunk, counted_chunk in zip(*chunks, strict=True):
                logits = wide_product(x_chunk, matrix.T)
                if is_padded:
                    logits[:, window.length :].fill_(-torch.inf)
                if bias is not None:
                    logits[:, : window.length].add_(bias)
                if with_argmax:
                    classes.append(_argmax(logits, window, group))
                losses, logits_grad, _ = losses_and_gradient(
                    logits, targets_chunk, counted_chunk, group, grads.boost, gradient_dtype
                )
                del logits  # these two are the largest tensors of a step, so each goes as soon as it can
                total = total + losses.sum()
                if logits_grad is None:
                    continue
                if needs_x:
                    grads.x_chunks.append(wide_product(logits_grad, matrix))
                if needs_bias:
                    grads.add_to_bias(logits_grad)
                if needs_weight and len(x) > rows_per_chunk:
                    grads.add_to_weight(logits_grad, x_chunk)
                elif needs_weight:
                    # A lone chunk is often smaller than the weight's gradient, so that waits for backward.
                    ctx.save_for_backward(logits_grad, x_chunk)
                del logits_grad
        return total, torch.cat(classes) if with_argmax else None

    @staticmethod
    def backward(ctx: Any, scale: Tensor | None, _: None) -> Any:
        if scale is None:  # nothing that follows has given the loss a gradient
            return (None,) * 10
        grads: HeadGradients = ctx.grads
        ctx.grads = None
        lone_chunk = ctx.saved_tensors
        if lone_chunk and grads.boost == 1:
            # Scaling x spares a pass over the weight's gradient. In fp16 it could underflow.
            logits_grad, x = lone_chunk
            grads.add_to_weight(logits_grad, x * scale)
        else:
            scale = scale / grads.boost
            if lone_chunk:
                grads.add_to_weight(*lone_chunk)
            if grads.weight is not None:
                grads.weight.mul_(scale)
        x_grad = grads.scaled_x(scale)
        if grads.weight is not None:
            grads.weight = grads.weight[: grads.classes]
            hints.note_unshared(grads.weight)
        bias_grad = None if grads.bias is None else grads.bias * scale
        return x_grad, grads.weight, bias_grad, *[None] * 7


def _rows_to_keep(counted: Tensor, most_targets: int | None) -> Tensor | None:
    """The indices of the rows that are worth projecting, or None for all. On a GPU, a few may have no target."""
    if counted.is_cpu:
        return None if counted.all() else counted.nonzero()[:, 0]
    # Counting them here would mean waiting for the GPU, so it takes a bound that the host knows.
    if most_targets is None or (size := _aligned(max(most_targets, 1))) > _MOST_KEPT_SHARE * len(counted):
        return None
    return counted.logical_not().argsort(stable=True)[:size]


def _argmax(logits: Tensor, window: Window, group: Group | None) -> Tensor:
    """[rows]: the class with the top logit over all ranks, from logits [rows, this rank's classes]."""
    if not group:
        return logits.argmax(1)
    top_logit, top_class = logits.max(1)
    # One message holds both, in a dtype that is exact for either. Each is then [ranks, rows].
    mine = torch.stack([top_logit.double(), (top_class + window.start).double()])
    top_logits, top_classes = group.stack(mine).unbind(1)
    # Lower ranks have lower classes, so a tie goes to the lowest class, as on one device.
    return top_classes.gather(0, top_logits.argmax(0, keepdim=True))[0].long()
