"""The moves that turn one layout into another. Each changes the placement on one mesh axis.

    from \\ to       replicated    shard            partial sum
    replicated                    slice            mask
    shard           all-gather    all-to-all       pad
    partial sum     all-reduce    reduce-scatter

A mask keeps the tensor on the axis's first rank and gives the others zeros. A pad surrounds each shard with zeros.
"""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from colo.tensor.spec import PARTIAL_SUM, REPLICATED, Layout, Placement, Shard, axes_of


class Move(enum.StrEnum):
    """One change on one axis. They are tried in this order, so that a tensor shrinks early and grows late."""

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


class ConversionStep(NamedTuple):
    """A move on one axis, with the tensor's whole layout on either side of it."""

    move: Move
    axis: int
    before: Layout
    after: Layout


@functools.cache
def steps_between(source: Layout, target: Layout) -> tuple[ConversionStep, ...]:
    """The moves that turn one layout of a value into another."""
    steps = []
    layout = source
    while layout != target:
        axis, placement = _next_change(layout, target)
        after = (*layout[:axis], placement, *layout[axis + 1 :])
        steps.append(ConversionStep(_move_between(layout[axis], placement), axis, layout, after))
        layout = after
    return tuple(steps)


def _next_change(layout: Layout, target: Layout) -> tuple[int, Placement]:
    """The axis to change next, and its new placement."""
    axes = range(len(layout))

    def preference(axis: int) -> tuple[int, int]:
        # The earlier move wins, and then the later axis.
        move = _move_between(layout[axis], target[axis])
        return list(Move).index(move), -axis

    direct = [axis for axis in axes if _can_reach_target(layout, target, axis)]
    if direct:
        axis = min(direct, key=preference)
        return axis, target[axis]

    # No axis can go straight to its target. Gathering the finest cut that is in the way will free one.
    in_the_way = [axis for axis in axes if _is_in_the_way(layout, target, axis)]
    return max(in_the_way), REPLICATED


def _move_between(old: Placement, new: Placement) -> Move:
    if isinstance(old, Shard):
        if isinstance(new, Shard):
            return Move.ALL_TO_ALL
        if new is PARTIAL_SUM:
            return Move.PAD
        return Move.ALL_GATHER
    if old is PARTIAL_SUM:
        if isinstance(new, Shard):
            return Move.REDUCE_SCATTER
        return Move.ALL_REDUCE
    if isinstance(new, Shard):
        return Move.SLICE
    return Move.MASK


def _can_reach_target(layout: Layout, target: Layout, axis: int) -> bool:
    """Whether this axis has yet to reach its target, and one move takes it there.

    Axes cut a dim in order. So only the dim's finest cut can be undone, and a new cut must be the target's next one.
    """
    old = layout[axis]
    new = target[axis]
    if old == new:
        return False
    if isinstance(old, Shard) and axes_of(layout, old.dim)[-1] != axis:
        return False
    if isinstance(new, Shard):
        cuts_made = [(other, layout[other]) for other in axes_of(layout, new.dim)]
        cuts_needed_first = [(other, target[other]) for other in axes_of(target, new.dim) if other < axis]
        return cuts_made == cuts_needed_first
    return True


def _is_in_the_way(layout: Layout, target: Layout, axis: int) -> bool:
    """Whether this axis's cut must be undone, because it or a coarser cut of its dim is not the target's."""
    placement = layout[axis]
    if not isinstance(placement, Shard):
        return False
    for other in (*axes_of(layout, placement.dim), *axes_of(target, placement.dim)):
        if other <= axis and layout[other] != target[other]:
            return True
    return False
