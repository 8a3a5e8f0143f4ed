"""The factor on the loss that keeps fp16 gradients from underflowing."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

# A gradient that is not finite even at the least scale is no overflow of fp16's: the run has diverged.
LEAST_SCALE = 2.0**-8
GREATEST_SCALE = 2.0**32


class LossScale:
    """A dynamic loss scale, which is the same on all ranks.

    It halves after an overflow, and doubles after ``growth_interval`` steps in a row without one. It is kept and
    changed on the device, so that following it never makes the host wait.
    """

    def __init__(self, initial: float, growth_interval: int, device: torch.device) -> None:
        self.value = torch.full((), float(initial), device=device)
        self._good_steps = torch.zeros((), dtype=torch.long, device=device)
        self._growth_interval = growth_interval

    def advance(self, overflowed: Tensor) -> None:
        """Call this after each step. ``overflowed`` is a boolean scalar: whether the gradient was not finite."""
        good_steps = (self._good_steps + 1).masked_fill(overflowed, 0)
        grows = good_steps >= self._growth_interval
        unless_overflowed = torch.where(grows, self.value * 2, self.value)
        changed = torch.where(overflowed, self.value / 2, unless_overflowed)
        self.value = changed.clamp(LEAST_SCALE, GREATEST_SCALE)
        self._good_steps = good_steps.masked_fill(grows, 0)

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.value.item(), "good_steps": self._good_steps.item()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.value = torch.full_like(self.value, state["scale"])
        self._good_steps = torch.full_like(self._good_steps, int(state["good_steps"]))
