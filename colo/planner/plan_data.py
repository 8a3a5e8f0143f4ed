"""The content of a plan. `explain` and `plan_file` read it, and `Plan` adds the methods that call those two."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from colo.pipeline.schedules import PipelineSchedule
from colo.pipeline.timetable import Timetable
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.estimate import Estimate
from colo.planner.layouts import WeightLayout
from colo.planner.program import Program
from colo.tensor import Mesh


@dataclass
class Assumed:
    """The work that a plan's figures are for. Each is None where it is not known."""

    rows: int | None = None
    length: int | None = None
    step_flops: float | None = None  # as MFU counts them
    steps: int | None = None


class Rival(NamedTuple):
    """Another layout for the same work."""

    overrides: str
    step_s: float
    memory_bytes: float


@dataclass(eq=False, kw_only=True, repr=False)
class PlanData:
    """Everything that is decided before the ranks start. It pickles, so that one process can plan for all.

    A *position* is a coordinate on the pipeline's axis, which is the mesh's first. Without a pipeline there is one.
    """

    # What runs.
    program: Program | None = None  # None where the model's own forward runs
    mesh: Mesh
    stage_mesh: Mesh  # the ranks of one position. Layouts refer to its axes
    parallel: str  # the strategy's name
    entries: dict[str, Entry]  # the weights, by name
    layouts: dict[str, WeightLayout]
    micro_batches: int
    recomputed: list[str]  # the names of blocks
    offload: Any = None  # a `HostOffload` or a `DiskOffload`, which lie in a package above this one

    # The pipeline, if there is one.
    pipeline: str | None = None  # the schedule's name
    schedule: PipelineSchedule | None = None
    timetable: Timetable | None = None
    cuts: list[str] = field(default_factory=list)  # the module that starts each stage after the first
    positions_of: dict[str, tuple[int, ...]] = field(default_factory=dict)  # see `holders`

    # What it was made for. The engine needs these to solve again, for evaluation or another kind of batch.
    batch_signature: Any = None
    pricing: Pricing | None = None
    cluster: str = ""
    peak_flops: float | None = None  # a second, of all devices together
    budget_bytes: float | None = None  # of one device
    cache_key: str | None = None  # that its other programs are remembered under, if they may be
    model_key: str | None = None  # the same for their graphs, which do not depend on the layout

    # What the user is told.
    estimate: Estimate | None = None  # None where no graph was captured
    command: str = ""  # the overrides that give this layout
    assumed: Assumed = field(default_factory=Assumed)
    alternatives: dict[str, Rival | str] = field(default_factory=dict)  # by strategy, or why there is no estimate
    runners_up: list[Rival] | None = None  # under mesh=auto. Much slower ones are left out
    advice: str | None = None  # of a faster mesh
    fallbacks: list[str] = field(default_factory=list)  # the operators that run replicated for want of a handler
    split_when_used: set[str] = field(default_factory=set)  # the weights of which no operator needs the whole
    doubt: str | None = None  # why it is not proven best
    note: str | None = None  # why this is not the strategy that was asked for
    differences: list[str] = field(default_factory=list)  # warnings of how the run will differ from one device

    # What the model and the optimizer allow.
    whole_batch: bool = False  # every rank runs the model's own forward on all rows
    optimizer: OptimizerNeeds = field(default_factory=OptimizerNeeds)

    @property
    def positions(self) -> int:
        """How many ranks the stages are spread over."""
        return self.mesh.size // self.stage_mesh.size

    @property
    def stage_count(self) -> int:
        return len(self.cuts) + 1

    @property
    def data_ranks(self) -> int:
        """How many ranks run on their own rows. A solved program splits the rows itself, and so counts as one."""
        if self.whole_batch:
            return 1
        if self.program is None:
            return self.stage_mesh.size
        return self.stage_mesh.size // self.program.mesh.size

    @property
    def keeps_attention(self) -> bool:
        return self.program is not None and self.program.keeps_attention

    @property
    def tokens_per_s(self) -> float | None:
        rows, length = self.assumed.rows, self.assumed.length
        return rows * length / self.estimate.step_s if self.estimate and rows and length else None

    @property
    def mfu(self) -> float | None:
        flops = self.assumed.step_flops
        return flops / self.estimate.step_s / self.peak_flops if self.estimate and flops and self.peak_flops else None

    def holders(self, name: str) -> tuple[int, ...]:
        """The positions that hold a weight or update a buffer."""
        return self.positions_of.get(name, (0,))


def mesh_axis(plan: PlanData, stage_axis: int) -> int:
    """The number that the user knows an axis of ``stage_mesh`` by: a pipeline's own axis comes before it."""
    return stage_axis + 1 if plan.pipeline else stage_axis
