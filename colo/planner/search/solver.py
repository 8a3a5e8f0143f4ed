"""From a graph and the user's settings to a `Program` and its estimate."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from colo.pipeline.timetable import Timetable
from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.graph import ROWS, Graph
from colo.planner.handlers import Strategy, handler_for
from colo.planner.handlers.base import registered
from colo.planner.layouts import WeightLayout
from colo.planner.program import Program
from colo.planner.search import stages as stage_cuts
from colo.planner.search.accounts import Estimate
from colo.planner.search.search import Search, Solution, data_parallel
from colo.planner.search.space import OperatorNode, Space
from colo.planner.segments import find_segments
from colo.tensor import Mesh, Shard


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is given. Whatever is None or missing here is the solver's to choose."""

    entries: Mapping[str, Entry]
    pricing: Pricing  # at the sizes of the global batch
    timetables: Sequence[Timetable]  # one for each number of micro-batches to consider, fewest first
    budget_bytes: float = math.inf
    time_limit_s: float = 60.0
    replicas: bool = False  # each rank runs the whole graph on its own rows; needs all `layouts`
    tensor_parallel: bool = False
    exact_frozen: bool = True
    cuts: Sequence[str] | None = None
    recomputed: Callable[[str], bool] | None = None
    layouts: Mapping[str, WeightLayout] = field(default_factory=dict)
    strategies: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by operator name; ignored where unknown


@dataclass(frozen=True)
class Solved:
    program: Program
    layouts: dict[str, WeightLayout]  # of the weights that the graph uses
    timetable: Timetable
    cuts: list[str]
    estimate: Estimate
    doubt: str | None
    fallbacks: list[str]
    split_when_used: set[str]


def solve(graph: Graph, request: Request) -> Solved:
    """The fastest plan within the budget, or the smallest plan if none is."""
    deadline = time.monotonic() + request.time_limit_s
    best: Solved | None = None
    for timetable in request.timetables:
        space, cuts, search = prepare_search(graph, request, timetable, deadline)
        recomputed = None
        if request.recomputed:
            recomputed = [number for number in search.blocks if request.recomputed(space.segments[number].name)]
        solution = search.best(request.budget_bytes, recomputed)
        solved = conclude(solution, cuts)
        improved = best is None or _merit(solved, request) < _merit(best, request)
        best = solved if improved or best is None else best
        # More micro-batches only save memory, so stop once the budget no longer costs time.
        fits = best.estimate.memory_bytes <= request.budget_bytes
        if fits and (not improved or not solution.constrained or time.monotonic() > deadline):
            break
    assert best is not None
    return best


def _merit(solved: Solved, request: Request) -> tuple[float, float]:
    return max(solved.estimate.memory_bytes, request.budget_bytes), solved.estimate.step_s


def prepare_search(
    graph: Graph, request: Request, timetable: Timetable, deadline: float
) -> tuple[Space, list[str], Search]:
    segments = find_segments(graph, lambda value: (request.layouts.get(value.name), request.entries[value.name].matrix))
    whole, mesh = request.pricing, request.pricing.mesh
    rows = -(-whole.sizes.bindings.get(ROWS, 1) // (timetable.micro_batches * (mesh.size if request.replicas else 1)))
    weights = dataclasses.replace(whole, sizes=whole.sizes.with_rows(rows))
    operators = dataclasses.replace(weights, mesh=Mesh((1,) * mesh.ndim)) if request.replicas else weights
    space = Space(graph, segments, request.entries, operators, weights, request.layouts, request.exact_frozen)
    for node in space.operators if request.strategies else ():
        names = next((request.strategies[op.name] for op in node.members if op.name in request.strategies), ())
        for axis, name in enumerate(names):
            node.restrict(axis, lambda strategy, name=name: strategy.name == name)
    if request.tensor_parallel:
        _require_tensor_parallel(space, request.entries)
    cuts = list(request.cuts or ())
    if request.cuts is None and timetable.stages > 1:
        unstaged = Search(space, Timetable.accumulation(1), [0] * len(segments), deadline).accounts(())
        cuts = stage_cuts.balance(segments, unstaged.segment_seconds(data_parallel(space)), timetable)
    return space, cuts, Search(space, timetable, stage_cuts.stages_from(segments, cuts), deadline)


def _require_tensor_parallel(space: Space, entries: Mapping[str, Entry]) -> None:
    last = space.pricing.mesh.ndim - 1

    def splits_a_matrix(node: OperatorNode, strategy: Strategy) -> bool:
        return any(
            isinstance(at, Shard) and value.varies and not value.from_batch and value.ndim > 1
            for value, at in zip(node.op.inputs, strategy.inputs, strict=True)
            if value.kind != "weight" or entries[value.name].matrix
        )

    for node in space.operators:
        is_product = handler_for(node.op).precision(node.op) == "bf16" and node.op.family != "colo.attention"
        if is_product or node.op.family == "colo.embedding":
            node.restrict(last, lambda strategy, node=node: splits_a_matrix(node, strategy))
        for axis in range(last):
            if any(node.data_parallel_rank(strategy) == 0 for strategy in node.candidates[axis]):
                node.restrict(axis, lambda strategy, node=node: node.data_parallel_rank(strategy) == 0)
            else:
                node.restrict(axis, lambda strategy, node=node: node.data_parallel_rank(strategy) < 4)
    for weight in space.weights:
        if weight.entry.matrix:
            weight.restrict(last, lambda mode: isinstance(mode[0], Shard))
        for axis in range(last):
            weight.restrict(axis, lambda mode: not isinstance(mode[0], Shard))


def conclude(solution: Solution, cuts: list[str]) -> Solved:
    accounts, choices = solution.accounts, solution.choices
    space = accounts.space
    program = Program(
        space.graph,
        list(space.segments),
        space.pricing.mesh,
        {op: node.picked(choices[node]) for node in space.operators for op in node.members},
        {value.name: node.output(choices[node], 0) for node in space.weights for value in node.members},
        list(accounts.stages),
        frozenset(space.segments[number].name for number in accounts.recomputed),
    )
    layouts = {value.name: node.option(choices[node]).layout for node in space.weights for value in node.members}
    split = {name for name, layout in layouts.items() if any(isinstance(at, Shard) for at in layout.used)}
    for op, strategies in program.strategies.items():
        for index, value in enumerate(op.inputs):
            if value.kind == "weight" and not any(isinstance(s.inputs[index], Shard) for s in strategies):
                split.discard(value.name)
    unknown = [op for op in space.graph.operators if registered(op) is None] if program.mesh.size > 1 else []
    fallbacks = [f"{op.family} in {op.module or 'the model'}" for op in unknown]
    estimate = accounts.estimate(choices)
    return Solved(
        program, layouts, accounts.timetable, cuts, estimate, solution.doubt, list(dict.fromkeys(fallbacks)), split
    )
