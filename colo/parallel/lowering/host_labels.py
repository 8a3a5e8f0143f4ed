"""Trace a loss head's labels back to the batch, so that the host can count its targets without asking the GPU."""

from __future__ import annotations

from colo.parallel.lowering.wiring import Operand, OperandLayouts
from colo.planner.graph import Operator, Value


def label_inputs(layouts: OperandLayouts) -> dict[Operand, int]:
    """For the labels of each head that can be traced, the position of the graph's input that they are taken from."""
    graph = layouts.program.graph
    found = {}
    for op in graph.operators:
        if op.target != "colo.linear_cross_entropy":
            continue
        labels = layouts.inputs(op)[-1]
        origin = _origin(layouts, labels, op["ignored"])
        # Labels that two heads share may be traced for one of them only, if they ignore different values.
        if origin is not None and len(layouts.users[labels.value]) == 1:
            found[labels] = graph.inputs.index(origin)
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
