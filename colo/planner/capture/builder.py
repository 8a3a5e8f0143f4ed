"""Append operators to a graph, and leave out those that would do nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from colo.planner.graph import ROWS, Operator, Size, Value, rows_in


def made_by(value: Any, *targets: str) -> Operator | None:
    """The operator that made a value, if it has one of these targets or families. ``value`` may be any argument."""
    if not isinstance(value, Value) or value.producer is None:
        return None
    if value.producer.target in targets or value.producer.family in targets:
        return value.producer
    return None


def before_flattening(x: Value) -> Value:
    """If x [..., features] is a reshape that kept the features, what it is a reshape of. Otherwise x."""
    reshape = made_by(x, "aten.reshape")
    if reshape and reshape["self"].shape[-1:] == x.shape[-1:]:
        return reshape["self"]
    return x


def counts_tokens(size: Size) -> bool:
    """Whether it is the ``rows * length`` of a flattened batch."""
    return isinstance(rows_in(size), sympy.Symbol)


def shape_by_row(value: Value) -> tuple[Size, ...]:
    """[rows, length, ...], for a value of [rows * length, ...]."""
    return ROWS, rows_in(value.shape[0]), *value.shape[1:]


class Builder:
    """A growing list of operators. Each method returns the value that it computes, which may be one that exists."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        # Each new operator gets these three. See `Operator`.
        self.module = ""
        self.block = ""
        self.autocasts = True
        self.widened_weights: set[Value] = set()  # those that the model casts to fp32, as routers do

    def emit_many(self, target: str, arguments: dict[str, Any], outputs: list[Value]) -> list[Value]:
        """Append an operator that makes ``outputs``, and work out which of them have a gradient."""
        operator = Operator(target, arguments, outputs, self.module, self.block, autocasts=self.autocasts)
        self.operators.append(operator)
        has_gradient = target != "aten.detach.default" and any(value.requires_grad for value in operator.inputs)
        for output in outputs:
            output.requires_grad = has_gradient and (output.dtype.is_floating_point or output.dtype.is_complex)
        return outputs

    def emit(self, target: str, shape: Sequence[Size], dtype: torch.dtype, /, **arguments: Any) -> Value:
        """Append an operator with one output, of this shape and dtype."""
        return self.emit_many(target, arguments, [Value(tuple(shape), dtype)])[0]

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if earlier := made_by(x, "aten.reshape"):
            x = earlier["self"]
        if x.shape == tuple(shape):
            return x
        return self.emit("aten.reshape.default", shape, x.dtype, self=x, shape=list(shape))

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.shape == tuple(shape):
            return x
        return self.emit("aten.expand.default", shape, x.dtype, self=x, size=list(shape))

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        if earlier := made_by(x, "aten.permute"):
            x = earlier["self"]
            dims = [earlier["dims"][dim] for dim in dims]
        if list(dims) == sorted(dims):
            return x
        shape = [x.shape[dim] for dim in dims]
        return self.emit("aten.permute.default", shape, x.dtype, self=x, dims=list(dims))

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.emit("aten._to_copy.default", x.shape, dtype, self=x, dtype=dtype)

    def detach(self, x: Value) -> Value:
        if not x.requires_grad:
            return x
        return self.emit("aten.detach.default", x.shape, x.dtype, self=x)

    def split(self, x: Value, dim: int, sizes: Sequence[Size]) -> list[Value]:
        parts = []
        for size in sizes:
            parts.append(Value((*x.shape[:dim], size, *x.shape[dim + 1 :]), x.dtype))
        arguments = {"self": x, "split_sizes": list(sizes), "dim": dim}
        return self.emit_many("aten.split_with_sizes.default", arguments, parts)

    def linear(self, x: Value, weight: Value, bias: Value | None, transposed: bool) -> Value:
        """x [..., in] times a weight [out, in], or [in, out] if ``transposed``.

        Where the model flattened x for the product, the operator takes it as it was, so that any dim can be split.
        """
        features = weight.shape[1] if transposed else weight.shape[0]
        operand = before_flattening(x)
        if operand.ndim <= x.ndim:
            operand = x
        if made_by(operand, "aten.reshape") and operand.ndim == 2 and counts_tokens(operand.shape[0]):
            operand = self.reshape(operand, shape_by_row(operand))  # the heads were joined in the same reshape
        shape = (*operand.shape[:-1], features)
        product = self.emit("colo.linear", shape, x.dtype, x=operand, weight=weight, bias=bias, transposed=transposed)
        if weight in self.widened_weights:
            self.operators[-1].autocasts = False
        return self.reshape(product, (*x.shape[:-1], features))
