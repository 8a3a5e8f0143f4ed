"""Linear layers and embeddings on managed weights, which add straight into the weight's fp32 gradient.

With `Fetcher.fetch`, autograd would first make a gradient as large as the weight for each use, in the product's dtype.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm import pool
from colo.kernels import hints
from colo.kernels.products import add_product, as_rows, wide_product
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.tensor import rebuildable


def linear(fetcher: Fetcher, x: Tensor, weight: ManagedWeight, bias: Tensor | None, transposed: bool) -> Tensor:
    """x [..., in] to [..., out]. The weight is [out, in], or [in, out] if ``transposed``."""
    result, _ = chained_linear(fetcher, x, x, weight, bias, transposed, is_last=True)
    return result


def chained_linear(
    fetcher: Fetcher,
    x: Tensor,
    link: Tensor,
    weight: ManagedWeight,
    bias: Tensor | None,
    transposed: bool,
    is_last: bool,
) -> tuple[Tensor, Tensor | None]:
    """As `linear`, for one of several layers that read x, such as the query, key and value. Also gives the next link.

    Autograd would add up the layers' gradients of x, in a pass over memory for each. Here a layer sends its term to
    ``link``, which is x for the first, and the product of the layer before adds to that term in place.
    """
    dtype = fetcher.product_dtype(otherwise=x.dtype)
    if bias is not None:
        bias = bias.to(dtype)
    cast = fetcher.casts.cast(x, dtype) if dtype.itemsize == 2 else x.detach().to(dtype)
    anchor = fetcher.register_use(weight)
    result, link_after = _ManagedLinear.apply(anchor, link, bias, _Input(x, cast), fetcher, weight, transposed, is_last)
    # The product comes after the node has saved its input. Recomputing a block stops at the last thing that is saved,
    # and so skips the block's last product.
    matrix = fetcher.value(weight, dtype)
    addend = None if bias is None else bias.detach()
    pool.product(as_rows(cast), matrix if transposed else matrix.T, addend, out=as_rows(result.detach()))
    if fetcher.bf16_activations and result.dtype is torch.float32:
        # Rounded now, so that backward sees the very values that forward used.
        rounded = pool.copy(result.detach(), torch.bfloat16)
        result.detach().copy_(rounded)
        rebuildable(result, lambda: pool.copy(rounded, torch.float32))
    return result, link_after


def embedding(fetcher: Fetcher, ids: Tensor, weight: ManagedWeight, padding: int | None) -> Tensor:
    """ids [...] to fp32 [..., width]. The weight is [vocabulary, width]."""
    return _ManagedEmbedding.apply(fetcher.register_use(weight), ids, fetcher, weight, padding)


def multiply(
    fetcher: Fetcher,
    x: Tensor,
    weight: ManagedWeight,
    transposed: bool,
    bias: Tensor | None = None,
    fp32_result: bool = False,
) -> Tensor:
    """The product of `linear`, in the dtype of ``x`` and outside autograd."""
    matrix = fetcher.value(weight, x.dtype)
    if not transposed:
        matrix = matrix.T  # [in, out]
    rows = as_rows(x)  # [rows, in]
    result = wide_product(rows, matrix) if fp32_result else pool.product(rows, matrix, bias)
    # Resized and not viewed: autograd forbids changing a returned view in place, and will not add into one.
    return result.resize_(*x.shape[:-1], result.shape[1])


def next_link(ctx: Any, x: Tensor) -> Tensor:
    """For a node of a chain to return. It has the shape of x and no memory, since only its gradient is ever read."""
    ctx.set_materialize_grads(False)
    return x.new_empty_strided(x.shape, [0] * x.ndim)


def input_gradient(
    fetcher: Fetcher, weight: ManagedWeight, transposed: bool, grad: Tensor, later_terms: Tensor | None, in_fp32: bool
) -> Tensor:
    """A linear layer's term of the gradient of x, added in place to those of its chain's later layers if it has any."""
    if later_terms is None:
        return multiply(fetcher, grad, weight, not transposed, fp32_result=in_fp32)
    matrix = fetcher.value(weight, grad.dtype)
    add_product(as_rows(later_terms), as_rows(grad), matrix.T if transposed else matrix)
    return later_terms


def add_weight_gradient(fetcher: Fetcher, weight: ManagedWeight, x: Tensor, grad: Tensor, transposed: bool) -> None:
    """Add a linear layer's term to its weight's gradient, from its input x [..., in] and ``grad`` [..., out]."""
    x_rows = pool.cast(as_rows(x), grad.dtype)
    grad_rows = as_rows(grad)
    if transposed:
        left, right = x_rows.T, grad_rows  # [in, rows] @ [rows, out]
    else:
        left, right = grad_rows.T, x_rows  # [out, rows] @ [rows, in]
    fetcher.accumulate(weight, lambda: wide_product(left, right), lambda total: add_product(total, left, right))


def _to_keep(fetcher: Fetcher, x: Tensor) -> Tensor:
    """A linear layer's input, as it is kept for the weight's gradient."""
    return fetcher.casts.cast(x, torch.bfloat16) if fetcher.bf16_activations else x


class _Input(NamedTuple):
    """A linear layer's input. Autograd does not look inside a tuple, so these get no gradient."""

    x: Tensor
    cast: Tensor  # in the product's dtype


class _ManagedLinear(torch.autograd.Function):
    """Saves its input and not its weight, which backward fetches again. Its result is for its caller to fill."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        link: Tensor,
        bias: Tensor | None,
        given: _Input,
        fetcher: Fetcher,
        weight: ManagedWeight,
        transposed: bool,
        is_last: bool,
    ) -> tuple[Tensor, Tensor | None]:
        x, cast = given
        ctx.fetcher = fetcher
        ctx.weight = weight
        ctx.transposed = transposed
        # Autograd would cast x's gradient to fp32 in a pass of its own. A GPU's product can write it so at once.
        ctx.fp32_x_grad = x.is_cuda and x.dtype is torch.float32
        # A gated activation keeps its two operands anyway, so its result is computed again and not kept as well.
        ctx.remake, sources = hints.sources_of(x)
        if anchor is not None:
            ctx.save_for_backward(*sources or [_to_keep(fetcher, x if cast.dtype is x.dtype else cast)])
        result = pool.empty((*x.shape[:-1], weight.used_shape[1 if transposed else 0]), cast)
        if is_last or not ctx.needs_input_grad[1]:
            return result, None
        return result, next_link(ctx, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, later_terms: Tensor | None) -> Any:
        if grad is None:  # the loss depends on a later layer of the chain, and not on this one
            return None, later_terms, *[None] * 6
        fetcher: Fetcher = ctx.fetcher
        weight: ManagedWeight = ctx.weight
        transposed: bool = ctx.transposed
        fetcher.refuse_autograd_in_forward()
        needs_weight_grad, needs_x_grad, needs_bias_grad = ctx.needs_input_grad[:3]

        # `remake(*saved)` is the layer's input.
        remake = ctx.remake
        saved = ctx.saved_tensors
        if needs_weight_grad and fetcher.deferred is not None and len(saved) > 1:
            # The wait will be long, so hold no more than the input itself.
            saved = [_to_keep(fetcher, remake(*saved))]
            remake = Tensor.detach

        grad_rows = as_rows(grad)  # [rows, out]
        x_grad = bias_grad = None
        if needs_x_grad:
            x_grad = input_gradient(fetcher, weight, transposed, grad_rows, later_terms, ctx.fp32_x_grad)
            x_grad.resize_(*grad.shape[:-1], x_grad.shape[-1])
        if needs_weight_grad:
            fetcher.schedule_weight_gradient(
                lambda: add_weight_gradient(fetcher, weight, remake(*saved), grad_rows, transposed)
            )
        if needs_bias_grad:
            bias_grad = grad_rows.sum(0)
        return None, x_grad, bias_grad, *[None] * 5


class _ManagedEmbedding(torch.autograd.Function):
    """Its backward needs only the ids, so the table is not fetched again."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, ids: Tensor, fetcher: Fetcher, weight: ManagedWeight, padding: int | None
    ) -> Tensor:
        ctx.fetcher = fetcher
        ctx.weight = weight
        ctx.padding = padding
        ctx.save_for_backward(ids)
        return F.embedding(ids, fetcher.value(weight)).float().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.fetcher.refuse_autograd_in_forward()
        vocabulary, width = ctx.weight.used_shape
        ids = ctx.saved_tensors[0].reshape(-1).long()  # [tokens]
        rows = grad.reshape(-1, width)  # [tokens, width]
        if ctx.padding is not None:
            is_padding = ids == ctx.padding % vocabulary  # the index may be negative
            rows = rows.masked_fill(is_padding[:, None], 0.0)

        def add(total: Tensor) -> Tensor:
            # Each of these adds in a fixed order on its own device only.
            if total.is_cpu:
                return total.index_add_(0, ids, rows)
            return total.index_put_((ids,), rows, accumulate=True)

        ctx.fetcher.accumulate(ctx.weight, lambda: add(pool.empty((vocabulary, width), rows).zero_()), add)
        return None, None, None, None, None
