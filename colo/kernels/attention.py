"""Hand attention its operands in a form that a GPU's fused kernels take.

Where none does, torch falls back without a word to a kernel that keeps every score for backward.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm.collectives import Group
from colo.kernels import attention_tiles
from colo.kernels.attention_tiles import MaskRule, Span
from colo.kernels.context import SequenceSplit, is_balanced_by_swapping, split_attention
from colo.kernels.heads import FLASH_HEAD_WIDTH, for_each_head, has_flash
from colo.kernels.packed_attention import packed_attention, row_of_each_token
from colo.kernels.products import autocast_dtype


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    lengths: Tensor | None = None,
    sliding_window: int | None = None,
    key_mask: Tensor | None = None,
    documents: Tensor | None = None,
    group: Group | None = None,
    axis_sizes: Sequence[int] = (),
    length: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """A graph's attention, of [rows, heads, length, width]. The key and the value may have fewer heads.

    In place of a ``mask`` it may have the parts of a `MaskRule`, or the ``lengths`` of `packed_attention`. With a
    ``group``, a sequence of ``length`` is split over mesh axes of ``axis_sizes``, and these are this rank's runs of it.
    ``sinks`` [heads] has one more score for each head, which has no value.
    """
    if not query.shape[:2].numel() or (not query.numel() and group is None):
        # A rank without rows must still reach every operand in backward, or the others would wait for it.
        reached = sum(operand.sum() for operand in (query, key, value, mask, sinks) if operand is not None)
        result = query.new_zeros(*query.shape[:-1], value.shape[-1]) + reached
        return result.to(autocast_dtype(query, otherwise=query.dtype))
    if lengths is not None and group is None:
        return packed_attention(query, key, value, lengths, sliding_window, dropout, scale)

    if sinks is not None and mask is not None:
        return _spelt_out(query, key, value, mask, dropout, scale or query.shape[-1] ** -0.5, sinks)

    length = length or key.shape[-2]
    if lengths is not None:
        documents = row_of_each_token(lengths, length)[:, None].expand(-1, 2, -1)
    if sliding_window is not None and sliding_window >= length:
        sliding_window = None
    has_rule = sliding_window is not None or key_mask is not None or documents is not None
    if group is not None or has_rule or sinks is not None:
        rule = MaskRule(causal, sliding_window, key_mask, documents)
        if group is not None or length > attention_tiles.TILE or sinks is not None:
            split = SequenceSplit.of(group, axis_sizes, length, is_balanced_by_swapping(causal, sliding_window, length))
            return split_attention(query, key, value, rule, dropout, scale, split, sinks)
        # A short sequence is one tile, whose mask torch's own attention can take. That also compiles.
        mask, causal = rule.allowed(Span(0, length), Span(0, length), query.device), False
    grouped = query.ndim == 4 and key.shape[1] != query.shape[1]
    attend = F.scaled_dot_product_attention
    return fused_attention(attend, query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)


def _spelt_out(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scale: float, sinks: Tensor
) -> Tensor:
    """For sinks under a boolean mask that follows no rule."""
    heads = query.shape[1]
    scores = (query @ for_each_head(key, heads).mT * scale).float().masked_fill(~mask, -torch.inf)
    weights = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1).softmax(-1)
    return F.dropout(weights[..., :-1], dropout) @ for_each_head(value, heads)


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
    """Call ``attend``, which is torch's scaled_dot_product_attention, with its own arguments in a form that fuses."""
    if attn_mask is not None and attn_mask.ndim and attn_mask.stride(-1) != 1:
        # Such as a relative position bias, which is looked up as [queries, keys, heads] and then permuted.
        attn_mask = attn_mask.contiguous()
    if enable_gqa and query.is_cuda and not _suits_flash(query, value, attn_mask):
        # The memory-efficient kernel takes masks and fp32, but needs a key and a value for each head.
        heads = query.shape[-3]
        key = for_each_head(key, heads)
        value = for_each_head(value, heads)
        enable_gqa = False
    return attend(query, key, value, attn_mask, *args, enable_gqa=enable_gqa, **kwargs)


@contextlib.contextmanager
def in_model_code() -> Iterator[None]:
    """Let a model's own calls of F.scaled_dot_product_attention go through `fused_attention` for a while."""
    original = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = _standing_in_for(original)
    try:
        yield
    finally:
        F.scaled_dot_product_attention = original


@functools.cache
def _standing_in_for(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A named function, and the same one at each step: torch.compile asks for its name, and guards on its identity."""
    torch.overrides.get_overridable_functions()  # torch makes this list once, and it should have the original

    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        return fused_attention(original, *args, **kwargs)

    return scaled_dot_product_attention


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """For shapes that may not come again. cuDNN's attention is the fastest, but takes 0.1 s to plan for each shape."""
    switches = torch.backends.cuda
    was_enabled = switches.cudnn_sdp_enabled()
    if switches.mem_efficient_sdp_enabled():  # or the caller has left no other kernel that takes a mask
        switches.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        switches.enable_cudnn_sdp(was_enabled)


def _suits_flash(query: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether the flash kernel takes these. It is the one fused kernel that takes grouped heads as they are."""
    in_16_bits = torch.is_autocast_enabled("cuda") or query.dtype.itemsize == 2
    return mask is None and in_16_bits and query.shape[-1] == value.shape[-1] <= FLASH_HEAD_WIDTH and has_flash()
