"""Add up what a set of choices costs in a step: the time of all stages, and each device's memory.

`Pricing` prices one operator, weight or conversion once. This module knows how often each is paid for. A *position* is
a place on the pipeline's axis, so it stands for the devices that hold the same stages.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from colo.pipeline.timetable import Timetable
from colo.planner.cost.prices import Cost, PricedStrategy, PricedWeight
from colo.planner.search.edges import Edge
from colo.planner.search.nodes import Choice, Choices, Node, OperatorNode
from colo.planner.search.space import Space

MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations", "workspace")


class MemoryPeak(NamedTuple):
    """A moment at which a device may be fullest.

    When backward starts, a device holds all activations. When it ends, it holds all gradients. In between, it may hold
    all of a block that it is ``recomputing``.
    """

    position: int
    after_backward: bool
    recomputing: bool = False


class Workspace(NamedTuple):
    """Temporary memory that only one of ``nodes`` needs at a time, so that only the largest need counts."""

    nodes: Sequence[Node]
    bytes_of: Callable[[Any], float]  # of a node's option


class Accounts:
    """The time and memory of any choices, given the schedule, each segment's stage and the segments to recompute."""

    def __init__(self, space: Space, timetable: Timetable, stages: Sequence[int], recomputed: frozenset[int]) -> None:
        self.space = space
        self.timetable = timetable
        self.stages = stages
        self.recomputed = recomputed
        self.positions = len(timetable.rows)
        self.micro_batches = timetable.micro_batches

        self._in_flight = [timetable.in_flight(position) for position in range(self.positions)]
        self._recomputed_among: dict[Sequence[int], int] = {}

        # How much of the host's time, and of the traffic in the background, the solver takes to lengthen a step.
        self.host_weight = 0.0
        self.traffic_weight = 1 - space.pricing.cluster.overlap

        self.peaks: list[MemoryPeak] = []
        for position in range(self.positions):
            self.peaks.append(MemoryPeak(position, after_backward=False))
            self.peaks.append(MemoryPeak(position, after_backward=True))
        for position in sorted({self.position_of(segment) for segment in recomputed}):
            self.peaks.append(MemoryPeak(position, after_backward=False, recomputing=True))

    def position_of(self, segment: int) -> int:
        return self.stages[segment] % self.positions

    # Time

    def total_seconds(self, choices: Choices) -> float:
        """What the integer program minimises: the work of all stages together, in one step."""
        return sum(self.seconds(cost, segments) for cost, segments in self.space.costs(choices))

    def node_seconds(self, node: Node, choice: Choice) -> float:
        return self.seconds(node.option(choice), node.first_segments)

    def seconds(self, cost: Cost, segments: Sequence[int]) -> float:
        """The time that a step spends on something that occurs once in each of these segments."""
        host_s = self.host_weight * cost.host_s
        forward_s = cost.forward_s + host_s + self.traffic_weight * cost.background_forward_s
        backward_s = cost.backward_s + host_s + self.traffic_weight * cost.background_backward_s
        step_s = cost.step_s + self.traffic_weight * (cost.background_first_s + cost.background_last_s)
        recomputing_s = forward_s * self.count_recomputed(segments) * cost.is_repeated
        return self.micro_batches * ((forward_s + backward_s) * len(segments) + recomputing_s) + step_s * len(segments)

    def count_recomputed(self, segments: Sequence[int]) -> int:
        if segments not in self._recomputed_among:
            self._recomputed_among[segments] = sum(segment in self.recomputed for segment in segments)
        return self._recomputed_among[segments]

    # Memory

    def peak_bytes(self, choices: Choices) -> float:
        """What the budget limits: the memory of the fullest device, at its fullest."""
        return max(self.bytes_at(choices, peak) for peak in self.peaks)

    def bytes_at(self, choices: Choices, peak: MemoryPeak) -> float:
        return sum(self.memory(choices, peak).values())

    def memory(self, choices: Choices, peak: MemoryPeak) -> dict[str, float]:
        """One device's bytes at a peak, by kind."""
        total = dict.fromkeys(MEMORY_KINDS, 0.0)
        for node in self._copies[peak.position] | self._checkpoints[peak.position]:
            if not (peak.after_backward and isinstance(node, OperatorNode)):
                for kind, size in self.node_bytes(node, choices[node], peak).items():
                    total[kind] += size
        for edge in self.space.edges if not peak.after_backward else ():
            if edge.is_weight and (size := sum(cost.copy_bytes for cost in self.space.reshardings(edge, choices))):
                total["activations"] += self.edge_copies(edge, peak) * size
        for workspace in self.workspaces(peak):
            needs = [workspace.bytes_of(node.option(choices[node])) for node in workspace.nodes]
            total["workspace"] += max(needs, default=0.0)
        return total

    def node_bytes(self, node: Node, choice: Choice, peak: MemoryPeak) -> dict[str, float]:
        """The lasting memory of all of a node's members on one device, by kind."""
        option = node.option(choice)
        copies = self._copies[peak.position].get(node, 0)
        if isinstance(node, OperatorNode):
            if peak.after_backward:
                return {}
            checkpoints = self._checkpoints[peak.position].get(node, 0)
            if peak.recomputing and node in self._live[peak.position]:
                copies += 1
            elif peak.recomputing and copies and node.first_segments[0] > self._last_recomputed[peak.position]:
                copies -= 1  # backward has been here already
            return {"activations": copies * option.forward_memory.activation + checkpoints * option.output_bytes}

        if peak.after_backward:
            weight_bytes = option.weight_bytes
            gradient_bytes = option.gradient_bytes
        else:
            weight_bytes = option.weight_bytes + option.kept_bytes
            # Only an earlier micro-batch can have left a gradient by now.
            gradient_bytes = option.unreduced_bytes if self.micro_batches > 1 else 0
        is_live = peak.recomputing and node in self._live[peak.position]
        return {
            "weights": copies * weight_bytes + is_live * option.recomputing_bytes,
            "optimizer": copies * option.optimizer_bytes,
            "gradients": copies * gradient_bytes,
        }

    def edge_copies(self, edge: Edge, peak: MemoryPeak) -> int:
        """How many converted copies of a weight wait for backward."""
        if peak.after_backward or not edge.is_weight:
            return 0
        held = self._in_flight[peak.position]
        return sum(held.get(self.stages[segment], 0) for segment in edge.segments)

    def workspaces(self, peak: MemoryPeak) -> list[Workspace]:
        weights = [node for node in self.space.weights if node in self._copies[peak.position]]
        if peak.after_backward:
            return [Workspace(weights, _reducing_bytes)]
        at_work = self._live if peak.recomputing else self._copies
        operators = [node for node in self.space.operators if node in at_work[peak.position]]
        return [Workspace(operators, _backward_bytes), Workspace(weights, _gathered_bytes)]

    def micro_batches_held(self, segment: int) -> int:
        """How many micro-batches of a segment wait for backward at once, when its device is fullest."""
        return self._in_flight[self.position_of(segment)].get(self.stages[segment], 0)

    @functools.cached_property
    def _copies(self) -> list[dict[Node, int]]:
        """For each position, the nodes that it has, and how many copies of their activations or state at most."""
        segments = self.space.segments
        by_kind: list[Counter[int]] = [Counter() for _ in range(self.positions)]
        for number, segment in enumerate(segments):
            position = self.position_of(number)
            if number not in self.recomputed:
                by_kind[position][segment.kind] += self.micro_batches_held(number)
            else:
                # A weight gradient that is put off holds its operands, which are about as large as the activations.
                by_kind[position][segment.kind] += self.timetable.put_off[self.stages[number]]

        copies: list[dict[Node, int]] = [{} for _ in range(self.positions)]
        for node in self.space.operators:
            kind = segments[node.first_segments[0]].kind
            for position, counts in enumerate(by_kind):
                if kind in counts:
                    copies[position][node] = counts[kind]
        position_of = [stage % self.positions for stage in self.stages]
        for weight in self.space.weights:
            holders = [position_of[number] for number in weight.first_segments]
            if len(weight.segments[0]) > 1:  # such as a tied embedding, which may be on several positions
                holders = [at for numbers in weight.segments for at in {position_of[number] for number in numbers}]
            for position, count in Counter(holders).items():
                copies[position][weight] = count
        return copies

    @functools.cached_property
    def _live(self) -> dict[int, set[Node]]:
        """For each position that recomputes, the nodes of its longest such block. It has only one block's at a time."""
        segments = self.space.segments
        by_length = sorted(self.recomputed, key=lambda number: (len(segments[number].operators), number))
        live = {}
        for position, number in {self.position_of(number): number for number in by_length}.items():
            weights = [value for value in segments[number].inputs if value.kind == "weight"]
            live[position] = set(map(self.space.node_of, (*segments[number].operators, *weights)))
        return live

    @functools.cached_property
    def _last_recomputed(self) -> dict[int, int]:
        return {self.position_of(number): number for number in sorted(self.recomputed)}

    @functools.cached_property
    def _checkpoints(self) -> list[Counter[Node]]:
        """For each position, how many of an operator's outputs it keeps as the inputs of recomputed blocks."""
        reader_of = {}
        for segment in sorted(self.recomputed):
            for value in self.space.outline.handed_over[segment]:
                reader_of[self.position_of(segment), value] = segment
        checkpoints: list[Counter[Node]] = [Counter() for _ in range(self.positions)]
        for (position, value), segment in reader_of.items():
            node = self.space.node_of(value.producer)
            is_kept_anyway = self.space.segments[node.first_segments[0]].is_attention
            if not is_kept_anyway:
                checkpoints[position][node] += self.micro_batches_held(segment)
        return checkpoints


def _backward_bytes(option: PricedStrategy) -> float:
    return option.backward_memory.activation + option.backward_memory.input_gradient


def _gathered_bytes(option: PricedWeight) -> float:
    return option.gathered_bytes + option.owned_bytes


def _reducing_bytes(option: PricedWeight) -> float:
    return max(option.reducing_bytes, option.updating_bytes) + option.owned_bytes
