"""Times the steps and holds their results, so that the host waits for the device only when the numbers are wanted."""

from __future__ import annotations

import logging
import statistics
import time
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

logger = logging.getLogger(__name__)

_WARM_UP_STEPS = 2


class Reading(NamedTuple):
    """One step's results, as numbers on the host."""

    step: int
    loss: float
    grad_norm: float


class Meter:
    """Collects each step's results on the device, and works out the speed of training.

    The trainer calls `add` after every step, and `read` when it needs numbers. Only then is it known that the device
    has finished, so what is timed is the stretch of steps between two reads.

    `peak_flops` is the whole mesh's, in FLOP/s. Without it there is no MFU (model FLOP/s utilisation).
    """

    def __init__(self, peak_flops: float | None) -> None:
        self.impossible_mfu: float | None = None  # the first figure above 1, after which no MFU is given
        self._peak_flops = peak_flops
        self._unread: list[tuple[int, torch.Tensor, torch.Tensor]] = []  # each step's number, loss and gradient norm
        self._unread_tokens = 0
        self._unread_flops = 0.0
        self._unread_targets: list[int] = []  # of each step
        self._loss_sum = 0.0  # over the targets since the last call of `mean_loss`
        self._loss_targets = 0
        self._since_log = _StepTotals()
        self._warm_up = _StepTotals()
        self._steady = _StepTotals()  # every step after the warm-up
        self.restart_clock()

    @property
    def warming_up(self) -> bool:
        """Whether these are the slow first steps. Read after each of them, or they cannot be told from the rest."""
        return self._warm_up.steps < _WARM_UP_STEPS

    def restart_clock(self) -> None:
        """Leave out of the step time whatever was done since `read`, such as evaluating or saving."""
        self._started = time.perf_counter()

    def add(
        self, step: int, loss: torch.Tensor, grad_norm: torch.Tensor, tokens: int, flops: float, targets: int = 1
    ) -> None:
        """Note a step that the device may still be working on."""
        self._unread.append((step, loss, grad_norm))
        self._unread_targets.append(targets)
        self._unread_tokens += tokens
        self._unread_flops += flops

    def read(self) -> list[Reading]:
        """Wait for the device, and return the results of the steps since the last call."""
        steps, losses, norms = zip(*self._unread, strict=True)
        host_losses = torch.stack(losses).tolist()
        host_norms = torch.stack(norms).tolist()
        readings = list(map(Reading, steps, host_losses, host_norms))
        for loss, targets in zip(host_losses, self._unread_targets, strict=True):
            self._loss_sum += loss * targets
            self._loss_targets += targets

        seconds = time.perf_counter() - self._started
        phase = self._warm_up if self.warming_up else self._steady
        for totals in (self._since_log, phase):
            totals.add(len(steps), seconds, self._unread_tokens, self._unread_flops)

        self._unread = []
        self._unread_targets = []
        self._unread_tokens = 0
        self._unread_flops = 0.0
        self.restart_clock()
        return readings

    def mean_loss(self) -> float:
        """The mean over all targets of the steps that were read since the last call."""
        mean = self._loss_sum / max(self._loss_targets, 1)
        self._loss_sum = 0.0
        self._loss_targets = 0
        return mean

    def recent_speed(self) -> dict[str, float]:
        """The mean speed since the last call."""
        totals = self._since_log
        self._since_log = _StepTotals()
        return self._speed(totals, totals.seconds / totals.steps)

    def typical_speed(self) -> dict[str, float]:
        """The speed at the median step time, without the first two steps unless there are no others."""
        for totals in (self._steady, self._warm_up):
            if totals.steps:
                return self._speed(totals, statistics.median(totals.step_times))
        return {}

    def _speed(self, totals: _StepTotals, step_s: float) -> dict[str, float]:
        """`step_s`, `tokens_per_s` and, where it is known and possible, `mfu`."""
        speed = {"step_s": step_s, "tokens_per_s": totals.tokens / totals.steps / step_s}
        if not self._peak_flops or not totals.flops or self.impossible_mfu is not None:
            return speed
        mfu = totals.flops / totals.steps / step_s / self._peak_flops
        if mfu <= 1:
            return speed | {"mfu": mfu}
        self.impossible_mfu = mfu
        logger.warning(
            "MFU comes out as %.0f%%, which cannot be, so it is left out. Either the cluster profile's peak of %.3g "
            "TFLOP/s is too low, or the model does less arithmetic than its size suggests.",
            100 * mfu,
            self._peak_flops / 1e12,
        )
        return speed


@dataclass
class _StepTotals:
    """Sums over some steps, and the mean step time of each stretch of them that was read at once."""

    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    flops: float = 0.0
    step_times: array[float] = field(default_factory=lambda: array("d"))

    def add(self, steps: int, seconds: float, tokens: int, flops: float) -> None:
        self.steps += steps
        self.seconds += seconds
        self.tokens += tokens
        self.flops += flops
        self.step_times.append(seconds / steps)
