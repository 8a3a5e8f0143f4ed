"""Operators that treat each element on its own, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels import operators as kernels
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, aten, broadcast, by_label, register_handler
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM

_KEEP_NOTHING = frozenset([*aten("add sub rsub neg _to_copy detach fill"), "colo.widen"])
_KEEP_OUTPUT = frozenset(aten("relu tanh sigmoid exp sqrt rsqrt reciprocal"))
_SENSITIVE = frozenset([*aten("pow exp expm1 log log1p log2 rsqrt reciprocal softplus lerp"), "colo.widen"])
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
    """Also serves every operator that torch tags as pointwise."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        dims, inputs = range(op.output.ndim), op.inputs
        if any(value.ndim > len(dims) for value in inputs):
            return
        yield from by_label(op, [broadcast(value, dims) for value in inputs], [dims] * len(op.outputs))
        if not all(value.dtype.is_floating_point for value in (op.output, *inputs[:1])):
            return
        if op.family == "aten.neg" or (op.family in ("aten.add", "aten.sub") and len(inputs) == 2):
            if inputs[-1].dtype.is_floating_point:
                yield Strategy("keep partial sums", (PARTIAL_SUM,) * len(inputs), PARTIAL_SUM)
        elif op.target in aten("mul.Tensor mul.Scalar div.Tensor div.Scalar") and op["self"] is inputs[0]:
            yield Strategy("scale partial sums", (PARTIAL_SUM, PARTIAL_GRAD)[: len(inputs)], PARTIAL_SUM)

    def saved(self, op: Operator) -> list[Value]:
        inputs = op.inputs
        if op.family in _KEEP_NOTHING:
            return []
        if op.family in _KEEP_OUTPUT or op.family == "aten.dropout":  # dropout keeps a mask of that size
            return op.outputs
        if op.family in ("aten.where", "aten.masked_fill"):
            return [value for value in inputs if not value.dtype.is_floating_point]
        if op.family == "aten.mul":
            return [value for value, other in zip(inputs, inputs[::-1], strict=True) if other.requires_grad] * (
                len(inputs) - 1
            )
        return inputs

    def is_view(self, op: Operator) -> bool:
        return op.family == "aten.detach"

    def precision(self, op: Operator) -> str:
        # A mask's fill value is often the lowest fp32 number, which bf16 cannot hold, or -1e9, which fp16 cannot.
        huge = any(isinstance(number, float) and abs(number) > _FP16_MAX for number in op.arguments.values())
        return "fp32" if huge or op.family in _SENSITIVE else "any"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        alike = [(value.shape, value.dtype) for value in op.inputs] == [(op.output.shape, op.output.dtype)] * 2
        if op.target == "aten.add.Tensor" and op["alpha"] == 1 and alike and op.output.requires_grad:
            return kernels.add, {"left": op["self"], "right": op["other"]}
        return super().localize(site)


@register_handler("colo.rotate")
class RotaryHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        dims = [*range(op.output.ndim - 1), None]
        return by_label(op, [broadcast(value, dims) for value in op.inputs], [dims])

    def saved(self, op: Operator) -> list[Value]:
        return op.inputs[1:]

    def precision(self, op: Operator) -> str:
        return "any"
