"""Causal attention inside each row of packed sequences, with no work on the scores between rows.

The rows are described by `lengths` [sequences, slots]: each sequence's rows in order, and then zeros. Its padding is
a row like any other, so the lengths add up to the sequence's. The number of slots is a size, which the host knows. A
GPU's kernels need no more from the host than that and a bound on a row's length, so nothing waits for the device.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.kernels.heads import FLASH_HEAD_WIDTH, for_each_head, has_flash
from colo.kernels.products import autocast_dtype

aten = torch.ops.aten

_ALIGNMENT = 8  # the fused kernels take heads of a multiple of this width
_CAUSAL = 1  # the memory-efficient kernel's number for that kind of mask


def row_lengths(position_ids: Tensor, slots: int) -> Tensor:
    """The `lengths` of sequences whose rows each count their positions from 0. None may have more rows than slots."""
    row_of_token = (position_ids == 0).cumsum(1)  # [sequences, length], from 1
    rows = torch.arange(1, slots + 1, device=position_ids.device)
    return (row_of_token[:, None, :] == rows[:, None]).sum(2)


def row_of_each_token(lengths: Tensor, length: int) -> Tensor:
    """[sequences, length]: the reverse of `row_lengths`, with the rows counted from 0."""
    places = torch.arange(length, device=lengths.device).expand(len(lengths), -1)
    return torch.searchsorted(lengths.cumsum(1), places.contiguous(), right=True)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attention of [sequences, heads, length, width]. The key and the value may have fewer heads.

    With a `sliding_window`, a token sees only that many of its row, of which it is the last.
    """
    # Older releases of torch.compile also claim to be exporting.
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        return _traced(query, key, value, lengths, sliding_window, dropout, scale)
    if not query.is_cuda:
        return _row_by_row(query, key, value, lengths, sliding_window, dropout, scale)

    # Autocast does not know the kernels that take cumulative lengths.
    dtype = autocast_dtype(query, otherwise=query.dtype)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    sequences, heads, length, width = query.shape
    value_width = value.shape[-1]
    scale = width**-0.5 if scale is None else scale
    # Zeros added to the heads change no score, and what they add to the result is cut off again.
    padded_width = (max(width, value_width) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT

    takes_flash = dtype.itemsize == 2 and padded_width <= FLASH_HEAD_WIDTH and has_flash()
    if not takes_flash:
        key, value = for_each_head(key, heads), for_each_head(value, heads)
        if dropout:
            # Given cumulative lengths, the memory-efficient kernel drops other scores in backward than in forward.
            mask = _whole_mask(lengths, length, sliding_window)
            return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)

    operands = [_end_to_end(operand, padded_width) for operand in (query, key, value)]
    bounds = F.pad(lengths.flatten().cumsum(0, dtype=torch.int32), (1, 0))  # where each row starts, and the last ends
    if takes_flash:
        result = _flash(operands, bounds, length, sliding_window, dropout, scale)
    else:
        result = _efficient(operands, bounds, length, sliding_window, scale)
    if padded_width != value_width:
        result = result[..., :value_width]
    return result.unflatten(0, (sequences, length)).transpose(1, 2)


@torch.library.custom_op("colo_trace::packed_attention", mutates_args=())
def _traced(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    sliding_window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """What a capture records in place of one device's kernel. The graph has "colo.attention" for it."""
    return _row_by_row(query, key, value, lengths, sliding_window, dropout, scale)


@_traced.register_fake
def _traced_result(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    sequences, heads, length, _width = query.shape
    return query.new_empty(sequences, length, heads, value.shape[-1]).transpose(1, 2)


@torch.compiler.disable
def _row_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    sliding_window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """On a CPU the lengths cost nothing to read, so each row gets a call of its own."""
    sequences, heads, length, _ = query.shape
    sizes = [size for size in lengths.flatten().tolist() if size]
    # A split has one node in backward, where a slice for each row would fill a whole gradient with zeros each time.
    rows = [_end_to_end(operand, operand.shape[-1]).split(sizes) for operand in (query, key, value)]
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": key.shape[1] != heads}
    results = []
    for size, *row in zip(sizes, *rows, strict=True):
        row_query, row_key, row_value = (operand.transpose(0, 1)[None] for operand in row)
        mask = None
        if sliding_window is not None and size > sliding_window:
            mask = _causal_mask(size, sliding_window, query.device)
        result = F.scaled_dot_product_attention(row_query, row_key, row_value, mask, is_causal=mask is None, **options)
        results.append(result.squeeze(0).transpose(0, 1))
    return torch.cat(results).unflatten(0, (sequences, length)).transpose(1, 2)


def _end_to_end(operand: Tensor, width: int) -> Tensor:
    """[sequences, heads, length, width] as [tokens, heads, width]. Most models' operands lie so in memory already."""
    tokens = operand.transpose(1, 2).flatten(0, 1)
    if tokens.shape[-1] != width:
        tokens = F.pad(tokens, (0, width - tokens.shape[-1]))
    return tokens if tokens.stride(-1) == 1 else tokens.contiguous()


def _flash(
    operands: list[Tensor], bounds: Tensor, longest: int, sliding_window: int | None, dropout: float, scale: float
) -> Tensor:
    """The operator behind torch's `varlen_attn`, which does not pass dropout on to it."""
    window = {}
    if sliding_window is not None:
        window = {"window_size_left": sliding_window - 1, "window_size_right": 0}
    result, *_ = aten._flash_attention_forward(
        *operands, bounds, bounds, longest, longest, dropout, True, False, scale=scale, **window
    )
    return result


@torch.compiler.disable
def _efficient(
    operands: list[Tensor], bounds: Tensor, longest: int, sliding_window: int | None, scale: float
) -> Tensor:
    """For fp32, and for GPUs before Ampere. It is not compiled, since torch cannot trace its backward with a window."""
    query, key, value = (operand[None] for operand in operands)
    return _EfficientAttention.apply(query, key, value, bounds, longest, sliding_window, scale).squeeze(0)


class _EfficientAttention(torch.autograd.Function):
    """The memory-efficient kernel on [1, tokens, heads, width]. torch's own derivative of it forgets the window."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bounds: Tensor,
        longest: int,
        sliding_window: int | None,
        scale: float,
    ) -> Tensor:
        ctx.longest = longest
        ctx.options = {"scale": scale, "window_size": sliding_window}
        result, log_sums, seed, offset, _, _ = aten._efficient_attention_forward(
            query, key, value, None, bounds, bounds, longest, longest, 0.0, _CAUSAL, True, **ctx.options
        )
        ctx.save_for_backward(query, key, value, bounds, result, log_sums, seed, offset)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bounds, result, log_sums, seed, offset = ctx.saved_tensors
        rows = bounds, bounds, ctx.longest, ctx.longest
        *grads, _ = aten._efficient_attention_backward(
            grad, query, key, value, None, result, *rows, log_sums, 0.0, seed, offset, _CAUSAL, False, **ctx.options
        )
        return *grads, None, None, None, None


def _causal_mask(length: int, sliding_window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]: which keys each query sees."""
    mask = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return mask if sliding_window is None else mask.triu(1 - sliding_window)


def _whole_mask(lengths: Tensor, length: int, sliding_window: int | None) -> Tensor:
    """[sequences, 1, queries, keys]: which keys each query sees."""
    row_of_token = row_of_each_token(lengths, length)
    same_row = row_of_token[:, None, :, None] == row_of_token[:, None, None, :]
    return same_row & _causal_mask(length, sliding_window, lengths.device)
