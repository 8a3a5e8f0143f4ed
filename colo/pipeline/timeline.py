"""When each pass of a step ran."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from colo.comm import groups
from colo.comm.mesh import world_size
from colo.pipeline.timetable import BACKWARD, BACKWARD_INPUT, BACKWARD_WEIGHT, FORWARD, Action

_KIND_NAMES = {FORWARD: "forward", BACKWARD: "backward", BACKWARD_INPUT: "backward", BACKWARD_WEIGHT: "weight"}


class Timeline:
    """Marks the start and end of each pass. On a GPU a mark is an event, so nothing waits until the times are read."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._origin = self._mark()
        self._spans: list[tuple[Action, Any, Any]] = []

    @contextmanager
    def span(self, action: Action) -> Iterator[None]:
        start = self._mark()
        yield
        self._spans.append((action, start, self._mark()))

    def gather(self) -> dict[str, Any]:
        """Collective: every rank's passes, and the bubble, which is the share of the time that ranks spent waiting."""
        mine = [self._describe(*span) for span in self._spans]
        by_rank: list[Any] = [None] * world_size()
        dist.all_gather_object(by_rank, mine, groups.host_group())
        spans = [span for rank in by_rank for span in rank]
        step_s = max(span["end_s"] for span in spans) - min(span["start_s"] for span in spans)
        busy_s = sum(span["end_s"] - span["start_s"] for span in spans)
        return {"bubble": 1 - busy_s / (step_s * len(by_rank)), "ranks": by_rank}

    def _describe(self, action: Action, start: Any, end: Any) -> dict[str, Any]:
        return {
            "kind": _KIND_NAMES[action.kind],
            "stage": action.stage,
            "micro_batch": action.micro_batch,
            "start_s": self._seconds(start),
            "end_s": self._seconds(end),
        }

    def _mark(self) -> Any:
        if self._on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def _seconds(self, mark: Any) -> float:
        """Since the step began."""
        if self._on_gpu:
            mark.synchronize()
            return self._origin.elapsed_time(mark) / 1000
        return mark - self._origin
