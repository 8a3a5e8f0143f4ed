"""Everything that is decided before ranks start."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colo.pipeline.timetable import Timetable
from colo.planner import explain, plan_file
from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.layouts import WeightLayout
from colo.planner.program import Program
from colo.planner.search.accounts import Estimate
from colo.tensor import Mesh


@dataclass(eq=False, kw_only=True, repr=False)
class Plan:
    """Read it through `summary`, `explain`, `to_dict` and `save`. Its fields are internal."""

    program: Program | None = None  # None where the model's own forward runs
    mesh: Mesh
    stage_mesh: Mesh
    parallel: str
    entries: dict[str, Entry]
    layouts: dict[str, WeightLayout]
    micro_batches: int
    recomputed: list[str]
    pipeline: str | None = None
    timetable: Timetable | None = None
    cuts: list[str] = field(default_factory=list)
    positions_of: dict[str, tuple[int, ...]] = field(default_factory=dict)
    batch_signature: Any = None
    pricing: Pricing | None = None
    cluster: str = ""
    peak_flops: float | None = None
    budget_bytes: float | None = None
    estimate: Estimate | None = None
    alternatives: dict[str, Estimate | str] = field(default_factory=dict)  # or why there is none
    fallbacks: list[str] = field(default_factory=list)
    split_when_used: set[str] = field(default_factory=set)
    doubt: str | None = None
    note: str | None = None  # why this is not the strategy that was asked for
    differences: list[str] = field(default_factory=list)  # warnings of how the run will differ from one device
    whole_batch: bool = False  # every rank runs the model's own forward on all rows
    elementwise: bool = True  # whether the optimizer can update a few weights at a time

    @property
    def positions(self) -> int:
        """How many ranks the stages are spread over."""
        return self.mesh.size // self.stage_mesh.size

    @property
    def stage_count(self) -> int:
        return len(self.cuts) + 1

    @property
    def data_ranks(self) -> int:
        """How many ranks run on their own rows. A solved program splits the rows itself."""
        if self.whole_batch:
            return 1
        return self.stage_mesh.size // (self.program.mesh.size if self.program else 1)

    def holders(self, name: str) -> tuple[int, ...]:
        """The positions on the pipeline's axis that hold a weight or update a buffer."""
        return self.positions_of.get(name, (0,))

    def summary(self) -> str:
        return explain.summary(self)

    def explain(self) -> str:
        return explain.in_full(self)

    def to_dict(self) -> dict[str, Any]:
        return plan_file.to_dict(self)

    def save(self, path: str | Path) -> None:
        Path(path).write_text(plan_file.to_text(self.to_dict()))

    def __repr__(self) -> str:
        return f"Plan({self.summary()})"
