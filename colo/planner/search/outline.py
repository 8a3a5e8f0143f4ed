"""What a graph's search spaces have in common on every mesh and at every size. Only this walks the whole graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from colo.planner.graph import Graph, Operator, Value
from colo.planner.handlers import handler_for
from colo.planner.handlers.base import all_strategies
from colo.planner.search.nodes import DataParallelFit, Gathering, WeightMode
from colo.planner.segments import Segment
from colo.tensor import PARTIAL_GRAD, REPLICATED, Shard


@dataclass(eq=False)
class NodeOutline:
    """The operators or weights that share a decision, and its candidates on one mesh axis."""

    members: list[Any] = field(default_factory=list)
    segments: list[list[int]] = field(default_factory=list)
    first_segments: tuple[int, ...] = ()
    candidates: list[Any] = field(default_factory=list)
    uses: int = 0  # of a weight
    # These three are an `OperatorNode`'s.
    saved: Sequence[Value] = ()
    is_repeated: bool = True
    fits: dict[str, DataParallelFit] = field(default_factory=dict)


class PortOutline(NamedTuple):
    """An end of an edge. Without a node, it is a "source" of the graph, a "result", or the "update" of a buffer."""

    node: NodeOutline | str
    number: int = 0


class EdgeOutline(NamedTuple):
    value: Value
    source: PortOutline
    readers: list[PortOutline]
    segments: tuple[int, ...]
    is_weight: bool


class Outline:
    def __init__(self, graph: Graph, segments: Sequence[Segment]) -> None:
        self.graph = graph
        self.segments = segments
        self.operators = self._operators()
        self.weights = self._weights()
        self.node_of: dict[Any, NodeOutline] = {}  # by `Operator`, or by a weight's `Value`
        for node in (*self.operators, *self.weights):
            node.first_segments = tuple(numbers[0] for numbers in node.segments)
            self.node_of.update(dict.fromkeys(node.members, node))
        self.edges = self._edges()
        # For each segment, the activations that it takes from earlier ones.
        self.handed_over = [[each for each in segment.inputs if each.producer and each.varies] for segment in segments]

    def _operators(self) -> list[NodeOutline]:
        """Operators at the same position in segments of the same kind share a node."""
        saved_by = _charged_for_saving(self.graph)
        nodes: dict[tuple[int, int], NodeOutline] = defaultdict(NodeOutline)
        for number, segment in enumerate(self.segments):
            repeated = _count_repeated(segment)
            for position, op in enumerate(segment.operators):
                node = nodes[segment.kind, position]
                node.members.append(op)
                node.segments.append([number])
                node.saved = saved_by[op]
                node.is_repeated = position < repeated
        for node in nodes.values():
            node.candidates = all_strategies(node.members[-1])
        return list(nodes.values())

    def _weights(self) -> list[NodeOutline]:
        """Weights that are read at the same positions of the same kinds of segment share a node."""
        uses = defaultdict(list)  # each segment that reads a weight, and which of that segment's inputs it is
        for number, segment in enumerate(self.segments):
            for position, value in enumerate(segment.inputs):
                if value.kind == "weight":
                    uses[value].append((number, position))

        users = self.graph.users()
        nodes: dict[Hashable, NodeOutline] = {}
        for value, places in uses.items():
            key = tuple((self.segments[number].kind, position) for number, position in places)
            if key not in nodes:
                nodes[key] = NodeOutline(candidates=_weight_modes(value, users[value]), uses=len(users[value]))
            nodes[key].members.append(value)
            nodes[key].segments.append([number for number, _ in places])
        return list(nodes.values())

    def _edges(self) -> list[EdgeOutline]:
        """Values of one shape that run between the same ports share an edge."""
        readers: dict[Value, list[PortOutline]] = defaultdict(list)
        first_read_in: dict[Value, int] = {}

        def add(value: Value, reader: PortOutline, segment: int) -> None:
            readers[value].append(reader)
            first_read_in.setdefault(value, segment)

        for number, segment in enumerate(self.segments):
            for op in segment.operators:
                for index, value in enumerate(op.inputs):
                    add(value, PortOutline(self.node_of[op], index), number)
        for end, by_name in (("result", self.graph.outputs), ("update", self.graph.updates)):
            for value in by_name.values():
                add(value, PortOutline(end), len(self.segments) - 1)

        alike: dict[Any, list[Value]] = defaultdict(list)
        for value, ports in readers.items():
            alike[self._source_of(value), value.shape, tuple(dict.fromkeys(ports))].append(value)
        edges = []
        for (source, _, ports), values in alike.items():
            segments = tuple(first_read_in[value] for value in values)
            edges.append(EdgeOutline(values[0], source, list(ports), segments, _base_of(values[0]).kind == "weight"))
        return edges

    def _source_of(self, value: Value) -> PortOutline:
        if value.producer:
            return PortOutline(self.node_of[value.producer], value.producer.outputs.index(value))
        if value.kind == "weight":
            return PortOutline(self.node_of[value])
        return PortOutline("source")


def _count_repeated(segment: Segment) -> int:
    """How many of a block's operators run again when it is recomputed.

    That stops once the last tensor for backward is saved. A linear layer saves its input before it multiplies.
    """
    for position in reversed(range(len(segment.operators))):
        op = segment.operators[position]
        if op.target == "colo.linear" and op["weight"].kind == "weight":
            if op["weight"].requires_grad:
                return position
        elif op.output.requires_grad and handler_for(op).saved(op):
            return position + 1
    return 0


def _weight_modes(value: Value, users: Sequence[Operator]) -> list[WeightMode]:
    """The ways to lay out a weight along one mesh axis."""
    modes = [WeightMode(REPLICATED, Gathering.NEVER)]

    # Data parallelism, with the storage sharded or not. A frozen weight has no optimizer state to share out.
    if value.requires_grad:
        for gathering in (Gathering.NEVER, Gathering.ONCE, Gathering.PER_USE):
            modes.append(WeightMode(PARTIAL_GRAD, gathering))
    else:
        modes.append(WeightMode(REPLICATED, Gathering.PER_USE))

    # Tensor parallelism: along any dim, or section by section where a reader asks for that.
    shards = [Shard(dim) for dim, size in enumerate(value.shape) if size > 1]
    for op in users:
        for strategy in handler_for(op).strategies(op):
            wanted = strategy.inputs[op.inputs.index(value)]
            if isinstance(wanted, Shard) and wanted.sections and wanted not in shards:
                shards.append(wanted)
    for shard in shards:
        modes.append(WeightMode(shard, Gathering.NEVER))
    return modes


def _base_of(value: Value) -> Value:
    """The value whose memory this one shares in full, through any chain of views."""
    while (op := value.producer) and len(op.outputs) == 1 and handler_for(op).is_view(op):
        value = op.inputs[0]
    return value


def _charged_for_saving(graph: Graph) -> dict[Operator, list[Value]]:
    """The values whose memory each operator is charged for, because autograd keeps them for backward.

    Memory that several operators keep, whole or through views, is charged to the first. Weights and buffers are in
    memory anyway.
    """
    charges: dict[Operator, list[Value]] = {}
    charged: set[Value] = set()
    for op in graph.operators:
        charges[op] = []
        if not any(output.requires_grad for output in op.outputs):
            continue
        for value in handler_for(op).saved(op):
            base = _base_of(value)
            if base not in charged and base.kind not in ("weight", "buffer"):
                charged.add(base)
                charges[op].append(value)
    return charges
