"""The ways to lay out a number of devices, each with the price of its best sketch. `mesh=auto` chooses among them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from colo.comm.mesh import AutoMesh, Mesh
from colo.engine.graphs import Graphs
from colo.engine.overrides import overrides_of
from colo.engine.plan_requests import PlanInputs, request_for
from colo.errors import ColoError
from colo.parallel import FSDP, Auto, Manual
from colo.pipeline import Interleaved, OneFOneB, ZeroBubble, batches
from colo.pipeline.schedules import PipelineSchedule
from colo.pipeline.timetable import Timetable
from colo.planner.graph import ROWS, Graph, rows_in
from colo.planner.handlers import handler_for
from colo.planner.plan_data import Rival
from colo.planner.search.problems import Problems
from colo.planner.search.restrictions import DATA
from colo.planner.search.survey import WORTH_A_LOOK, Survey
from colo.tensor import Shard

_SCHEDULES = (OneFOneB(), Interleaved(), ZeroBubble())  # of two that tie, the earlier wins
_MOST_POSITIONS = 16
_LONGEST_SPLITTING_AXIS = 64
_MOST_MICRO_BATCHES = 1024
MOST_DEVICES = 4096  # that are tried for a model that does not fit


class Candidate(NamedTuple):
    inputs: PlanInputs  # whose setup has a mesh, and its pipeline and number of micro-batches
    step_s: float
    memory_bytes: float

    def as_rival(self) -> Rival:
        setup = self.inputs.setup
        return Rival(overrides_of(setup, setup.micro_batches or 1), self.step_s, self.memory_bytes)


def candidates(inputs: PlanInputs, graphs: Graphs, faster_than_s: float = math.inf) -> Iterator[Candidate]:
    """For each mesh of as many devices as the setup's, its best that fits. Much slower meshes are left out.

    All that the setup sets stays so, but for its mesh.
    """
    surveys: dict[Problems, Survey] = {}
    for positions, schedules in _pipelines(inputs, graphs):
        timetables = _timetables(inputs, positions, schedules)
        for shape, last_roles in _stage_shapes(inputs, inputs.setup.mesh.size // positions):
            try:
                mesh = Mesh((positions, *shape) if positions > 1 else shape or (1,))
                variant = inputs.with_setup(mesh=mesh, pipeline=schedules[0], devices=None)
            except ColoError:  # the user's other settings do not suit this mesh
                continue
            problems = graphs.problems_for(variant)
            if problems not in surveys:
                surveys[problems] = Survey(problems)
                surveys[problems].best_s = faster_than_s / WORTH_A_LOOK
            if positions > 1 and not timetables:
                break
            listed = [timetable for timetable, _ in timetables]
            request = request_for(variant, variant.setup.parallel, None, problems.graph.example, listed)
            try:
                sketches = surveys[problems].sketches(request, last_roles)
            except ColoError:  # a role that this mesh cannot take, or more stages than the model has parts
                continue
            if sketches and sketches[0].step_s < faster_than_s:
                best = sketches[0]
                timetable = best.accounts.timetable
                schedule = next((each for its, each in timetables if its is timetable), None)
                chosen = variant.with_setup(pipeline=schedule, micro_batches=timetable.micro_batches)
                yield Candidate(chosen, best.step_s, best.peak_bytes)


def fewest_devices(inputs: PlanInputs, graphs: Graphs) -> int | None:
    """More than the setup's, on which the model fits: a power of two on one host, or whole hosts."""

    def fits(devices: int) -> bool:
        return (
            next(candidates(inputs.with_setup(mesh=AutoMesh((devices,), ruled_out), devices=None), graphs), None)
            is not None
        )

    mesh = inputs.setup.mesh
    ruled_out = mesh.ruled_out if isinstance(mesh, AutoMesh) else frozenset()
    too_few, enough = mesh.size, 2 ** mesh.size.bit_length()
    while not fits(enough):
        if enough >= MOST_DEVICES:
            return None
        too_few, enough = enough, 2 * enough
    host = inputs.cluster.devices_per_host if enough > inputs.cluster.devices_per_host else 1
    between = [devices for devices in range(too_few + 1, enough) if devices % host == 0]
    while between:
        middle = len(between) // 2
        if fits(between[middle]):
            enough, between = between[middle], between[:middle]
        else:
            between = between[middle + 1 :]
    return enough


def _pipelines(inputs: PlanInputs, graphs: Graphs) -> Iterator[tuple[int, Sequence[PipelineSchedule | None]]]:
    """Each length of the pipeline's axis, with the schedules to try on it."""
    setup = inputs.setup
    schedules: Sequence[PipelineSchedule] = [setup.pipeline] if setup.pipeline else _SCHEDULES
    if not setup.pipeline:
        yield 1, [None]
        is_ruled_out = isinstance(setup.mesh, AutoMesh) and "pipeline" in setup.mesh.ruled_out
        if is_ruled_out or isinstance(setup.parallel, FSDP) or inputs.whole_weights:
            return
        if not keeps_rows_apart(graphs.problems_for(inputs).graph):
            return  # a pipeline must cut the batch, which would change this model's result
    for positions in _divisors(setup.mesh.size)[1:]:
        if positions <= _MOST_POSITIONS:
            yield positions, schedules


def keeps_rows_apart(graph: Graph) -> bool:
    """Whether each row goes through the model by itself, until the rows' losses are added up."""
    if ROWS not in graph.example.bindings:
        return False  # its code takes the number of rows for a fixed one
    for op in graph.operators:
        if op.family == "colo.batch_norm" or (op.family == "aten.histc" and op.output.varies):
            return False
        if op.output.requires_grad and any(ROWS in value.shape for value in op.inputs):
            if sum(rows_in(size) is not None for size in op.output.shape) > 1:
                return False  # it pairs each row with each other
            if op.block:
                continue  # looking at every block's strategies would be slow, and the start-up check sees the rest
            splits_rows = (
                isinstance(placement, Shard) and rows_in(value.shape[placement.dim]) is not None
                for strategy in handler_for(op).strategies(op)
                for value, placement in zip(op.inputs, strategy.inputs, strict=True)
            )
            if not any(splits_rows):
                return False
    return True


def _timetables(
    inputs: PlanInputs, positions: int, schedules: Sequence[PipelineSchedule | None]
) -> list[tuple[Timetable, PipelineSchedule | None]]:
    """Each with its schedule, from the fewest micro-batches to the most."""
    setup = inputs.setup
    rows = batches.batch_size(inputs.batch, setup.batch_dims)
    counts = [setup.micro_batches] if setup.micro_batches else []
    if not counts:
        for times in range(1, max(min(rows, _MOST_MICRO_BATCHES) // positions, 1) + 1):
            if times.bit_count() == 1 or (positions > 1 and rows % (times * positions) == 0):
                counts.append(times * positions)
    found: list[tuple[Timetable, PipelineSchedule | None]] = []
    for count, schedule in itertools.product(counts, schedules):
        if schedule is None:
            found.append((dataclasses.replace(Timetable.accumulation(1), unlisted=count - 1), None))
            continue
        has_enough_blocks = setup.pipeline or schedule.stages(positions) <= inputs.blocks
        if has_enough_blocks and (timetable := schedule.abridged_timetable(positions, count)):
            found.append((timetable, schedule))
    return found


def _stage_shapes(inputs: PlanInputs, ranks: int) -> Iterator[tuple[tuple[int, ...], Sequence[str]]]:
    """The shapes for the ranks of one stage, each with the roles that are worth trying on its last axis."""
    parallel = inputs.setup.parallel
    if isinstance(parallel, Manual):
        for shape in itertools.product(_divisors(ranks), repeat=len(parallel.axes)):
            if math.prod(shape) == ranks:
                yield shape, ()
        return
    if not isinstance(parallel, Auto) or ranks == 1:
        yield (ranks,) if ranks > 1 else (), (DATA,)
        return

    # Plain data parallelism comes first, as hosts by their devices. It is often the best, and so rules out others.
    on_a_host = max(size for size in _divisors(ranks) if size <= max(inputs.cluster.devices_per_host, 1))
    on_a_host = on_a_host if on_a_host > 1 else ranks
    for last in dict.fromkeys([on_a_host, *_divisors(ranks)[1:]]):
        roles = [DATA] if last == on_a_host else []
        if last <= inputs.cluster.devices_per_host:
            roles.append("tensor")
        if last <= _LONGEST_SPLITTING_AXIS:
            roles += ["context", "expert"]
        if roles:
            yield (ranks // last, last) if last < ranks else (ranks,), roles


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
