"""From a graph and the user's settings to a `Program` and its estimate. `ilp` states the problem that is solved."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from colo.pipeline.timetable import Timetable
from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.estimate import Estimate
from colo.planner.graph import ROWS, Graph, Operator, Value
from colo.planner.handlers import Strategy
from colo.planner.handlers.base import registered
from colo.planner.layouts import WeightLayout
from colo.planner.program import Program
from colo.planner.search.accounts import Accounts
from colo.planner.search.prediction import predict
from colo.planner.search.restrictions import pin_strategies, require_roles
from colo.planner.search.search import Search, Solution, data_parallel
from colo.planner.search.space import Space
from colo.planner.search.stages import balance, stages_from
from colo.planner.segments import find_segments
from colo.tensor import Mesh, Shard
from colo.tensor.spec import Layout

TIME_LIMIT_S = 60.0


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is given. Whatever is None or missing here is the solver's to choose."""

    entries: Mapping[str, Entry]
    pricing: Pricing  # at the sizes of the global batch
    timetables: Sequence[Timetable]  # one for each number of micro-batches to consider, fewest first
    budget_bytes: float = math.inf  # of one device
    time_limit_s: float = TIME_LIMIT_S
    replicas: bool = False  # each rank runs the whole graph on its own rows; needs all `layouts`
    roles: Sequence[str] | None = None  # of the mesh's axes; see `restrictions`
    exact_frozen: bool = True  # whether frozen weights keep all 32 bits, where products need only 16
    cuts: Sequence[str] | None = None  # the module that starts each stage after the first
    recomputed: Callable[[str], bool] | None = None  # whether the block of this name is recomputed
    layouts: Mapping[str, WeightLayout] = field(default_factory=dict)  # by weight name
    strategies: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by operator name; ignored where unknown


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
    deadline = time.monotonic() + request.time_limit_s
    best: Solved | None = None
    for timetable in request.timetables:
        space = _space_for(graph, request, timetable.micro_batches)
        cuts = _cuts_for(space, request, timetable)
        search = Search(space, timetable, stages_from(space.segments, cuts), deadline)
        recomputed = None
        if request.recomputed:
            recomputed = [number for number in search.blocks if request.recomputed(space.segments[number].name)]
        solution = search.best(request.budget_bytes, recomputed)
        solved = _conclude(solution, cuts)

        if best is None or _badness(solved, request) < _badness(best, request):
            best = solved
        # More micro-batches only save memory. Once a plan fits, go on only while the budget costs time and they help.
        fits = best.estimate.memory_bytes <= request.budget_bytes
        more_may_help = best is solved and solution.constrained and time.monotonic() <= deadline
        if fits and not more_may_help:
            break
    assert best is not None
    return best


def _badness(solved: Solved, request: Request) -> tuple[float, float]:
    """A sort key. Plans that fit come first, by their time, and then the others, by their memory."""
    return max(solved.estimate.memory_bytes, request.budget_bytes), solved.estimate.step_s


def _space_for(graph: Graph, request: Request, micro_batches: int) -> Space:
    """The search space, priced at the size of the largest micro-batch."""

    def tell_apart(weight: Value) -> Hashable:
        # Blocks whose weights are pinned to different layouts cannot share their decisions.
        return request.layouts.get(weight.name), request.entries[weight.name].matrix

    mesh = request.pricing.mesh
    sizes = request.pricing.sizes
    parts = micro_batches * mesh.size if request.replicas else micro_batches
    rows = math.ceil(sizes.bindings.get(ROWS, 1) / parts)
    weight_pricing = dataclasses.replace(request.pricing, sizes=sizes.with_rows(rows))
    operator_pricing = weight_pricing
    if request.replicas:
        operator_pricing = dataclasses.replace(weight_pricing, mesh=Mesh((1,) * mesh.ndim))

    segments = find_segments(graph, tell_apart)
    space = Space(
        graph, segments, request.entries, operator_pricing, weight_pricing, request.layouts, request.exact_frozen
    )
    pin_strategies(space, request.strategies)
    if request.roles:
        require_roles(space, request.entries, request.roles)
    return space


def _cuts_for(space: Space, request: Request, timetable: Timetable) -> list[str]:
    if request.cuts is not None:
        return list(request.cuts)
    if timetable.stages == 1:
        return []
    # The search needs the stages before it can choose layouts, so they are balanced on data parallelism's times.
    one_stage = Accounts(space, Timetable.accumulation(1), [0] * len(space.segments), recomputed=frozenset())
    forward_s, backward_s = one_stage.segment_seconds(data_parallel(space))
    return balance(space.segments, forward_s, backward_s, timetable)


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
        graph=space.graph,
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
