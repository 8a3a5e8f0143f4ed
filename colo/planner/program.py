"""A graph with every decision made: what each rank lowers and runs."""

from __future__ import annotations

from dataclasses import dataclass

from colo.planner.graph import Graph, Operator, Value
from colo.planner.handlers import Strategy
from colo.planner.segments import Segment
from colo.tensor import PARTIAL_SUM, REPLICATED, Mesh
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
    """Of inputs, buffers and constants, which every rank has."""
    return (REPLICATED,) * mesh.ndim


def result_layout(mesh: Mesh) -> Layout:
    """Of the loss and metrics, which the engine adds up over all ranks along with the gradient norm."""
    return tuple(PARTIAL_SUM if size > 1 else REPLICATED for size in mesh.shape)


def stages_using(segments: list[Segment], stages: list[int]) -> dict[Value, set[int]]:
    using: dict[Value, set[int]] = {}
    for segment, stage in zip(segments, stages, strict=True):
        for value in segment.inputs:
            using.setdefault(value, set()).add(stage)
    return using
