"""Find the LoRA layers of a segment that a rank can run as one `adapted_linear`, since no collective lies inside."""

from __future__ import annotations

from typing import NamedTuple

from colo.parallel.lowering.wiring import OperandLayouts, SegmentCall
from colo.planner.capture.builder import made_by
from colo.planner.graph import Operator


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
        layer = _layer_ending_in(op)
        if layer and operators.issuperset(layer) and _suits_the_node(layer) and _is_one_piece(layouts, layer):
            found.update(dict.fromkeys(layer, layer))
    return found


def _layer_ending_in(total: Operator) -> LowRankLayer | None:
    if total.target != "aten.add.Tensor" or total["alpha"] != 1:
        return None
    base, up = made_by(total["self"], "colo.linear"), made_by(total["other"], "colo.linear")
    if not (base and up):
        return None
    down, scaling = made_by(up["x"], "colo.linear"), made_by(up["weight"], "aten.mul.Tensor")
    if not (down and scaling and isinstance(scaling["other"], int | float)):
        return None
    return LowRankLayer(base, down, scaling, up, total)


def _suits_the_node(layer: LowRankLayer) -> bool:
    base, down, scaling, up, _ = layer
    has_own_weights = all(weight.kind == "weight" for weight in (base["weight"], down["weight"], scaling["self"]))
    has_frozen_base = not base["weight"].requires_grad
    has_plain_factors = not (down["bias"] or up["bias"]) and up.output.shape == base.output.shape
    is_usual_form = all(op.autocasts and not op["transposed"] for op in (base, down, up)) and base["x"].kind != "weight"
    return has_own_weights and has_frozen_base and has_plain_factors and is_usual_form


def _is_one_piece(layouts: OperandLayouts, layer: LowRankLayer) -> bool:
    """Whether nothing else reads what passes between its operators, and none of that is converted on the way."""
    base, down, scaling, up, total = layer
    results = layouts.program.graph.results
    for op in (base, down, scaling, up):
        if len(layouts.users[op.output]) > 1 or op.output in results:
            return False
    x, base_weight, *_ = layouts.inputs(base)
    down_x, down_weight = layouts.inputs(down)
    inside = [base_weight, down_weight, *layouts.inputs(scaling), *layouts.inputs(up), *layouts.inputs(total)]
    return x == down_x and not any(map(layouts.is_converted, inside))
