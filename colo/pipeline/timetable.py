"""The order of a step's passes on each rank, and what follows from it."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Action(NamedTuple):
    """``kind`` is F (forward), B (backward), I (backward for the input only) or W (the rest of that backward)."""

    kind: str
    stage: int
    micro_batch: int

    @property
    def message(self) -> Message:
        """What a pass other than W gives to the next stage, if there is one."""
        forward = self.kind == "F"
        return Message(forward, self.stage + (1 if forward else -1), self.micro_batch)


class Message(NamedTuple):
    """One micro-batch's values, or their gradients, on the way to ``stage``."""

    forward: bool
    stage: int
    micro_batch: int

    @property
    def source(self) -> int:
        return self.stage + (-1 if self.forward else 1)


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
    def one_micro_batch(cls, positions: int, stages: int) -> Timetable:
        """Forward through all stages, and back."""
        rows = []
        for position in range(positions):
            mine = range(position, stages, positions)
            rows.append([("F", stage) for stage in mine] + [("B", stage) for stage in reversed(mine)])
        return cls.numbered(rows)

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

        def seconds(action: Action) -> float:
            if action.kind == "F":
                return forward_s[action.stage]
            return backward_s[action.stage] / (1 if action.kind == "B" else 2)

        return max(ends[-1] for ends in self._end_times(seconds))

    @functools.cached_property
    def transfers(self) -> list[list[list[Message]]]:
        """For each position and each number of its passes done: the messages that it then starts to send or receive.

        Let each pass take one tick, as early as it can. A message travels at the end of the tick that made it. All
        ranks thus start their transfers in one order, and none needs a later pass of its peer's.
        """
        ticks, positions, stages = self._end_times(lambda _: 1), len(self.rows), self.stages
        messages = []
        for row, row_ticks in zip(self.rows, ticks, strict=True):
            for action, tick in zip(row, row_ticks, strict=True):
                if action.kind != "W" and 0 <= action.message.stage < stages:
                    messages.append((tick, action.message))
        due: list[list[list[Message]]] = [[[] for _ in range(len(row) + 1)] for row in self.rows]
        for tick, message in sorted(messages):
            for position in (message.source % positions, message.stage % positions):
                due[position][bisect.bisect_right(ticks[position], tick)].append(message)
        return due

    def _end_times(self, length: Callable[[Action], float]) -> list[list[float]]:
        """When each pass ends, if it starts as soon as its rank is free and its input is made."""
        made: dict[tuple[bool, int, int], float] = {}
        ends: list[list[float]] = [[] for _ in self.rows]
        last, waiting = self.stages - 1, sum(map(len, self.rows))
        while waiting:
            before = waiting
            for row, done in zip(self.rows, ends, strict=True):
                while len(done) < len(row):
                    kind, stage, number = action = row[len(done)]
                    source = stage - 1 if kind == "F" else stage + 1
                    ready = made.get((kind == "F", source, number)) if 0 <= source <= last and kind != "W" else 0.0
                    if ready is None:
                        break
                    done.append(max(done[-1] if done else 0.0, ready) + length(action))
                    made.setdefault((kind == "F", stage, number), done[-1])
                    waiting -= 1
            if waiting == before:
                raise ValueError("the timetable waits for itself")
        return ends
