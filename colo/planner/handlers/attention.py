"""Scaled dot-product attention."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, register_handler
from colo.planner.handlers.labels import Labels, broadcast, by_label

_FLASH_BLOCK = 128  # queries


@register_handler("colo.attention")
class AttentionHandler(OperatorHandler):
    """A query [rows, heads, queries, width], a key and a value [rows, heads, keys, width], and a mask.

    The mask broadcasts to [rows, heads, queries, keys]. The softmax runs over the keys, so they stay whole. Packed
    sequences have `lengths` [rows, slots] in its place. They are priced as if each were one row, the worst case.
    """

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        query, key = op["query"], op["key"]
        batch: Labels = [0, "heads"] if query.ndim == 4 else range(query.ndim - 2)
        # The causal flag counts positions from 0 on every rank, so it would be wrong for a later share of the queries.
        positions = None if op["causal"] else "queries"
        like_query = [*batch, positions, None]
        like_key = [*batch, None, None]
        inputs = [like_query, broadcast(key, like_key), broadcast(op["value"], like_key)]
        if op["mask"]:
            inputs.append(broadcast(op["mask"], like_query))
        if op["lengths"]:
            inputs.append([0, None])
        for strategy in by_label(op, inputs, [like_query]):
            if strategy.name == "split heads" and key.shape[-3] not in (1, query.shape[-3]):
                # Grouped-query attention: a rank must have whole groups, each with its key-value head.
                yield dataclasses.replace(strategy, even=key.shape[-3])
            else:
                yield strategy

    def flops(self, site: Site) -> float:
        op = site.op
        keys = site.shape(op["key"])[-2]
        return 2.0 * (site.numel(op["query"]) + site.numel(op.output)) * keys

    def saved(self, op: Operator) -> list[Value]:
        return [*op.inputs, op.output]

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        op = site.op
        queries = math.prod(site.shape(op["query"])[:-1])
        log_sums = 4 * queries  # all that a fused kernel keeps of the scores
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

    def precision(self, op: Operator) -> str:
        return "bf16"
