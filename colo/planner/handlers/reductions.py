"""Operators that combine the elements along some dims: sums, maxima, softmax, losses and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels import operators as kernels
from colo.planner.graph import Operator, Value, signature
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, aten, register_handler
from colo.planner.handlers.labels import Labels, all_but, broadcast, by_label, remaining

_SUMS = ("aten.sum", "aten.mean")
_REDUCTION_MEAN = 1  # aten's number for reduction="mean"


def _working_dims(op: Operator) -> list[int]:
    """The dims of its first input that an operator works along, counted from 0. They are all, if it names none."""
    ndim = op.inputs[0].ndim
    if ndim == 0:
        return []
    named = None
    if "dim" in signature(op.target):
        named = op["dim"]
    elif "dims" in signature(op.target):
        named = op["dims"]
    if isinstance(named, int):
        return [named % ndim]
    if named:
        return [dim % ndim for dim in named]
    return list(range(ndim))


@register_handler(
    *aten("sum mean amax amin max min argmax argmin any all prod var std var_mean logsumexp"),
    *aten("linalg_vector_norm norm count_nonzero"),
)
class ReductionHandler(OperatorHandler):
    """The dims that are kept can be split. So can those that a sum or a mean reduces, which gives partial sums."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x = op.inputs[0]
        kept = all_but(x, *_working_dims(op))
        output = kept if op.output.ndim == x.ndim else remaining(kept)
        outputs = [output] * len(op.outputs)
        if op.family in _SUMS and op["dtype"] is None:
            return by_label(op, [range(x.ndim)], outputs)
        return by_label(op, [kept], outputs)

    def saved(self, op: Operator) -> list[Value]:
        if op.family in _SUMS:
            return []
        return op.inputs

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        x = op.inputs[0]
        dims = _working_dims(op)
        if op.family == "aten.mean" and any(site.axes(x, dim) for dim in dims):
            # Each rank divides by the count of the whole tensor, so that the ranks' results add up to the mean.
            count = math.prod(site.sizes(x.shape[dim]) for dim in dims)
            return kernels.share_of_mean, {"x": x, "dims": dims, "keepdim": op.output.ndim == x.ndim, "count": count}
        return super().localize(site)


@register_handler(
    *aten("softmax log_softmax _softmax _log_softmax _safe_softmax cumsum cumprod cummax logcumsumexp"),
    *aten("sort argsort topk flip roll diff glu"),
)
class AlongDimsHandler(OperatorHandler):
    """The output has the input's dims, and those that the operator works along stay whole."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        labels = all_but(op.inputs[0], *_working_dims(op))
        return by_label(op, [broadcast(value, labels) for value in op.inputs], [labels] * len(op.outputs))

    def saved(self, op: Operator) -> list[Value]:
        return op.outputs[-1:]  # a softmax's result, or a sort's indices


@register_handler("colo.cross_entropy")
class CrossEntropyHandler(OperatorHandler):
    """The summed loss of logits [..., classes] and labels [...]. The softmax needs all classes on one rank."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows = range(op["labels"].ndim)
        return by_label(op, [[*rows, None], rows], [[]])

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        fp32_logits = 4.0 * site.numel(site.op["logits"])
        return 0.0, fp32_logits


@register_handler(*aten("cross_entropy_loss nll_loss_nd nll_loss"))
class ClassLossHandler(OperatorHandler):
    """The losses that do not become "colo.cross_entropy", such as those with class weights or soft labels."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        # Their mean has a divisor of its own, which a rank cannot know from its rows.
        if op["reduction"] == _REDUCTION_MEAN or op["self"].ndim <= 1:
            return
        inputs = [_rows_only(op["self"]), _rows_only(op["target"])]
        if op["weight"]:
            inputs.append([None])
        yield from by_label(op, inputs, [_rows_only(op.output)])


def _rows_only(value: Value) -> Labels:
    return all_but(value, *range(1, value.ndim))


@register_handler(
    *aten("max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"),
    *aten("avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"),
    *aten("upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d"),
)
class PoolingHandler(OperatorHandler):
    """Of [rows, channels, *space], the rows and the channels can be split."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        spatial_dims = int(op.family[-2])  # the name ends in 1d, 2d or 3d
        labels = all_but(op.output, *range(-spatial_dims, 0))
        return by_label(op, [labels], [labels] * len(op.outputs))
