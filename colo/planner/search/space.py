"""The decisions in a graph, and the options for each. Repeated blocks share their decisions."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from colo.planner.cost.pricing import PricedStrategy, PricedWeight, Pricing
from colo.planner.entry import Entry
from colo.planner.graph import Graph, Operator, Value, rows_in
from colo.planner.handlers import Site, Strategy, handler_for
from colo.planner.handlers.base import all_strategies, fits
from colo.planner.layouts import WeightLayout
from colo.planner.program import result_layout, source_layout, whole_layout
from colo.planner.segments import Segment
from colo.tensor import PARTIAL_GRAD, REPLICATED, Shard
from colo.tensor.spec import Layout, Placement, axes_of

Choice = tuple[int, ...]  # for each mesh axis, an index into a node's candidates there
WeightMode = tuple[Placement, str]  # as it is used, and whether it rests "whole", "streamed" or "kept"


@dataclass(eq=False)
class Node:
    """One decision. ``segments`` says where each member runs; a weight is listed once for each segment that uses it."""

    members: list[Any]
    segments: list[list[int]]
    candidates: list[list[Any]] = field(default_factory=list)
    _options: dict[Choice, Any] = field(default_factory=dict)

    def option(self, choice: Choice) -> Any:
        """The priced option, or None if these candidates do not go together."""
        if choice not in self._options:
            self._options[choice] = self._price(self.picked(choice))
        return self._options[choice]

    def picked(self, choice: Choice) -> tuple[Any, ...]:
        return tuple(candidates[index] for candidates, index in zip(self.candidates, choice, strict=True))

    def choices(self, current: Choice | None = None, axes: Sequence[int] = ()) -> list[Choice]:
        """All that are possible, or those that differ from ``current`` only on ``axes``."""
        ranges = [
            range(len(c)) if current is None or a in axes else [current[a]] for a, c in enumerate(self.candidates)
        ]
        return [choice for choice in itertools.product(*ranges) if self.option(choice)]

    def restrict(self, axis: int, allowed: Any) -> None:
        """Keep only the candidates that ``allowed`` accepts, unless that would leave no choice at all."""
        before = self.candidates[axis]
        self.candidates[axis], self._options = [candidate for candidate in before if allowed(candidate)], {}
        if not any(map(self.option, itertools.product(*map(range, map(len, self.candidates))))):
            self.candidates[axis], self._options = before, {}

    def preferring(self, rank: Any) -> Choice:
        """The possible choice whose candidates have the lowest ``rank``."""
        orders = [sorted(range(len(c)), key=lambda index, c=c: rank(c[index])) for c in self.candidates]  # type: ignore[misc]
        return next(choice for choice in itertools.product(*orders) if self.option(choice))

    def output(self, choice: Choice, index: int) -> Layout:
        raise NotImplementedError

    def _price(self, picked: tuple[Any, ...]) -> Any:
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class OperatorNode(Node):
    pricing: Pricing
    kept: Sequence[Value] = ()

    @property
    def op(self) -> Operator:
        # A first block also keeps what all blocks share, so the last is the more typical.
        return self.members[-1]

    def output(self, choice: Choice, index: int) -> Layout:
        return self.option(choice).outputs[index]

    def data_parallel_rank(self, strategy: Strategy) -> int:
        outputs = strategy.output if isinstance(strategy.output, list) else [strategy.output] * len(self.op.outputs)
        pairs = zip((*self.op.inputs, *self.op.outputs), (*strategy.inputs, *outputs), strict=True)
        cuts = [rows_in(value.shape[at.dim]) is not None for value, at in pairs if isinstance(at, Shard)]
        if cuts:
            return 0 if all(cuts) else 4
        if not self.op.output.from_batch:
            return 1 if strategy.output is PARTIAL_GRAD else 2 if strategy.output is REPLICATED else 4
        return 2 if strategy.output is REPLICATED else 3 if strategy.output is PARTIAL_GRAD else 1

    def _price(self, picked: tuple[Strategy, ...]) -> PricedStrategy | None:
        possible = Site(self.op, picked, self.pricing.mesh, self.pricing.sizes).is_possible()
        return self.pricing.strategy(self.op, picked, self.kept) if possible else None


@dataclass(eq=False, kw_only=True)
class WeightNode(Node):
    pricing: Pricing
    entry: Entry
    uses: int
    exact: bool
    seen_as: Layout | None = None  # by operators that know nothing of the mesh
    fixed: WeightLayout | None = None

    def output(self, choice: Choice, index: int) -> Layout:
        return self.seen_as or self.option(choice).layout.used

    def _price(self, picked: tuple[WeightMode, ...]) -> PricedWeight | None:
        layout = self.fixed or self._layout(picked)
        return self.pricing.weight(self.entry, layout, self.uses, self.exact) if layout else None

    def _layout(self, picked: tuple[WeightMode, ...]) -> WeightLayout | None:
        used, mesh, value = tuple(at for at, _ in picked), self.pricing.mesh, self.members[0]
        axes = tuple(axis for axis, (_, rest) in enumerate(picked) if rest != "whole")
        rests = {picked[axis][1] for axis in axes}
        sections = [(at, axes_of(used, at.dim)) for at in used if isinstance(at, Shard) and at.sections]
        uneven = any(
            value.shape[at.dim] // sum(at.sections) % math.prod(mesh.shape[a] for a in cuts) for at, cuts in sections
        )
        if len(rests) > 1 or uneven or not fits(value, used, mesh, self.pricing.sizes):
            return None
        if not axes:
            return WeightLayout(used)
        # The cut for storage must be the finest of its dim, since a gather undoes only that.
        dims = [dim for dim in range(value.ndim) if all(axis < axes[0] for axis in axes_of(used, dim))]
        layouts = (WeightLayout(used, axes, dim, "kept" in rests) for dim in dims)
        return next((layout for layout in layouts if fits(value, layout.stored, mesh, self.pricing.sizes)), None)


@dataclass(eq=False)
class Edge:
    """A value and all who read it. A reader is a node and its input's index, or a layout that is fixed."""

    value: Value
    source: tuple[Node, int] | Layout
    readers: list[Any]
    segments: list[int]  # for each value that this stands for, a segment where it is converted
    is_weight: bool  # or a view of one. No operator is charged for keeping it, so a converted copy is charged here


class Space:
    def __init__(
        self,
        graph: Graph,
        segments: Sequence[Segment],
        entries: Mapping[str, Entry],
        operators: Pricing,
        weights: Pricing,
        fixed: Mapping[str, WeightLayout],
        exact_frozen: bool,
    ) -> None:
        """``operators`` and ``weights`` have the same mesh, unless each rank runs the whole graph on its own rows."""
        self.graph, self.segments, self.pricing = graph, segments, operators
        self.operators = self._operator_nodes()
        self.weights = self._weight_nodes(entries, weights, fixed, exact_frozen)
        self.nodes: list[Node] = [*self.operators, *self.weights]
        self.node_of: dict[Any, Any] = {member: node for node in self.nodes for member in node.members}
        self.edges = self._edges()

    def _operator_nodes(self) -> list[OperatorNode]:
        nodes: dict[tuple[int, int], OperatorNode] = {}
        charged = dict(_first_savers(self.graph))
        for number, segment in enumerate(self.segments):
            for position, op in enumerate(segment.operators):
                node = nodes.setdefault((segment.kind, position), OperatorNode([], [], pricing=self.pricing))
                node.members.append(op)
                node.segments.append([number])
                node.kept = charged[op]
        for node in nodes.values():
            strategies = all_strategies(node.op) if self.pricing.mesh.size > 1 else all_strategies(node.op)[:1]
            node.candidates = [strategies if size > 1 else strategies[:1] for size in self.pricing.mesh.shape]
        return list(nodes.values())

    def _weight_nodes(
        self, entries: Mapping[str, Entry], pricing: Pricing, fixed: Mapping[str, WeightLayout], exact_frozen: bool
    ) -> list[WeightNode]:
        places, users = defaultdict(list), self.graph.users()
        for number, segment in enumerate(self.segments):
            for position, value in enumerate(segment.inputs):
                if value.kind == "weight":
                    places[value].append((number, segment.kind, position))
        nodes: dict[Any, WeightNode] = {}
        for value, found in places.items():
            key, entry = tuple(place[1:] for place in found), entries[value.name]
            if key not in nodes:
                exact = entry.trainable or exact_frozen
                node = nodes[key] = WeightNode(
                    [], [], pricing=pricing, entry=entry, uses=len(users[value]), exact=exact
                )
                node.fixed = fixed.get(value.name)
                node.seen_as = None if pricing is self.pricing else whole_layout(self.pricing.mesh)
                modes = _weight_modes(value, users[value])
                node.candidates = [
                    modes if size > 1 and not node.fixed else modes[:1] for size in self.pricing.mesh.shape
                ]
            nodes[key].members.append(value)
            nodes[key].segments.append([place[0] for place in found])
        return list(nodes.values())

    def _edges(self) -> list[Edge]:
        mesh = self.pricing.mesh
        readers: dict[Value, list[Any]] = defaultdict(list)
        place: dict[Value, int] = {}
        for number, segment in enumerate(self.segments):
            for op in segment.operators:
                for index, value in enumerate(op.inputs):
                    readers[value].append((self.node_of[op], index))
                    place.setdefault(value, number)
        for values, layout in ((self.graph.outputs, result_layout(mesh)), (self.graph.updates, whole_layout(mesh))):
            for value in values.values():
                readers[value].append(layout)
                place.setdefault(value, len(self.segments) - 1)
        edges: dict[Any, Edge] = {}
        for value, found in readers.items() if mesh.size > 1 else ():
            source: Any = source_layout(value, mesh)
            if value.producer or value.kind == "weight":
                source = (
                    self.node_of[value.producer or value],
                    value.producer.outputs.index(value) if value.producer else 0,
                )
            distinct = list(dict.fromkeys(found))
            edge = Edge(value, source, distinct, [], _viewed(value).kind == "weight")
            edges.setdefault((source, value.shape, *distinct), edge).segments.append(place[value])
        return list(edges.values())


def _weight_modes(value: Value, users: Sequence[Operator]) -> list[WeightMode]:
    wanted = (s.inputs[op.inputs.index(value)] for op in users for s in handler_for(op).strategies(op))
    asked = (at for at in wanted if isinstance(at, Shard) and at.sections)
    shards = [*(Shard(dim) for dim, size in enumerate(value.shape) if size > 1), *dict.fromkeys(asked)]
    shared: list[WeightMode] = [(PARTIAL_GRAD, rest) for rest in ("whole", "kept", "streamed")]
    return [
        (REPLICATED, "whole"),
        *(shared if value.requires_grad else [(REPLICATED, "streamed")]),
        *((at, "whole") for at in shards),
    ]


def _viewed(value: Value) -> Value:
    """The value whose memory this one shares in full."""
    while (op := value.producer) and len(op.outputs) == 1 and handler_for(op).is_view(op):
        value = op.inputs[0]
    return value


def _first_savers(graph: Graph) -> Iterator[tuple[Operator, list[Value]]]:
    """Memory that several operators keep for backward, whole or through views, is charged to the first."""
    charged: set[Value] = set()
    for op in graph.operators:
        kept = []
        for value in handler_for(op).saved(op) if any(output.requires_grad for output in op.outputs) else ():
            root = _viewed(value)
            if root not in charged and root.kind not in ("weight", "buffer"):
                charged.add(root)
                kept.append(value)
        yield op, kept
