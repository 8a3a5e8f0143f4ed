"""Add up what a set of choices costs in a step: the time of all stages, and each device's memory.

`Pricing` prices one operator, weight or conversion once. This module knows how often each is paid for. A *position* is
a place on the pipeline's axis, so it stands for the devices that hold the same stages.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from colo.pipeline.timetable import Timetable
from colo.planner.cost.prices import Cost, PricedStrategy, PricedWeight, Resharding
from colo.planner.search.edges import Edge, layout_at
from colo.planner.search.nodes import Choice, Choices, Node, OperatorNode
from colo.planner.search.space import Space

MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations", "workspace")


class MemoryPeak(NamedTuple):
    """A moment at which a device may be fullest.

    There are two. When backward starts, a device holds all activations. When it ends, it holds all gradients.
    """

    position: int
    after_backward: bool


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

        # Each of these lists has an item for each position.
        self._in_flight = [timetable.in_flight(position) for position in range(self.positions)]
        self._copies = [self._count_copies(position) for position in range(self.positions)]
        self._checkpoints = [self._count_checkpoints(position) for position in range(self.positions)]

        self.peaks: list[MemoryPeak] = []
        for position in range(self.positions):
            self.peaks.append(MemoryPeak(position, after_backward=False))
            self.peaks.append(MemoryPeak(position, after_backward=True))

    def position_of(self, segment: int) -> int:
        return self.stages[segment] % self.positions

    # Time

    def total_seconds(self, choices: Choices) -> float:
        """What the solver minimises: the work of all stages together, in one step."""
        return sum(self.seconds(cost, segments) for cost, segments in self.costs(choices))

    def node_seconds(self, node: Node, choice: Choice) -> float:
        return self.seconds(node.option(choice), node.first_segments)

    def seconds(self, cost: Cost, segments: Sequence[int]) -> float:
        """The time that a step spends on something that occurs once in each of these segments."""
        passes_s = (cost.forward_s + cost.backward_s) * len(segments)
        recomputing_s = cost.forward_s * self.count_recomputed(segments)
        return self.micro_batches * (passes_s + recomputing_s) + cost.step_s * len(segments)

    def count_recomputed(self, segments: Sequence[int]) -> int:
        return sum(segment in self.recomputed for segment in segments)

    def costs(self, choices: Choices) -> Iterator[tuple[Cost, Sequence[int]]]:
        """The price of every operator, weight and conversion, with the segments in which it is paid."""
        for node in self.space.nodes:
            yield node.option(choices[node]), node.first_segments
        for edge in self.space.edges:
            for cost in self._reshardings(edge, choices):
                yield cost, edge.segments

    def segment_seconds(self, choices: Choices) -> tuple[list[float], list[float]]:
        """Each segment's forward time, and each segment's backward time, for one micro-batch."""
        forward_s = [0.0] * len(self.stages)
        backward_s = [0.0] * len(self.stages)
        for cost, segments in self.costs(choices):
            for segment in segments:
                forward_s[segment] += cost.forward_s
                if segment in self.recomputed:
                    backward_s[segment] += cost.backward_s + cost.forward_s
                else:
                    backward_s[segment] += cost.backward_s
        return forward_s, backward_s

    def _reshardings(self, edge: Edge, choices: Choices) -> Iterator[Resharding]:
        """Readers that want the same layout share one conversion."""
        source = layout_at(edge.source, choices)
        for target in dict.fromkeys(layout_at(reader, choices) for reader in edge.readers):
            yield self.space.pricing.resharding(edge.value, source, target)

    # Memory

    def peak_bytes(self, choices: Choices) -> float:
        """What the budget limits: the memory of the fullest device, at its fullest."""
        return max(sum(self.memory(choices, peak).values()) for peak in self.peaks)

    def memory(self, choices: Choices, peak: MemoryPeak) -> dict[str, float]:
        """One device's bytes at a peak, by kind."""
        total = dict.fromkeys(MEMORY_KINDS, 0.0)
        for node in self.space.nodes:
            for kind, size in self.node_bytes(node, choices[node], peak).items():
                total[kind] += size
        for edge in self.space.edges:
            if copies := self.edge_copies(edge, peak):
                total["activations"] += copies * sum(cost.copy_bytes for cost in self._reshardings(edge, choices))
        for workspace in self.workspaces(peak):
            needs = [workspace.bytes_of(node.option(choices[node])) for node in workspace.nodes]
            total["workspace"] += max(needs, default=0.0)
        return total

    def node_bytes(self, node: Node, choice: Choice, peak: MemoryPeak) -> dict[str, float]:
        """The lasting memory of all of a node's members on one device, by kind."""
        option = node.option(choice)
        copies = self._copies[peak.position][node]
        if isinstance(node, OperatorNode):
            if peak.after_backward:
                return {}
            checkpoints = self._checkpoints[peak.position][node]
            return {"activations": copies * option.forward_memory.activation + checkpoints * option.output_bytes}

        if peak.after_backward:
            weight_bytes = option.weight_bytes
            gradient_bytes = option.gradient_bytes
        else:
            weight_bytes = option.weight_bytes + option.kept_bytes
            # Only an earlier micro-batch can have left a gradient by now.
            gradient_bytes = option.unreduced_bytes if self.micro_batches > 1 else 0
        return {
            "weights": copies * weight_bytes,
            "optimizer": copies * option.optimizer_bytes,
            "gradients": copies * gradient_bytes,
        }

    def edge_copies(self, edge: Edge, peak: MemoryPeak) -> int:
        """How many converted copies of a weight wait for backward."""
        if peak.after_backward or not edge.is_weight:
            return 0
        return sum(self._micro_batches_held(segment, peak.position) for segment in edge.segments)

    def workspaces(self, peak: MemoryPeak) -> list[Workspace]:
        weights = [node for node in self.space.weights if self._is_at(node, peak.position)]
        if peak.after_backward:
            return [Workspace(weights, _reducing_bytes)]
        operators = [node for node in self.space.operators if self._is_at(node, peak.position)]
        return [Workspace(operators, _backward_bytes), Workspace(weights, _gathered_bytes)]

    def _is_at(self, node: Node, position: int) -> bool:
        return any(self._any_at(segments, position) for segments in node.segments)

    def _any_at(self, segments: Sequence[int], position: int) -> bool:
        return position in map(self.position_of, segments)

    def _micro_batches_held(self, segment: int, position: int) -> int:
        """How many micro-batches of a segment wait for backward at once. Of another position's segment, none do."""
        return self._in_flight[position].get(self.stages[segment], 0)

    def _recomputed_at(self, position: int) -> list[int]:
        return [segment for segment in sorted(self.recomputed) if self.position_of(segment) == position]

    def _count_copies(self, position: int) -> Counter[Node]:
        """How many copies of an operator's saved activations, or of a weight's state, one device holds at most."""
        # Recomputed blocks have their activations one at a time, so only the longest counts.
        longest = max(
            self._recomputed_at(position), key=lambda number: len(self.space.segments[number].operators), default=None
        )
        copies: Counter[Node] = Counter()
        for node in self.space.operators:
            for (segment,) in node.segments:
                if segment not in self.recomputed:
                    copies[node] += self._micro_batches_held(segment, position)
                elif segment == longest:
                    copies[node] += 1
        for weight in self.space.weights:
            for segments in weight.segments:
                if self._any_at(segments, position):
                    copies[weight] += 1
        return copies

    def _count_checkpoints(self, position: int) -> Counter[Node]:
        """How many of an operator's outputs one device keeps as the inputs of recomputed blocks."""
        reader_of = {}
        for segment in self._recomputed_at(position):
            for value in self.space.segments[segment].inputs:
                if value.producer and value.varies:
                    reader_of[value] = segment
        checkpoints: Counter[Node] = Counter()
        for value, segment in reader_of.items():
            checkpoints[self.space.node_of[value.producer]] += self._micro_batches_held(segment, position)
        return checkpoints


def _backward_bytes(option: PricedStrategy) -> float:
    return option.backward_memory.activation + option.backward_memory.input_gradient


def _gathered_bytes(option: PricedWeight) -> float:
    return option.gathered_bytes + option.owned_bytes


def _reducing_bytes(option: PricedWeight) -> float:
    return max(option.reducing_bytes, option.updating_bytes) + option.owned_bytes
