"""Cut a graph into the runs of operators that are planned alike, recomputed, compiled and placed on stages."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from colo.planner.graph import Graph, Operator, Value, substitute


@dataclass(eq=False)
class Segment:
    """A call of a block, or a stretch between blocks that starts where another module's weight is used."""

    name: str  # the module that starts it
    is_block: bool
    operators: list[Operator] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # what it reads and does not make, in order of first use
    kind: int = 0  # segments of one kind have the same operators on the same shapes

    @property
    def has_weights(self) -> bool:
        return any(value.kind == "weight" for value in self.inputs)


def find_segments(graph: Graph, tell_apart: Callable[[Value], Hashable] = lambda _: None) -> list[Segment]:
    """The first segment has the operators that depend on no weight, and may be empty."""
    segments, block = [Segment("", False)], None
    for operator in graph.operators:
        if operator.output.varies:
            current, has_weight = segments[-1], any(value.kind == "weight" for value in operator.inputs)
            name = operator.block.partition("@")[0] or operator.module
            moved_on = not operator.block and has_weight and name != current.name
            if operator.block != block or moved_on:
                segments.append(Segment(name if operator.block or has_weight else "", bool(operator.block)))
            block = operator.block
        segments[-1].operators.append(operator)
    kinds: dict[str, int] = {}
    for number, segment in enumerate(segments):
        description = _describe(segment, tell_apart)
        segment.kind = kinds.setdefault(description if segment.is_block else str(number), number)
    return segments


def _describe(segment: Segment, tell_apart: Callable[[Value], Hashable]) -> str:
    numbers: dict[Value, int] = {}
    facts: list[Any] = []

    def number(item: Any) -> Any:
        if isinstance(item, Value) and item not in numbers:
            numbers[item] = len(numbers)
            segment.inputs.append(item)
            weight = (tell_apart(item),) if item.kind == "weight" else ()
            facts.append((item.shape, item.dtype, item.requires_grad, item.narrow, item.sections, weight))
        return f"%{numbers[item]}" if isinstance(item, Value) else item

    for operator in segment.operators:
        facts.append((operator.target, substitute(operator.arguments, number), operator.autocasts))
        for output in operator.outputs:
            numbers[output] = len(numbers)
            facts.append((output.shape, output.dtype, output.sections))
    return repr(facts)
