"""The output projections of objectives that compare two models. As in `loss_head`, the logits are never whole.

A model's own code calls `target_log_probs` and `summed_divergence`. A capture records each as one operator, and its
graph runs `linear_log_probs` or `linear_divergence`, which can split the vocabulary between ranks.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from colo.comm.collectives import Group
from colo.kernels.embedding import Window
from colo.kernels.loss_head import FP16_BOOST, HeadGradients, chunk_rows
from colo.kernels.products import autocast_dtype, wide_product
from colo.kernels.softmax import losses_and_gradient, masked_and_boosted, softmax_gradient

IGNORED = -100  # the label of a position that is no target


def target_log_probs(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """[...]: each label's log-probability, or 0 if it is ignored. x is [..., features], weight [classes, features]."""
    operands = (x, weight, bias, labels)
    if torch.compiler.is_exporting():
        return _traced_log_probs(*operands)
    if has_torch_function(operands):  # so that a sharded weight is fetched
        return handle_torch_function(target_log_probs, operands, *operands)
    return linear_log_probs(*operands)


def summed_divergence(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    counted: Tensor,
    temperature: float,
) -> Tensor:
    """KL(teacher || student) at this temperature, summed over the ``counted`` [...] positions."""
    operands = (x, weight, bias, teacher_x, teacher_weight, teacher_bias, counted, temperature)
    if torch.compiler.is_exporting():
        return _traced_divergence(*operands)
    if has_torch_function(operands):
        return handle_torch_function(summed_divergence, operands, *operands)
    return linear_divergence(*operands)


@torch.compiler.disable
def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    window: Window | None = None,
    group: Group | None = None,
) -> Tensor:
    """Where ``group`` shares the classes and this rank has ``window`` of them, the ranks' results add up."""
    window = window or Window(start=0, length=len(weight), total=len(weight))
    flat = _LogProbs.apply(x.flatten(0, -2), weight, bias, labels.flatten(), window, group, torch.is_grad_enabled())
    return flat.view(labels.shape)


@torch.compiler.disable
def linear_divergence(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    counted: Tensor,
    temperature: float,
    window: Window | None = None,
    group: Group | None = None,
) -> Tensor:
    """As `linear_log_probs`, for `summed_divergence`."""
    teacher = teacher_x.flatten(0, -2), teacher_weight, teacher_bias
    classes = window.total if window else len(weight)
    options = temperature, classes, group, torch.is_grad_enabled()
    return _Divergence.apply(x.flatten(0, -2), weight, bias, teacher, counted.flatten(), *options)


def _chunks(counted: Tensor, classes: int) -> list[Tensor | slice]:
    """The rows of each chunk. Finding the counted ones would make a GPU wait, so there the chunks have all."""
    if counted.is_cpu:
        rows = counted.nonzero()[:, 0]
        return list(rows.split(chunk_rows(len(rows), classes, on_cpu=True)))
    size = chunk_rows(len(counted), classes, on_cpu=False)
    return [slice(start, start + size) for start in range(0, max(len(counted), 1), size)]


def _logits(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    logits = wide_product(x.to(matrix.dtype), matrix.T)
    return logits if bias is None else logits.add_(bias)


def _over_all_classes(logits: Tensor, group: Group | None) -> Tensor:
    """[rows, 1]: the log-sum-exp, also of the classes that other ranks have."""
    log_sum_exp = logits.logsumexp(1, keepdim=True)
    return group.stack(log_sum_exp).logsumexp(0) if group else log_sum_exp


class _LogProbs(torch.autograd.Function):
    """Forward leaves each row's gradient for x, which backward scales.

    The weight's gradient mixes the rows, each by a factor that only backward knows. So if the weight trains, backward
    computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # [rows, features]
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,  # [rows]
        window: Window,
        group: Group | None,
        grad_enabled: bool,
    ) -> Tensor:
        dtype = ctx.dtype = autocast_dtype(x, otherwise=x.dtype)
        boost = ctx.boost = FP16_BOOST if dtype is torch.float16 else 1.0
        needs_x, needs_weight, needs_bias = (grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        counted = labels != IGNORED
        targets = labels - window.start
        ctx.chunks = _chunks(counted, window.total)

        log_probs = x.new_zeros(len(x), dtype=torch.float32)
        log_sum_exps = x.new_zeros(len(x), 1, dtype=torch.float32)
        x_grad = torch.zeros_like(x, dtype=torch.float32) if needs_x else None  # of minus the result, times `boost`
        with torch.autocast(x.device.type, enabled=False):
            matrix = weight.to(dtype)
            for rows in ctx.chunks:
                logits = _logits(x[rows], matrix, bias)
                losses, logits_grad, log_sum_exps[rows] = losses_and_gradient(
                    logits, targets[rows], counted[rows], group, boost, dtype if needs_x else None
                )
                log_probs[rows] = -losses
                if x_grad is not None and logits_grad is not None:
                    x_grad[rows] = wide_product(logits_grad, matrix)
                del logits, logits_grad

        if needs_weight or needs_bias:
            ctx.save_for_backward(x_grad, x, weight, bias, targets, counted, log_sum_exps)
        else:
            ctx.save_for_backward(x_grad)
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x_grad, *for_the_head = ctx.saved_tensors
        scales = grad[:, None] * (-1 / ctx.boost)  # [rows, 1]
        head = _head_gradients(ctx, scales, *for_the_head) if for_the_head else (None, None)
        return None if x_grad is None else x_grad * scales, *head, None, None, None, None


def _head_gradients(
    ctx: Any,
    scales: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    counted: Tensor,
    log_sum_exps: Tensor,
) -> tuple[Tensor | None, Tensor | None]:
    """Those of the weight and the bias. Forward has left each row's log-sum-exp, so the ranks need not meet again."""
    _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    grads = HeadGradients(ctx.boost, x.shape, len(weight))
    matrix = weight.to(ctx.dtype)
    # The rows' factors go into the logits' gradient at no more than 1, where 16 bits hold them. The rest comes last.
    largest = torch.cat([scales.abs().flatten(), scales.new_full((1,), 1e-30)]).amax()
    for rows in ctx.chunks:
        logits = _logits(x[rows], matrix, bias)
        factors = counted[rows] * scales[rows][:, 0] / largest
        logits_grad = softmax_gradient(logits, log_sum_exps[rows], targets[rows], factors, ctx.boost, ctx.dtype)
        del logits
        if needs_weight:
            grads.add_to_weight(logits_grad, x[rows].to(ctx.dtype))
        if needs_bias:
            grads.add_to_bias(logits_grad)
        del logits_grad
    weight_grad, bias_grad = (None if each is None else each.mul_(largest) for each in (grads.weight, grads.bias))
    return weight_grad, bias_grad


class _Divergence(torch.autograd.Function):
    """The result is one sum, so forward can compute all gradients while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # [rows, features]
        weight: Tensor,
        bias: Tensor | None,
        teacher: tuple[Tensor, Tensor, Tensor | None],
        counted: Tensor,  # [rows]
        temperature: float,
        classes: int,
        group: Group | None,
        grad_enabled: bool,
    ) -> Tensor:
        dtype = autocast_dtype(x, otherwise=x.dtype)
        needs_x, needs_weight, needs_bias = (grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        grads = HeadGradients(FP16_BOOST if dtype is torch.float16 else 1.0, x.shape, len(weight))
        x_grad = torch.zeros_like(x, dtype=torch.float32) if needs_x else None
        teacher_x, teacher_weight, teacher_bias = teacher

        total = x.new_zeros((), dtype=torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            matrix, teacher_matrix = weight.to(dtype), teacher_weight.to(dtype)
            for rows in _chunks(counted, 2 * classes):  # two sets of logits are held at once
                log_student = _logits(x[rows], matrix, bias).div_(temperature)
                log_student.sub_(_over_all_classes(log_student, group))
                log_teacher = _logits(teacher_x[rows], teacher_matrix, teacher_bias).div_(temperature)
                log_teacher.sub_(_over_all_classes(log_teacher, group))

                teacher_probs = log_teacher.exp()
                divergences = log_teacher.sub_(log_student).mul_(teacher_probs).sum(1)
                total = total + divergences.where(counted[rows], 0.0).sum()
                if needs_x or needs_weight or needs_bias:
                    difference = log_student.exp_().sub_(teacher_probs)
                    logits_grad = masked_and_boosted(difference, counted[rows], grads.boost, dtype)
                    if x_grad is not None:
                        x_grad[rows] = wide_product(logits_grad, matrix)
                    if needs_weight:
                        grads.add_to_weight(logits_grad, x[rows].to(dtype))
                    if needs_bias:
                        grads.add_to_bias(logits_grad)
                    del difference, logits_grad
                del log_student, log_teacher, teacher_probs

        ctx.gradients = x_grad, grads.weight, grads.bias
        ctx.divisor = grads.boost * temperature
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if each is None else each.mul_(scale / ctx.divisor) for each in gradients]
        return *scaled, *[None] * 6


# What a capture records. They are never run.


@torch.library.custom_op("colo_trace::linear_log_probs", mutates_args=())
def _traced_log_probs(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    return linear_log_probs(x, weight, bias, labels)


@_traced_log_probs.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    return x.new_empty(labels.shape)


@torch.library.custom_op("colo_trace::linear_divergence", mutates_args=())
def _traced_divergence(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    counted: Tensor,
    temperature: float,
) -> Tensor:
    return linear_divergence(x, weight, bias, teacher_x, teacher_weight, teacher_bias, counted, temperature)


@_traced_divergence.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(())
