"""Attention with sinks, which a model spells out because torch's own has none. So it would keep every score.

A sink is one more score for each head, which takes its share of the softmax and has no value.
"""

from __future__ import annotations

import torch

from colo.planner.capture.builder import made_by
from colo.planner.capture.rewriter import Rewriter, either_order
from colo.planner.graph import Graph, Operator, Value


def attention_with_sinks(build: Rewriter, operator: Operator) -> Value | None:
    """dropout(softmax(cat(query @ key.T * scale + mask, sinks))[..., :-1]) @ value"""
    if operator.family != "aten.matmul" or operator.output.ndim != 4:
        return None
    weights, value = operator.inputs
    dropout = 0.0
    if dropping := build.sole_use(weights, "aten.dropout"):
        weights, dropout = dropping["input"], dropping["p"]
    without_sinks = build.sole_use(weights, "aten.slice")
    if not without_sinks or _arguments(without_sinks, "start", "end", "step") != (0, -1, 1):
        return None
    softmax = build.sole_use(without_sinks["self"], "aten.softmax")
    joined = softmax and made_by(_before_shifting(softmax["self"]), "aten.cat")
    if not (softmax and joined) or len(joined.inputs) != 2:
        return None
    if any(each["dim"] % 4 != 3 for each in (without_sinks, softmax, joined)):
        return None

    scores, sinks = joined.inputs[0], _one_for_each_head(joined.inputs[1])
    for scaled, added in either_order(build.sole_use(scores, "aten.add")):
        mask = _hiding_mask(build.graph, added)
        for products, scale in either_order(build.sole_use(scaled, "aten.mul")):
            product = build.sole_use(products, "aten.matmul")
            if not (product and mask and sinks and isinstance(scale, float)):
                continue
            query, keys = product.inputs
            if query.ndim == keys.ndim == value.ndim == 4 and query.shape[:2] == keys.shape[:2] == value.shape[:2]:
                operands = {"query": query, "key": build.permute(keys, [0, 1, 3, 2]), "value": value, "mask": mask}
                options = {"dropout": dropout, "causal": False, "scale": scale, "sinks": sinks}
                return build.emit("colo.attention", operator.output.shape, value.dtype, **operands, **options)
    return None


def _arguments(operator: Operator, *names: str) -> tuple[object, ...]:
    return tuple(operator[name] for name in names)


def _before_shifting(scores: Value) -> Value:
    """A softmax is the same with each row's largest score taken off, as models do for the sake of 16 bits."""
    shift = made_by(scores, "aten.sub.Tensor")
    largest = shift and shift["alpha"] == 1 and made_by(shift["other"], "aten.max.dim")
    if shift and largest and largest["self"] is shift["self"] and largest["dim"] % 4 == 3 and largest["keepdim"]:
        return shift["self"] if shift["other"] is largest.output else scores
    return scores


def _one_for_each_head(column: Value) -> Value | None:
    """The vector [heads], if ``column`` [rows, heads, queries, 1] repeats it."""
    expand = made_by(column, "aten.expand")
    reshape = expand and made_by(expand["self"], "aten.reshape")
    if reshape and column.shape[3] == 1 and reshape.output.shape == (1, column.shape[1], 1, 1):
        return reshape["self"] if reshape["self"].ndim == 1 else None
    return None


def _hiding_mask(graph: Graph, added: object) -> Value | None:
    """The boolean mask, if ``added`` is 0 where that holds, and elsewhere so low that it hides a score."""
    choice = made_by(added, "aten.where.ScalarOther")
    if not choice or choice["other"] > torch.finfo(torch.float32).min / 2 or choice["self"].ndim:
        return None
    zero = choice["self"]
    if filled := made_by(zero, "aten.full"):
        is_zero = filled["fill_value"] == 0
    else:
        is_zero = zero.kind == "constant" and graph.constants[zero.name].item() == 0
    return choice["condition"] if is_zero else None
