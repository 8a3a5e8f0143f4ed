"""The pipeline schedules that a user chooses between. torch.distributed.pipelining orders their passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from colo import compat
from colo.errors import ColoError
from colo.pipeline.timetable import Timetable


@dataclass(frozen=True, kw_only=True)
class PipelineSchedule:
    """Each of ``cuts`` names the module that starts a stage after the first. By default the planner balances them."""

    name: ClassVar[str]
    _in_torch: ClassVar[str]

    cuts: Sequence[str] | None = None

    def stages(self, ranks: int) -> int:
        return ranks

    def timetable(self, ranks: int, micro_batches: int) -> Timetable:
        if (found := self._try(ranks, micro_batches)) is None:
            usable = [str(count) for count in range(1, micro_batches + 4 * ranks) if self._try(ranks, count)]
            raise ColoError(
                f"pipeline={self.name} on {ranks} ranks cannot use train.micro_batches={micro_batches}. "
                f"Use one of {', '.join(usable)}, ..., or leave it unset."
            )
        return found

    def default_micro_batches(self, ranks: int, rows: int) -> int:
        """Four for each rank keep the bubble under a fifth. With fewer rows, as many as there are rows."""
        usable = [count for count in range(1, 4 * ranks + 1) if self._try(ranks, count)]
        return max((count for count in usable if count <= rows), default=usable[0])

    def _try(self, ranks: int, micro_batches: int) -> Timetable | None:
        stages = self.stages(ranks)
        try:
            timetable = Timetable.numbered(compat.pipeline_order(self._in_torch, ranks, stages // ranks, micro_batches))
            timetable.duration([1.0] * stages, [2.0] * stages)
        except (ValueError, AssertionError):
            return None
        return timetable if timetable.micro_batches == micro_batches else None


Schedule = PipelineSchedule  # its released name


@dataclass(frozen=True, kw_only=True)
class GPipe(PipelineSchedule):
    """All forward passes, then all backward passes."""

    name = "gpipe"
    _in_torch = "ScheduleGPipe"


@dataclass(frozen=True, kw_only=True)
class OneFOneB(PipelineSchedule):
    """One forward, one backward: a stage holds at most as many micro-batches as there are stages."""

    name = "1f1b"
    _in_torch = "Schedule1F1B"


@dataclass(frozen=True, kw_only=True)
class Interleaved(PipelineSchedule):
    """1F1B with several shorter stages on each rank, for a smaller bubble."""

    name = "interleaved"
    _in_torch = "ScheduleInterleaved1F1B"

    stages_per_rank: int = 2

    def __post_init__(self) -> None:
        if self.stages_per_rank < 1:
            raise ColoError(f"pipeline.stages_per_rank={self.stages_per_rank} must be 1 or more.")

    def stages(self, ranks: int) -> int:
        return ranks * self.stages_per_rank


@dataclass(frozen=True, kw_only=True)
class ZeroBubble(Interleaved):
    """Interleaved, with the products for weight gradients put off to fill the bubble."""

    name = "zero_bubble"
    _in_torch = "ScheduleInterleavedZeroBubble"
