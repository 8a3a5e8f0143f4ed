"""Which values, in which layouts, pass between a program's segments and stages. None of it depends on sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from colo.planner.graph import Operator, Value
from colo.planner.handlers import Site, handler_for
from colo.planner.handlers.base import rounds_its_operands
from colo.planner.program import Program, result_layout, source_layout, stages_using, whole_layout
from colo.planner.segments import Segment
from colo.tensor.spec import Layout


class Operand(NamedTuple):
    """A value of the graph in one layout. At run time it is one local tensor."""

    value: Value
    layout: Layout


class CodeKey(NamedTuple):
    """Calls with equal keys can run the same function, as most of a transformer's blocks do."""

    segment_kind: int
    returned: tuple[bool, ...]  # for each operand that the segment makes
    converted: tuple[bool, ...]  # for each weight that it reads, whether it comes as a tensor in another layout


@dataclass
class SegmentCall:
    """One segment's turn in a stage."""

    number: int  # of the segment in the program
    segment: Segment
    operands: list[Operand]  # its caller converts them, so that segments can share a conversion
    results: list[Operand]
    last_uses: set[Operand]  # what no later call reads, and can be freed
    recomputed: bool
    code_key: CodeKey


class OperandLayouts:
    """The layout in which each operator of a program reads its inputs and makes its outputs."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.users = program.graph.users()
        self._site = functools.cache(lambda op: Site(op, program.strategies[op], program.mesh, program.graph.example))

    def inputs(self, op: Operator) -> list[Operand]:
        return [Operand(*pair) for pair in zip(op.inputs, self._site(op).inputs, strict=True)]

    def outputs(self, op: Operator) -> list[Operand]:
        return [Operand(*pair) for pair in zip(op.outputs, self._site(op).outputs, strict=True)]

    def as_made(self, value: Value) -> Operand:
        """The value in the layout that it first has. Any other layout takes a conversion from this one."""
        if value.producer:
            return self.outputs(value.producer)[value.producer.outputs.index(value)]
        if value.kind == "weight":
            return Operand(value, self.program.weight_layouts[value.name])
        return Operand(value, source_layout(value, self.program.mesh))

    def is_converted(self, operand: Operand) -> bool:
        return operand != self.as_made(operand.value)

    def only_multiplies(self, op: Operator) -> bool:
        """Whether ``op`` is a product under autocast, or a view that only such products read, with no conversion."""
        if not handler_for(op).is_view(op):
            return rounds_its_operands(op)
        for view in self.outputs(op):
            readers = self.users[view.value]
            if not readers:
                return False
            for reader in readers:
                if view not in self.inputs(reader) or not self.only_multiplies(reader):
                    return False
        return True


class StageWiring:
    """What one stage receives, which segments it calls on what, and what it sends on or returns."""

    def __init__(self, layouts: OperandLayouts, index: int, whole_outputs: bool) -> None:
        """The graph's outputs are this rank's terms of their sums, unless it is to have ``whole_outputs``."""
        program = layouts.program
        self._layouts = layouts
        self._index = index
        self.is_last = index == max(program.stages)
        made_in = _stage_of_each_value(program)

        self.received: list[Operand] = []
        self.sent: list[Operand] = []
        for value, last_reader in _last_reading_stages(program).items():
            # Values that skip stages are passed along. Those that do not vary, such as masks, are computed again.
            if value.producer and value.varies:
                if made_in[value] < index <= last_reader:
                    self.received.append(layouts.as_made(value))
                if made_in[value] <= index < last_reader:
                    self.sent.append(layouts.as_made(value))

        self.outputs: dict[str, Operand] = {}  # such as the loss and the metrics
        if self.is_last:
            layout = whole_layout(program.mesh) if whole_outputs else result_layout(program.mesh)
            for name, value in program.graph.outputs.items():
                self.outputs[name] = Operand(value, layout)
        self.buffer_updates: dict[str, Operand] = {}  # such as batch norm's new running statistics
        for name, value in program.graph.updates.items():
            if made_in.get(value, 0) == index:
                self.buffer_updates[name] = Operand(value, whole_layout(program.mesh))

        final = [*self.sent, *self.outputs.values(), *self.buffer_updates.values()]
        self.calls = self._plan_calls(self._segments(final), final)
        # For each operand that the stage needs, the one that it is converted from.
        self.sources = {operand: layouts.as_made(operand.value) for operand in final}
        for call in self.calls:
            for operand in call.operands:
                self.sources[operand] = layouts.as_made(operand.value)

    def _segments(self, final: Sequence[Operand]) -> dict[int, Segment]:
        """By number, this stage's own, after a segment 0 that computes the masks and tables that they need."""
        program = self._layouts.program
        own = {}
        needed: list[Value] = []
        for number, segment in enumerate(program.segments):
            if number > 0 and program.stages[number] == self._index:
                own[number] = segment
                needed += segment.inputs
        needed += [operand.value for operand in final]

        operators = program.graph.needed_for(needed, stop=lambda value: value.varies)
        inputs: dict[Value, None] = {}  # a set that keeps its order
        for op in operators:
            inputs.update(dict.fromkeys(value for value in op.inputs if not value.producer))
        # Its kind is negative, and so like no other segment's.
        prologue = Segment("", False, operators, list(inputs), kind=-1 - self._index)
        return {0: prologue, **own}

    def _plan_calls(self, segments: dict[int, Segment], final: Sequence[Operand]) -> list[SegmentCall]:
        """From the last to the first, since a segment returns only what a later one reads."""
        calls = []
        read_later = self._with_sources(final)
        for number, segment in reversed(segments.items()):
            operands, made = self._operands_of(segment)
            results = [operand for operand in made if operand in read_later]
            weights = [operand for operand in operands if operand.value.kind == "weight"]
            code_key = CodeKey(
                segment.kind,
                returned=tuple(operand in read_later for operand in made),
                converted=tuple(map(self._layouts.is_converted, weights)),
            )
            last_uses = self._with_sources(operands) - read_later
            read_later |= last_uses
            recomputed = segment.may_be_recomputed and segment.name in self._layouts.program.recomputed
            calls.append(SegmentCall(number, segment, operands, results, last_uses, recomputed, code_key))
        return calls[::-1]

    def _operands_of(self, segment: Segment) -> tuple[list[Operand], list[Operand]]:
        """Those that come from outside the segment, and those that it makes, each in the order of first use."""
        touched: dict[Operand, None] = {}
        for op in segment.operators:
            touched.update(dict.fromkeys(self._layouts.outputs(op) + self._layouts.inputs(op)))
        inputs = set(segment.inputs)
        from_outside = []
        made = []
        for operand in touched:
            if operand.value in inputs:
                from_outside.append(operand)
            else:
                made.append(operand)
        return from_outside, made

    def _with_sources(self, operands: Iterable[Operand]) -> set[Operand]:
        found = set()
        for operand in operands:
            found |= {operand, self._layouts.as_made(operand.value)}
        return found


def _stage_of_each_value(program: Program) -> dict[Value, int]:
    made_in: dict[Value, int] = {}
    for stage, segment in zip(program.stages, program.segments, strict=True):
        for op in segment.operators:
            made_in.update(dict.fromkeys(op.outputs, stage))
    return made_in


def _last_reading_stages(program: Program) -> dict[Value, int]:
    """For each value, the last stage that needs it. The graph's outputs must reach the very last."""
    last = {value: max(stages) for value, stages in stages_using(program.segments, program.stages).items()}
    for value in program.graph.outputs.values():
        last[value] = max(program.stages)
    return last
