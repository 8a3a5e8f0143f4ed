"""Fill in what the planner reads from values and operators, besides their shapes. `Value` says what each flag means."""

from __future__ import annotations

from collections import Counter

import torch

from colo.planner.capture.builder import made_by
from colo.planner.graph import Graph, Operator, Value
from colo.planner.handlers import handler_for

NARROWING = ("colo.rms_norm", "colo.rotate")  # they compute in fp32, and can write their result in 16 bits
_MOST_SECTIONS = 4  # a dim of a reshape that is longer is taken to count heads, and not things such as q, k and v


def annotate(graph: Graph) -> None:
    """Set ``varies``, ``from_batch`` and ``narrow`` on each value, name each operator, and put the fixed ones first."""
    name_counts: Counter[str] = Counter()
    for operator in graph.operators:
        _set_flags(operator, graph)
        if not operator.output.varies:  # any stage can compute it, so it belongs to no module
            operator.module = ""
            operator.block = ""
        # Such as "model.norm:mul", and "model.norm:mul#2" for the next.
        name = f"{operator.module}:{operator.family.partition('.')[2]}"
        name_counts[name] += 1
        operator.name = name if name_counts[name] == 1 else f"{name}#{name_counts[name]}"
    # Masks and position tables come first, which leaves repeated blocks alike.
    graph.operators.sort(key=lambda operator: operator.output.varies)


def _set_flags(operator: Operator, graph: Graph) -> None:
    inputs = operator.inputs
    for value in inputs:
        if not value.producer:
            value.varies = value.kind == "weight" or (value.kind == "buffer" and value.name in graph.updates)
            value.from_batch = value.kind == "input"
    varies = operator.is_random or any(value.varies for value in inputs)
    from_batch = any(value.from_batch for value in inputs)
    in_16_bits = _computes_in_16_bits(operator)
    for output in operator.outputs:
        output.varies = varies
        output.from_batch = from_batch
        output.narrow = in_16_bits and output.dtype is torch.float32 and output.ndim > 0


def _computes_in_16_bits(operator: Operator) -> bool:
    """Whether it does so under autocast."""
    if not operator.autocasts:
        return False
    if operator.target in NARROWING and operator["narrows"]:
        return True
    precision = handler_for(operator).precision(operator)
    if precision == "any":
        # One fp32 operand promotes the result, unless it is a scalar.
        floats = [value for value in operator.inputs if value.dtype.is_floating_point and value.ndim]
        return bool(floats) and all(value.narrow for value in floats)
    return precision == "bf16"


def find_sections(graph: Graph) -> None:
    """Set ``sections`` where one projection computes several things side by side, such as query, key and value."""
    for operator in graph.operators:
        whole = operator.arguments.get("self")
        if not isinstance(whole, Value) or not made_by(whole, "colo.linear"):
            continue
        if operator.family == "aten.split_with_sizes" and operator["dim"] == whole.ndim - 1:
            whole.sections = tuple(operator["split_sizes"])
        elif operator.family == "aten.reshape" and operator.output.shape[:-3] == whole.shape[:-1]:
            count = operator.output.shape[-3]  # of [..., count, heads, width]
            whole.sections = ()
            if isinstance(count, int) and count <= _MOST_SECTIONS:
                whole.sections = (whole.shape[-1] // count,) * count
        has_fixed_sizes = all(isinstance(size, int) and size for size in whole.sections)
        if len(whole.sections) < 2 or not has_fixed_sizes:
            whole.sections = ()
