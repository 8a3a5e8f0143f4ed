"""The order of a step's passes on each rank, and what follows from it."""

from __future__ import annotations

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The kinds of pass, by torch.distributed.pipelining's letters. A zero-bubble schedule splits each B into an I and a W.
FORWARD = "F"
BACKWARD = "B"
BACKWARD_INPUT = "I"
BACKWARD_WEIGHT = "W"


class Action(NamedTuple):
    """One pass of one stage over one micro-batch."""

    kind: str
    stage: int
    micro_batch: int

    @property
    def incoming(self) -> Message:
        """What a pass other than W starts from, unless it is the first in its direction."""
        return Message(self.kind == FORWARD, self.stage, self.micro_batch)

    @property
    def message(self) -> Message:
        """What a pass other than W gives to the next stage in its direction, if there is one."""
        if self.kind == FORWARD:
            return Message(True, self.stage + 1, self.micro_batch)
        return Message(False, self.stage - 1, self.micro_batch)


class Message(NamedTuple):
    """One micro-batch's values, or their gradients, on the way to ``stage``."""

    forward: bool
    stage: int
    micro_batch: int

    @property
    def source(self) -> int:
        return self.stage - 1 if self.forward else self.stage + 1


@dataclass(frozen=True)
class Timetable:
    """One row of actions for each position on the pipeline's axis. Position ``p`` holds stages p, p + positions...

    1F1B with two positions and three micro-batches, where F0 is the forward pass of micro-batch 0::

        position 0:  F0 F1    B0 F2 B1    B2
        position 1:     F0 B0 F1 B1 F2 B2
    """

    rows: tuple[tuple[Action, ...], ...]

    @classmethod
    def numbered(cls, rows: Sequence[Sequence[tuple[str, int]]]) -> Timetable:
        """From kinds and stages alone: each stage takes the micro-batches in order."""
        done: Counter[tuple[str, int]] = Counter()
        numbered_rows = []
        for row in rows:
            actions = []
            for kind, stage in row:
                actions.append(Action(kind, stage, micro_batch=done[kind, stage]))
                done[kind, stage] += 1
            numbered_rows.append(tuple(actions))
        return cls(tuple(numbered_rows))

    @classmethod
    def accumulation(cls, micro_batches: int) -> Timetable:
        """No pipeline: forward and backward for each micro-batch in turn."""
        return cls.numbered([[(FORWARD, 0), (BACKWARD, 0)] * micro_batches])

    @classmethod
    def one_micro_batch(cls, positions: int, stages: int) -> Timetable:
        """Forward through all stages, and back."""
        rows = []
        for position in range(positions):
            held = range(position, stages, positions)
            rows.append([(FORWARD, stage) for stage in held] + [(BACKWARD, stage) for stage in reversed(held)])
        return cls.numbered(rows)

    @classmethod
    def forward_only(cls, positions: int, stages: int, micro_batches: int) -> Timetable:
        rows: list[list[tuple[str, int]]] = [[] for _ in range(positions)]
        for stage in range(stages):
            rows[stage % positions] += [(FORWARD, stage)] * micro_batches
        return cls.numbered(rows)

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
        for action in self.rows[position]:
            if action.kind == FORWARD:
                held[action.stage] += 1
            elif action.kind != BACKWARD_INPUT:  # after which the W pass still needs them
                held[action.stage] -= 1
            if held.total() >= sum(peak.values()):
                peak = dict(held)
        return peak

    def duration(self, forward_s: Sequence[float], backward_s: Sequence[float]) -> float:
        """The time of a step, given each stage's time for one micro-batch."""

        def seconds(action: Action) -> float:
            if action.kind == FORWARD:
                return forward_s[action.stage]
            if action.kind == BACKWARD:
                return backward_s[action.stage]
            return backward_s[action.stage] / 2

        return max(ends[-1] for ends in self._end_times(seconds))

    @functools.cached_property
    def transfers(self) -> list[list[list[Message]]]:
        """``transfers[position][passes done]``: the messages that the position then starts to send or receive.

        Let each pass take one tick, as early as it can. A message travels at the end of the tick that made it. All
        ranks thus start their transfers in one order, and none needs a later pass of its peer's.
        """
        ticks = self._end_times(lambda _: 1)
        stages = self.stages
        messages = []
        due: list[list[list[Message]]] = []
        for row, row_ticks in zip(self.rows, ticks, strict=True):
            due.append([[] for _ in range(len(row) + 1)])
            for action, tick in zip(row, row_ticks, strict=True):
                if action.kind != BACKWARD_WEIGHT and 0 <= action.message.stage < stages:
                    messages.append((tick, action.message))
        for tick, message in sorted(messages):
            for stage in (message.source, message.stage):
                position = stage % len(self.rows)
                passes_done = bisect.bisect_right(ticks[position], tick)
                due[position][passes_done].append(message)
        return due

    def _end_times(self, length: Callable[[Action], float]) -> list[list[float]]:
        """For each position, when each pass ends, if it starts as soon as its rank is free and its input is made."""
        # When each message is made, by its fields. The planner calls this often, and plain tuples are quicker.
        made_at: dict[tuple[bool, int, int], float] = {}
        last_stage = self.stages - 1

        def input_time(action: Action) -> float | None:
            """None while the pass that makes the input has not been timed."""
            kind, stage, micro_batch = action
            is_forward = kind == FORWARD
            if kind == BACKWARD_WEIGHT or stage == (0 if is_forward else last_stage):
                return 0.0
            return made_at.get((is_forward, stage, micro_batch))

        ends: list[list[float]] = [[] for _ in self.rows]
        remaining = sum(map(len, self.rows))
        while remaining:
            remaining_before = remaining
            # Take each position as far as it can go.
            for row, row_ends in zip(self.rows, ends, strict=True):
                free_at = row_ends[-1] if row_ends else 0.0
                while len(row_ends) < len(row):
                    action = row[len(row_ends)]
                    ready_at = input_time(action)
                    if ready_at is None:
                        break
                    free_at = max(free_at, ready_at) + length(action)
                    row_ends.append(free_at)
                    remaining -= 1
                    if action.kind == FORWARD:
                        made_at[True, action.stage + 1, action.micro_batch] = free_at
                    elif action.kind != BACKWARD_WEIGHT:
                        made_at[False, action.stage - 1, action.micro_batch] = free_at
            if remaining == remaining_before:
                raise ValueError("the timetable waits for itself")
        return ends
