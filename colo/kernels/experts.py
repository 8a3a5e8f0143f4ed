"""A layer's experts as one operator: each token goes through the small networks that its router has chosen."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo import compat
from colo.comm import pool
from colo.comm.collectives import Group
from colo.kernels import activations, hints, triton_launch
from colo.kernels.dispatch import Dispatch, ExpertPlaces
from colo.kernels.products import autocast_dtype

_ALIGNMENT = 8  # the grouped kernel wants each row of a bf16 matrix to start on 16 bytes
_GATED_SILU = [["silu.default", [{"value": 0}], {}], ["mul.Tensor", [{"value": 2}, {"value": 1}], {}]]


class Activation(NamedTuple):
    """What an expert does between its two products. A graph holds it as text.

    The first product's result has two halves that lie "side by side" or "interleaved", or else is "whole". Those are
    the first values. Each step calls a pointwise aten operator, on numbers and on earlier values: ``{"value": 0}``.
    """

    halves: str
    steps: list[Any]

    def to_text(self) -> str:
        return json.dumps(self)

    @staticmethod
    @functools.cache
    def from_text(text: str) -> Activation:
        return Activation(*json.loads(text))

    def split(self, x: Tensor) -> list[Tensor]:
        if self.halves == "side by side":
            return list(x.chunk(2, 1))
        return [x[:, ::2], x[:, 1::2]] if self.halves == "interleaved" else [x]

    def __call__(self, x: Tensor) -> Tensor:
        values = self.split(x)

        def given(argument: Any) -> Any:
            return values[argument["value"]] if isinstance(argument, dict) else argument

        for target, args, kwargs in self.steps:
            name, overload = target.split(".")
            function = getattr(getattr(torch.ops.aten, name), overload)
            values.append(function(*map(given, args), **{key: given(each) for key, each in kwargs.items()}))
        return values[-1]


@torch.compiler.disable
def experts(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    transposed: bool,
    up_first: Tensor | None = None,
    up_second: Tensor | None = None,
    down_first: Tensor | None = None,
    down_second: Tensor | None = None,
    places: ExpertPlaces | None = None,
    group: Group | None = None,
) -> Tensor:
    """For x [..., width], the sum of its ``chosen`` [..., choices] experts' results, each times its gate.

    A matrix is [experts, out, in], or [experts, in, out] if ``transposed``, and a bias [experts, out]. LoRA adds the
    product with a ``first`` factor and then a ``second``. With ``places``, this rank has only some of the experts. With
    a ``group`` too, its members have different tokens, and exchange them.
    """
    dtype = autocast_dtype(x, otherwise=x.dtype)
    matrices = [each for each in (up, down, up_first, up_second, down_first, down_second) if each is not None]
    is_grouped = all(_suits_grouped_kernel(matrix, dtype) for matrix in matrices)
    places = places or ExpertPlaces(len(up), (range(len(up)),))
    dispatch = Dispatch(chosen.flatten(0, -2), places, group, needs_sizes=not is_grouped)

    def times(rows: Tensor, matrix: Tensor | None) -> Tensor:
        return _GroupedLinear.apply(rows, matrix, dispatch, transposed, is_grouped)

    def layer(rows: Tensor, matrix: Tensor, first: Tensor | None, second: Tensor | None) -> Tensor:
        result = times(rows, matrix)
        return result if first is None else result + times(times(rows, first), second)

    with torch.autocast(x.device.type, enabled=False):
        rows = dispatch.send(x.flatten(0, -2).to(dtype))
        row_gates = dispatch.send_gates(gates.float())
        inner = layer(rows, up, up_first, up_second)
        if up_bias is not None:
            inner = inner + F.embedding(dispatch.expert_of_each_row(), up_bias.float()).to(dtype)

        # The gate scales the activation, and not the result. Its gradient then needs nothing more to be kept.
        function = Activation.from_text(activation)
        hidden = _GatedActivation.apply(inner, row_gates, function)
        hints.note_sources(hidden, functools.partial(_activated, function), inner, row_gates)
        results = layer(hidden, down, down_first, down_second)
        if down_bias is not None:
            results = results + (F.embedding(dispatch.expert_of_each_row(), down_bias.float()) * row_gates).to(dtype)
        return dispatch.bring_back(results).view(x.shape)


def _suits_grouped_kernel(matrix: Tensor, dtype: torch.dtype) -> bool:
    is_aligned = matrix.shape[1] % _ALIGNMENT == 0 and matrix.shape[2] % _ALIGNMENT == 0
    return matrix.is_cuda and dtype is torch.bfloat16 and is_aligned and _has_grouped_kernel()


def _has_grouped_kernel() -> bool:
    """Hopper and Blackwell do. On other GPUs torch loops over the experts, and waits for the offsets in each call."""
    return torch.cuda.get_device_capability()[0] in (9, 10)


class _GroupedLinear(torch.autograd.Function):
    """Each expert's run of rows times its matrix: in one grouped kernel, or else one product for each expert."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, dispatch: Dispatch, transposed: bool, grouped: bool) -> Tensor:
        ctx.dispatch, ctx.transposed = dispatch, transposed
        ctx.grouped = grouped and len(rows) > 0
        ctx.remake, sources = hints.sources_of(rows)
        ctx.save_for_backward(weight, *(sources or [rows]) if ctx.needs_input_grad[1] else ())
        matrices = weight.to(rows.dtype)
        return _multiply(rows, matrices if transposed else matrices.mT, dispatch, ctx.grouped)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, *sources = ctx.saved_tensors
        grad = grad.contiguous()
        rows_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            matrices = weight.to(grad.dtype)
            rows_grad = _multiply(grad, matrices.mT if ctx.transposed else matrices, ctx.dispatch, ctx.grouped)
        if ctx.needs_input_grad[1]:
            rows = ctx.remake(*sources)
            left, right = (rows, grad) if ctx.transposed else (grad, rows)
            weight_grad = _outer_products(left, right, ctx.dispatch, ctx.grouped).to(weight.dtype)
            if weight_grad.dtype is torch.float32:
                hints.note_unshared(weight_grad)
        return rows_grad, weight_grad, None, None, None


def _multiply(rows: Tensor, matrices: Tensor, dispatch: Dispatch, grouped: bool) -> Tensor:
    """[rows, in] and [experts, in, out] to [rows, out]."""
    if grouped:
        return compat.grouped_mm(rows, matrices, dispatch.offsets)
    sizes = dispatch.sizes or [0] * dispatch.experts
    result = pool.empty((len(rows), matrices.shape[2]), rows)
    for run, matrix, out in zip(rows.split(sizes), matrices, result.split(sizes), strict=True):
        if len(run):
            torch.mm(run, matrix, out=out)
    return result


def _outer_products(left: Tensor, right: Tensor, dispatch: Dispatch, grouped: bool) -> Tensor:
    """[rows, a] and [rows, b] to [experts, a, b]. An expert with no rows gets zeros."""
    if grouped:
        return compat.grouped_mm(left.T, right, dispatch.offsets)
    sizes = dispatch.sizes or [0] * dispatch.experts
    result = pool.empty((len(sizes), left.shape[1], right.shape[1]), left)
    for left_run, right_run, out in zip(left.split(sizes), right.split(sizes), result, strict=True):
        torch.mm(left_run.T, right_run, out=out)
    return result


def _has_a_kernel(function: Activation, inner: Tensor) -> bool:
    return function == ("side by side", _GATED_SILU) and triton_launch.suits(inner)


def _activated(function: Activation, inner: Tensor, gates: Tensor) -> Tensor:
    if _has_a_kernel(function, inner):
        first, second = function.split(inner)
        return activations.fused_result(first, second, gates.contiguous())
    if function.steps == _GATED_SILU:
        first, second = function.split(inner)
        return torch.ops.aten.silu.out(first, out=pool.empty(first.shape, first)).mul_(second).mul_(gates)
    return (function(inner) * gates).to(inner.dtype)


class _GatedActivation(torch.autograd.Function):
    """The activation times each row's gate. It keeps only its operands, and computes the rest again in backward."""

    @staticmethod
    def forward(ctx: Any, inner: Tensor, gates: Tensor, function: Activation) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(inner, gates)
        return _activated(function, inner, gates)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inner, gates = ctx.saved_tensors
        function: Activation = ctx.function
        if function.steps != _GATED_SILU:
            inner, gates = inner.detach().requires_grad_(), gates.detach().requires_grad_()
            with torch.enable_grad():
                result = (function(inner) * gates).to(inner.dtype)
            return *torch.autograd.grad(result, (inner, gates), grad), None

        inner_grad = pool.empty_like(inner)
        (first, second), (first_grad, second_grad) = function.split(inner), function.split(inner_grad)
        if _has_a_kernel(function, inner):
            gates_grad = activations.fused_gradients(grad, first, second, gates.contiguous(), first_grad, second_grad)
            return inner_grad, gates_grad, None
        torch.ops.aten.silu.out(first, out=second_grad).mul_(grad)
        gates_grad = torch.mul(second_grad, second, out=first_grad).sum(1, keepdim=True, dtype=torch.float32)
        second_grad.mul_(gates)
        torch.mul(grad, second, out=first_grad).mul_(gates)
        torch.ops.aten.silu_backward.grad_input(first_grad, first, grad_input=first_grad)
        return inner_grad, gates_grad, None


def count_choices(chosen: Tensor, experts: int) -> Tensor:
    """[experts]: how many tokens have chosen each."""
    ones = chosen.new_ones((), dtype=torch.float32).expand(chosen.numel())
    return ones.new_zeros(experts).scatter_add_(0, chosen.flatten(), ones)


def expert_load(counts: list[Tensor], group: Group | None = None) -> tuple[Tensor, Tensor]:
    """Of each layer's counts: the most tokens that an expert has over its layer's mean, and the share that have none.

    With a ``group``, each member has counted only its own tokens.
    """
    stacked = torch.stack(counts)
    if group:
        stacked = group.all_reduce([stacked]).wait()[0]
    return (stacked.amax(1) / stacked.mean(1)).amax(), (stacked == 0).float().mean()


@torch.library.custom_op("colo_trace::experts", mutates_args=())
def traced_experts(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    transposed: bool,
) -> Tensor:
    """What a capture records. Its graph has "colo.experts" for it."""
    return experts(x, chosen, gates, up, up_bias, down, down_bias, activation, transposed)


@traced_experts.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x)
