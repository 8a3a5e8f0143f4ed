"""The pipeline schedules that a user chooses between. torch.distributed.pipelining orders their passes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from colo import compat
from colo.errors import ColoError
from colo.pipeline.timetable import Timetable


@dataclass(frozen=True, kw_only=True)
class PipelineSchedule:
    """The order in which a pipeline's ranks run their passes.

    Each of ``cuts`` names the module that starts a stage after the first. By default the planner balances them.
    """

    name: ClassVar[str]
    _torch_class: ClassVar[str]  # its name in torch.distributed.pipelining

    cuts: Sequence[str] | None = None

    def stages(self, ranks: int) -> int:
        """How many stages a pipeline of so many ranks has."""
        return ranks

    def timetable(self, ranks: int, micro_batches: int) -> Timetable:
        timetable = self._timetable_if_any(ranks, micro_batches)
        if timetable is None:
            usable = self._usable_counts(ranks, most=micro_batches + 4 * ranks - 1)
            raise ColoError(
                f"pipeline={self.name} on {ranks} ranks cannot use train.micro_batches={micro_batches}. "
                f"Use one of {', '.join(map(str, usable))}, ..., or leave it unset."
            )
        return timetable

    def abridged_timetable(self, ranks: int, micro_batches: int) -> Timetable | None:
        """One that is good for a price and quick to make, or None for a number that the schedule may not take."""
        listed = min(micro_batches, 2 * ranks)
        if isinstance(self, GPipe):  # which holds all micro-batches at once
            listed = micro_batches
        elif self.stages(ranks) > ranks and micro_batches % ranks:
            return None
        timetable = self._timetable_if_any(ranks, listed)
        if timetable is None or listed == micro_batches:
            return timetable
        return Timetable(timetable.rows, unlisted=micro_batches - listed)

    def default_micro_batches(self, ranks: int, rows: int) -> int:
        """Four for each rank keep the bubble under a fifth. With fewer rows, as many as there are rows."""
        most = min(rows, 4 * ranks)
        by_preference = [*range(most, 0, -1), *range(most + 1, 4 * ranks + 1)]
        return next(count for count in by_preference if self._timetable_if_any(ranks, count))

    def _usable_counts(self, ranks: int, most: int) -> list[int]:
        return [count for count in range(1, most + 1) if self._timetable_if_any(ranks, count)]

    def _timetable_if_any(self, ranks: int, micro_batches: int) -> Timetable | None:
        return _timetable_from_torch(self._torch_class, ranks, self.stages(ranks), micro_batches)


@functools.lru_cache(256)
def _timetable_from_torch(torch_class: str, ranks: int, stages: int, micro_batches: int) -> Timetable | None:
    """None if torch refuses this number of micro-batches, or gives an order that drops some or cannot finish."""
    try:
        timetable = Timetable.numbered(compat.pipeline_order(torch_class, ranks, stages // ranks, micro_batches))
        timetable.duration([1.0] * stages, [2.0] * stages)  # raises if the ranks would wait for each other
    except (ValueError, AssertionError):
        return None
    return timetable if timetable.micro_batches == micro_batches else None


Schedule = PipelineSchedule  # its released name


@dataclass(frozen=True, kw_only=True)
class GPipe(PipelineSchedule):
    """All forward passes, then all backward passes."""

    name = "gpipe"
    _torch_class = "ScheduleGPipe"


@dataclass(frozen=True, kw_only=True)
class OneFOneB(PipelineSchedule):
    """One forward, one backward: a stage holds at most as many micro-batches as there are stages."""

    name = "1f1b"
    _torch_class = "Schedule1F1B"


@dataclass(frozen=True, kw_only=True)
class Interleaved(PipelineSchedule):
    """1F1B with several shorter stages on each rank, for a smaller bubble."""

    name = "interleaved"
    _torch_class = "ScheduleInterleaved1F1B"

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
    _torch_class = "ScheduleInterleavedZeroBubble"
