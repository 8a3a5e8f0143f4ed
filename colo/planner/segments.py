"""Cut a graph into segments: the runs of operators that are planned alike, recomputed, compiled and put on stages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from colo.planner.graph import Graph, Operator, Value, substitute


@dataclass(eq=False)
class Segment:
    """One call of a repeated block, or a stretch between blocks that starts where another module's weight is used."""

    name: str  # the module that starts it, or "" for a stretch that starts with no weight
    is_block: bool
    operators: list[Operator] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # what it reads and does not make, in order of first use
    is_attention: bool = False  # it is a block's attention, which stays while the rest of the block is recomputed
    kind: int = 0  # the index of the first segment that has the same operators on the same shapes

    @property
    def may_be_recomputed(self) -> bool:
        return self.is_block and not self.is_attention

    @property
    def has_weights(self) -> bool:
        return any(value.kind == "weight" for value in self.inputs)


def find_segments(
    graph: Graph, tell_apart: Callable[[Value], Hashable] = lambda _: None, keeps_attention: bool = False
) -> list[Segment]:
    """The graph's segments, in order. The first has the leading operators that depend on no weight, and may be empty.

    Blocks are of one kind only if ``tell_apart`` also gives the same for each of their weights. Where
    recomputation ``keeps_attention``, a block is several segments: each attention, and what lies between.
    """
    segments = _cut(graph)
    if keeps_attention:
        segments = [part for segment in segments for part in _around_attention(segment)]
    first_with: dict[str, int] = {}
    for number, segment in enumerate(segments):
        segment.inputs = _inputs_of(segment)
        segment.kind = number
        if segment.is_block:
            segment.kind = first_with.setdefault(_structure(segment, tell_apart), number)
    return segments


def _cut(graph: Graph) -> list[Segment]:
    segments = [Segment("", is_block=False)]
    block = None  # the call of a block that the last segment is, or "" between blocks
    for operator in graph.operators:
        # What depends on no weight, such as a mask, can be computed on any stage, and so never starts a segment.
        if operator.output.varies:
            if operator.block:
                if operator.block != block:
                    name = operator.block.partition("@")[0]  # without the number of the call
                    segments.append(Segment(name or operator.module, is_block=True))
            elif any(value.kind == "weight" for value in operator.inputs):
                if block != "" or operator.module != segments[-1].name:
                    segments.append(Segment(operator.module, is_block=False))
            elif block != "":
                segments.append(Segment("", is_block=False))
            block = operator.block
        segments[-1].operators.append(operator)
    return segments


def _around_attention(segment: Segment) -> list[Segment]:
    if not segment.is_block:
        return [segment]
    parts = []
    for is_attention, operators in itertools.groupby(segment.operators, lambda op: op.target == "colo.attention"):
        parts.append(Segment(segment.name, True, list(operators), is_attention=is_attention))
    return parts


def _inputs_of(segment: Segment) -> list[Value]:
    inputs = []
    seen: set[Value] = set()
    for operator in segment.operators:
        for value in operator.inputs:
            if value not in seen:
                seen.add(value)
                inputs.append(value)
        seen.update(operator.outputs)
    return inputs


def _structure(segment: Segment, tell_apart: Callable[[Value], Hashable]) -> str:
    """A text that is the same for two segments only if one plan serves both. Values appear by number, not by name."""
    numbers: dict[Value, int] = {}
    facts: list[Any] = []
    for value in segment.inputs:
        numbers[value] = len(numbers)
        facts.append((value.shape, value.dtype, value.requires_grad, value.narrow, value.sections))
        if value.kind == "weight":
            facts.append(("weight", tell_apart(value)))

    def numbered(argument: Any) -> Any:
        return f"%{numbers[argument]}" if isinstance(argument, Value) else argument

    for operator in segment.operators:
        facts.append((operator.target, substitute(operator.arguments, numbered), operator.autocasts))
        for output in operator.outputs:
            numbers[output] = len(numbers)
            facts.append((output.shape, output.dtype, output.sections))
    return repr(facts)
