"""Normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from colo.planner.graph import Operator
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, aten, register_handler
from colo.planner.handlers.labels import all_but, by_label, unsplit
from colo.tensor import PARTIAL_GRAD, REPLICATED, Shard
from colo.tensor.moves import Move


@register_handler("colo.rms_norm", *aten("layer_norm rms_norm group_norm instance_norm"))
class NormHandler(OperatorHandler):
    """The dims that statistics are taken over stay whole, and so do the weight and the bias."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x, *parameters = op.inputs
        if op.family in ("aten.group_norm", "aten.instance_norm"):
            first_whole_dim = 1
        elif op.family == "colo.rms_norm":
            first_whole_dim = x.ndim - 1
        else:
            first_whole_dim = x.ndim - len(op["normalized_shape"])
        labels = all_but(x, *range(first_whole_dim, x.ndim))
        return by_label(op, [labels, *map(unsplit, parameters)], [labels])


@register_handler("colo.batch_norm", "aten.batch_norm")
class BatchNormHandler(OperatorHandler):
    """Batch norm of [rows, channels, ...]. Its other inputs are vectors of [channels].

    "colo.batch_norm" is the form that trains running statistics, whose new values are its other outputs. Ranks that
    split its rows pool their statistics, so the result is that of the whole micro-batch.
    """

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        vectors = len(op.inputs) - 1
        updates = len(op.outputs) - 1
        # In training, aten's form would take statistics of this rank's rows only.
        if op.family == "colo.batch_norm" or not op["training"]:
            yield Strategy("split dim 0", (Shard(0), *[PARTIAL_GRAD] * vectors), [Shard(0), *[REPLICATED] * updates])
        yield Strategy("split channels", (Shard(1), *[Shard(0)] * vectors), [Shard(1), *[Shard(0)] * updates])

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        if not _pooled_axes(site):
            return 0.0, 0.0
        two_fp32_temporaries = 8.0 * site.numel(site.op.output)
        return 0.0, two_fp32_temporaries

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        vector_bytes = 4 * site.shape(site.op.output)[1]
        for_one_statistic = []
        for axis in _pooled_axes(site):
            for_one_statistic.append((Move.ALL_REDUCE, axis, vector_bytes, False))
            if site.op.inputs[0].requires_grad:
                for_one_statistic.append((Move.ALL_REDUCE, axis, vector_bytes, True))
        return for_one_statistic * 2  # the mean, and then the variance

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        axes = _pooled_axes(site)
        if not axes:
            return super().localize(site)
        rows, _, *space = site.sizes.shape(site.op.output)
        return site.op.function, {**site.op.arguments, "group": site.group(axes), "count": rows * math.prod(space)}


def _pooled_axes(site: Site) -> tuple[int, ...]:
    """The mesh axes whose ranks pool their statistics."""
    if site.op.family == "colo.batch_norm":
        return site.axes(site.op.output, 0)
    return ()
