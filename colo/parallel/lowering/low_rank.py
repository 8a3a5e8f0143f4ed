"""Find the LoRA layers of a segment that a rank can run as one `adapted_linear`, since no collective lies inside."""

from __future__ import annotations

from typing import Any, NamedTuple

from colo.parallel.lowering.wiring import OperandLayouts, SegmentCall
from colo.planner.graph import Operator, Value


class LowRankLayer(NamedTuple):
    """Its operators, as `planner.capture.fusions.low_rank_apart` leaves them: base(x) + up(down(x), scaling(B))."""

    base: Operator
    down: Operator
    scaling: Operator
    up: Operator
    total: Operator


def low_rank_layers(layouts: OperandLayouts, call: SegmentCall) -> dict[Operator, LowRankLayer]:
    """For each operator that is part of such a layer, the layer."""
    found = {}
    operators = set(call.segment.operators)
    for op in call.segment.operators:
        layer = _layer_ending_in(layouts, op)
        if layer and operators.issuperset(layer):
            found.update(dict.fromkeys(layer, layer))
    return found


def _layer_ending_in(layouts: OperandLayouts, total: Operator) -> LowRankLayer | None:
    if total.target != "aten.add.Tensor" or total["alpha"] != 1:
        return None
    results = layouts.program.graph.results

    def made_by(value: Any, target: str) -> Operator | None:
        """If nothing else reads the value."""
        is_private = isinstance(value, Value) and len(layouts.users[value]) == 1 and value not in results
        if is_private and value.producer and value.producer.target == target and value.producer.autocasts:
            return value.producer
        return None

    base, up = made_by(total["self"], "colo.linear"), made_by(total["other"], "colo.linear")
    if not (base and up):
        return None
    down, scaling = made_by(up["x"], "colo.linear"), made_by(up["weight"], "aten.mul.Tensor")
    if not (down and scaling and isinstance(scaling["other"], int | float)) or down["bias"] or up["bias"]:
        return None

    weights = base["weight"], down["weight"], scaling["self"]
    if any(weight.kind != "weight" for weight in weights) or base["weight"].requires_grad or base["x"].kind == "weight":
        return None
    if any(op["transposed"] for op in (base, down, up)) or base.output.shape != up.output.shape:
        return None
    x, base_weight, *_ = layouts.inputs(base)
    down_x, down_weight = layouts.inputs(down)
    inside = [base_weight, down_weight, *layouts.inputs(scaling), *layouts.inputs(up), *layouts.inputs(total)]
    if x != down_x or any(map(layouts.is_converted, inside)):
        return None
    return LowRankLayer(base, down, scaling, up, total)
