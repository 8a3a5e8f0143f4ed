"""From a graph and the user's settings to a `Program` and its estimate. `ilp` states the problem that is solved."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from colo.errors import ColoError
from colo.pipeline.timetable import Timetable
from colo.planner.estimate import Estimate
from colo.planner.graph import Graph, Operator
from colo.planner.handlers import Strategy
from colo.planner.handlers.base import registered
from colo.planner.layouts import WeightLayout
from colo.planner.program import Program
from colo.planner.search.prediction import predict
from colo.planner.search.problems import Problems, Request, pinned_blocks
from colo.planner.search.restrictions import DATA
from colo.planner.search.search import Search, Solution
from colo.planner.search.stages import stages_from
from colo.planner.search.survey import WORTH_A_LOOK, Roles, Sketch, Survey, carried_over
from colo.tensor import Shard
from colo.tensor.spec import Layout


@dataclass(frozen=True)
class Solved:
    """The solver's answer to a `Request`."""

    program: Program
    layouts: dict[str, WeightLayout]  # of the weights that the graph uses
    timetable: Timetable
    cuts: list[str]
    estimate: Estimate
    doubt: str | None  # why it is not proven best
    fallbacks: list[str]  # the operators that run replicated because they have no handler
    split_when_used: set[str]  # the weights of which no operator needs the whole


def solve(graph: Graph, request: Request) -> Solved:
    """The fastest plan within the budget, or the smallest plan if none is."""
    return Solver(Problems(graph)).solve(request)


class Solver:
    """Solves requests that differ only in their roles, and remembers the answers, since one may start from another."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._solutions: dict[Roles | None, Solution] = {}
        self._deadline = math.inf
        problems.forget_cuts()

    def solve(self, request: Request) -> Solved:
        self._deadline = time.monotonic() + request.time_limit_s
        solution = self._solution(request)
        accounts = solution.accounts
        return _conclude(solution, self._problems.cuts(accounts.space, request, accounts.timetable))

    def _solution(self, request: Request) -> Solution:
        roles = tuple(request.roles) if request.roles else None
        if roles not in self._solutions:
            self._solutions[roles] = self._solve_anew(request)
        return self._solutions[roles]

    def _solve_anew(self, request: Request) -> Solution:
        budget = request.budget_bytes
        # Where times simply add up, the program is exact. Most models fit as they are, and then that is all.
        if request.pricing.cluster.device == "cpu" or budget == math.inf:
            search, pinned = self._search(request, request.timetables[0], request.keeps_attention)
            unlimited = search.best(math.inf, pinned)
            if unlimited.peak_bytes <= budget:
                return unlimited

        sketches = Survey(self._problems).sketches(request)
        if not sketches:
            return self._in_the_least_memory(request)
        starts = []
        for sketch in sketches:
            if sketch.step_s <= WORTH_A_LOOK * sketches[0].step_s:
                starts.append(self._start_from(request, sketch))
        return self._refined(request, min(starts, key=lambda start: start.seconds))

    def _start_from(self, request: Request, sketch: Sketch) -> Solution:
        """For a role that the user could have asked for, what they would get. So `auto` is at least as fast."""
        as_it_is = Solution(sketch.accounts, sketch.choices)
        if sketch.roles is None or sketch.roles[-1] == DATA:
            return as_it_is
        try:
            solution = self._solution(dataclasses.replace(request, roles=sketch.roles))
        except ColoError:  # the role suits a shorter axis only
            return as_it_is
        return solution if solution.peak_bytes <= request.budget_bytes else as_it_is

    def _refined(self, request: Request, start: Solution) -> Solution:
        keeps_attention = any(segment.is_attention for segment in start.accounts.space.segments)
        search, _ = self._search(request, start.accounts.timetable, keeps_attention)
        accounts = search.accounts(start.accounts.recomputed)
        start = Solution(accounts, carried_over(start, accounts.space))
        return search.better_than(start, request.budget_bytes, picks_blocks=request.recomputed is None)

    def _in_the_least_memory(self, request: Request) -> Solution:
        """For a budget that no usual layout meets. More micro-batches hold fewer activations, but also gradients."""
        found = []
        for timetable in dict.fromkeys([request.timetables[0], request.timetables[-1]]):
            search, pinned = self._search(request, timetable, request.keeps_attention)
            found.append(search.small_enough(request.budget_bytes, pinned))
            if found[-1].peak_bytes <= request.budget_bytes:
                return search.better_than(found[-1], request.budget_bytes, picks_blocks=pinned is None)
        return min(found, key=lambda solution: solution.peak_bytes)

    def _search(self, request: Request, timetable: Timetable, keeps_attention: bool) -> tuple[Search, list[int] | None]:
        """And the segments that it must recompute, if those are given."""
        space = self._problems.space(request, timetable.micro_batches, keeps_attention)
        stages = stages_from(space.segments, self._problems.cuts(space, request, timetable))
        return Search(space, timetable, stages, self._deadline), pinned_blocks(space, request)


def _conclude(solution: Solution, cuts: list[str]) -> Solved:
    """Spell out each node's choice for every operator and weight that shares it."""
    accounts = solution.accounts
    space = accounts.space

    strategies: dict[Operator, tuple[Strategy, ...]] = {}
    for node in space.operators:
        for op in node.members:
            strategies[op] = node.picked(solution.choices[node])

    layouts: dict[str, WeightLayout] = {}
    received_as: dict[str, Layout] = {}
    for weight in space.weights:
        choice = solution.choices[weight]
        for value in weight.members:
            layouts[value.name] = weight.option(choice).layout
            received_as[value.name] = weight.output(choice, 0)

    program = Program(
        graph=space.outline.graph,
        segments=list(space.segments),
        mesh=space.pricing.mesh,
        strategies=strategies,
        weight_layouts=received_as,
        stages=list(accounts.stages),
        recomputed=frozenset(space.segments[number].name for number in accounts.recomputed),
    )
    return Solved(
        program=program,
        layouts=layouts,
        timetable=accounts.timetable,
        cuts=cuts,
        estimate=predict(accounts, solution.choices),
        doubt=solution.doubt,
        fallbacks=_fallbacks(program),
        split_when_used=_split_when_used(program, layouts),
    )


def _fallbacks(program: Program) -> list[str]:
    if program.mesh.size == 1:
        return []  # nothing is split, so a missing handler costs nothing
    found = []
    for op in program.graph.operators:
        if registered(op) is None:
            found.append(f"{op.family} in {op.module or 'the model'}")
    return list(dict.fromkeys(found))


def _split_when_used(program: Program, layouts: Mapping[str, WeightLayout]) -> set[str]:
    split = set()
    for name, layout in layouts.items():
        if any(isinstance(placement, Shard) for placement in layout.used):
            split.add(name)
    # A weight that arrives split may still be converted to a whole one for some reader.
    for op, strategies in program.strategies.items():
        for index, value in enumerate(op.inputs):
            if value.kind == "weight" and not any(isinstance(each.inputs[index], Shard) for each in strategies):
                split.discard(value.name)
    return split
