"""Which values, in which layouts, pass between a program's segments and stages. None of it depends on sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from colo.planner.graph import Operator, Value
from colo.planner.handlers import Site, handler_for
from colo.planner.handlers.base import registered
from colo.planner.program import Program, result_layout, source_layout, stages_using, whole_layout
from colo.planner.segments import Segment
from colo.tensor.spec import Layout

Operand = tuple[Value, Layout]


@dataclass
class Call:
    """One segment's turn in a stage."""

    number: int
    segment: Segment
    operands: list[Operand]  # its caller converts them, so that segments can share a conversion
    results: list[Operand]
    done_with: set[Operand]  # what no later call reads
    recomputed: bool
    likeness: object  # calls with the same can run the same code


class OperandLayouts:
    """The layout of every operand in a program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.users = program.graph.users()
        self._site = functools.cache(lambda op: Site(op, program.strategies[op], program.mesh, program.graph.example))

    def inputs(self, op: Operator) -> list[Operand]:
        return list(zip(op.inputs, self._site(op).inputs, strict=True))

    def outputs(self, op: Operator) -> list[Operand]:
        return list(zip(op.outputs, self._site(op).outputs, strict=True))

    def as_made(self, value: Value) -> Operand:
        if value.producer:
            return self.outputs(value.producer)[value.producer.outputs.index(value)]
        if value.kind == "weight":
            return value, self.program.weight_layouts[value.name]
        return value, source_layout(value, self.program.mesh)

    def only_multiplies(self, op: Operator) -> bool:
        """Whether ``op`` is a product under autocast, or a view that only such products read, just as it lies."""
        handler = handler_for(op)
        if not handler.is_view(op):
            # A user's operator may compute in bf16 and still not be one whose operands autocast narrows.
            is_known = op.target.startswith(("aten.", "colo.")) or registered(op) is None
            return is_known and op.autocasts and handler.precision(op) == "bf16"
        for made in self.outputs(op):
            readers = self.users[made[0]]
            if not readers or not all(made in self.inputs(each) and self.only_multiplies(each) for each in readers):
                return False
        return True


class StageWiring:
    def __init__(self, layouts: OperandLayouts, index: int) -> None:
        self.layouts, program = layouts, layouts.program
        graph, last = program.graph, max(program.stages)
        self.is_last = index == last
        made_in: dict[Value, int] = {}
        for stage, segment in zip(program.stages, program.segments, strict=True):
            made_in.update((value, stage) for op in segment.operators for value in op.outputs)
        using = stages_using(program.segments, program.stages)
        for value in graph.outputs.values():
            using.setdefault(value, set()).add(last)

        self.received: list[Operand] = []
        self.sent: list[Operand] = []
        for value, stages in using.items():
            if value.producer and value.varies:
                if made_in[value] < index <= max(stages):
                    self.received.append(layouts.as_made(value))
                if made_in[value] <= index < max(stages):
                    self.sent.append(layouts.as_made(value))
        self.outputs: dict[str, Operand] = {}
        if self.is_last:
            self.outputs = {name: (value, result_layout(program.mesh)) for name, value in graph.outputs.items()}
        self.updates: dict[str, Operand] = {}
        for name, value in graph.updates.items():
            if made_in.get(value, 0) == index:
                self.updates[name] = value, whole_layout(program.mesh)

        final = [*self.sent, *self.outputs.values(), *self.updates.values()]
        self.calls = self._plan_calls(self._segments(index, final), final)
        wanted = (*final, *(operand for call in self.calls for operand in call.operands))
        self.sources = {operand: layouts.as_made(operand[0]) for operand in wanted}

    def _segments(self, index: int, final: Sequence[Operand]) -> list[tuple[int, Segment]]:
        """This stage's own, after one that computes the masks and tables that they need from the batch."""
        program = self.layouts.program
        mine = [(n, segment) for n, segment in enumerate(program.segments) if n and program.stages[n] == index]
        wanted = [*(value for _, segment in mine for value in segment.inputs), *(value for value, _ in final)]
        fixed = program.graph.needed_for(wanted, stop=lambda value: value.varies)
        sources = dict.fromkeys(value for op in fixed for value in op.inputs if not value.producer)
        return [(0, Segment("", False, fixed, list(sources), kind=-1 - index)), *mine]

    def _plan_calls(self, segments: list[tuple[int, Segment]], final: Sequence[Operand]) -> list[Call]:
        """From the last to the first, since a segment returns only what a later one reads."""
        layouts, calls = self.layouts, []
        later = self._with_sources(final)
        for number, segment in reversed(segments):
            outside = set(segment.inputs)
            touched = [each for op in segment.operators for each in layouts.outputs(op) + layouts.inputs(op)]
            operands = [operand for operand in dict.fromkeys(touched) if operand[0] in outside]
            made = [operand for operand in dict.fromkeys(touched) if operand[0] not in outside]
            results = [operand for operand in made if operand in later]
            converted = tuple(
                operand != layouts.as_made(operand[0]) for operand in operands if operand[0].kind == "weight"
            )
            likeness = segment.kind, tuple(operand in later for operand in made), converted
            done_with = self._with_sources(operands) - later
            later |= done_with
            recomputed = segment.is_block and segment.name in layouts.program.recomputed
            calls.append(Call(number, segment, operands, results, done_with, recomputed, likeness))
        return calls[::-1]

    def _with_sources(self, operands: Sequence[Operand]) -> set[Operand]:
        return {*operands, *(self.layouts.as_made(value) for value, _ in operands)}
