"""Hand attention its operands in a form that a GPU's fused kernels take.

Where none does, torch falls back without a word to a kernel that keeps every score for backward.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FLASH_HEAD_WIDTH = 256


def fused_attention(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    enable_gqa: bool = False,
    **kwargs: Any,
) -> Tensor:
    """``attend`` is torch's scaled_dot_product_attention, and the other arguments are its own."""
    if attn_mask is not None and attn_mask.ndim and attn_mask.stride(-1) != 1:
        # Such as a relative position bias, which is looked up as [queries, keys, heads] and then permuted.
        attn_mask = attn_mask.contiguous()
    if enable_gqa and query.is_cuda and not _suits_flash(query, value, attn_mask):
        # The memory-efficient kernel takes masks and fp32, but needs a key and a value for each head.
        key, value = _for_each_head(key, query.shape[-3]), _for_each_head(value, query.shape[-3])
        enable_gqa = False
    return attend(query, key, value, attn_mask, *args, enable_gqa=enable_gqa, **kwargs)


@contextlib.contextmanager
def in_model_code() -> Iterator[None]:
    """Let a model's own calls of F.scaled_dot_product_attention go through `fused_attention` for a while."""
    original = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = functools.partial(fused_attention, original)
    try:
        yield
    finally:
        F.scaled_dot_product_attention = original


def _suits_flash(query: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    in_16_bits = torch.is_autocast_enabled("cuda") or query.dtype.itemsize == 2
    return mask is None and in_16_bits and query.shape[-1] == value.shape[-1] <= _FLASH_HEAD_WIDTH and _has_flash()


@torch.compiler.assume_constant_result
def _has_flash() -> bool:
    return torch.cuda.get_device_capability()[0] >= 8


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    """[..., groups, length, width] to [..., heads, length, width]."""
    *rows, groups, length, width = grouped.shape
    return grouped.unsqueeze(-3).expand(*rows, groups, heads // groups, length, width).flatten(-4, -3)
