"""What the solver is asked, and the search spaces and stages that follow from it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from colo.pipeline.timetable import Timetable
from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.graph import ROWS, Graph, Value
from colo.planner.layouts import WeightLayout
from colo.planner.search.outline import Outline
from colo.planner.search.restrictions import pin_strategies, require_roles
from colo.planner.search.search import data_parallel
from colo.planner.search.space import Space
from colo.planner.search.stages import balance
from colo.planner.search.timing import SegmentWork
from colo.planner.segments import find_segments
from colo.tensor import Mesh

TIME_LIMIT_S = 60.0


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is given. Whatever is None or missing here is the solver's to choose."""

    entries: Mapping[str, Entry]
    pricing: Pricing  # at the sizes of the global batch
    timetables: Sequence[Timetable]  # one for each number of micro-batches to consider, fewest first
    budget_bytes: float = math.inf  # of one device
    time_limit_s: float = TIME_LIMIT_S
    replicas: bool = False  # each rank runs the whole graph on its own rows; needs all `layouts`
    roles: Sequence[str] | None = None  # of the mesh's axes; see `restrictions`
    exact_frozen: bool = True  # whether frozen weights keep all 32 bits, where products need only 16
    cuts: Sequence[str] | None = None  # the module that starts each stage after the first
    recomputed: Callable[[str], bool] | None = None  # whether the block of this name is recomputed
    keeps_attention: bool = False  # whether those blocks do. It is the solver's to choose where they are
    layouts: Mapping[str, WeightLayout] = field(default_factory=dict)  # by weight name
    strategies: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by operator name; ignored where unknown


class Problems:
    """Sets up one graph's problems. It keeps what is slow to work out and serves several requests."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._outlines: dict[Hashable, Outline] = {}
        self._cuts: dict[tuple[int, int], list[str]] = {}

    def space(self, request: Request, micro_batches: int, keeps_attention: bool) -> Space:
        """Priced at the size of the largest micro-batch."""
        mesh = request.pricing.mesh
        sizes = request.pricing.sizes
        parts = micro_batches * mesh.size if request.replicas else micro_batches
        rows = math.ceil(sizes.bindings.get(ROWS, 1) / parts)
        weight_pricing = dataclasses.replace(request.pricing, sizes=sizes.with_rows(rows))
        operator_pricing = weight_pricing
        if request.replicas:
            operator_pricing = dataclasses.replace(weight_pricing, mesh=Mesh((1,) * mesh.ndim))

        outline = self._outline(request, keeps_attention)
        space = Space(outline, request.entries, operator_pricing, weight_pricing, request.layouts, request.exact_frozen)
        if request.strategies:
            pin_strategies(space, request.strategies)
        if request.roles:
            require_roles(space, request.entries, request.roles)
        return space

    def cuts(self, space: Space, request: Request, timetable: Timetable) -> list[str]:
        if request.cuts is not None:
            return list(request.cuts)
        if timetable.stages == 1:
            return []
        key = len(timetable.rows), timetable.stages
        if key not in self._cuts:
            # The search needs the stages before it can choose layouts, so they are balanced on data parallelism.
            work = SegmentWork(space, data_parallel(space)).plain
            forward_s, backward_s = [each.forward_s for each in work], [each.backward_s for each in work]
            self._cuts[key] = balance(space.segments, forward_s, backward_s, timetable)
        return self._cuts[key]

    def forget_cuts(self) -> None:
        """They suit other meshes well enough for a comparison, but a plan must not depend on what was tried before."""
        self._cuts.clear()

    def _outline(self, request: Request, keeps_attention: bool) -> Outline:
        # Blocks whose weights are pinned to different layouts cannot share their decisions.
        numbers: dict[Hashable, int] = {}
        kinds = {}
        for name, entry in request.entries.items():
            kinds[name] = numbers.setdefault((request.layouts.get(name), entry.matrix), len(numbers))

        def tell_apart(weight: Value) -> int:
            return kinds[weight.name]

        key = tuple(kinds.values()), keeps_attention
        if key not in self._outlines:
            self._outlines[key] = Outline(self.graph, find_segments(self.graph, tell_apart, keeps_attention))
        return self._outlines[key]


def pinned_blocks(space: Space, request: Request) -> list[int] | None:
    """The segments that must be recomputed, or None if that is the solver's to choose."""
    if request.recomputed is None:
        return None
    blocks = [number for number, segment in enumerate(space.segments) if segment.may_be_recomputed]
    return [number for number in blocks if request.recomputed(space.segments[number].name)]
