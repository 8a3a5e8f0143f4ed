"""Custom operators that let a compiled block talk to other ranks and to the `Fetcher`, and still be one graph.

The compiler may reorder operators that do not depend on each other, and need not do so alike on all ranks. So each of
these takes a token, a scalar of no meaning, and gives the next. The token has a gradient, which chains their backward
passes in the same way and keeps those from being dropped as unused.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from colo import compat
from colo.parallel.weights.collectives import ManagedWeight
from colo.parallel.weights.fetcher import Fetcher
from colo.tensor import Conversion, Mesh, ShardingSpec
from colo.tensor.seeds import derive
from colo.tensor.spec import parse_layout


class Handle:
    """Names a weight by a CPU scalar. Unlike a number, a tensor is no constant, so all blocks share one graph."""

    def __init__(self, fetcher: Fetcher, weight: ManagedWeight) -> None:
        self.fetcher, self.weight, self.number = fetcher, weight, torch.tensor(id(self))
        _handles[id(self)] = self


_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


@functools.lru_cache(1 << 12)
def _conversion(route: str, shape: tuple[int, ...], units: tuple[int, ...]) -> Conversion:
    mesh, source, target = route.split()
    start, end = (ShardingSpec(Mesh.parse(mesh), parse_layout(text)) for text in (source, target))
    return Conversion(start, end, shape, units)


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


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, there: str, back: str, *sizes: Any) -> tuple[Tensor, Tensor]:
        shape, units, result_shape = sizes
        ctx.back, ctx.sizes = back, (shape, units, list(x.shape))
        if there:
            result, token = _convert(x, token, there, shape, units, result_shape)
        else:
            result, token = x.view_as(x), token.view_as(token)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(result)
        return result, token

    @staticmethod
    def backward(ctx: Any, grad: Any, token: Tensor) -> Any:
        if not ctx.needs_input_grad[0]:
            grad = None
        elif ctx.back:
            grad, token = _convert(grad, token, ctx.back, *ctx.sizes)
        return grad, token, *[None] * 5


@torch.compiler.allow_in_graph
def convert(x: Tensor, token: Tensor, there: str, back: str, shape: Any, units: Any, result_shape: Any) -> Any:
    """``there`` and ``back`` name a mesh and two layouts, as in "2x2 S0,P S0,R", or are empty for no change."""
    return _Convert.apply(x, token, there, back, shape, units, result_shape)


@torch.library.custom_op("colo::project", mutates_args=())
def _project(
    x: Tensor, bias: Tensor | None, weight: Tensor, token: Tensor, transposed: bool, features: int
) -> tuple[Tensor, Tensor]:
    handle = _handles[int(weight)]
    return handle.fetcher.multiply(x, handle.weight, transposed, bias), torch.empty_like(token)


@_project.register_fake
def _(x: Tensor, bias: Any, weight: Tensor, token: Tensor, transposed: bool, features: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], features), torch.empty_like(token)


@torch.library.custom_op("colo::add_weight_gradient", mutates_args=())
def _add_weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, token: Tensor, transposed: bool) -> Tensor:
    handle = _handles[int(weight)]
    fetcher = handle.fetcher
    if fetcher.deferred is None:
        fetcher.add_outer_product(handle.weight, x, grad, transposed)
    else:
        # Copies, because the compiled code reuses the memory of both as soon as this returns.
        later = functools.partial(fetcher.add_outer_product, handle.weight, x.clone(), grad.clone(), transposed)
        fetcher.deferred.append(later)
    return torch.empty_like(token)


@_add_weight_gradient.register_fake
def _(x: Tensor, grad: Tensor, weight: Tensor, token: Tensor, transposed: bool) -> Tensor:
    return torch.empty_like(token)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, weight: Tensor, token: Tensor, *facts: Any) -> tuple[Tensor, Tensor]:
        ctx.transposed, features, ctx.trains = facts
        ctx.inputs = x.shape[-1]
        ctx.save_for_backward(weight, x if ctx.trains else None)
        result, token = _project(x, bias, weight, token, ctx.transposed, features)
        if not (ctx.trains or any(ctx.needs_input_grad[:2])):
            ctx.mark_non_differentiable(result)
        return result, token

    @staticmethod
    def backward(ctx: Any, grad: Tensor, token: Tensor) -> Any:
        (weight, x), (needs_x, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        x_grad = bias_grad = None
        if needs_x or ctx.trains:
            grad = grad.contiguous()
        if needs_x:
            x_grad, token = _project(grad, None, weight, token, not ctx.transposed, ctx.inputs)
        if ctx.trains:
            token = _add_weight_gradient(x, grad, weight, token, ctx.transposed)
        if needs_bias:
            bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0)
        return x_grad, bias_grad, None, token, None, None, None


@torch.compiler.allow_in_graph
def project(x: Tensor, bias: Any, weight: Tensor, token: Tensor, transposed: bool, features: int, trains: bool) -> Any:
    """As `Fetcher.project`, in the dtype of ``x``. ``weight`` is a `Handle`'s number."""
    return _Project.apply(x.contiguous(), bias, weight, token, transposed, features, trains)


@torch.library.custom_op("colo::dropout_mask", mutates_args=())
def _dropout_mask(seed: Tensor, token: Tensor, key: str, shape: Sequence[int], kept: float) -> Tensor:
    generator = torch.Generator(token.device).manual_seed(derive(int(seed), key))
    return token.new_empty(shape, dtype=torch.bool).bernoulli_(kept, generator=generator)


@_dropout_mask.register_fake
def _(seed: Tensor, token: Tensor, key: str, shape: Any, kept: float) -> Tensor:
    return token.new_empty(shape, dtype=torch.bool)


def dropout(x: Tensor, p: float, seed: Tensor, token: Tensor, key: str) -> Tensor:
    """Dropout from a generator of its own, seeded by ``key`` and the CPU scalar ``seed``."""
    mask = torch.ops.colo.dropout_mask(seed, token.detach(), key, x.shape, 1 - p)
    return x * mask * (1 / (1 - p) if p < 1 else 0.0)
