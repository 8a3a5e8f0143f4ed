"""Learning-rate schedules: a linear warm-up, then whatever the subclass's `after_warmup` says."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from colo.errors import ColoError
from colo.optim.arguments import require_number, require_whole_number


@dataclass(frozen=True)
class Schedule(ABC):
    """The factor on `optim.lr` at each step. It has no state, so a checkpoint needs only the step."""

    warmup_steps: int = 0

    def __post_init__(self) -> None:
        require_whole_number("lr_schedule.warmup_steps", self.warmup_steps)

    def __call__(self, step: int, steps: int) -> float:
        """The factor for `step`, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        return self.after_warmup(step, steps)

    @abstractmethod
    def after_warmup(self, step: int, steps: int) -> float:
        """The factor for a step past the warm-up. `step` still counts from the start of the run."""


@dataclass(frozen=True)
class Constant(Schedule):
    """Stays at `optim.lr` after the warm-up."""

    def after_warmup(self, step: int, steps: int) -> float:
        return 1.0


@dataclass(frozen=True)
class _Decay(Schedule):
    """Falls from `optim.lr` to `min_lr_ratio` of it, and stays there. A subclass gives the curve's shape."""

    min_lr_ratio: float = 0.0
    end_step: int | None = None  # the run's last step, if None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_min_lr_ratio(self.min_lr_ratio)
        if self.end_step is not None:
            require_whole_number("lr_schedule.end_step", self.end_step)
            if self.end_step <= self.warmup_steps:
                raise ColoError(
                    f"lr_schedule.end_step={self.end_step} leaves no steps to decay over. "
                    f"Make it larger than lr_schedule.warmup_steps={self.warmup_steps}."
                )

    def after_warmup(self, step: int, steps: int) -> float:
        decay_steps = max((self.end_step or steps) - self.warmup_steps, 1)
        # As in torch's schedulers, the minimum comes after the last step, so that no step is wasted at a rate of 0.
        steps_done = step - 1 - self.warmup_steps
        progress = min(steps_done / decay_steps, 1.0)
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * self._remaining(progress)

    @abstractmethod
    def _remaining(self, progress: float) -> float:
        """Falls from 1 to 0 as `progress` goes from 0 to 1."""


@dataclass(frozen=True)
class Cosine(_Decay):
    """Decays along half a cosine, as `CosineAnnealingLR` does."""

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Linear(_Decay):
    """Decays along a straight line."""

    def _remaining(self, progress: float) -> float:
        return 1 - progress


@dataclass(frozen=True)
class WSD(Schedule):
    """Warm-up, stable, decay: stays at `optim.lr`, and cools down over the run's last `decay_steps`.

    Until then no rate depends on the run's length, so a cool-down can branch from any checkpoint of the stable part.
    """

    decay_steps: int | None = None  # a fifth of the run, if None
    decay_type: Literal["linear", "cosine", "1-sqrt"] = "linear"
    min_lr_ratio: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_min_lr_ratio(self.min_lr_ratio)
        if self.decay_steps is not None:
            require_whole_number("lr_schedule.decay_steps", self.decay_steps)
        if self.decay_type not in ("linear", "cosine", "1-sqrt"):
            raise ColoError(f"lr_schedule.decay_type={self.decay_type} is not known. Use linear, cosine or 1-sqrt.")

    def after_warmup(self, step: int, steps: int) -> float:
        decay_steps = steps // 5 if self.decay_steps is None else self.decay_steps
        decay_steps = min(decay_steps, steps - self.warmup_steps)
        # As in `_Decay`, the cool-down's first step has the full rate, and the minimum comes after its last.
        steps_done = step - 1 - (steps - decay_steps)
        if steps_done <= 0 or decay_steps <= 0:
            return 1.0
        progress = min(steps_done / decay_steps, 1.0)
        if self.decay_type == "linear":
            remaining = 1 - progress
        elif self.decay_type == "cosine":
            remaining = (1 + math.cos(math.pi * progress)) / 2
        else:
            remaining = 1 - math.sqrt(progress)
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * remaining


def _check_min_lr_ratio(ratio: float) -> None:
    require_number("lr_schedule.min_lr_ratio", ratio)
    if ratio > 1:
        raise ColoError(f"lr_schedule.min_lr_ratio={ratio} is a share of optim.lr. Use 0 to 1.")
