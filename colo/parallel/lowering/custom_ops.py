"""Custom operators that let a compiled block talk to other ranks and to the `Fetcher`, and still be one graph.

The compiler may reorder operators that do not depend on each other, and need not do so alike on all ranks. So each of
these takes a token, a scalar of no meaning, and gives the next. The token has a gradient, which chains their backward
passes in the same way and keeps those from being dropped as unused.

Graphs call `convert`, `linear` and `dropout`. A custom operator's arguments can only be tensors, numbers and strings,
so a conversion is named by its `route`, and a weight by its `WeightHandle`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from colo import compat
from colo.parallel.weights import layers
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.tensor import Conversion, Mesh, ShardingSpec
from colo.tensor.seeds import derive
from colo.tensor.spec import Layout, describe, parse_layout

# Conversions between layouts


def route(mesh: Mesh, source: Layout, target: Layout) -> str:
    """A conversion as text, such as "2x2 S0,P S0,R"."""
    return f"{mesh} {describe(source)} {describe(target)}"


@torch.compiler.allow_in_graph
def convert(
    x: Tensor, token: Tensor, forward_route: str, backward_route: str, shape: Any, units: Any, result_shape: Any
) -> Any:
    """The result and the next token. An empty route means no change. ``shape`` is the whole tensor's."""
    return _CompiledConversion.apply(x, token, forward_route, backward_route, shape, units, result_shape)


@functools.lru_cache(1 << 12)
def _conversion(route: str, shape: tuple[int, ...], units: tuple[int, ...]) -> Conversion:
    mesh_text, source_text, target_text = route.split()
    mesh = Mesh.parse(mesh_text)
    source = ShardingSpec(mesh, parse_layout(source_text))
    target = ShardingSpec(mesh, parse_layout(target_text))
    return Conversion(source, target, shape, units)


@torch.library.custom_op("colo::convert", mutates_args=())
def _convert(
    x: Tensor, token: Tensor, route: str, shape: Sequence[int], units: Sequence[int], result_shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    result = _conversion(route, tuple(shape), tuple(units))(x)
    # The compiler was promised new memory, from its start and in order.
    if compat.same_storage(result, x) or result.storage_offset() or not result.is_contiguous():
        result = result.clone(memory_format=torch.contiguous_format)
    return result, torch.empty_like(token)


@_convert.register_fake
def _(x: Tensor, token: Tensor, route: str, shape: Any, units: Any, result_shape: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(result_shape), torch.empty_like(token)


class _CompiledConversion(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        token: Tensor,
        forward_route: str,
        backward_route: str,
        shape: Any,
        units: Any,
        result_shape: Any,
    ) -> tuple[Tensor, Tensor]:
        ctx.backward_route = backward_route
        ctx.backward_sizes = shape, units, list(x.shape)
        if forward_route:
            result, token = _convert(x, token, forward_route, shape, units, result_shape)
        else:
            result = x.view_as(x)
            token = token.view_as(token)
        if not ctx.needs_input_grad[0]:  # or the token's gradient would give the result one
            ctx.mark_non_differentiable(result)
        return result, token

    @staticmethod
    def backward(ctx: Any, grad: Any, token: Tensor) -> Any:
        if not ctx.needs_input_grad[0]:
            grad = None
        elif ctx.backward_route:
            grad, token = _convert(grad, token, ctx.backward_route, *ctx.backward_sizes)
        return grad, token, None, None, None, None, None


# Linear layers on managed weights


class WeightHandle:
    """Names a weight by a CPU scalar. Unlike a number, a tensor is no constant, so all blocks share one graph."""

    def __init__(self, fetcher: Fetcher, weight: ManagedWeight) -> None:
        self.fetcher = fetcher
        self.weight = weight
        self.number = torch.tensor(id(self))
        _handles[id(self)] = self


_handles: weakref.WeakValueDictionary[int, WeightHandle] = weakref.WeakValueDictionary()


@torch.compiler.allow_in_graph
def linear(
    x: Tensor, bias: Any, weight: Tensor, token: Tensor, transposed: bool, out_features: int, trains: bool
) -> Any:
    """As `layers.linear`, in the dtype of ``x``, with the next token. ``weight`` is a `WeightHandle`'s number."""
    return _CompiledLinear.apply(x.contiguous(), bias, weight, token, transposed, out_features, trains)


@torch.library.custom_op("colo::project", mutates_args=())
def _multiply(
    x: Tensor, bias: Tensor | None, weight: Tensor, token: Tensor, transposed: bool, features: int
) -> tuple[Tensor, Tensor]:
    handle = _handles[int(weight)]
    return layers.multiply(handle.fetcher, x, handle.weight, transposed, bias), torch.empty_like(token)


@_multiply.register_fake
def _(x: Tensor, bias: Any, weight: Tensor, token: Tensor, transposed: bool, features: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], features), torch.empty_like(token)


@torch.library.custom_op("colo::add_weight_gradient", mutates_args=())
def _add_weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, token: Tensor, transposed: bool) -> Tensor:
    handle = _handles[int(weight)]
    add = functools.partial(layers.add_weight_gradient, handle.fetcher, handle.weight, transposed=transposed)
    if handle.fetcher.deferred is None:
        add(x, grad)
    else:
        # Copies, because the compiled code reuses the memory of both as soon as this returns.
        handle.fetcher.deferred.append(functools.partial(add, x.clone(), grad.clone()))
    return torch.empty_like(token)


@_add_weight_gradient.register_fake
def _(x: Tensor, grad: Tensor, weight: Tensor, token: Tensor, transposed: bool) -> Tensor:
    return torch.empty_like(token)


class _CompiledLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Any, weight: Tensor, token: Tensor, transposed: bool, out_features: int, trains: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.transposed = transposed
        ctx.trains = trains
        ctx.in_features = x.shape[-1]
        ctx.save_for_backward(weight, x if trains else None)
        result, token = _multiply(x, bias, weight, token, transposed, out_features)
        needs_x_grad, needs_bias_grad = ctx.needs_input_grad[:2]
        if not (trains or needs_x_grad or needs_bias_grad):
            ctx.mark_non_differentiable(result)
        return result, token

    @staticmethod
    def backward(ctx: Any, grad: Tensor, token: Tensor) -> Any:
        weight, x = ctx.saved_tensors
        needs_x_grad, needs_bias_grad = ctx.needs_input_grad[:2]
        x_grad = bias_grad = None
        if needs_x_grad or ctx.trains:
            grad = grad.contiguous()
        if needs_x_grad:
            x_grad, token = _multiply(grad, None, weight, token, not ctx.transposed, ctx.in_features)
        if ctx.trains:
            token = _add_weight_gradient(x, grad, weight, token, ctx.transposed)
        if needs_bias_grad:
            bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0)
        return x_grad, bias_grad, None, token, None, None, None


# Dropout


def dropout(x: Tensor, p: float, seed: Tensor, token: Tensor, key: str) -> Tensor:
    """Dropout from a generator of its own, seeded by ``key`` and the CPU scalar ``seed``."""
    mask = torch.ops.colo.dropout_mask(seed, token.detach(), key, x.shape, 1 - p)
    scale = 1 / (1 - p) if p < 1 else 0.0
    return x * mask * scale


@torch.library.custom_op("colo::dropout_mask", mutates_args=())
def _dropout_mask(seed: Tensor, token: Tensor, key: str, shape: Sequence[int], kept: float) -> Tensor:
    generator = torch.Generator(token.device).manual_seed(derive(int(seed), key))
    return token.new_empty(shape, dtype=torch.bool).bernoulli_(kept, generator=generator)


@_dropout_mask.register_fake
def _(seed: Tensor, token: Tensor, key: str, shape: Any, kept: float) -> Tensor:
    return token.new_empty(shape, dtype=torch.bool)
