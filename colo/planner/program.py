"""A graph with every decision made, which each rank lowers and runs, and the layouts of what enters and leaves it."""

from __future__ import annotations

from dataclasses import dataclass

from colo.errors import ColoError
from colo.planner.graph import ROWS, Graph, Operator, Value
from colo.planner.handlers import Strategy
from colo.planner.segments import Segment
from colo.tensor import PARTIAL_SUM, REPLICATED, Mesh, Shard
from colo.tensor.spec import Layout, Placement


@dataclass(eq=False)
class Program:
    """A graph, how each of its operators is split, and where each of its segments runs. It is the same on all ranks."""

    graph: Graph
    segments: list[Segment]
    mesh: Mesh  # that the operators are split over. It has one rank where each runs the whole graph on its own rows
    strategies: dict[Operator, tuple[Strategy, ...]]  # one for each axis of the mesh
    weight_layouts: dict[str, Layout]  # as operators receive them, after any gather
    stages: list[int]  # each segment's pipeline stage
    recomputed: frozenset[str]  # the names of segments

    @property
    def keeps_attention(self) -> bool:
        """Whether its recomputed blocks keep their attention's operands and result, and so do not run that again."""
        return any(segment.is_attention for segment in self.segments)


def whole_layout(mesh: Mesh) -> Layout:
    """The layout of a tensor that every rank has in full."""
    return (REPLICATED,) * mesh.ndim


def row_dim(value: Value) -> int | None:
    """The batch dim of one of the graph's inputs, or None for any other value and for an input without rows."""
    if value.kind == "input" and ROWS in value.shape:
        return value.shape.index(ROWS)
    return None


def rows_layout(mesh: Mesh, dim: int) -> Layout:
    """The layout of a tensor whose rows, along ``dim``, are split over all ranks."""
    return _on_active_axes(mesh, Shard(dim))


def source_layout(value: Value, mesh: Mesh) -> Layout:
    """The layout in which an input, a buffer or a constant enters the graph.

    Each rank loads only its own rows of the batch, or its work would grow with the mesh.
    """
    dim = row_dim(value)
    if dim is None:
        return whole_layout(mesh)
    return rows_layout(mesh, dim)


def result_layout(mesh: Mesh) -> Layout:
    """The layout in which the loss and the metrics leave the graph.

    They stay partial sums, because the engine adds them up over all ranks in the gradient norm's all-reduce.
    """
    return _on_active_axes(mesh, PARTIAL_SUM)


def _on_active_axes(mesh: Mesh, placement: Placement) -> Layout:
    """An axis of one rank is always spelled as replicated, so that equal layouts compare equal."""
    return tuple(placement if ranks > 1 else REPLICATED for ranks in mesh.shape)


def stages_using(segments: list[Segment], stages: list[int]) -> dict[Value, set[int]]:
    """For each value that a segment takes in, the stages of all segments that do."""
    using: dict[Value, set[int]] = {}
    for segment, stage in zip(segments, stages, strict=True):
        for value in segment.inputs:
            using.setdefault(value, set()).add(stage)
    return using


def positions_of(program: Program, positions: int) -> dict[str, tuple[int, ...]]:
    """The positions on the pipeline's axis that read each weight or update each buffer, by its name.

    Position ``p`` runs the stages ``p``, ``p + positions`` and so on. A tied weight may have several.
    """
    using = stages_using(program.segments, program.stages)
    found = {}
    for value, stages in using.items():
        if value.kind == "weight":
            found[value.name] = tuple(sorted({stage % positions for stage in stages}))

    stage_of: dict[Operator, int] = {}
    for segment, stage in zip(program.segments, program.stages, strict=True):
        stage_of.update(dict.fromkeys(segment.operators, stage))
    for name, update in program.graph.updates.items():
        writer = stage_of.get(update.producer, 0) if update.producer else 0
        for value, readers in using.items():
            # Buffers are not sent between stages, so another stage would read a stale one.
            if value.name == name and readers != {writer}:
                raise ColoError(
                    f"The buffer {name} is updated in one stage and read in another. Set pipeline.cuts to avoid that."
                )
        found[name] = (writer % positions,)
    return found
