"""The order of a step's passes on each rank, and what follows from it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Action(NamedTuple):
    """``kind`` is F (forward), B (backward), I (backward for the input only) or W (the rest of that backward)."""

    kind: str
    stage: int
    micro_batch: int


@dataclass(frozen=True)
class Timetable:
    """One row of actions for each position on the pipeline's axis. Position ``p`` holds stages p, p + positions..."""

    rows: tuple[tuple[Action, ...], ...]

    @classmethod
    def numbered(cls, rows: Sequence[Sequence[tuple[str, int]]]) -> Timetable:
        """From kinds and stages alone: each stage takes the micro-batches in order."""
        counters = {key: itertools.count() for row in rows for key in row}
        return cls(tuple(tuple(Action(*key, next(counters[key])) for key in row) for row in rows))

    @classmethod
    def accumulation(cls, micro_batches: int) -> Timetable:
        return cls.numbered([[("F", 0), ("B", 0)] * micro_batches])

    @classmethod
    def forward_only(cls, positions: int, stages: int, micro_batches: int) -> Timetable:
        mine = (range(position, stages, positions) for position in range(positions))
        return cls.numbered([[("F", stage) for stage in row for _ in range(micro_batches)] for row in mine])

    @property
    def stages(self) -> int:
        return 1 + max(action.stage for row in self.rows for action in row)

    @property
    def micro_batches(self) -> int:
        return 1 + max(action.micro_batch for action in self.rows[0])

    def in_flight(self, position: int) -> dict[int, int]:
        """How many micro-batches of each stage hold their activations when most are held at this position."""
        held: Counter[int] = Counter()
        peak: dict[int, int] = {}
        for kind, stage, _ in self.rows[position]:
            held[stage] += {"F": 1, "I": 0}.get(kind, -1)
            if held.total() >= sum(peak.values()):
                peak = dict(held)
        return peak

    def duration(self, forward_s: Sequence[float], backward_s: Sequence[float]) -> float:
        """The time of a step, given each stage's time for one micro-batch."""
        ends: dict[tuple[bool, int, int], float] = {}
        clocks, rows, last = [0.0] * len(self.rows), [list(reversed(row)) for row in self.rows], self.stages - 1
        while any(rows):
            waiting = sum(map(len, rows))
            for position, row in enumerate(rows):
                while row:
                    kind, stage, number = row[-1]
                    source = stage - 1 if kind == "F" else stage + 1
                    ready = ends.get((kind == "F", source, number)) if 0 <= source <= last and kind != "W" else 0.0
                    if ready is None:
                        break
                    work = forward_s[stage] if kind == "F" else backward_s[stage] / (1 if kind == "B" else 2)
                    clocks[position] = max(clocks[position], ready) + work
                    ends.setdefault((kind == "F", stage, number), clocks[position])
                    row.pop()
            if waiting == sum(map(len, rows)):
                raise ValueError("the timetable waits for itself")
        return max(clocks)
