"""The decisions that the solver makes: how to split an operator, and how to lay out a weight.

A node has a list of *candidates* for each mesh axis. A *choice* picks one from each list, and its *option* is what that
combination costs. Repeated blocks share their nodes, so a model of 80 layers is no larger a problem than one of two.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from colo.planner.cost.prices import PricedStrategy, PricedWeight
from colo.planner.cost.pricing import Pricing
from colo.planner.entry import Entry
from colo.planner.graph import Operator, Value, rows_in
from colo.planner.handlers import Site, Strategy
from colo.planner.handlers.base import fits
from colo.planner.layouts import WeightLayout
from colo.tensor import PARTIAL_GRAD, REPLICATED, Shard
from colo.tensor.spec import Layout, Placement, axes_of

Choice = tuple[int, ...]  # for each mesh axis, an index into a node's candidates there


@dataclass(eq=False)
class Node:
    """One decision, which holds for all of its ``members``: the same operator or weight in each repeated block."""

    members: list[Any]
    segments: list[list[int]]  # for each member, the segments that run or read it
    first_segments: tuple[int, ...]  # for each member, the one that its time is charged to
    candidates: list[list[Any]] = field(default_factory=list)  # for each mesh axis
    _options: dict[Choice, Any] = field(default_factory=dict)

    @property
    def combinations(self) -> int:
        """How many choices there are, the impossible ones included."""
        return math.prod(map(len, self.candidates))

    def option(self, choice: Choice) -> Any:
        """The price of a choice, or None if its candidates do not go together."""
        if choice not in self._options:
            self._options[choice] = self._price(self.picked(choice))
        return self._options[choice]

    def picked(self, choice: Choice) -> tuple[Any, ...]:
        """The candidate that a choice takes on each axis."""
        return tuple(candidates[index] for candidates, index in zip(self.candidates, choice, strict=True))

    def choices(self, current: Choice | None = None, free_axes: Sequence[int] = ()) -> list[Choice]:
        """All possible choices, or those that differ from ``current`` only on ``free_axes``."""
        indices: list[Sequence[int]] = []
        for axis, candidates in enumerate(self.candidates):
            if current is None or axis in free_axes:
                indices.append(range(len(candidates)))
            else:
                indices.append([current[axis]])
        return list(self._possible(indices))

    def preferring(self, key: Callable[[Any], Any]) -> Choice:
        """The first possible choice, when each axis's candidates are sorted by ``key``."""
        return self.preferring_on_each_axis([key] * len(self.candidates))

    def preferring_on_each_axis(self, axis_keys: Sequence[Callable[[Any], Any]]) -> Choice:
        orders = []
        for candidates, key in zip(self.candidates, axis_keys, strict=True):
            keys = list(map(key, candidates))
            orders.append(sorted(range(len(candidates)), key=keys.__getitem__))
        return next(self._possible(orders))

    def restrict(self, axis: int, allowed: Callable[[Any], bool]) -> bool:
        """Keep only the candidates that ``allowed`` accepts. False, and no change, if that leaves no choice."""
        before = self.candidates[axis]
        self._set_candidates(axis, list(filter(allowed, before)))
        indices = [range(len(candidates)) for candidates in self.candidates]
        if next(self._possible(indices), None) is None:
            self._set_candidates(axis, before)
            return False
        return True

    def output(self, choice: Choice, index: int) -> Layout:
        """The layout in which readers find the node's result."""
        raise NotImplementedError

    def _price(self, picked: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def _possible(self, indices: Sequence[Sequence[int]]) -> Iterator[Choice]:
        """Lazy, because pricing a choice is the slow part of planning."""
        return filter(self.option, itertools.product(*indices))

    def _set_candidates(self, axis: int, candidates: list[Any]) -> None:
        self.candidates[axis] = candidates
        self._options = {}  # its keys were indices into the old list


Choices = Mapping[Node, Choice]


class DataParallelFit(enum.IntEnum):
    """How near a strategy is to what data parallelism would do with its operator. Lower is nearer."""

    SPLITS_ROWS = 0
    LOCAL = 1  # it has no rows to split, and each rank works on what it already has
    REPLICATED = 2
    PARTIAL_GRAD_OF_BATCH = 3  # every rank computes all rows, and yet the gradient must be summed
    MODEL_PARALLEL = 4


@dataclass(eq=False, kw_only=True)
class OperatorNode(Node):
    """How to split an operator. Its candidates are `Strategy` objects, and its options are `PricedStrategy`."""

    pricing: Pricing
    saved: Sequence[Value] = ()  # the values kept for backward whose memory is charged to this operator
    is_repeated: bool = True  # as a `Cost` has it
    fits: dict[str, DataParallelFit] = field(default_factory=dict)  # by strategy name. They hold on any mesh

    @property
    def op(self) -> Operator:
        """The member that is priced. A first block also keeps what all blocks share, so the last is more typical."""
        return self.members[-1]

    def output(self, choice: Choice, index: int) -> Layout:
        return self.option(choice).outputs[index]

    def data_parallel_fit(self, strategy: Strategy) -> DataParallelFit:
        if strategy.name not in self.fits:
            self.fits[strategy.name] = self._fit_of(strategy)
        return self.fits[strategy.name]

    def _fit_of(self, strategy: Strategy) -> DataParallelFit:
        split_sizes = self.split_sizes(strategy)
        if split_sizes:
            if all(rows_in(size) is not None for size in split_sizes):
                return DataParallelFit.SPLITS_ROWS
            return DataParallelFit.MODEL_PARALLEL
        if strategy.output is REPLICATED:
            return DataParallelFit.REPLICATED
        if self.op.output.from_batch:
            # What follows a sum over the rows, such as the loss, stays a partial sum.
            return DataParallelFit.PARTIAL_GRAD_OF_BATCH if strategy.output is PARTIAL_GRAD else DataParallelFit.LOCAL
        # What is made from weights alone gets a part of its gradient from each rank's rows.
        return DataParallelFit.LOCAL if strategy.output is PARTIAL_GRAD else DataParallelFit.MODEL_PARALLEL

    def split_sizes(self, strategy: Strategy) -> list[Any]:
        """The symbolic size of each dim that the strategy splits, over all inputs and outputs."""
        outputs = strategy.output
        if not isinstance(outputs, list):
            outputs = [outputs] * len(self.op.outputs)
        sizes = []
        for value, placement in zip((*self.op.inputs, *self.op.outputs), (*strategy.inputs, *outputs), strict=True):
            if isinstance(placement, Shard):
                sizes.append(value.shape[placement.dim])
        return sizes

    def _price(self, picked: tuple[Strategy, ...]) -> PricedStrategy | None:
        if not Site(self.op, picked, self.pricing.mesh, self.pricing.sizes).is_possible():
            return None
        priced = self.pricing.strategy(self.op, picked, self.saved)
        priced.is_repeated = self.is_repeated or self.pricing.compiled  # a compiled block cannot stop early
        return priced


class Gathering(enum.StrEnum):
    """Whether a weight is stored in smaller shards than it is used in, along one axis, and when it is gathered."""

    NEVER = "whole"
    ONCE = "kept"  # for a whole step, as under ZeRO-1
    PER_USE = "streamed"  # as under ZeRO-3


class WeightMode(NamedTuple):
    """A weight's candidate on one mesh axis."""

    used: Placement
    gathering: Gathering


@dataclass(eq=False, kw_only=True)
class WeightNode(Node):
    """How to lay out a weight. Its candidates are `WeightMode` pairs, and its options are `PricedWeight`."""

    pricing: Pricing
    entry: Entry
    uses: int  # how many operators read it
    exact: bool  # whether all 32 bits are stored, where products need only 16
    seen_as: Layout | None = None  # set where each rank runs the whole graph, whose operators know nothing of the mesh
    fixed: WeightLayout | None = None  # set where the layout is given, and there is nothing to choose

    def output(self, choice: Choice, index: int) -> Layout:
        return self.seen_as or self.option(choice).layout.used

    def _price(self, picked: tuple[WeightMode, ...]) -> PricedWeight | None:
        layout = self.fixed or self._layout(picked)
        if layout is None:
            return None
        return self.pricing.weight(self.entry, layout, self.uses, self.exact)

    def _layout(self, picked: tuple[WeightMode, ...]) -> WeightLayout | None:
        """The layout that has these modes, or None if the weight cannot be cut that way."""
        used = tuple(mode.used for mode in picked)
        if not self._sections_divide(used) or not self._fits(used):
            return None
        gathered_axes = tuple(axis for axis, mode in enumerate(picked) if mode.gathering is not Gathering.NEVER)
        if not gathered_axes:
            return WeightLayout(used)

        gatherings = {picked[axis].gathering for axis in gathered_axes}
        if len(gatherings) > 1:
            return None  # one all-gather covers all of the axes
        for dim in range(self.members[0].ndim):
            layout = WeightLayout(used, gathered_axes, dim, kept=Gathering.ONCE in gatherings)
            if layout.gathers_finest_cut and self._fits(layout.stored):
                return layout
        return None

    def _fits(self, layout: Layout) -> bool:
        return fits(self.members[0], layout, self.pricing.mesh, self.pricing.sizes)

    def _sections_divide(self, used: Layout) -> bool:
        """Whether a dim of several sections, such as a fused QKV, gives each rank an equal part of each."""
        for placement in used:
            if isinstance(placement, Shard) and placement.sections:
                smallest_section = self.members[0].shape[placement.dim] // sum(placement.sections)
                ranks = math.prod(self.pricing.mesh.shape[axis] for axis in axes_of(used, placement.dim))
                if smallest_section % ranks:
                    return False
        return True
