"""What the planner predicts for a plan: the time of a step, the memory of a device and the communication."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class CollectiveTotal(NamedTuple):
    """All of one rank's collectives of one kind along one axis, in a step."""

    size_bytes: float
    seconds: float


@dataclass(frozen=True)
class StageEstimate:
    """One pipeline stage. Its times are for one micro-batch."""

    modules: list[str]
    forward_s: float
    backward_s: float
    memory_bytes: float  # of the device that holds it, with any other stages there


@dataclass(frozen=True)
class Estimate:
    """One training step. Memory counts tensors only."""

    step_s: float
    memory: dict[str, float]  # bytes by kind, on the fullest device at its fullest
    traffic: dict[tuple[int, str], CollectiveTotal]  # by the axis of a stage's mesh and the collective's name
    stages: list[StageEstimate]  # one, without a pipeline
    bubble: float  # the share of the passes' time in which the average device waits for another stage

    @property
    def memory_bytes(self) -> float:
        return sum(self.memory.values())
