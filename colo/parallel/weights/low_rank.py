"""A frozen linear layer and its LoRA factors as one autograd node: x W^T + scale (x A^T) B^T.

Spelt out, it is five nodes, and two passes over memory only to add. A fine-tune has hundreds of these layers, and on a
GPU the host's time for them is what bounds a step.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from colo.comm import pool
from colo.kernels import hints
from colo.kernels.products import add_product, as_rows
from colo.parallel.weights import layers
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.managed_weight import ManagedWeight


class Adapted(NamedTuple):
    base: ManagedWeight  # [out, in], frozen
    down: ManagedWeight  # [rank, in]
    up: ManagedWeight  # [out, rank]
    scale: float


class _Kept(NamedTuple):
    """What backward may need. Autograd does not look inside a tuple, so these get no gradient."""

    x: Tensor
    cast: Tensor  # x in the product's dtype
    thin: Tensor  # [rows, rank]: scale x A^T


def adapted_linear(
    fetcher: Fetcher, x: Tensor, link: Tensor, layer: Adapted, bias: Tensor | None, is_last: bool
) -> tuple[Tensor, Tensor | None]:
    """As `layers.chained_linear`."""
    dtype = fetcher.product_dtype(otherwise=x.dtype)
    if bias is not None:
        bias = bias.to(dtype)
    cast = fetcher.casts.cast(x, dtype)
    rows = as_rows(cast)
    thin = _scaled_product(rows, fetcher.value(layer.down, dtype).T, layer.scale)
    anchors = fetcher.register_use(layer.down), fetcher.register_use(layer.up)
    result, link_after = _AdaptedLinear.apply(*anchors, link, bias, _Kept(x, cast, thin), fetcher, layer, is_last)
    # After the node has saved its input, for the reason that `layers.chained_linear` gives.
    result_rows = as_rows(result.detach())
    pool.product(rows, fetcher.value(layer.base, dtype).T, None if bias is None else bias.detach(), out=result_rows)
    result_rows.addmm_(thin, fetcher.value(layer.up, dtype).T)
    return result, link_after


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


class _AdaptedLinear(torch.autograd.Function):
    """Its result is for its caller to fill."""

    @staticmethod
    def forward(
        ctx: Any,
        down_anchor: Tensor | None,
        up_anchor: Tensor | None,
        link: Tensor,
        bias: Tensor | None,
        kept: _Kept,
        fetcher: Fetcher,
        layer: Adapted,
        is_last: bool,
    ) -> tuple[Tensor, Tensor | None]:
        x, cast, thin = kept
        ctx.fetcher = fetcher
        ctx.layer = layer
        ctx.fp32_x_grad = x.is_cuda and x.dtype is torch.float32
        ctx.remake, sources = hints.sources_of(x)
        if down_anchor is None:  # only that factor's gradient needs x
            ctx.save_for_backward(thin)
        else:
            ctx.save_for_backward(thin, *sources or [cast])
        result = pool.empty((*x.shape[:-1], layer.base.used_shape[0]), cast)
        if is_last or not ctx.needs_input_grad[2]:
            return result, None
        return result, layers.next_link(ctx, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, later_terms: Tensor | None) -> Any:
        if grad is None:  # the loss depends on a later layer of the chain, and not on this one
            return None, None, later_terms, *[None] * 5
        fetcher: Fetcher = ctx.fetcher
        layer: Adapted = ctx.layer
        fetcher.refuse_autograd_in_forward()
        needs_down_grad, needs_up_grad, needs_x_grad, needs_bias_grad = ctx.needs_input_grad[:4]
        remake = ctx.remake
        thin, *sources = ctx.saved_tensors

        grad_rows = as_rows(grad)  # [rows, out]
        thin_grad = _scaled_product(grad_rows, fetcher.value(layer.up, grad.dtype), layer.scale)  # of x A^T
        x_grad = None
        if needs_x_grad:
            x_grad = layers.input_gradient(fetcher, layer.base, False, grad_rows, later_terms, ctx.fp32_x_grad)
            x_grad.resize_(*grad.shape[:-1], x_grad.shape[-1])
            add_product(as_rows(x_grad), thin_grad, fetcher.value(layer.down, grad.dtype))
        # These two are small, so they are not worth putting off.
        if needs_up_grad:
            layers.add_weight_gradient(fetcher, layer.up, thin, grad_rows, transposed=False)
        if needs_down_grad:
            layers.add_weight_gradient(fetcher, layer.down, remake(*sources), thin_grad, transposed=False)
        return None, None, x_grad, grad_rows.sum(0) if needs_bias_grad else None, *[None] * 4
