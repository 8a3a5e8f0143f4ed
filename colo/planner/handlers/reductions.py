"""Operators that combine the elements along some dims: reductions, normalisation, softmax, losses and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels import operators as kernels
from colo.planner.graph import Operator, Value, signature
from colo.planner.handlers.base import (
    OperatorHandler,
    Site,
    Strategy,
    all_but,
    aten,
    broadcast,
    by_label,
    register_handler,
)
from colo.tensor import PARTIAL_GRAD, REPLICATED, Shard
from colo.tensor.moves import Move


def _dims(op: Operator) -> list[int]:
    """The dims that an operator works along: all, if it names none."""
    ndim = op.inputs[0].ndim
    given = next((op[name] for name in ("dim", "dims") if name in signature(op.target)), None)
    if isinstance(given, int):
        return [given % ndim] if ndim else []
    return [dim % ndim for dim in given] if given and ndim else list(range(ndim))


@register_handler(*aten("sum mean amax amin max min argmax argmin any all prod var std var_mean logsumexp"))
@register_handler(*aten("linalg_vector_norm norm count_nonzero"))
class ReductionHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x, dims = op.inputs[0], _dims(op)
        adds_up = op.family in ("aten.sum", "aten.mean") and op["dtype"] is None
        kept = all_but(x, *dims)
        output = kept if op.output.ndim == x.ndim else [dim for dim in kept if dim is not None]
        return by_label(op, [range(x.ndim) if adds_up else kept], [output] * len(op.outputs))

    def saved(self, op: Operator) -> list[Value]:
        return [] if op.family in ("aten.sum", "aten.mean") else op.inputs

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        x, dims = op.inputs[0], _dims(op)
        if op.family != "aten.mean" or not any(site.axes(x, dim) for dim in dims):
            return super().localize(site)
        count = math.prod(site.sizes(x.shape[dim]) for dim in dims)
        return kernels.share_of_mean, {"x": x, "dims": dims, "keepdim": op.output.ndim == x.ndim, "count": count}


@register_handler(*aten("softmax log_softmax _softmax _log_softmax _safe_softmax cumsum cumprod cummax logcumsumexp"))
@register_handler(*aten("sort argsort topk flip roll diff glu"))
class AlongDimsHandler(OperatorHandler):
    """The output has the input's dims, and those that the operator works along stay whole."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        labels = all_but(op.inputs[0], *_dims(op))
        return by_label(op, [broadcast(value, labels) for value in op.inputs], [labels] * len(op.outputs))

    def saved(self, op: Operator) -> list[Value]:
        return op.outputs[-1:]


@register_handler("colo.rms_norm", *aten("layer_norm rms_norm group_norm instance_norm"))
class NormHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x = op.inputs[0]
        by_row = op.family in ("aten.group_norm", "aten.instance_norm")
        free = 1 if by_row else x.ndim - len(op.arguments.get("normalized_shape", [0]))
        labels = all_but(x, *range(free, x.ndim))
        return by_label(op, [labels, *([None] * value.ndim for value in op.inputs[1:])], [labels])


@register_handler("colo.batch_norm", "aten.batch_norm")
class BatchNormHandler(OperatorHandler):
    """In training, ranks that split the rows pool their statistics, so the result is that of the whole micro-batch."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        vectors, updates = len(op.inputs) - 1, len(op.outputs) - 1
        if updates or not op["training"]:
            yield Strategy("split dim 0", (Shard(0), *[PARTIAL_GRAD] * vectors), [Shard(0), *[REPLICATED] * updates])
        yield Strategy("split channels", (Shard(1), *[Shard(0)] * vectors), [Shard(1), *[Shard(0)] * updates])

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        return 0.0, 8.0 * site.numel(site.op.output) * bool(self._pooled_axes(site))

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        size, passes = 4 * site.shape(site.op.output)[1], (False, True)[: 1 + site.op.inputs[0].requires_grad]
        return [(Move.ALL_REDUCE, axis, size, backward) for axis in self._pooled_axes(site) for backward in passes] * 2

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        if not (axes := self._pooled_axes(site)):
            return super().localize(site)
        rows, _, *space = site.sizes.shape(site.op.output)
        return site.op.function, {**site.op.arguments, "group": site.group(axes), "count": rows * math.prod(space)}

    def _pooled_axes(self, site: Site) -> tuple[int, ...]:
        return site.axes(site.op.output, 0) if len(site.op.outputs) > 1 else ()


@register_handler("colo.cross_entropy")
class CrossEntropyHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows = range(op["labels"].ndim)
        return by_label(op, [[*rows, None], rows], [[]])

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        return 0.0, 4.0 * site.numel(site.op["logits"])


@register_handler(*aten("cross_entropy_loss nll_loss_nd nll_loss"))
class ClassLossHandler(OperatorHandler):
    """With class weights or soft labels. Their mean has its own divisor, so it stays whole."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        if op["reduction"] != 1 and op["self"].ndim > 1:
            first = [[0, *[None] * (value.ndim - 1)][: value.ndim] for value in (*op.inputs[:2], op.output)]
            yield from by_label(op, first[:2] + [[None]] * bool(op["weight"]), first[2:])


@register_handler(
    *(f"aten.{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("max", "avg") for n in (1, 2, 3))
)
@register_handler(
    *aten("upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d")
)
class PoolingHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        space = int(op.family[-2])
        labels = all_but(op.output, *range(-space, 0))
        return by_label(op, [labels], [labels] * len(op.outputs))
