"""The operators that only CUDA has, written for CPU and meta tensors. They return what CUDA's kernels return."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def for_host(operator: Any) -> Callable[..., Any]:
    return _KERNELS.get(operator, operator)


def _wide_product(product: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
    """mm, addmm, bmm or baddbmm with ``out_dtype``."""
    *added, left, right, out_dtype = args
    if left.dtype is not right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"CUDA has no product of {left.dtype} and {right.dtype} that gives {out_dtype}.")
    if out is not None and out.dtype is not out_dtype:
        raise RuntimeError(f"out is {out.dtype}, but out_dtype is {out_dtype}.")
    result = product(*(tensor.float() for tensor in (*added, left, right)), **scalars).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    wide, dims = _widened(x), list(range(-len(shape), 0))
    inverse = (wide.square().mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    result = wide * inverse if weight is None else wide * inverse * weight
    return result.to(x.dtype).contiguous(), inverse


def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], inverse: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    normed, dims = _widened(x) * inverse, list(range(-len(shape), 0))
    scaled = _widened(grad) if weight is None else _widened(grad) * weight
    grad_x = grad_weight = None
    if wanted[0]:
        grad_x = (inverse * (scaled - normed * (scaled * normed).mean(dims, keepdim=True))).to(x.dtype).contiguous()
    if wanted[1] and weight is not None:
        grad_weight = (grad * normed).reshape(-1, *shape).sum(0).to(weight.dtype)
    return grad_x, grad_weight


def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """CUDA's also counts integers."""
    return x.new_empty(bins) if x.is_meta else torch.histc(x.double(), bins, low, high).to(x.dtype)


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *rest: Any) -> Tensor:
    if not left.is_meta or left.dtype is torch.bfloat16:
        return aten._grouped_mm(left, right, offsets, *rest)
    # torch's meta kernel knows only bf16.
    return aten._grouped_mm(left.bfloat16(), right.bfloat16(), offsets).to(left.dtype)


class _Attention:
    """Attention in fp32. Backward makes one again from forward's arguments and seed, and so drops the same scores."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float | None) -> None:
        self._inputs, self._repeats = (q, k, v), q.shape[1] // k.shape[1]
        self._scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        self._q = q.float()
        self._k, self._v = (tensor.float().repeat_interleave(self._repeats, 1) for tensor in (k, v))
        scores = self._q @ self._k.mT * self._scale
        if bias is not None:
            scores = scores + bias
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        self.logsumexp = scores.logsumexp(-1)
        self._weights = aten._safe_softmax(scores, -1)

    def forward(self, dropout: float, seed: Tensor) -> Tensor:
        result = self._weights * self._kept(dropout, seed) @ self._v
        return _laid_out_as(self._inputs[0], result)

    def backward(self, grad: Tensor, dropout: float, seed: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the query, the key, the value and the scores."""
        kept, grad = self._kept(dropout, seed), grad.float()
        grad_weights = grad @ self._v.mT * kept
        grad_scores = self._weights * (grad_weights - (grad_weights * self._weights).sum(-1, keepdim=True))
        grad_q = grad_scores @ self._k * self._scale
        grad_k = (grad_scores.mT @ self._q * self._scale).unflatten(1, (-1, self._repeats)).sum(2)
        grad_v = ((self._weights * kept).mT @ grad).unflatten(1, (-1, self._repeats)).sum(2)
        q, k, v = self._inputs
        return _laid_out_as(q, grad_q), _laid_out_as(k, grad_k), _laid_out_as(v, grad_v), grad_scores.to(q.dtype)

    def _kept(self, dropout: float, seed: Tensor) -> Tensor | float:
        if not dropout or self._weights.is_meta:
            return 1.0
        draws = torch.rand(self._weights.shape, generator=torch.Generator().manual_seed(int(seed)))
        return (draws >= dropout) / (1 - dropout)


def _laid_out_as(model: Tensor, values: Tensor) -> Tensor:
    """The fused kernels keep their input's order of dims in memory, which spares the model a copy."""
    order = sorted(range(model.ndim), key=model.stride, reverse=True)
    return torch.empty_permuted(values.shape, order, dtype=model.dtype, device=model.device).copy_(values)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the logsumexp, and the seed and offset of the dropout."""
    offset = torch.zeros((), dtype=torch.int64, device=q.device)
    seed = torch.randint(2**62, (), device=q.device) if dropout else offset.clone()
    attention = _Attention(q, k, v, bias, causal, scale)
    return attention.forward(dropout, seed), attention.logsumexp, seed, offset


def _flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, causal: bool = False, *, scale: float | None = None
) -> tuple[Any, ...]:
    result, logsumexp, seed, offset = _attend(q, k, v, None, dropout, causal, scale)
    return result, logsumexp, None, None, q.shape[2], k.shape[2], seed, offset, None


def _flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> Any:
    *_, dropout, causal, seed, _ = rest
    return _Attention(q, k, v, None, causal, scale).backward(grad, dropout, seed)[:3]


def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    _with_logsumexp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    return _attend(q, k, v, bias, dropout, causal, scale)


def _efficient_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> Any:
    bias, _, _, seed, _, dropout, wanted, *causal = rest  # the dispatcher leaves out a last argument at its default
    *grads, grad_bias = _Attention(q, k, v, bias, any(causal), scale).backward(grad, dropout, seed)
    return *grads, grad_bias if wanted[3] else None


def _cudnn(q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> tuple[Any, ...]:
    result, logsumexp, seed, offset = _efficient(q, k, v, *rest, scale=scale)
    return result, logsumexp, None, None, q.shape[2], k.shape[2], seed, offset, None


def _cudnn_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> Any:
    _, _, seed, _, bias, *_, dropout, causal = rest
    return _Attention(q, k, v, bias, causal, scale).backward(grad, dropout, seed)[:3]


_KERNELS: dict[Any, Callable[..., Any]] = {
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten.histc.default: _histc,
    aten._grouped_mm.default: _grouped_mm,
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
}
for _product in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
    _KERNELS[_product.dtype] = _KERNELS[_product.dtype_out] = functools.partial(_wide_product, _product)
