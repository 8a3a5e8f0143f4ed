"""Take a tensor from one layout to another.

One list of steps gives both the price that the planner sees and the collectives that run, so the two cannot disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.comm.pending import Pending
from colo.comm.split import Split
from colo.tensor.moves import ConversionStep, Move, steps_between
from colo.tensor.spec import REPLICATED, Layout, Shard, ShardingSpec, cut

# Runs one step on this rank's tensor. A step that communicates only starts.
_StepFunction = Callable[[Tensor], Tensor | Pending]


@dataclass(frozen=True)
class Link:
    """What a message costs along one mesh axis."""

    latency_s: float
    bytes_per_s: float
    # Where they differ from a ring's.
    all_to_all_bytes_per_s: float | None = None
    all_reduce_bytes_per_s: float | None = None

    def seconds(self, move: Move, size_bytes: float, ranks: int) -> float:
        """The time of a collective, where ``size_bytes`` is the larger of a rank's input and output."""
        if ranks == 1 or not move.communicates:
            return 0.0
        # A ring sends all but a rank's own share once. An all-reduce is a reduce-scatter and then an all-gather.
        passes = 2 if move is Move.ALL_REDUCE else 1
        sent_bytes = passes * size_bytes * (ranks - 1) / ranks
        rate = {Move.ALL_TO_ALL: self.all_to_all_bytes_per_s, Move.ALL_REDUCE: self.all_reduce_bytes_per_s}.get(move)
        return self.latency_s * (ranks - 1) + sent_bytes / (rate or self.bytes_per_s)


class Conversion:
    """How a tensor goes from one spec to another. Call it on this rank's shard to convert that.

    ``shape`` is the whole tensor's. ``units`` has, for each dim, the number of indices that a cut keeps together.
    """

    def __init__(
        self, source: ShardingSpec, target: ShardingSpec, shape: Sequence[int], units: Sequence[int] | None = None
    ) -> None:
        if source.mesh != target.mesh:
            raise ValueError(f"cannot convert between meshes {source.mesh} and {target.mesh}")
        self.mesh = source.mesh
        self.shape = tuple(shape)
        self.units = units or (1,) * len(shape)
        self.steps = steps_between(_without_idle_axes(source), _without_idle_axes(target))

    def collectives(self, itemsize: int) -> list[tuple[Move, int, int]]:
        """The kind, axis and bytes of each collective, on the rank that holds the most."""
        found = []
        for step in self.steps:
            if step.move.communicates:
                elements = max(self._numel(step.before), self._numel(step.after))
                found.append((step.move, step.axis, itemsize * elements))
        return found

    def elements_moved(self) -> int:
        """How many elements a rank reads and writes in its own memory."""
        elements = 0
        for step in self.steps:
            if step.move is not Move.SLICE:  # which is only a view
                elements += self._numel(step.before) + self._numel(step.after)
        return elements

    def seconds(self, links: Sequence[Link], itemsize: int = 4) -> float:
        """The time of all the collectives, given one link for each mesh axis."""
        seconds = 0.0
        for move, axis, size_bytes in self.collectives(itemsize):
            seconds += links[axis].seconds(move, size_bytes, self.mesh.shape[axis])
        return seconds

    def __call__(self, local: Tensor, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """Collective. The input is left as it was. ``meanwhile`` is called while data is on its way."""
        for run_step in self._step_functions:
            result = run_step(local)
            if isinstance(result, Pending):
                if meanwhile:
                    meanwhile()
                local = result.wait()[0]
            else:
                local = result
        return local

    def _numel(self, layout: Layout) -> int:
        return ShardingSpec(self.mesh, layout).largest_numel(self.shape, self.units)

    @functools.cached_property
    def _step_functions(self) -> list[_StepFunction]:
        """Made on first use, because the planner prices far more conversions than ever run."""
        return [self._function_for(step) for step in self.steps]

    def _function_for(self, step: ConversionStep) -> _StepFunction:
        group = Group.over(self.mesh, (step.axis,))
        match step.move:
            case Move.SLICE:
                new = self._split(step.after, step.axis)
                return lambda whole: new.part(whole, group.index)
            case Move.REDUCE_SCATTER:
                new = self._split(step.after, step.axis)
                return lambda term: group.reduce_scatter([term], [new])
            case Move.ALL_TO_ALL:
                old = self._split(step.before, step.axis)
                new = self._split(step.after, step.axis)
                return lambda part: group.all_to_all(part, old, new)
            case Move.ALL_REDUCE:
                return group.sum_of
            case Move.MASK:
                # A copy, or the first rank alone would hold a gathered weight, and gather it again for backward.
                return torch.clone if group.index == 0 else torch.zeros_like
            case Move.ALL_GATHER:
                old = self._split(step.before, step.axis)
                return lambda part: group.all_gather([part], [old])
            case Move.PAD:
                old = self._split(step.before, step.axis)
                return lambda part: _among_zeros(part, old, group.index)

    def _split(self, layout: Layout, axis: int) -> Split:
        """How ``axis`` divides what the coarser cuts of its dim have left to this rank."""
        shard = layout[axis]
        assert isinstance(shard, Shard)
        coarser_cuts = layout[:axis] + (REPLICATED,) * (len(layout) - axis)
        size = ShardingSpec(self.mesh, coarser_cuts).local_shape(self.shape, units=self.units)[shard.dim]
        members = self.mesh.shape[axis]
        ranges = []
        for member in range(members):
            ranges.append(cut(size, [(member, members)], shard.sections, self.units[shard.dim]))
        return Split(shard.dim, tuple(ranges))


def _without_idle_axes(spec: ShardingSpec) -> Layout:
    """The spec's layout, replicated on each axis of one rank. All placements are the same there, and need no move."""
    layout = list(spec.placements)
    for axis, size in enumerate(spec.mesh.shape):
        if size == 1:
            layout[axis] = REPLICATED
    return tuple(layout)


def _among_zeros(part: Tensor, split: Split, member: int) -> Tensor:
    """A whole tensor with this member's part in its place. The sum of these over the members is the true whole."""
    whole = part.new_zeros(split.whole_shape(part))
    for view, run in zip(split.views(whole, member), split.runs(part, member), strict=True):
        view.copy_(run)
    return whole


class Converted(torch.autograd.Function):
    """``Converted.apply(tensor, there, back)`` converts a value by ``there``, and its gradient by ``back``."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Conversion, back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None, None


def gather_full(local: Tensor, spec: ShardingSpec, shape: Sequence[int]) -> Tensor:
    """Collective: the whole tensor on every rank of the mesh."""
    replicated = ShardingSpec.split(spec.mesh)
    return Conversion(spec, replicated, shape)(local)
