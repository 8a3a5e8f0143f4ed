"""From one layout to another: the steps, their price and their execution, all from one list."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colo.comm.collectives import Group, Pending, Split
from colo.comm.mesh import Mesh
from colo.tensor.spec import PARTIAL_SUM, REPLICATED, Layout, Placement, Shard, ShardingSpec, axes_of, cut


class Move(enum.StrEnum):
    """One change on one axis. Those that shrink the tensor come first, which is the order in which they are tried."""

    SLICE = "slice"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"
    ALL_REDUCE = "all-reduce"
    MASK = "mask"
    ALL_GATHER = "all-gather"
    PAD = "pad"

    @property
    def communicates(self) -> bool:
        return self not in (Move.SLICE, Move.MASK, Move.PAD)


class Step(NamedTuple):
    move: Move
    axis: int
    before: Layout
    after: Layout


@dataclass(frozen=True)
class Link:
    """What a message costs along one mesh axis."""

    latency_s: float
    bytes_per_s: float

    def seconds(self, move: Move, size_bytes: float, ranks: int) -> float:
        """The time of a collective, where ``size_bytes`` is the larger of a rank's input and output."""
        if ranks == 1 or not move.communicates:
            return 0.0
        passes = 2 if move is Move.ALL_REDUCE else 1
        return self.latency_s * (ranks - 1) + passes * size_bytes * (ranks - 1) / ranks / self.bytes_per_s


def _move(old: Placement, new: Placement) -> Move:
    if isinstance(old, Shard):
        return Move.ALL_TO_ALL if isinstance(new, Shard) else Move.PAD if new is PARTIAL_SUM else Move.ALL_GATHER
    if old is PARTIAL_SUM:
        return Move.REDUCE_SCATTER if isinstance(new, Shard) else Move.ALL_REDUCE
    return Move.SLICE if isinstance(new, Shard) else Move.MASK


def _is_direct(now: Layout, goal: Layout, axis: int) -> bool:
    """Axes cut a dim in order, so only the finest cut can be undone, and a new one must be the next in the goal."""
    old, new = now[axis], goal[axis]
    if isinstance(old, Shard) and axes_of(now, old.dim)[-1] != axis:
        return False
    if isinstance(new, Shard):
        coarser = [(a, goal[a]) for a in axes_of(goal, new.dim) if a < axis]
        return [(a, now[a]) for a in axes_of(now, new.dim)] == coarser
    return True


@functools.cache
def steps_between(source: Layout, target: Layout) -> tuple[Step, ...]:
    """The moves that turn one layout of a value into another."""
    steps, now, order = [], source, list(Move)
    while now != target:
        direct = [a for a in range(len(now)) if now[a] != target[a] and _is_direct(now, target, a)]
        if direct:
            axis = min(direct, key=lambda a: (order.index(_move(now[a], target[a])), -a))
            placement = target[axis]
        else:
            axis, placement = max(a for a in range(len(now)) if _blocks(now, target, a)), REPLICATED
        after = (*now[:axis], placement, *now[axis + 1 :])
        steps.append(Step(_move(now[axis], placement), axis, now, after))
        now = after
    return tuple(steps)


def _blocks(now: Layout, goal: Layout, axis: int) -> bool:
    """Whether this axis's cut must be undone, because it or a coarser cut of its dim is not the goal's."""
    at = now[axis]
    if not isinstance(at, Shard):
        return False
    return any(now[a] != goal[a] for a in (*axes_of(now, at.dim), *axes_of(goal, at.dim)) if a <= axis)


class Conversion:
    """How a tensor of one shape goes from one spec to another."""

    def __init__(
        self, source: ShardingSpec, target: ShardingSpec, shape: Sequence[int], units: Sequence[int] | None = None
    ) -> None:
        if source.mesh != target.mesh:
            raise ValueError(f"cannot convert between meshes {source.mesh} and {target.mesh}")
        self.mesh, self.shape, self.units = source.mesh, tuple(shape), units or (1,) * len(shape)
        self.steps = steps_between(*(_without_idle_axes(spec.placements, self.mesh) for spec in (source, target)))

    def collectives(self, itemsize: int) -> list[tuple[Move, int, int]]:
        """The kind, axis and bytes of each collective, on the rank that holds the most."""
        return [
            (step.move, step.axis, itemsize * max(self._numel(step.before), self._numel(step.after)))
            for step in self.steps
            if step.move.communicates
        ]

    def elements_moved(self) -> int:
        """How many elements a rank reads and writes in its own memory. A slice is only a view."""
        return sum(self._numel(s.before) + self._numel(s.after) for s in self.steps if s.move is not Move.SLICE)

    def seconds(self, links: Sequence[Link], itemsize: int = 4) -> float:
        """The price, given one link for each mesh axis."""
        return sum(
            links[axis].seconds(move, size, self.mesh.shape[axis]) for move, axis, size in self.collectives(itemsize)
        )

    def __call__(self, local: Tensor, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """Collective. The input is left as it was. ``meanwhile`` is called while data is on its way."""
        for run in self._runners:
            result = run(local)
            if isinstance(result, Pending) and meanwhile:
                meanwhile()
            local = result.wait()[0] if isinstance(result, Pending) else result
        return local

    def _numel(self, layout: Layout) -> int:
        return ShardingSpec(self.mesh, layout).largest_numel(self.shape, self.units)

    def _split(self, layout: Layout, axis: int) -> Split:
        """How ``axis`` divides what the coarser cuts of its dim have left to this rank."""
        shard = layout[axis]
        assert isinstance(shard, Shard)
        coarser = ShardingSpec(self.mesh, (*layout[:axis], *[REPLICATED] * (len(layout) - axis)))
        size, count = coarser.local_shape(self.shape, units=self.units)[shard.dim], self.mesh.shape[axis]
        unit = self.units[shard.dim]
        return Split(shard.dim, tuple(cut(size, [(index, count)], shard.sections, unit) for index in range(count)))

    @functools.cached_property
    def _runners(self) -> list[Callable[[Tensor], Tensor | Pending]]:
        return [self._runner(step) for step in self.steps]

    def _runner(self, step: Step) -> Callable[[Tensor], Tensor | Pending]:
        group = Group.over(self.mesh, (step.axis,))
        if step.move is Move.ALL_REDUCE:
            return group.sum_of
        if step.move is Move.MASK:
            return (lambda x: x) if group.index == 0 else torch.zeros_like
        if step.move in (Move.SLICE, Move.REDUCE_SCATTER):
            new = self._split(step.after, step.axis)
            if step.move is Move.SLICE:
                return lambda x: new.part(x, group.index)
            return lambda x: group.reduce_scatter([x], [new])
        old = self._split(step.before, step.axis)
        if step.move is Move.ALL_TO_ALL:
            new = self._split(step.after, step.axis)
            return lambda x: group.all_to_all(x, old, new)
        if step.move is Move.ALL_GATHER:
            return lambda x: group.all_gather([x], [old])
        return functools.partial(_pad, split=old, member=group.index)


def _without_idle_axes(layout: Layout, mesh: Mesh) -> Layout:
    return tuple(at if size > 1 else REPLICATED for at, size in zip(layout, mesh.shape, strict=True))


def _pad(part: Tensor, split: Split, member: int) -> Tensor:
    whole = part.new_zeros(split.whole_shape(part))
    for view, run in zip(split.views(whole, member), split.runs(part, member), strict=True):
        view.copy_(run)
    return whole


class Converted(torch.autograd.Function):
    """``Converted.apply(tensor, there, back)`` converts a value, and in backward its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Conversion, back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None, None


def gather_full(local: Tensor, spec: ShardingSpec, shape: Sequence[int]) -> Tensor:
    """Collective: the whole tensor on every rank of the mesh."""
    return Conversion(spec, ShardingSpec.split(spec.mesh), shape)(local)
