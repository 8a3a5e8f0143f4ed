"""Times the steps and holds their results, so that the host waits for the device only when the numbers are wanted."""

from __future__ import annotations

import statistics
import time
from array import array
from typing import NamedTuple

import torch

_WARM_UP_STEPS = 2


class Reading(NamedTuple):
    step: int
    loss: float
    grad_norm: float


class Meter:
    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops = peak_flops
        self._unread: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        self._unread_tokens, self._unread_flops = 0, 0.0
        self._since_log, self._cold, self._warm = _Work(), _Work(), _Work()
        self.restart_clock()

    @property
    def warming_up(self) -> bool:
        """While true, read after every step, or the slow first steps cannot be told from the rest."""
        return self._cold.steps < _WARM_UP_STEPS

    def restart_clock(self) -> None:
        """Leaves out of the step time whatever was done since `read`, such as evaluating or saving."""
        self._started = time.perf_counter()

    def add(self, step: int, loss: torch.Tensor, grad_norm: torch.Tensor, tokens: int, flops: float) -> None:
        self._unread.append((step, loss, grad_norm))
        self._unread_tokens += tokens
        self._unread_flops += flops

    def read(self) -> list[Reading]:
        """Waits for the device, and returns the results of the steps since the last call."""
        steps, losses, norms = zip(*self._unread, strict=True)
        readings = list(map(Reading, steps, torch.stack(losses).tolist(), torch.stack(norms).tolist()))
        seconds = time.perf_counter() - self._started
        for work in (self._since_log, self._cold if self.warming_up else self._warm):
            work.add(len(steps), seconds, self._unread_tokens, self._unread_flops)
        self._unread, self._unread_tokens, self._unread_flops = [], 0, 0.0
        self.restart_clock()
        return readings

    def recent_speed(self) -> dict[str, float]:
        """Means since the last call."""
        work, self._since_log = self._since_log, _Work()
        return work.speed(work.seconds / work.steps, self._peak_flops)

    def typical_speed(self) -> dict[str, float]:
        """At the median step time, without the first two steps unless there are no others."""
        work = self._warm if self._warm.steps else self._cold
        return work.speed(statistics.median(work.step_times), self._peak_flops) if work.steps else {}


class _Work:
    def __init__(self) -> None:
        self.steps, self.seconds, self.tokens, self.flops = 0, 0.0, 0, 0.0
        self.step_times = array("d")

    def add(self, steps: int, seconds: float, tokens: int, flops: float) -> None:
        self.steps += steps
        self.seconds += seconds
        self.tokens += tokens
        self.flops += flops
        self.step_times.append(seconds / steps)

    def speed(self, step_s: float, peak_flops: float | None) -> dict[str, float]:
        speed = {"step_s": step_s, "tokens_per_s": self.tokens / self.steps / step_s}
        if peak_flops and self.flops:
            speed["mfu"] = self.flops / self.steps / step_s / peak_flops
        return speed
