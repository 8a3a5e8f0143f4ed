"""An exponential moving average of the trained weights: an fp32 tensor beside each shard, in the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.precision.stores import Memory, Store


class Averaged(Protocol):
    """What the average needs of a weight. `read` and `write` take the shard's exact value."""

    average: Tensor | None

    @property
    def store(self) -> Store: ...

    def read(self) -> Tensor: ...

    def write(self, master: Tensor) -> None: ...


class WeightAverage:
    """After each update that is not skipped, ``average = decay * average + (1 - decay) * weight``.

    It starts as the weights are when it is first needed, so weights that are loaded before then count as the start.
    """

    def __init__(self, weights: Sequence[Averaged], decay: float, memory: Memory) -> None:
        self._weights = weights
        self._decay = decay
        self._memory = memory
        self.is_swapped_in = False  # whether the weights and their averages have changed places

    def of(self, weight: Averaged) -> Tensor:
        """This rank's shard of a weight's average."""
        if weight.average is None:
            with torch.inference_mode(False), torch.no_grad():
                weight.average = self._memory.allocate(weight.store.value.shape, torch.float32).copy_(weight.read())
            self._memory.release(weight.average)
        return weight.average

    def before_update(self) -> None:
        if self.is_swapped_in:
            raise ColoError("The engine was stepped inside averaged(engine), where its weights are their average.")
        for weight in self._weights:
            self.of(weight)

    def advance(self, skip: Tensor) -> None:
        """``skip`` is a boolean scalar, which the host does not wait for. A skipped step gets a share of 0."""
        share = (~skip).to(self._memory.device, torch.float32) * (1 - self._decay)
        for weight in self._weights:
            self._memory.release(self.of(weight).lerp_(weight.read(), share))

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange each weight with its average. Only one shard at a time is copied, and no bit is lost."""
        for weight in self._weights:
            average = self.of(weight)
            exact = weight.read().clone()
            weight.write(average)
            self._memory.release(average.copy_(exact))
        self.is_swapped_in = not self.is_swapped_in
