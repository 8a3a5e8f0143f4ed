"""Rules that find a formula which a model spells out, and put a cheaper form in its place.

Each is given the formula's last operator, and follows its inputs backwards. They go by the mathematics, and never by a
module's name. `colo.kernels` has the operators that they make.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from colo.planner.capture.argmax_head import at_all_positions, fuse_head_with_argmax
from colo.planner.capture.builder import made_by
from colo.planner.capture.rewriter import Rewriter, either_order, last_dim_range
from colo.planner.graph import Operator, Size, Value


def low_rank_apart(build: Rewriter, operator: Operator) -> Value | None:
    """LoRA's x (W + B A) as x W + (x A) B, which needs neither the summed weight nor its gradient."""
    if operator.target != "colo.linear":
        return None
    x, weight, transposed = operator["x"], operator["weight"], operator["transposed"]
    for base, update in either_order(build.sole_use(weight, "aten.add")):
        product = build.sole_use(update, "aten.matmul", "aten.mm")
        if not (product and isinstance(base, Value) and base.shape == update.shape == weight.shape):
            continue
        left, right = product.inputs
        if left.ndim != 2 or right.ndim != 2:
            continue
        rank = left.shape[1]
        if 2 * rank > min(weight.shape):  # two thin products would be more work than the full one
            continue
        # A weight [out, in] is up @ down, and a transposed one is down @ up.
        down, up = (left, right) if transposed else (right, left)
        adapted = build.linear(build.linear(x, down, None, transposed), up, None, transposed)
        plain = build.linear(x, base, operator["bias"], transposed)
        return build.emit("aten.add.Tensor", plain.shape, plain.dtype, self=plain, other=adapted)
    return None


def loss_head(build: Rewriter, operator: Operator) -> Value | None:
    """The output projection and its cross-entropy, also with a slice such as ``logits[:, :-1]`` between them."""
    if fuse_head_with_argmax(build, operator):
        return None
    if operator.target != "colo.cross_entropy" or operator["smoothing"]:
        return None
    logits = operator["logits"]
    projected = logits
    shift = build.sole_use(logits, "aten.slice")
    if shift:
        if shift["dim"] % logits.ndim == logits.ndim - 1:  # it drops classes, and not positions
            return None
        projected = shift["self"]
    head = build.sole_use(projected, "colo.linear")
    if not head or head["transposed"]:
        return None

    # The fused operator has the head's weight, so it goes where the head was.
    build.module = head.module
    build.block = head.block
    # The labels are padded, and x is not sliced, which would have to gather a sequence that is split.
    x = head["x"]
    labels = at_all_positions(build, operator, shift, x.shape[:-1])
    return build.emit(
        "colo.linear_cross_entropy",
        (),
        operator.output.dtype,
        x=x,
        weight=head["weight"],
        bias=head["bias"],
        labels=labels,
        ignored=operator["ignored"],
    )


def rms_norm(build: Rewriter, operator: Operator) -> Value | None:
    """weight * (x * rsqrt(mean(x ** 2) + eps))"""
    for weight, normed in either_order(made_by(operator.output, "aten.mul")):
        for x, factor in either_order(build.sole_use(normed, "aten.mul")):
            eps = _eps_of_inverse_rms(build, factor, x)
            if eps is not None and _is_tensor_of(weight, x.shape[-1:], x.dtype):
                return build.emit("colo.rms_norm", x.shape, x.dtype, x=x, weight=weight, eps=eps)
    return None


def _eps_of_inverse_rms(build: Rewriter, factor: Any, x: Any) -> float | None:
    """eps, if ``factor`` is rsqrt(mean(x ** 2, -1, keepdim=True) + eps)."""
    root = build.sole_use(factor, "aten.rsqrt")
    if not root:
        return None
    for variance, eps in either_order(build.sole_use(root["self"], "aten.add")):
        mean = build.sole_use(variance, "aten.mean.dim")
        if not (mean and isinstance(eps, float) and _is_power(build, mean["self"], x, 2)):
            continue
        dims = [dim % x.ndim for dim in mean["dim"] or ()]
        if mean["keepdim"] and dims == [x.ndim - 1]:
            return eps
    return None


def rotary(build: Rewriter, operator: Operator) -> Value | None:
    """x * cos + rotate_half(x) * sin"""
    for straight, crossed in either_order(made_by(operator.output, "aten.add")):
        for x, cos in either_order(build.sole_use(straight, "aten.mul")):
            for rotated, sin in either_order(build.sole_use(crossed, "aten.mul")):
                if not _is_rotated_half(build, rotated, x) or x.shape != operator.output.shape:
                    continue
                if _is_fixed_table(cos, x) and _is_fixed_table(sin, x):
                    return build.emit("colo.rotate", x.shape, x.dtype, x=x, cos=cos, sin=sin)
    return None


def _is_rotated_half(build: Rewriter, rotated: Any, x: Any) -> bool:
    """Whether ``rotated`` is cat(-second, first), of the halves of x's last dim."""
    joined = build.sole_use(rotated, "aten.cat")
    if not joined or len(joined["tensors"]) != 2 or joined["dim"] % rotated.ndim != rotated.ndim - 1:
        return False
    negated, first = joined["tensors"]
    negation = build.sole_use(negated, "aten.neg")
    if not negation:
        return False
    width = rotated.shape[-1]
    return last_dim_range(first, x) == (0, width / 2) and last_dim_range(negation["self"], x) == (width / 2, width)


def _is_fixed_table(table: Any, x: Value) -> bool:
    """The kernel takes tables of x's width and dtype, and gives them no gradient."""
    if not isinstance(table, Value) or table.requires_grad:
        return False
    return table.shape[-1:] == x.shape[-1:] and table.dtype == x.dtype


def gated_silu(build: Rewriter, operator: Operator) -> Value | None:
    """silu(gate) * up, as in SwiGLU"""
    for activated, up in either_order(made_by(operator.output, "aten.mul")):
        silu = build.sole_use(activated, "aten.silu")
        if silu and _is_tensor_of(up, activated.shape, activated.dtype):
            return build.emit("colo.gated_silu", up.shape, up.dtype, gate=silu["self"], up=up)
    return None


def tanh_gelu(build: Rewriter, operator: Operator) -> Value | None:
    """(0.5 * x) * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), which aten has as one operator"""
    for half, gate in either_order(made_by(operator.output, "aten.mul")):
        x = _operand_beside(build, half, "aten.mul", 0.5)
        tanh = build.sole_use(_operand_beside(build, gate, "aten.add", 1), "aten.tanh")
        if not tanh:
            continue
        polynomial = _operand_beside(build, tanh["self"], "aten.mul", math.sqrt(2 / math.pi))
        for linear_term, cubic_term in either_order(build.sole_use(polynomial, "aten.add")):
            cube = _operand_beside(build, cubic_term, "aten.mul", 0.044715)
            if linear_term is x and _is_power(build, cube, x, 3):
                return build.emit("aten.gelu.default", x.shape, x.dtype, self=x, approximate="tanh")
    return None


def _operand_beside(build: Rewriter, value: Any, family: str, number: float) -> Any:
    """y, if ``value`` is y plus or times this number, as ``family`` says. Otherwise None."""
    for operand, other in either_order(build.sole_use(value, family)):
        if isinstance(other, int | float) and math.isclose(other, number, rel_tol=1e-9):
            return operand
    return None


def _is_power(build: Rewriter, value: Any, base: Any, exponent: int) -> bool:
    power = build.sole_use(value, "aten.pow.Tensor_Scalar")
    return power is not None and power["self"] is base and power["exponent"] == exponent


def _is_tensor_of(operand: Any, shape: tuple[Size, ...], dtype: torch.dtype) -> bool:
    """Whether an operand is a tensor of this shape and dtype, so that nothing is broadcast or promoted."""
    return isinstance(operand, Value) and operand.shape == shape and operand.dtype == dtype
