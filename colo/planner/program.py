"""A graph with every decision made: what each rank lowers and runs."""

from __future__ import annotations

from dataclasses import dataclass

from colo.errors import ColoError
from colo.planner.graph import ROWS, Graph, Operator, Value
from colo.planner.handlers import Strategy
from colo.planner.segments import Segment
from colo.tensor import PARTIAL_SUM, REPLICATED, Mesh, Shard
from colo.tensor.spec import Layout


@dataclass(eq=False)
class Program:
    graph: Graph
    segments: list[Segment]
    mesh: Mesh  # of one rank, where each rank runs the whole graph on its own rows
    strategies: dict[Operator, tuple[Strategy, ...]]
    weight_layouts: dict[str, Layout]  # as operators receive them
    stages: list[int]  # of each segment
    recomputed: frozenset[str]  # names of segments


def whole_layout(mesh: Mesh) -> Layout:
    """Of what every rank has in full."""
    return (REPLICATED,) * mesh.ndim


def row_dim(value: Value) -> int | None:
    """The dim along which an input has its rows."""
    return value.shape.index(ROWS) if value.kind == "input" and ROWS in value.shape else None


def rows_layout(mesh: Mesh, dim: int) -> Layout:
    return tuple(Shard(dim) if size > 1 else REPLICATED for size in mesh.shape)


def source_layout(value: Value, mesh: Mesh) -> Layout:
    """Of an input, a buffer or a constant. Each rank loads only its own rows, or its work would grow with the mesh."""
    dim = row_dim(value)
    return whole_layout(mesh) if dim is None else rows_layout(mesh, dim)


def result_layout(mesh: Mesh) -> Layout:
    """Of the loss and metrics, which the engine adds up over all ranks along with the gradient norm."""
    return tuple(PARTIAL_SUM if size > 1 else REPLICATED for size in mesh.shape)


def stages_using(segments: list[Segment], stages: list[int]) -> dict[Value, set[int]]:
    using: dict[Value, set[int]] = {}
    for segment, stage in zip(segments, stages, strict=True):
        for value in segment.inputs:
            using.setdefault(value, set()).add(stage)
    return using


def positions_of(program: Program, positions: int) -> dict[str, tuple[int, ...]]:
    """The places on the pipeline's axis that read each weight or update each buffer."""
    using = stages_using(program.segments, program.stages)
    found = {
        v.name: tuple(sorted({s % positions for s in stages})) for v, stages in using.items() if v.kind == "weight"
    }
    stage_of = {op: stage for seg, stage in zip(program.segments, program.stages, strict=True) for op in seg.operators}
    for name, value in program.graph.updates.items():
        writer = stage_of.get(value.producer, 0)  # type: ignore[arg-type]
        if any(v.name == name and stages != {writer} for v, stages in using.items()):
            raise ColoError(
                f"The buffer {name} is updated in one stage and read in another. Set pipeline.cuts to avoid that."
            )
        found[name] = (writer % positions,)
    return found
