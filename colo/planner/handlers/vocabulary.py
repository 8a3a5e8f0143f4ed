"""The two operators whose weight has a row for each token: the embedding, and the output projection with its loss."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels.embedding import Window
from colo.kernels.loss_head import chunk_rows
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, register_handler
from colo.planner.handlers.labels import Labels, by_label
from colo.tensor import PARTIAL_SUM, REPLICATED
from colo.tensor.moves import Move

_SOFTMAX_AS_FEATURES = 40  # the softmax costs each logit about as much as this many more features would


def _window(site: Site) -> Window | None:
    """This rank's part of the vocabulary, or None if it has all of it."""
    weight = site.op["weight"]
    if not site.axes(weight, 0):
        return None
    return Window(start=site.start(weight, 0), length=site.shape(weight)[0], total=weight.shape[0])


@register_handler("colo.embedding")
class EmbeddingHandler(OperatorHandler):
    """With the vocabulary split, a rank gives zeros for the ids that it lacks, so the outputs are partial sums."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows = range(op["ids"].ndim)
        return by_label(op, [["vocabulary", "features"], rows], [[*rows, "features"]])

    def saved(self, op: Operator) -> list[Value]:
        return [op["ids"]]

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        return site.op.function, {**site.op.arguments, "window": _window(site)}


@register_handler("colo.linear_cross_entropy", "colo.linear_cross_entropy_argmax")
class FusedHeadHandler(OperatorHandler):
    """The summed loss of x [..., features], a weight [vocabulary, features], a bias and labels [...].

    With the vocabulary split, the ranks exchange a log-sum-exp for each target, and never their logits. Where the
    operator also gives each row's likeliest class, they exchange their best one too, and all of them have the answer.
    """

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows = range(op["labels"].ndim)
        inputs: list[Labels] = [[*rows, None], ["vocabulary", None]]
        if op["bias"]:
            inputs.append(["vocabulary"])
        inputs.append(rows)
        if len(op.outputs) == 1:
            yield from by_label(op, inputs, [[]])
            return
        for strategy in by_label(op, inputs, [[], rows]):
            if strategy.output == [PARTIAL_SUM, PARTIAL_SUM]:  # the vocabulary is split
                yield dataclasses.replace(strategy, output=[PARTIAL_SUM, REPLICATED])
            else:
                yield strategy

    def flops(self, site: Site) -> float:
        classes, features = site.shape(site.op["weight"])
        return 2.0 * site.numel(site.op["labels"]) * classes * (features + _SOFTMAX_AS_FEATURES)

    def saved(self, op: Operator) -> list[Value]:
        return [op["x"]]

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        weight = site.op["weight"]
        rows = site.numel(site.op["labels"])
        rows_per_chunk = chunk_rows(rows, weight.shape[0], on_cpu)
        logits = 4 * rows_per_chunk * site.shape(weight)[0]
        weight_gradient = 4 * site.numel(weight) if weight.requires_grad else 0
        if rows <= rows_per_chunk:  # a lone chunk is kept, and backward makes the weight's gradient from it
            return logits, weight_gradient
        if on_cpu:  # where the softmax works in place
            return weight_gradient, logits
        return weight_gradient, 2.5 * logits  # the logits, their softmax, and a 16-bit copy of that

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        # For each row an fp32 log-sum-exp, and for the argmax a logit and its class in fp64.
        row_bytes = [4] if len(site.op.outputs) == 1 else [4, 16]
        rows = site.numel(site.op["labels"])
        gathers = []
        senders = 1  # each axis gathers what the axes before it have gathered
        for axis in site.axes(site.op["weight"], 0):
            senders *= site.mesh.shape[axis]
            for size in row_bytes:
                gathers.append((Move.ALL_GATHER, axis, size * rows * senders, False))
        return gathers

    def precision(self, op: Operator) -> str:
        return "bf16"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        axes = site.axes(site.op["weight"], 0)
        group = site.group(axes) if axes else None
        return site.op.function, {**site.op.arguments, "window": _window(site), "group": group}
