"""Trace a loss head's labels back to the batch, so that the host can count its targets without asking the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from colo.kernels import hints
from colo.parallel.lowering.wiring import Operand, OperandLayouts
from colo.planner.graph import Operator, Value


class TracedLabels(NamedTuple):
    """A head's labels, which have no more targets than one of the graph's inputs has."""

    labels: Operand
    ignored: int
    input_position: int

    def note_bound(self, labels: Tensor, batch: Sequence[Tensor]) -> None:
        origin = batch[self.input_position]
        if origin.is_cpu and not labels.is_cpu:
            hints.note_most_targets(labels, self.ignored, int(origin.ne(self.ignored).sum()))


def traced_labels(layouts: OperandLayouts) -> list[TracedLabels]:
    """Those of each head whose labels can be traced."""
    graph = layouts.program.graph
    found = []
    for op in graph.operators:
        if op.target == "colo.linear_cross_entropy":
            labels = layouts.inputs(op)[-1]
            if origin := _origin(layouts, labels, op["ignored"]):
                found.append(TracedLabels(labels, op["ignored"], graph.inputs.index(origin)))
    return found


def _origin(layouts: OperandLayouts, operand: Operand, ignored: int) -> Value | None:
    """The input, if no step on the way from it can add a target to this rank's share."""
    while not layouts.is_converted(operand):  # a conversion may bring in other ranks' rows
        value = operand.value
        if value.producer is None:
            return value if value.kind == "input" else None
        source = _source_of_targets(value.producer, ignored)
        if source is None:
            return None
        operand = layouts.inputs(value.producer)[value.producer.inputs.index(source)]
    return None


def _source_of_targets(op: Operator, ignored: int) -> Value | None:
    """The argument whose elements the result has, each at most once, if all its other elements are ignored."""
    if op.family in ("aten.slice", "aten.reshape", "aten.transpose"):
        return op["self"]
    if op.family == "aten.pad" and op["mode"] == "constant" and op["value"] == ignored:
        return op["self"]
    if op.family == "aten.slice_scatter":
        filling = op["self"].producer
        if filling and filling.family == "aten.full" and filling["fill_value"] == ignored:
            return op["src"]
    return None
