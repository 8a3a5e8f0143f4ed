"""The order of a step's passes on each rank, and what follows from it."""

from __future__ import annotations

import bisect
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The kinds of pass, by torch.distributed.pipelining's letters. A zero-bubble schedule splits each B into an I and a W.
FORWARD = "F"
BACKWARD = "B"
BACKWARD_INPUT = "I"
BACKWARD_WEIGHT = "W"
_KINDS = (FORWARD, BACKWARD, BACKWARD_INPUT, BACKWARD_WEIGHT)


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
    # Only for the planner, which compares many long timetables: so many more micro-batches pass in the steady state.
    unlisted: int = 0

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

    def abridged(self) -> Timetable:
        """One that takes as long and is quicker to play through, with only the first few micro-batches listed."""
        listed = min(self.micro_batches - self.unlisted, 2 * len(self.rows))
        rows = tuple(tuple(action for action in row if action.micro_batch < listed) for row in self.rows)
        return Timetable(rows, self.micro_batches - listed)

    @functools.cached_property
    def stages(self) -> int:
        return 1 + max(action.stage for row in self.rows for action in row)

    @functools.cached_property
    def micro_batches(self) -> int:
        return 1 + max(action.micro_batch for action in self.rows[0]) + self.unlisted

    def in_flight(self, position: int) -> dict[int, int]:
        """How many micro-batches of each stage hold their activations when most are held at this position."""
        return self._in_flight[position]

    @functools.cached_property
    def _in_flight(self) -> list[dict[int, int]]:
        peaks = []
        for row in self.rows:
            held: Counter[int] = Counter()
            peak: dict[int, int] = {}
            for action in row:
                if action.kind == FORWARD:
                    held[action.stage] += 1
                elif action.kind != BACKWARD_INPUT:  # after which the W pass still needs them
                    held[action.stage] -= 1
                if held.total() >= sum(peak.values()):
                    peak = dict(held)
            peaks.append(peak)
        return peaks

    @functools.cached_property
    def put_off(self) -> list[int]:
        """For each stage, the most micro-batches at once that are between their I pass and their W pass."""
        waiting, most = [0] * self.stages, [0] * self.stages
        for row in self.rows:
            for kind, stage, _ in row:
                waiting[stage] += (kind == BACKWARD_INPUT) - (kind == BACKWARD_WEIGHT)
                most[stage] = max(most[stage], waiting[stage])
        return most

    def duration(
        self, forward_s: Sequence[float], backward_s: Sequence[float], weight_s: Sequence[float] | None = None
    ) -> float:
        """The time of a step, given each stage's for one micro-batch. A W pass is ``weight_s`` of backward, or half."""
        weight_s = weight_s or [seconds / 2 for seconds in backward_s]
        input_s = [whole - part for whole, part in zip(backward_s, weight_s, strict=True)]
        seconds = {FORWARD: forward_s, BACKWARD: backward_s, BACKWARD_INPUT: input_s, BACKWARD_WEIGHT: weight_s}
        positions = len(self.rows)
        slowest_s = max(
            sum(forward_s[first::positions]) + sum(backward_s[first::positions]) for first in range(positions)
        )
        return max(ends[-1] for ends in self._end_times(seconds)) + self.unlisted * slowest_s

    @functools.cached_property
    def transfers(self) -> list[list[list[Message]]]:
        """``transfers[position][passes done]``: the messages that the position then starts to send or receive.

        Let each pass take one tick, as early as it can. A message travels at the end of the tick that made it. All
        ranks thus start their transfers in one order, and none needs a later pass of its peer's.
        """
        ticks = self._end_times(dict.fromkeys(_KINDS, [1] * self.stages))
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

    def _end_times(self, lengths: Mapping[str, Sequence[float]]) -> list[list[float]]:
        """For each position, when each pass ends, if it starts as soon as its rank is free and its input is made.

        ``lengths`` has, for each kind of pass, each stage's.
        """
        ends: list[list[float]] = [[] for _ in self.rows]
        for position, kind, stage, source in self._in_order:
            own = ends[position]
            start = own[-1] if own else 0.0
            if source is not None:
                start = max(start, ends[source[0]][source[1]])
            own.append(start + lengths[kind][stage])
        return ends

    @functools.cached_property
    def _in_order(self) -> list[tuple[int, str, int, tuple[int, int] | None]]:
        """All passes, each after those that it waits for: its position, kind and stage, and where its input is made.

        That is the position of another pass, and its place in that row.
        """
        order: list[tuple[int, str, int, tuple[int, int] | None]] = []
        made_by: dict[Message, tuple[int, int]] = {}
        done = [0] * len(self.rows)
        while len(order) < sum(map(len, self.rows)):
            before = len(order)
            # Take each position as far as it can go.
            for position, row in enumerate(self.rows):
                while done[position] < len(row):
                    action = row[done[position]]
                    has_input = action.kind != BACKWARD_WEIGHT and 0 <= action.incoming.source < self.stages
                    if has_input and action.incoming not in made_by:
                        break
                    order.append((position, action.kind, action.stage, made_by[action.incoming] if has_input else None))
                    if action.kind != BACKWARD_WEIGHT:
                        made_by[action.message] = position, done[position]
                    done[position] += 1
            if len(order) == before:
                raise ValueError("the timetable waits for itself")
        return order
