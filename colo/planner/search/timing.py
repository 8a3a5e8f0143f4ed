"""How long a step takes under some choices, with all that the integer program leaves out or makes linear.

A pass takes as long as the slower of the device and the host that queues its work. Weights and gradients travel beside
it, and lengthen it by a little while they are shorter, and by all of the excess once they are longer. Then the schedule
is played through, so that the bubble counts too.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from colo.planner.cost.prices import Cost
from colo.planner.search.accounts import Accounts
from colo.planner.search.nodes import Choices
from colo.planner.search.space import Space

_LEAST_HOST_WEIGHT = 0.02  # so that the solver takes fewer calls where they cost the device the same


@dataclass
class Work:
    """Seconds, summed over several costs. The fields are those of `Cost`, with the host's time for each pass."""

    forward_s: float = 0.0
    backward_s: float = 0.0
    step_s: float = 0.0
    deferrable_s: float = 0.0
    host_forward_s: float = 0.0
    host_backward_s: float = 0.0
    background_forward_s: float = 0.0
    background_backward_s: float = 0.0
    background_first_s: float = 0.0
    background_last_s: float = 0.0

    def add(self, other: Work) -> None:
        own = vars(self)
        for name, seconds in vars(other).items():
            own[name] += seconds

    def bring_to_the_foreground(self) -> None:
        """Of the traffic that a step has only once."""
        self.step_s += self.background_first_s + self.background_last_s
        self.background_first_s = self.background_last_s = 0.0

    def add_cost(self, cost: Cost, recomputed: bool) -> None:
        again = recomputed and cost.is_repeated
        self.forward_s += cost.forward_s
        self.backward_s += cost.backward_s + again * cost.forward_s
        self.step_s += cost.step_s
        self.deferrable_s += cost.deferrable_s
        self.host_forward_s += cost.host_s
        self.host_backward_s += cost.host_s * (1 + again)
        self.background_forward_s += cost.background_forward_s
        self.background_backward_s += cost.background_backward_s + again * cost.background_forward_s
        self.background_first_s += cost.background_first_s
        self.background_last_s += cost.background_last_s


class SegmentWork:
    """Each segment's work for one micro-batch, as it is and if it is recomputed. It holds for any stages."""

    def __init__(self, space: Space, choices: Choices) -> None:
        by_segments: dict[Sequence[int], tuple[Work, Work]] = defaultdict(lambda: (Work(), Work()))
        for cost, segments in space.costs(choices):
            plain, recomputed = by_segments[segments]
            plain.add_cost(cost, recomputed=False)
            recomputed.add_cost(cost, recomputed=True)
        self.plain = [Work() for _ in space.segments]
        self.recomputed = [Work() for _ in space.segments]
        for segments, (plain, recomputed) in by_segments.items():
            for segment in segments:
                self.plain[segment].add(plain)
                self.recomputed[segment].add(recomputed)

        # Nothing runs before the first weights have come, or after their gradients have left.
        first = next((number for number, segment in enumerate(space.segments) if segment.has_weights), 0)
        self.plain[first].bring_to_the_foreground()
        self.recomputed[first].bring_to_the_foreground()

        self.handed_bytes = []  # for each segment, the size of the activations that it takes from earlier ones
        for values in space.outline.handed_over:
            producers = [space.node_of(value.producer) for value in values]
            self.handed_bytes.append(sum(node.option(choices[node]).output_bytes for node in producers))


class StepTime:
    """``forward_s`` and ``backward_s`` are each stage's for one micro-batch."""

    def __init__(self, accounts: Accounts, work: SegmentWork) -> None:
        self._overlap = accounts.space.pricing.cluster.overlap
        self._micro_batches = accounts.micro_batches
        self._background_s = self._exposed_s = 0.0

        by_stage = [Work() for _ in range(accounts.timetable.stages)]
        sending_s = [0.0] * (len(by_stage) + 1)  # to each stage from the one before it, and as long for the way back
        for segment, stage in enumerate(accounts.stages):
            by_stage[stage].add((work.recomputed if segment in accounts.recomputed else work.plain)[segment])
            if stage and accounts.stages[segment - 1] != stage:
                pricing = accounts.space.weight_pricing
                sending_s[stage] = pricing.between_stages(accounts.positions, work.handed_bytes[segment])

        self.forward_s, self.backward_s = [], []
        for stage, total in enumerate(by_stage):
            forward_s = self._pass_seconds(total.forward_s, total.host_forward_s, total.background_forward_s)
            backward_s = self._pass_seconds(total.backward_s, total.host_backward_s, total.background_backward_s)
            self.forward_s.append(forward_s + sending_s[stage + 1])
            self.backward_s.append(backward_s + sending_s[stage])
        self._deferrable_s = [total.deferrable_s for total in by_stage]
        self._timetable = accounts.timetable

        positions = accounts.positions
        self._ending_s = max(self._once_a_step(by_stage[first::positions]) for first in range(positions))
        self._host_s = sum(total.host_forward_s + total.host_backward_s for total in by_stage)
        self._device_s = sum(total.forward_s + total.backward_s for total in by_stage)

    @functools.cached_property
    def passes_s(self) -> float:
        return self._timetable.duration(self.forward_s, self.backward_s, self._deferrable_s)

    @property
    def step_s(self) -> float:
        return self.passes_s + self._ending_s

    @property
    def least_step_s(self) -> float:
        """A bound that is quick to work out: a position first waits for the stages before it, and then never idles."""
        positions = len(self._timetable.rows)
        ends_s = []
        for first in range(positions):
            busy_s = sum(self.forward_s[first::positions]) + sum(self.backward_s[first::positions])
            ends_s.append(sum(self.forward_s[:first]) + self._micro_batches * busy_s)
        return max(ends_s) + self._ending_s

    @property
    def host_weight(self) -> float:
        """For `Accounts`: near 0 while the host is well ahead of the device, and 1 once it is behind."""
        return min(max((self._host_s / self._device_s) ** 4 / 2, _LEAST_HOST_WEIGHT), 1.0) if self._host_s else 0.0

    @property
    def traffic_weight(self) -> float:
        return self._exposed_s / self._background_s if self._background_s else 1 - self._overlap

    def _pass_seconds(self, device_s: float, host_s: float, background_s: float) -> float:
        busy_s = max(device_s, host_s)
        return busy_s + self._exposed(background_s, busy_s, times=self._micro_batches)

    def _once_a_step(self, stages: list[Work]) -> float:
        """Of the stages on one position: the update, and the traffic that has only one pass to hide behind."""
        total = Work()
        for stage in stages:
            total.add(stage)
        forward_s = max(total.forward_s, total.host_forward_s) - total.background_forward_s
        backward_s = max(total.backward_s, total.host_backward_s) - total.background_backward_s
        gathering_s = self._exposed(total.background_first_s, max(forward_s, 0.0))
        return total.step_s + gathering_s + self._exposed(total.background_last_s, max(backward_s, 0.0))

    def _exposed(self, background_s: float, busy_s: float, times: int = 1) -> float:
        exposed_s = background_s - self._overlap * min(background_s, busy_s)
        self._background_s += times * background_s
        self._exposed_s += times * exposed_s
        return exposed_s


def step_time(accounts: Accounts, choices: Choices) -> StepTime:
    return StepTime(accounts, SegmentWork(accounts.space, choices))
