"""Add up what a set of choices costs: the step's time, each device's memory and the traffic on each axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from colo.pipeline.timetable import Timetable
from colo.planner.cost.pricing import Cost, Resharding, Transfer
from colo.planner.search.space import Choice, Edge, Node, OperatorNode, Space
from colo.tensor.spec import Layout

Choices = Mapping[Node, Choice]


@dataclass(frozen=True)
class StageEstimate:
    modules: list[str]
    forward_s: float
    backward_s: float
    memory_bytes: float  # of the device that holds it


@dataclass(frozen=True)
class Estimate:
    step_s: float
    memory: dict[str, float]  # bytes by kind, on the fullest device at its fullest
    traffic: dict[tuple[int, str], tuple[float, float]]  # bytes and seconds of a step, by axis and collective
    stages: list[StageEstimate]
    bubble: float

    @property
    def memory_bytes(self) -> float:
        return sum(self.memory.values())


def end_layout(end: Any, choices: Choices, reading: bool) -> Layout:
    """The layout at one end of an edge."""
    if not isinstance(end[0], Node):
        return end
    node, index = end
    return node.option(choices[node]).inputs[index] if reading else node.output(choices[node], index)


class Accounts:
    """How often each decision is paid for, given the timetable, each segment's stage and which are recomputed.

    A device's memory has two peaks. When backward starts it holds all activations; when it ends, all gradients.
    """

    def __init__(self, space: Space, timetable: Timetable, stages: Sequence[int], recomputed: frozenset[int]) -> None:
        self.space, self.timetable, self.stages, self.recomputed = space, timetable, stages, recomputed
        self._positions, self._count = len(timetable.rows), timetable.micro_batches
        self.peaks = [(position, late) for position in range(self._positions) for late in (False, True)]
        self._in_flight = [timetable.in_flight(position) for position in range(self._positions)]
        self._held = [self._holdings(position) for position in range(self._positions)]

    def seconds(self, cost: Cost, segments: Sequence[int]) -> float:
        """Time that all stages together spend on something that occurs once in each of these segments."""
        again = sum(segment in self.recomputed for segment in segments)
        return self._count * (
            (cost.forward_s + cost.backward_s) * len(segments) + cost.forward_s * again
        ) + cost.step_s * len(segments)

    def node_seconds(self, node: Node, choice: Choice) -> float:
        return self.seconds(node.option(choice), [places[0] for places in node.segments])

    def node_bytes(self, node: Node, choice: Choice, peak: tuple[int, bool]) -> dict[str, float]:
        option, (position, late) = node.option(choice), peak
        copies, outputs = self._held[position][0][node], self._held[position][1][node]
        if isinstance(node, OperatorNode):
            return (
                {}
                if late
                else {"activations": copies * option.forward_memory.activation + outputs * option.output_bytes}
            )
        gradients = option.gradient_bytes if late else option.unreduced_bytes * (self._count > 1)
        return {
            "weights": copies * (option.weight_bytes + option.kept_bytes * (not late)),
            "optimizer": copies * option.optimizer_bytes,
            "gradients": copies * gradients,
        }

    def edge_copies(self, edge: Edge, peak: tuple[int, bool]) -> int:
        """How many converted copies of a weight wait for backward."""
        position, late = peak
        if late or not edge.is_weight:
            return 0
        return sum(self._in_flight[position].get(self.stages[segment], 0) for segment in edge.segments)

    def workspaces(self, peak: tuple[int, bool]) -> list[tuple[list[Any], Callable[[Any], float]]]:
        """Sets of nodes of which only one at a time needs its temporary memory, and how much an option needs."""
        position, late = peak
        space = self.space
        operators, weights = (
            [n for n in nodes if any(self._position(s) == position for places in n.segments for s in places)]
            for nodes in (space.operators, space.weights)
        )
        if late:
            return [(weights, lambda option: option.reducing_bytes)]
        return [
            (operators, lambda option: option.backward_memory.activation + option.backward_memory.input_gradient),
            (weights, lambda option: option.gathered_bytes),
        ]

    def memory(self, choices: Choices, peak: tuple[int, bool]) -> dict[str, float]:
        total = dict.fromkeys(("weights", "gradients", "optimizer", "activations", "workspace"), 0.0)
        for node in self.space.nodes:
            for kind, size in self.node_bytes(node, choices[node], peak).items():
                total[kind] += size
        for edge in self.space.edges:
            if copies := self.edge_copies(edge, peak):
                total["activations"] += copies * sum(cost.copy_bytes for cost in self._reshardings(edge, choices))
        for nodes, need in self.workspaces(peak):
            total["workspace"] += max((need(node.option(choices[node])) for node in nodes), default=0.0)
        return total

    def peak_bytes(self, choices: Choices) -> float:
        return max(sum(self.memory(choices, peak).values()) for peak in self.peaks)

    def total_seconds(self, choices: Choices) -> float:
        """What the solver minimises: the work of all stages together."""
        return sum(self.seconds(cost, segments) for cost, segments in self.costs(choices))

    def costs(self, choices: Choices) -> Iterator[tuple[Cost, Sequence[int]]]:
        for node in self.space.nodes:
            yield node.option(choices[node]), [places[0] for places in node.segments]
        for edge in self.space.edges:
            for cost in self._reshardings(edge, choices):
                yield cost, edge.segments

    def segment_seconds(self, choices: Choices) -> list[tuple[float, float]]:
        """Each segment's forward and backward time for one micro-batch."""
        times = [[0.0, 0.0] for _ in self.stages]
        for cost, segments in self.costs(choices):
            for segment in segments:
                times[segment][0] += cost.forward_s
                times[segment][1] += cost.backward_s + cost.forward_s * (segment in self.recomputed)
        return [(forward, backward) for forward, backward in times]

    def estimate(self, choices: Choices) -> Estimate:
        count, times = self.timetable.stages, self.segment_seconds(choices)
        members = [[n for n, stage in enumerate(self.stages) if stage == index] for index in range(count)]
        forward, backward = ([sum(times[n][side] for n in numbers) for numbers in members] for side in (0, 1))
        once = [0.0] * self._positions
        traffic: dict[tuple[int, str], tuple[float, float]] = {}

        def note(transfer: Transfer, times: float) -> None:
            size, seconds = traffic.get((transfer.axis, transfer.move), (0.0, 0.0))
            traffic[transfer.axis, transfer.move] = (
                size + transfer.size_bytes * times,
                seconds + transfer.seconds * times,
            )

        for cost, segments in self.costs(choices):
            for segment in segments:
                once[self._position(segment)] += cost.step_s
            again = sum(segment in self.recomputed for segment in segments)
            for transfer in cost.transfers:
                note(transfer, self._count * (len(segments) + again * (not transfer.backward)) / self._positions)
            for transfer in cost.step_transfers:
                note(transfer, len(segments) / self._positions)
        memories = {peak: self.memory(choices, peak) for peak in self.peaks}
        fullest = [max(sum(memories[p, late].values()) for late in (False, True)) for p in range(self._positions)]
        passes_s = self.timetable.duration(forward, backward)
        stages = [
            StageEstimate(
                [self.space.segments[n].name for n in numbers if self.space.segments[n].has_weights],
                forward[index],
                backward[index],
                fullest[index % self._positions],
            )
            for index, numbers in enumerate(members)
        ]
        bubble = 1 - self._count * sum(forward + backward) / (self._positions * passes_s)
        memory = max(memories.values(), key=lambda kinds: sum(kinds.values()))
        return Estimate(passes_s + max(once), memory, dict(sorted(traffic.items())), stages, max(bubble, 0.0))

    def _reshardings(self, edge: Edge, choices: Choices) -> Iterator[Resharding]:
        source = end_layout(edge.source, choices, reading=False)
        for target in dict.fromkeys(end_layout(reader, choices, reading=True) for reader in edge.readers):
            yield self.space.pricing.resharding(edge.value, source, target)

    def _position(self, segment: int) -> int:
        return self.stages[segment] % self._positions

    def _holdings(self, position: int) -> tuple[Counter[Node], Counter[Node]]:
        """How many copies of each node's lasting memory, and of its output, one device holds at most."""
        space, in_flight = self.space, self._in_flight[position]
        copies: Counter[Node] = Counter()
        outputs: Counter[Node] = Counter()
        mine = [number for number in sorted(self.recomputed) if self._position(number) == position]
        # A recomputed block keeps its inputs, and one at a time has all its activations again.
        replayed = max(mine, key=lambda number: len(space.segments[number].operators), default=None)
        boundaries = {v: n for n in mine for v in space.segments[n].inputs if v.producer and v.varies}
        for value, number in boundaries.items():
            outputs[space.node_of[value.producer]] += in_flight.get(self.stages[number], 0)
        for node in space.operators:
            for (number,) in node.segments:
                copies[node] += (
                    number == replayed if number in self.recomputed else in_flight.get(self.stages[number], 0)
                )
        for weight in space.weights:
            copies[weight] = sum(
                any(self._position(number) == position for number in places) for places in weight.segments
            )
        return copies, outputs
