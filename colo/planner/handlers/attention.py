"""Scaled dot-product attention."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels.attention_tiles import TILE
from colo.kernels.context import is_balanced_by_swapping
from colo.planner.graph import Operator, Value, is_length
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, register_handler
from colo.planner.handlers.labels import Labels, broadcast, by_label
from colo.tensor import PARTIAL_GRAD, Shard
from colo.tensor.moves import Move

_FLASH_BLOCK = 128  # queries
_SEQUENCE = "split the sequence"


@register_handler("colo.attention")
class AttentionHandler(OperatorHandler):
    """A query [rows, heads, queries, width], a key and a value [rows, heads, keys, width], and a mask.

    The mask broadcasts to [rows, heads, queries, keys]. Most masks have become a rule instead: the causal flag, a
    window, a `key_mask` [rows, keys], `documents` [rows, 2, length], or packed sequences' `lengths` [rows, slots]. The
    sequence can then be split, and the operator gathers the keys and values itself. Packed sequences are priced as if
    each were one row, the worst case.
    """

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        query, key = op["query"], op["key"]
        batch: Labels = [0, "heads"] if query.ndim == 4 else range(query.ndim - 2)
        # The causal flag counts positions from 0 on every rank, so it would be wrong for a later share of the queries.
        positions = None if op["causal"] or _can_split_sequence(op) else "queries"
        like_query = [*batch, positions, None]
        like_key = [*batch, None, None]
        inputs = [like_query, broadcast(key, like_key), broadcast(op["value"], like_key)]
        if op["mask"]:
            inputs.append(broadcast(op["mask"], like_query))
        for value in op.inputs[len(inputs) :]:  # sinks, and the parts of a rule
            inputs.append(["heads"] if value is op["sinks"] else [0] + [None] * (value.ndim - 1))
        if _can_split_sequence(op):
            yield Strategy(_SEQUENCE, (Shard(2),) * 3 + (PARTIAL_GRAD,) * (len(inputs) - 3), Shard(2))
        for strategy in by_label(op, inputs, [like_query]):
            if strategy.name == "split heads" and key.shape[-3] not in (1, query.shape[-3]):
                # Grouped-query attention: a rank must have whole groups, each with its key-value head.
                yield dataclasses.replace(strategy, even=key.shape[-3])
            else:
                yield strategy

    def flops(self, site: Site) -> float:
        op = site.op
        keys: float = site.sizes.shape(op["key"])[-2]
        is_one_masked_tile = _has_rule(op) and keys <= TILE and not _sequence_axes(site) and not op["sinks"]
        if op["causal"] and not is_one_masked_tile:  # the kernels skip the scores that no query sees
            window = min(op["sliding_window"] or keys, keys)
            keys = window - window**2 / (2 * keys)
        return 2.0 * (site.numel(op["query"]) + site.numel(op.output)) * keys

    def saved(self, op: Operator) -> list[Value]:
        return [*op.inputs, op.output]

    def extra_traffic(self, site: Site) -> float:
        """A fused kernel writes no scores. But it reads a mask's element for each, and a CPU's dropout makes them."""
        op = site.op
        if not op["mask"] and not op["dropout"]:
            return 0.0
        return math.prod(site.shape(op["query"])[:-1]) * site.shape(op["key"])[-2] * site.product_itemsize

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        op = site.op
        queries = math.prod(site.shape(op["query"])[:-1])
        log_sums = 4 * queries  # all that a fused kernel keeps of the scores
        if _sequence_axes(site):
            # Backward has the whole keys and values, their gradients in fp32, and a few copies of its own queries.
            whole = _whole_keys_and_values(site) * (2 * site.product_itemsize + 4)
            return log_sums, whole + site.numel(op["query"]) * (7 * site.product_itemsize + 4)
        # On a CPU the fused kernel has no dropout and no gradient for the mask, so the scores are kept.
        scores = 4 * queries * site.shape(op["key"])[-2]
        if on_cpu and op["dropout"] > 0:
            return log_sums + 3 * scores, scores  # the probabilities, the dropout mask, and their product
        if on_cpu and op["mask"] and op["mask"].requires_grad:
            return log_sums + scores, scores
        if op["lengths"] and not on_cpu:
            # The flash kernel's backward adds up the query's gradient in fp32, with a spare block for each slot.
            sequences, heads, _, width = site.shape(op["query"])
            spare = sequences * site.shape(op["lengths"])[1] * _FLASH_BLOCK * heads * width
            return log_sums, 4 * (site.numel(op["query"]) + spare)
        return log_sums, 0

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        op = site.op
        axes = _sequence_axes(site)
        found = []
        elements: float = _whole_keys_and_values(site)
        for axis in axes:
            size = int(elements * site.product_itemsize)
            found += [(Move.ALL_GATHER, axis, size, False), (Move.ALL_GATHER, axis, size, True)]
            found.append((Move.REDUCE_SCATTER, axis, int(4 * elements), True))
            elements /= site.mesh.shape[axis]
        if axes and is_balanced_by_swapping(op["causal"], op["sliding_window"], site.sizes(op["key"].shape[2])):
            half = site.numel(op["query"]) * site.product_itemsize // 2
            for halves, backward in ((1, False), (1, False), (3, True), (1, True)):  # there and back, in each pass
                found.append((Move.ALL_TO_ALL, axes[0], halves * half, backward))
        return found

    def precision(self, op: Operator) -> str:
        return "bf16"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        axes = _sequence_axes(site)
        if not axes:
            return super().localize(site)
        split = {"axis_sizes": [site.mesh.shape[axis] for axis in axes], "length": op["key"].shape[2]}
        return op.function, {**op.arguments, **split, "group": site.group(axes)}


def _can_split_sequence(op: Operator) -> bool:
    """Whether a sequence attends to itself, under a rule."""
    query, key, value = op["query"], op["key"], op["value"]
    if op["mask"] or not query.ndim == key.ndim == value.ndim == 4 or not is_length(query.shape[2]):
        return False
    return query.shape[::2] == key.shape[::2] and key.shape[:2] == value.shape[:2]


def _has_rule(op: Operator) -> bool:
    return bool(op["key_mask"] or op["documents"])


def _sequence_axes(site: Site) -> list[int]:
    return [axis for axis, strategy in enumerate(site.strategies) if strategy.name == _SEQUENCE]


def _whole_keys_and_values(site: Site) -> int:
    """Their elements over the whole sequence, for this rank's rows and heads."""
    rows, heads, _, width = site.shape(site.op["key"])
    return rows * heads * site.sizes(site.op["key"].shape[2]) * (width + site.op["value"].shape[-1])
