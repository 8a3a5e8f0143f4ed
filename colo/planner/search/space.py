"""The search space of a graph: a node for each decision, and an edge for each tensor between decisions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.graph import Graph, Operator, Value
from colo.planner.handlers import handler_for
from colo.planner.handlers.base import all_strategies
from colo.planner.layouts import WeightLayout
from colo.planner.program import result_layout, source_layout, whole_layout
from colo.planner.search.edges import Edge, End, Port
from colo.planner.search.nodes import Gathering, Node, OperatorNode, WeightMode, WeightNode
from colo.planner.segments import Segment
from colo.tensor import PARTIAL_GRAD, REPLICATED, Mesh, Shard


class _WeightUse(NamedTuple):
    """A segment that reads a weight, and which of that segment's inputs the weight is."""

    segment: int
    position: int


class Space:
    """Everything that the solver may choose for one graph.

    ``operator_pricing`` and ``weight_pricing`` are one object, unless each rank runs the whole graph on its own rows.
    Operators are then priced on a mesh of one rank, and only the weights on the real one.
    """

    def __init__(
        self,
        graph: Graph,
        segments: Sequence[Segment],
        entries: Mapping[str, Entry],
        operator_pricing: Pricing,
        weight_pricing: Pricing,
        fixed: Mapping[str, WeightLayout],
        exact_frozen: bool,
    ) -> None:
        self.graph = graph
        self.segments = segments
        self.pricing = operator_pricing
        self.operators = self._operator_nodes()
        self.weights = self._weight_nodes(entries, weight_pricing, fixed, exact_frozen)
        self.nodes: list[Node] = [*self.operators, *self.weights]
        self.node_of: dict[Any, Node] = {}  # by `Operator`, or by a weight's `Value`
        for node in self.nodes:
            self.node_of.update(dict.fromkeys(node.members, node))
        self.edges = self._edges()

    def _operator_nodes(self) -> list[OperatorNode]:
        """Operators at the same position in segments of the same kind share a node."""
        saved_by = _charged_for_saving(self.graph)
        nodes: dict[tuple[int, int], OperatorNode] = {}
        for number, segment in enumerate(self.segments):
            for position, op in enumerate(segment.operators):
                node = nodes.setdefault((segment.kind, position), OperatorNode(pricing=self.pricing))
                node.members.append(op)
                node.segments.append([number])
                node.saved = saved_by[op]
        for node in nodes.values():
            node.candidates = _on_each_axis(all_strategies(node.op), self.pricing.mesh)
        return list(nodes.values())

    def _weight_nodes(
        self, entries: Mapping[str, Entry], pricing: Pricing, fixed: Mapping[str, WeightLayout], exact_frozen: bool
    ) -> list[WeightNode]:
        """Weights that are read at the same positions of the same kinds of segment share a node."""
        users = self.graph.users()
        seen_as = None if pricing is self.pricing else whole_layout(self.pricing.mesh)

        def new_node(value: Value) -> WeightNode:
            entry = entries[value.name]
            modes = _weight_modes(value, users[value])
            if value.name in fixed:
                modes = modes[:1]  # a placeholder, so that the node has exactly one choice
            return WeightNode(
                candidates=_on_each_axis(modes, self.pricing.mesh),
                pricing=pricing,
                entry=entry,
                uses=len(users[value]),
                exact=entry.is_exact(exact_frozen),
                seen_as=seen_as,
                fixed=fixed.get(value.name),
            )

        nodes: dict[Hashable, WeightNode] = {}
        for value, uses in self._weight_uses().items():
            key = tuple((self.segments[use.segment].kind, use.position) for use in uses)
            if key not in nodes:
                nodes[key] = new_node(value)
            nodes[key].members.append(value)
            nodes[key].segments.append([use.segment for use in uses])
        return list(nodes.values())

    def _weight_uses(self) -> dict[Value, list[_WeightUse]]:
        uses = defaultdict(list)
        for number, segment in enumerate(self.segments):
            for position, value in enumerate(segment.inputs):
                if value.kind == "weight":
                    uses[value].append(_WeightUse(number, position))
        return uses

    def _edges(self) -> list[Edge]:
        """Values of one shape that run between the same ports share an edge."""
        if self.pricing.mesh.size == 1:
            return []  # one rank has only one layout
        readers, first_read_in = self._readers()
        edges: dict[Hashable, Edge] = {}
        for value, ends in readers.items():
            source = self._source_of(value)
            distinct = list(dict.fromkeys(ends))
            key = (source, value.shape, *distinct)
            if key not in edges:
                edges[key] = Edge(value, source, distinct, segments=[], is_weight=_base_of(value).kind == "weight")
            edges[key].segments.append(first_read_in[value])
        return list(edges.values())

    def _readers(self) -> tuple[dict[Value, list[End]], dict[Value, int]]:
        """Who reads each value, and the first segment that does."""
        readers: dict[Value, list[End]] = defaultdict(list)
        first_read_in: dict[Value, int] = {}

        def add(value: Value, reader: End, segment: int) -> None:
            readers[value].append(reader)
            first_read_in.setdefault(value, segment)

        for number, segment in enumerate(self.segments):
            for op in segment.operators:
                for index, value in enumerate(op.inputs):
                    add(value, Port(self.node_of[op], index, is_input=True), number)
        last = len(self.segments) - 1
        for value in self.graph.outputs.values():
            add(value, result_layout(self.pricing.mesh), last)
        for value in self.graph.updates.values():
            add(value, whole_layout(self.pricing.mesh), last)
        return readers, first_read_in

    def _source_of(self, value: Value) -> End:
        if value.producer:
            return Port(self.node_of[value.producer], value.producer.outputs.index(value), is_input=False)
        if value.kind == "weight":
            return Port(self.node_of[value], 0, is_input=False)
        return source_layout(value, self.pricing.mesh)


def _on_each_axis(candidates: list[Any], mesh: Mesh) -> list[list[Any]]:
    """An axis of one rank gets only the first candidate, which is always to replicate."""
    return [candidates if ranks > 1 else candidates[:1] for ranks in mesh.shape]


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
