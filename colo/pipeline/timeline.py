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
from colo.pipeline.timetable import Action

_KINDS = {"F": "forward", "B": "backward", "I": "backward", "W": "weight"}


class Timeline:
    """On a GPU it records events, so that nothing waits until the times are read."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._origin = self._now()
        self._spans: list[tuple[Action, Any, Any]] = []

    @contextmanager
    def span(self, action: Action) -> Iterator[None]:
        start = self._now()
        yield
        self._spans.append((action, start, self._now()))

    def gather(self) -> dict[str, Any]:
        """Collective: every rank's passes, and the share of the time that ranks spent waiting."""
        mine = [
            {
                "kind": _KINDS[action.kind],
                "stage": action.stage,
                "micro_batch": action.micro_batch,
                "start_s": self._seconds(start),
                "end_s": self._seconds(end),
            }
            for action, start, end in self._spans
        ]
        ranks: list[Any] = [None] * world_size()
        dist.all_gather_object(ranks, mine, groups.host_group())
        spans = [span for rank in ranks for span in rank]
        length = max(span["end_s"] for span in spans) - min(span["start_s"] for span in spans)
        busy = sum(span["end_s"] - span["start_s"] for span in spans)
        return {"bubble": 1 - busy / (length * len(ranks)), "ranks": ranks}

    def _now(self) -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if self._on_gpu else time.perf_counter()

    def _seconds(self, mark: Any) -> float:
        if not self._on_gpu:
            return mark - self._origin
        mark.synchronize()
        return self._origin.elapsed_time(mark) / 1000
