"""Operators that treat each element on its own, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels import operators as kernels
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, aten, register_handler
from colo.planner.handlers.labels import all_but, broadcast, by_label
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM

_SAVE_NOTHING = frozenset([*aten("add sub rsub neg _to_copy detach fill"), "colo.widen"])
# Dropout saves a mask, which is priced as its output.
_SAVE_OUTPUT = frozenset(aten("relu tanh sigmoid exp sqrt rsqrt reciprocal dropout"))
_NEED_FP32 = frozenset([*aten("pow exp expm1 log log1p log2 rsqrt reciprocal softplus lerp"), "colo.widen"])
_SCALINGS = frozenset(aten("mul.Tensor mul.Scalar div.Tensor div.Scalar"))
_FP16_MAX = 65504.0


@register_handler(
    *aten("add sub rsub mul div neg where masked_fill fill _to_copy detach floor_divide __and__ __or__ __xor__"),
    *aten("relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid softplus log_sigmoid"),
    *aten("dropout alpha_dropout bernoulli min.other max.other square isfinite isclose multiply divide subtract"),
    *aten("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"),
    "colo.gated_silu",
    "colo.widen",
)
class PointwiseHandler(OperatorHandler):
    """Any dim can be split. This also serves every operator that torch tags as pointwise."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        if any(value.ndim > op.output.ndim for value in op.inputs):  # a loss that also reduces
            return
        dims = range(op.output.ndim)
        yield from by_label(op, [broadcast(value, dims) for value in op.inputs], [dims] * len(op.outputs))
        yield from _on_partial_sums(op)

    def saved(self, op: Operator) -> list[Value]:
        if op.family in _SAVE_NOTHING:
            return []
        if op.family in _SAVE_OUTPUT:
            return op.outputs
        if op.family in ("aten.where", "aten.masked_fill"):  # only the condition
            return [value for value in op.inputs if not value.dtype.is_floating_point]
        if op.family == "aten.mul":
            return factors_to_save(op.inputs)
        return op.inputs

    def extra_traffic(self, site: Site) -> float:
        if site.op.family != "colo.gated_silu":
            return 0.0
        # Backward runs it again, and on a CPU it is several kernels.
        return (4.0 if site.on_cpu else 1.0) * site.numel(site.op.output) * site.product_itemsize

    def is_view(self, op: Operator) -> bool:
        return op.family == "aten.detach"

    def precision(self, op: Operator) -> str:
        if op.family in _NEED_FP32:
            return "fp32"
        # A mask's fill value is often the lowest fp32 number, which bf16 cannot hold, or -1e9, which fp16 cannot.
        for argument in op.arguments.values():
            if isinstance(argument, float) and abs(argument) > _FP16_MAX:
                return "fp32"
        return "any"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        alike = [(value.shape, value.dtype) for value in op.inputs] == [(op.output.shape, op.output.dtype)] * 2
        if op.target == "aten.add.Tensor" and op["alpha"] == 1 and alike and op.output.requires_grad:
            return kernels.add, {"left": op["self"], "right": op["other"]}
        return super().localize(site)


def _on_partial_sums(op: Operator) -> Iterator[Strategy]:
    """A linear operator can work on each rank's term of a sum, so that one all-reduce later serves for several."""
    inputs = op.inputs
    if not all(value.dtype.is_floating_point for value in (op.output, *inputs[:1])):
        return
    # Adding a number is not linear: every rank would add it.
    adds_tensors = op.family in ("aten.add", "aten.sub") and len(inputs) == 2 and inputs[1].dtype.is_floating_point
    if adds_tensors or op.family == "aten.neg":
        yield Strategy("keep partial sums", (PARTIAL_SUM,) * len(inputs), PARTIAL_SUM)
    elif op.target in _SCALINGS and op["self"] is inputs[0]:
        factors = (PARTIAL_GRAD,) * (len(inputs) - 1)  # none if the factor is a number
        yield Strategy("scale partial sums", (PARTIAL_SUM, *factors), PARTIAL_SUM)


def factors_to_save(factors: list[Value]) -> list[Value]:
    """Which factors of a product autograd keeps. Each is needed only for the gradients of the others."""
    saved = []
    for index, factor in enumerate(factors):
        others = factors[:index] + factors[index + 1 :]
        if any(other.requires_grad for other in others):
            saved.append(factor)
    return saved


@register_handler("colo.rotate")
class RotaryHandler(OperatorHandler):
    """The rotary embedding pairs the two halves of the last dim, so that one stays whole."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        labels = all_but(op.output, -1)
        return by_label(op, [broadcast(value, labels) for value in op.inputs], [labels])

    def saved(self, op: Operator) -> list[Value]:
        return [op["cos"], op["sin"]]

    def extra_traffic(self, site: Site) -> float:
        return 8.0 * site.numel(site.op.output) if site.on_cpu else 0.0  # a second pass over the fp32 result

    def precision(self, op: Operator) -> str:
        return "any"
