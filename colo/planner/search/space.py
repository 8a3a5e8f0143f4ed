"""The search space of a graph: a node for each decision, and an edge for each tensor between decisions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from colo.planner.cost.prices import Cost, Resharding
from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.graph import Value
from colo.planner.layouts import WeightLayout
from colo.planner.program import result_layout, source_layout, whole_layout
from colo.planner.search.edges import Edge, End, Port, layout_at
from colo.planner.search.nodes import Choices, Node, OperatorNode, WeightNode
from colo.planner.search.outline import EdgeOutline, NodeOutline, Outline, PortOutline


class Space:
    """Everything that the solver may choose for one graph, on one mesh and at one size.

    ``operator_pricing`` and ``weight_pricing`` are one object, unless each rank runs the whole graph on its own rows.
    Operators are then priced on a mesh of one rank, and only the weights on the real one.
    """

    def __init__(
        self,
        outline: Outline,
        entries: Mapping[str, Entry],
        operator_pricing: Pricing,
        weight_pricing: Pricing,
        fixed: Mapping[str, WeightLayout],
        exact_frozen: bool,
    ) -> None:
        self.outline = outline
        self.segments = outline.segments
        self.pricing = operator_pricing
        self.weight_pricing = weight_pricing
        self.operators = [self._operator_node(each) for each in outline.operators]
        self.weights = [self._weight_node(each, entries, fixed, exact_frozen) for each in outline.weights]
        self.nodes: list[Node] = [*self.operators, *self.weights]
        self._nodes = dict(zip((*outline.operators, *outline.weights), self.nodes, strict=True))
        # One rank has only one layout.
        self.edges = [self._edge(each) for each in outline.edges] if self.pricing.mesh.size > 1 else []

    def node_of(self, member: Any) -> Node:
        """The node of an `Operator`, or of a weight's `Value`."""
        return self._nodes[self.outline.node_of[member]]

    def costs(self, choices: Choices) -> Iterator[tuple[Cost, Sequence[int]]]:
        """The price of every operator, weight and conversion, with the segments in which it is paid."""
        for node in self.nodes:
            yield node.option(choices[node]), node.first_segments
        for edge in self.edges:
            for cost in self.reshardings(edge, choices):
                yield cost, edge.segments

    def reshardings(self, edge: Edge, choices: Choices) -> list[Resharding]:
        """Readers that want the same layout share one conversion."""
        source = layout_at(edge.source, choices)
        targets = dict.fromkeys(layout_at(reader, choices) for reader in edge.readers)
        return [self.pricing.resharding(edge.value, source, target) for target in targets if target != source]

    def _operator_node(self, outline: NodeOutline) -> OperatorNode:
        return OperatorNode(
            **self._common(outline, outline.candidates),
            pricing=self.pricing,
            saved=outline.saved,
            is_repeated=outline.is_repeated,
            fits=outline.fits,
        )

    def _weight_node(
        self, outline: NodeOutline, entries: Mapping[str, Entry], fixed: Mapping[str, WeightLayout], exact_frozen: bool
    ) -> WeightNode:
        name = outline.members[0].name
        # A fixed layout gets one placeholder, so that the node has exactly one choice.
        modes = outline.candidates[:1] if name in fixed else outline.candidates
        return WeightNode(
            **self._common(outline, modes),
            pricing=self.weight_pricing,
            entry=entries[name],
            uses=outline.uses,
            exact=entries[name].is_exact(exact_frozen),
            seen_as=None if self.weight_pricing is self.pricing else whole_layout(self.pricing.mesh),
            fixed=fixed.get(name),
        )

    def _common(self, outline: NodeOutline, candidates: list[Any]) -> dict[str, Any]:
        """An axis of one rank gets only the first candidate, which is always to replicate."""
        return {
            "members": outline.members,
            "segments": outline.segments,
            "first_segments": outline.first_segments,
            "candidates": [candidates if ranks > 1 else candidates[:1] for ranks in self.pricing.mesh.shape],
        }

    def _edge(self, outline: EdgeOutline) -> Edge:
        source = self._end(outline.source, outline.value, is_input=False)
        readers = [self._end(port, outline.value, is_input=True) for port in outline.readers]
        return Edge(outline.value, source, readers, outline.segments, outline.is_weight)

    def _end(self, port: PortOutline, value: Value, is_input: bool) -> End:
        mesh = self.pricing.mesh
        if isinstance(port.node, NodeOutline):
            return Port(self._nodes[port.node], port.number, is_input)
        if port.node == "result":
            return result_layout(mesh)
        return source_layout(value, mesh) if port.node == "source" else whole_layout(mesh)
