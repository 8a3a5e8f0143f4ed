"""The operators whose weight has a row for each token: the embedding, and the output projection with its loss."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels.embedding import Window
from colo.kernels.loss_head import chunk_rows
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, register_handler
from colo.planner.handlers.labels import Labels, by_label
from colo.tensor import PARTIAL_SUM, REPLICATED
from colo.tensor.moves import Move

# A logit is written, searched, turned into a softmax and then a gradient. This is a third of that, as it counts thrice.
_BYTES_FOR_EACH_LOGIT = 8


def _window(site: Site) -> Window | None:
    """This rank's part of the vocabulary, or None if it has all of it."""
    weight = site.op["weight"]
    if not site.axes(weight, 0):
        return None
    return Window(start=site.start(weight, 0), length=site.shape(weight)[0], total=weight.shape[0])


def _rows(site: Site) -> int:
    """How many positions this rank projects."""
    return math.prod(site.shape(site.op["x"])[:-1])


def _gathers_for_each_row(site: Site, row_bytes: list[int]) -> list[tuple[Move, int, int, bool]]:
    """The messages of a head whose vocabulary is split: one for each size, with that many bytes for each position."""
    gathers = []
    senders = 1  # each axis gathers what the axes before it have gathered
    for axis in site.axes(site.op["weight"], 0):
        senders *= site.mesh.shape[axis]
        for size in row_bytes:
            gathers.append((Move.ALL_GATHER, axis, size * _rows(site) * senders, False))
    return gathers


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
        inputs = [*_head_labels(rows, op["bias"]), rows]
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
        return 2.0 * _rows(site) * classes * features

    def extra_traffic(self, site: Site) -> float:
        return _BYTES_FOR_EACH_LOGIT * _rows(site) * site.shape(site.op["weight"])[0]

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
        return weight_gradient, 1.5 * logits  # the logits, and their gradient in 16 bits

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        # For each row an fp32 log-sum-exp, and for the argmax a logit and its class in fp64.
        row_bytes = [4] if len(site.op.outputs) == 1 else [4, 16]
        return _gathers_for_each_row(site, row_bytes)

    def precision(self, op: Operator) -> str:
        return "bf16"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        axes = site.axes(site.op["weight"], 0)
        group = site.group(axes) if axes else None
        return site.op.function, {**site.op.arguments, "window": _window(site), "group": group}


def _head_labels(rows: Labels, bias: Value | None) -> list[Labels]:
    """Those of x, a weight and a bias, if there is one."""
    labels: list[Labels] = [[*rows, None], ["vocabulary", None]]
    if bias:
        labels.append(["vocabulary"])
    return labels


@register_handler("colo.linear_log_probs")
class LogProbsHandler(FusedHeadHandler):
    """As the fused head, with a result for each label. Of a split vocabulary, the rank with the label gives it."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows = range(op["labels"].ndim)
        return by_label(op, [*_head_labels(rows, op["bias"]), rows], [rows])

    def flops(self, site: Site) -> float:
        # A weight that trains costs a fourth product beside the usual three, as backward makes the logits again.
        return super().flops(site) * (4 / 3 if site.op["weight"].requires_grad else 1)

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        weight = site.op["weight"]
        logits = 4 * chunk_rows(_rows(site), weight.shape[0], on_cpu) * site.shape(weight)[0]
        weight_gradient = 4 * site.numel(weight) if weight.requires_grad else 0
        x_gradient = 4 * site.numel(site.op["x"]) if site.op["x"].requires_grad else 0
        return x_gradient, weight_gradient + (1 if on_cpu else 1.5) * logits


@register_handler("colo.linear_divergence")
class DivergenceHandler(FusedHeadHandler):
    """Two heads, a student's and a teacher's, whose vocabularies are split alike."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows = range(op["counted"].ndim)
        inputs = [*_head_labels(rows, op["bias"]), *_head_labels(rows, op["teacher_bias"]), rows]
        return by_label(op, inputs, [[]])

    def flops(self, site: Site) -> float:
        # The price triples this for backward, which the teacher has none of.
        return super().flops(site) + 2.0 * _rows(site) * site.numel(site.op["teacher_weight"]) / 3

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        weight = site.op["weight"]
        logits = 4 * chunk_rows(_rows(site), 2 * weight.shape[0], on_cpu) * site.shape(weight)[0]
        return 4 * site.numel(weight) if weight.requires_grad else 0, 4 * logits

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        return _gathers_for_each_row(site, [4, 4])
