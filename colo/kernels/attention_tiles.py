"""Attention under a mask that is a rule, and never a [queries, keys] tensor.

A run of queries meets the keys in *tiles*. Most tiles are seen whole, and the one on the diagonal takes the kernel's
causal flag, so neither needs a mask. Each tile gives its result and its log-sum-exp, by which the results are merged.
Backward gives each tile the merged ones, and gets that tile's terms of the gradients.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.kernels.heads import FLASH_HEAD_WIDTH, for_each_head, has_flash

aten = torch.ops.aten

TILE = 2048  # the longest side of a tile whose mask is built
_LOG_SUM_ALIGNMENT = 32  # the memory-efficient kernel pads the queries of its log-sum-exp to a multiple of this
_BIAS_ALIGNMENT = 16  # and wants each row of a bias to start at one of this


class Span(NamedTuple):
    """A run of positions. Unlike a `range`, it lets a compiler leave the length open."""

    start: int
    stop: int


@dataclass(frozen=True)
class MaskRule:
    """Which keys a query sees. All of its conditions must hold."""

    causal: bool
    window: int | None = None  # it sees only so many, of which it is the last
    key_mask: Tensor | None = None  # [rows, keys]: False for padding
    documents: Tensor | None = None  # [rows, 2, length]: a number for each query and each key, which must be equal

    def allowed(
        self, queries: Span | range, keys: Span | range, device: torch.device, banded: bool = True
    ) -> Tensor | None:
        """[rows or 1, 1, queries or 1, keys], or None if all are seen. Unless ``banded``, positions play no part."""
        terms = []
        if banded and self.causal:
            offset = queries.start - keys.start
            shape = queries.stop - queries.start, keys.stop - keys.start
            band = torch.ones(shape, dtype=torch.bool, device=device).tril_(offset)
            terms.append((band if self.window is None else band.triu_(offset + 1 - self.window))[None, None])
        if self.key_mask is not None:
            terms.append(self.key_mask[:, None, None, keys.start : keys.stop])
        if self.documents is not None:
            of_queries = self.documents[:, :1, queries.start : queries.stop, None]
            terms.append(of_queries == self.documents[:, 1:, None, keys.start : keys.stop])
        allowed = None
        for term in terms:
            allowed = term if allowed is None else allowed & term
        return allowed


class _Tile(NamedTuple):
    queries: range  # positions in the whole sequence
    keys: range
    is_diagonal: bool  # it takes the causal flag
    is_banded: bool  # the window's edge crosses it


class Attended(NamedTuple):
    """What forward gives for a run of queries."""

    result: Tensor  # [rows, heads, queries, width]
    log_sums: Tensor  # [rows, heads, queries], in fp32
    random_states: list[Any]  # for each tile, what lets backward drop the same scores


class TiledAttention:
    """One call's keys and values, whole, and its options. Queries, keys and values have one dtype and one width."""

    def __init__(self, key: Tensor, value: Tensor, rule: MaskRule, dropout: float, scale: float) -> None:
        self._key, self._value, self._rule, self._dropout, self._scale = key, value, rule, dropout, scale
        # A hidden score is finite. With minus infinity, a query that sees no key of a tile would get NaN from some
        # kernels, and from the CPU's a log-sum-exp of 0, as if it had seen one.
        self._hidden = -min(1e30, torch.finfo(key.dtype).max / 2)
        self._keeps_scores = key.is_cpu and dropout > 0  # the CPU's fused kernel has no dropout

    def forward(self, query: Tensor, start: int, sinks: Tensor | None = None) -> Attended:
        """``query`` [rows, heads, queries, width] has the positions from ``start`` on."""
        result = torch.zeros_like(query, dtype=torch.float32)
        log_sums = query.new_full(query.shape[:-1], self._hidden, dtype=torch.float32)
        if sinks is not None:  # which are like a first tile whose result is zero
            log_sums.copy_(sinks[:, None])
        random_states = []
        for tile, own, keys in self._tiles(start, query.shape[2]):
            operands = query[:, :, own], self._key[:, :, keys], self._value[:, :, keys]
            part, part_log_sums, state = self._kernel(*operands, self._bias(tile), tile.is_diagonal)
            result[:, :, own].lerp_(part.float(), (part_log_sums - log_sums[:, :, own]).sigmoid()[..., None])
            log_sums[:, :, own] = torch.logaddexp(log_sums[:, :, own], part_log_sums)
            random_states.append(state)

        if self._rule.key_mask is not None or self._rule.documents is not None:
            # As in torch's own attention, a query that sees no key at all gives zeros, and has no gradient.
            sees_nothing = log_sums < self._hidden / 2
            result.masked_fill_(sees_nothing[..., None], 0.0)
            log_sums.masked_fill_(sees_nothing, -self._hidden)
        return Attended(result.to(query.dtype), log_sums, random_states)

    def backward(
        self, grad: Tensor, query: Tensor, start: int, attended: Attended, key_grad: Tensor, value_grad: Tensor
    ) -> Tensor:
        """The query's gradient. Its terms of the other two are added to ``key_grad`` and ``value_grad``."""
        query_grad = torch.zeros_like(query, dtype=torch.float32)
        for (tile, own, keys), state in zip(self._tiles(start, query.shape[2]), attended.random_states, strict=True):
            operands = query[:, :, own], self._key[:, :, keys], self._value[:, :, keys]
            merged = attended.result[:, :, own], attended.log_sums[:, :, own].contiguous()
            terms = self._kernel_backward(grad[:, :, own], operands, merged, self._bias(tile), tile.is_diagonal, state)
            query_grad[:, :, own].add_(terms[0])
            key_grad[:, :, keys].add_(_by_group(terms[1], key_grad.shape[1]))
            value_grad[:, :, keys].add_(_by_group(terms[2], key_grad.shape[1]))
        return query_grad.to(query.dtype)

    def _tiles(self, start: int, count: int) -> Iterator[tuple[_Tile, slice, slice]]:
        """Each tile, with its queries' places among those given, and its keys'."""
        rule = self._rule
        length = self._key.shape[2]
        is_dense = rule.documents is not None or self._keeps_scores  # every tile then takes memory for its area
        longest = TILE if is_dense else length
        if rule.window:  # the kernel computes all of a banded tile, so those are not much longer than the window
            longest = min(max(4 * rule.window, TILE // 4), TILE)
        for queries in _runs(range(start, start + count), longest):
            if rule.causal:
                window = rule.window or length
                first = max(queries.start - window + 1, 0)  # the earliest key that any of these sees
                seen_by_all = min(max(queries.stop - window, first), queries.start)
                tiles = [_Tile(queries, queries, True, window < len(queries))]
                tiles += [_Tile(queries, keys, False, True) for keys in _runs(range(first, seen_by_all), TILE)]
                rest = range(seen_by_all, queries.start)
            else:
                tiles, rest = [], range(length)
            tiles += [_Tile(queries, keys, False, False) for keys in _runs(rest, TILE if is_dense else length)]
            for tile in tiles:
                yield tile, slice(queries.start - start, queries.stop - start), slice(tile.keys.start, tile.keys.stop)

    def _bias(self, tile: _Tile) -> Tensor | None:
        allowed = self._rule.allowed(tile.queries, tile.keys, self._key.device, tile.is_banded)
        if allowed is None:
            return None
        padded = (*allowed.shape[:-1], len(tile.keys) + -len(tile.keys) % _BIAS_ALIGNMENT)
        return self._key.new_full(padded, self._hidden)[..., : len(tile.keys)].masked_fill_(allowed, 0.0)

    def _takes_flash(self, bias: Tensor | None) -> bool:
        return bias is None and self._key.itemsize == 2 and self._key.shape[-1] <= FLASH_HEAD_WIDTH and has_flash()

    def _kernel(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool
    ) -> tuple[Tensor, Tensor, Any]:
        """One tile's result, log-sum-exp and random state."""
        dropout, scale = self._dropout, self._scale
        if self._keeps_scores:
            seed = int(torch.randint(2**62, ()))
            scores = self._scores(query, key, bias, causal)
            dropped = scores.softmax(-1).mul_(self._kept(scores, seed))
            return dropped @ for_each_head(value, query.shape[1]).float(), scores.logsumexp(-1), seed
        if query.is_cpu:
            attend = aten._scaled_dot_product_flash_attention_for_cpu
            result, log_sums = attend(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
            return result, log_sums, None
        if self._takes_flash(bias):
            result, log_sums, *state, _ = aten._scaled_dot_product_flash_attention(
                query, key, value, dropout, causal, scale=scale
            )
            return result, log_sums, state
        result, log_sums, *state = aten._scaled_dot_product_efficient_attention(
            *_for_efficient_kernel(query, key, value, bias), True, dropout, causal, scale=scale
        )
        return result, log_sums[:, :, : query.shape[2]], state

    def _kernel_backward(
        self,
        grad: Tensor,
        operands: tuple[Tensor, Tensor, Tensor],
        merged: tuple[Tensor, Tensor],
        bias: Tensor | None,
        causal: bool,
        state: Any,
    ) -> tuple[Tensor, ...]:
        """One tile's terms of the three gradients. Those of the key and the value may have the query's heads."""
        dropout, scale = self._dropout, self._scale
        result, log_sums = merged
        if self._keeps_scores:
            query, key, value = (for_each_head(operand, grad.shape[1]).float() for operand in operands)
            weights = self._scores(query, key, bias, causal).sub_(log_sums[..., None]).exp_()
            kept, grad = self._kept(weights, state), grad.float()
            scores_grad = weights * (grad @ value.mT * kept - (grad * result).sum(-1, keepdim=True)) * scale
            return scores_grad @ key, scores_grad.mT @ query, (weights * kept).mT @ grad
        if grad.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, *operands, result, log_sums, 0.0, causal, attn_mask=bias, scale=scale
            )
        if self._takes_flash(bias):
            *lengths, seed, offset = state
            return aten._scaled_dot_product_flash_attention_backward(
                grad, *operands, result, log_sums, *lengths, dropout, causal, seed, offset, scale=scale
            )
        log_sums = F.pad(log_sums, (0, -log_sums.shape[2] % _LOG_SUM_ALIGNMENT), value=torch.inf)
        # This kernel takes the result's strides for granted.
        result = result.transpose(1, 2).contiguous().transpose(1, 2)
        wanted = [True, True, True, False]
        return aten._scaled_dot_product_efficient_attention_backward(
            grad,
            *_for_efficient_kernel(*operands, bias),
            result,
            log_sums,
            *state,
            dropout,
            wanted,
            causal,
            scale=scale,
        )

    def _scores(self, query: Tensor, key: Tensor, bias: Tensor | None, causal: bool) -> Tensor:
        scores = (query.float() @ for_each_head(key, query.shape[1]).float().mT).mul_(self._scale)
        if bias is not None:
            scores.add_(bias)
        if causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -torch.inf)
        return scores

    def _kept(self, like: Tensor, seed: int) -> Tensor:
        """Dropout's factor for each score."""
        kept = 1 - self._dropout
        factors = torch.empty(like.shape).bernoulli_(kept, generator=torch.Generator().manual_seed(seed))
        return factors.div_(kept) if kept else factors


def _runs(positions: range, longest: int) -> list[range]:
    return [positions[start : start + longest] for start in range(0, len(positions), longest)]


def _for_efficient_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """It needs a key and a value for each head, and a bias of the scores' full shape, which may be a view."""
    heads = query.shape[1]
    if bias is not None:
        bias = bias.expand(*query.shape[:3], key.shape[2])
    return query, for_each_head(key, heads), for_each_head(value, heads), bias


def _by_group(grad: Tensor, groups: int) -> Tensor:
    """Adds up the heads that share a key-value head."""
    if grad.shape[1] == groups:
        return grad
    return grad.unflatten(1, (groups, -1)).sum(2, dtype=torch.float32)
