"""The operators that only CUDA has, written for CPU and meta tensors. They return what CUDA's kernels return."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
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
        self._scores = scores
        self._weights = aten._safe_softmax(scores, -1)

    def forward(self, dropout: float, seed: Tensor) -> Tensor:
        result = self._weights * self._kept(dropout, seed) @ self._v
        return _laid_out_as(self._inputs[0], result)

    def backward(
        self, grad: Tensor, dropout: float, seed: Tensor, given: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the query, the key, the value and the scores.

        The real kernels go by the result and the logsumexp that they are ``given``, which may be of more keys.
        """
        kept, grad = self._kept(dropout, seed), grad.float()
        grad_weights = grad @ self._v.mT * kept
        if given is None:
            along_result = (grad_weights * self._weights).sum(-1, keepdim=True)
        else:
            result, logsumexp = given
            along_result = (grad * result).sum(-1, keepdim=True)
            self._weights = (self._scores - logsumexp[..., : grad.shape[2], None]).exp().nan_to_num(0.0)
        grad_scores = self._weights * (grad_weights - along_result)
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
    result, logsumexp, *_, dropout, causal, seed, _ = rest
    return _Attention(q, k, v, None, causal, scale).backward(grad, dropout, seed, (result, logsumexp))[:3]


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
    if q.shape[1] != k.shape[1] or (bias is not None and bias.shape != (*q.shape[:3], k.shape[2])):
        raise RuntimeError("The efficient kernel takes no grouped heads, and only a bias of the scores' shape.")
    if bias is not None and any(stride % 8 for stride in bias.stride()[:-1]):
        raise RuntimeError("The efficient kernel wants each row of its bias to start at a multiple of 8 elements.")
    result, logsumexp, seed, offset = _attend(q, k, v, bias, dropout, causal, scale)
    return result, torch.nn.functional.pad(logsumexp, (0, -q.shape[2] % 32), value=math.inf), seed, offset


def _efficient_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> Any:
    bias, result, logsumexp, seed, _, dropout, wanted, *causal = rest  # a last argument at its default is left out
    if logsumexp.shape[2] % 32:
        raise RuntimeError("The efficient kernel wants its logsumexp padded to a multiple of 32 queries.")
    *grads, grad_bias = _Attention(q, k, v, bias, any(causal), scale).backward(grad, dropout, seed, (result, logsumexp))
    return *grads, grad_bias if wanted[3] else None


def _cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    _with_logsumexp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    result, logsumexp, seed, offset = _attend(q, k, v, bias, dropout, causal, scale)
    return result, logsumexp, None, None, q.shape[2], k.shape[2], seed, offset, None


def _cudnn_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> Any:
    _, _, seed, _, bias, *_, dropout, causal = rest
    return _Attention(q, k, v, bias, causal, scale).backward(grad, dropout, seed)[:3]


class _RowsAttention:
    """Causal attention in each row of [tokens, heads, width], as the kernels that take cumulative lengths compute it.

    It refuses what they would refuse, or would silently get wrong.
    """

    def __init__(
        self, operands: Sequence[Tensor], bounds: Tensor, longest: int, window: int | None, scale: float | None
    ) -> None:
        q = operands[0]
        if bounds.dtype is not torch.int32 or bounds.ndim != 1 or not bounds.is_contiguous():
            raise RuntimeError("Cumulative lengths must be one contiguous dim of int32.")
        if any(tensor.ndim != 3 or tensor.stride(-1) != 1 or tensor.dtype is not q.dtype for tensor in operands):
            raise RuntimeError("The operands must be [tokens, heads, width], dense in the last dim, of one dtype.")
        if any(tensor.shape[-1] * tensor.itemsize % 16 for tensor in operands):
            raise RuntimeError("A head's width must be a multiple of 16 bytes.")
        self._operands = operands
        self._whole: _Attention | None = None
        if q.is_meta:
            return
        lengths = bounds.diff().long()
        if bounds[0] != 0 or bounds[-1] != len(q) or lengths.min() < 0 or lengths.max() > longest:
            raise RuntimeError(f"Rows that end at {bounds.tolist()} leave some of {len(q)} tokens without a result.")
        row_of_token = torch.repeat_interleave(lengths)
        hidden = row_of_token[:, None] != row_of_token
        if window is not None:
            hidden |= torch.ones_like(hidden).tril(-window)
        bias = torch.zeros(hidden.shape).masked_fill(hidden, -math.inf)
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in operands)
        self._whole = _Attention(q, k, v, bias, True, scale)

    def forward(self, dropout: float, seed: Tensor) -> Tensor:
        if self._whole is None:
            q, _, v = self._operands
            return q.new_empty(*q.shape[:2], v.shape[2])
        return self._whole.forward(dropout, seed)[0].transpose(0, 1).contiguous()

    def backward(self, grad: Tensor, dropout: float, seed: Tensor) -> list[Tensor]:
        if self._whole is None:
            return [tensor.new_empty(tensor.shape) for tensor in self._operands]
        grads = self._whole.backward(grad.transpose(0, 1)[None], dropout, seed)[:3]
        return [each[0].transpose(0, 1).contiguous() for each in grads]


def _flash_rows(
    operands: Sequence[Tensor], bounds: Tensor, longest: int, causal: bool, options: dict[str, Any]
) -> _RowsAttention:
    q, _, v = operands
    if q.itemsize != 2 or not q.shape[-1] == v.shape[-1] <= 256 or not causal:
        raise RuntimeError("The flash kernel takes 16 bits and one width of up to 256. This one is only causal.")
    left = options.get("window_size_left")  # how many keys before its own a query sees
    return _RowsAttention(operands, bounds, longest, None if left in (None, -1) else left + 1, options.get("scale"))


def _flash_varlen(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, ...]:
    bounds, _, longest, _, dropout, causal, _ = rest
    unused = torch.zeros((), dtype=torch.int64, device=q.device)
    seed = torch.randint(2**62, (), device=q.device) if dropout else unused.clone()
    result = _flash_rows((q, k, v), bounds, longest, causal, options).forward(dropout, seed)
    return result, q.new_zeros(q.shape[1], q.shape[0], dtype=torch.float32), seed, unused, q.new_empty(0)


def _flash_varlen_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    _, _, bounds, _, longest, _, dropout, causal, seed, _ = rest
    return tuple(_flash_rows((q, k, v), bounds, longest, causal, options).backward(grad, dropout, seed))


def _efficient_rows(
    operands: Sequence[Tensor], bounds: Tensor, longest: int, dropout: float, mask_type: int, options: dict[str, Any]
) -> _RowsAttention:
    q, k, _ = operands
    if len(q) != 1 or q.shape[2] != k.shape[2] or mask_type != 1:
        raise RuntimeError("The efficient kernel takes a batch of one, and no grouped heads. This one is only causal.")
    if dropout:
        raise RuntimeError("With cumulative lengths, the efficient kernel's backward would drop other scores.")
    rows = [tensor[0] for tensor in operands]
    return _RowsAttention(rows, bounds, longest, options.get("window_size") or None, options.get("scale"))


def _efficient_varlen(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Any, ...]:
    _, bounds, _, longest, _, dropout, mask_type, *_ = rest
    seed = torch.zeros((), dtype=torch.int64, device=q.device)
    result = _efficient_rows((q, k, v), bounds, longest, dropout, mask_type, options).forward(0.0, seed)
    logsumexp = q.new_zeros(len(bounds) - 1, q.shape[2], math.ceil(longest / 32) * 32, dtype=torch.float32)
    return result[None].clone(), logsumexp, seed, seed.clone(), longest, longest


def _efficient_varlen_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    _, _, bounds, _, longest, _, _, dropout, seed, _, mask_type, _ = rest
    grads = _efficient_rows((q, k, v), bounds, longest, dropout, mask_type, options).backward(grad[0], 0.0, seed)
    return *(each[None].clone() for each in grads), None


_KERNELS: dict[Any, Callable[..., Any]] = {
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten.histc.default: _histc,
    aten._grouped_mm.default: _grouped_mm,
    aten._flash_attention_forward.default: _flash_varlen,
    aten._flash_attention_backward.default: _flash_varlen_backward,
    aten._efficient_attention_forward.default: _efficient_varlen,
    aten._efficient_attention_backward.default: _efficient_varlen_backward,
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
}
for _product in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
    _KERNELS[_product.dtype] = _KERNELS[_product.dtype_out] = functools.partial(_wide_product, _product)
