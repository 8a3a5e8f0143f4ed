"""Where a pipeline cuts the model. A *cut* is the name of the module that starts a stage after the first."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from colo.errors import ColoError
from colo.pipeline.timetable import Timetable
from colo.planner.segments import Segment

# The cut points divide the model into pieces, numbered from 0. This has, for each stage, the first piece after it.
StageEnds = tuple[int, ...]


def cut_points(segments: Sequence[Segment]) -> dict[str, int]:
    """The modules that can start a stage after the first, and the segment where each does."""
    first_segment: dict[str, int] = {}
    for number, segment in enumerate(segments):
        # A frozen model's modules cannot, since the graphs of `predict` and `generate` do not have them.
        if any(value.kind == "weight" and not value.in_frozen_model for value in segment.inputs):
            first_segment.setdefault(segment.name, number)
    # The first module stays in the first stage, which would otherwise have no weights.
    later = list(first_segment.items())[1:]
    return {name: number for name, number in later if name}


def stages_from(segments: Sequence[Segment], cuts: Sequence[str]) -> list[int]:
    """Each segment's stage."""
    points = cut_points(segments)
    starts: list[int] = []
    for cut in cuts:
        start = _segment_of(cut, points)
        if start is None or (starts and start <= starts[-1]):
            raise ColoError(
                f"pipeline.cuts={list(cuts)} must name different modules, in the order that they run, "
                f"from these: {', '.join(points)}."
            )
        starts.append(start)
    return [bisect.bisect_right(starts, number) for number in range(len(segments))]


def _segment_of(cut: str, points: Mapping[str, int]) -> int | None:
    """The first cut point that is the module ``cut``, or lies inside it."""
    for name, number in points.items():
        if name == cut or name.startswith(f"{cut}."):
            return number
    return None


def balance(
    segments: Sequence[Segment], forward_s: Sequence[float], backward_s: Sequence[float], timetable: Timetable
) -> list[str]:
    """The cuts that make a step shortest, given each segment's times for one micro-batch."""
    points = cut_points(segments)
    pieces = len(points) + 1
    if pieces < timetable.stages:
        raise ColoError(
            f"The pipeline has {timetable.stages} stages, but this model can be cut into at most {pieces}. Use a mesh "
            f"whose first axis, times pipeline.stages_per_rank where there is one, is at most {pieces}."
        )
    # The time that has passed before each piece, and after the last.
    bounds = [0, *points.values(), len(segments)]
    forward_before = _totals_before(forward_s, bounds)
    backward_before = _totals_before(backward_s, bounds)

    abridged = timetable.abridged()

    @functools.cache
    def step_seconds(ends: StageEnds) -> float:
        return abridged.duration(_by_stage(forward_before, ends), _by_stage(backward_before, ends))

    # Even stages are a good start, but a rank may hold several, so nudge the cuts while the whole step gains.
    best = _most_even(forward_before, backward_before, timetable.stages)
    while (better := min([best, *_neighbours(best)], key=step_seconds)) != best:
        best = better
    names = list(points)  # piece 0 has no cut point, so piece n starts at names[n - 1]
    return [names[end - 1] for end in best[:-1]]


def _totals_before(seconds: Sequence[float], bounds: Sequence[int]) -> list[float]:
    totals = list(itertools.accumulate(seconds, initial=0.0))
    return [totals[bound] for bound in bounds]


def _by_stage(before: Sequence[float], ends: StageEnds) -> list[float]:
    return [before[end] - before[first] for first, end in itertools.pairwise((0, *ends))]


def _most_even(forward_before: Sequence[float], backward_before: Sequence[float], stages: int) -> StageEnds:
    """The stages whose times have the least sum of squares, by dynamic programming."""
    pieces = len(forward_before) - 1

    def squared_seconds(first: int, end: int) -> float:
        forward_s = forward_before[end] - forward_before[first]
        backward_s = backward_before[end] - backward_before[first]
        return (forward_s + backward_s) ** 2

    @functools.cache
    def divide(first: int, parts: int) -> tuple[float, StageEnds]:
        """The least sum for making ``parts`` stages of the pieces from ``first`` on, and those stages."""
        if parts == 1:
            return squared_seconds(first, pieces), (pieces,)
        divisions = []
        last_end = pieces - (parts - 1)  # which leaves one piece for each later stage
        for end in range(first + 1, last_end + 1):
            later_sum, later_ends = divide(end, parts - 1)
            divisions.append((squared_seconds(first, end) + later_sum, (end, *later_ends)))
        return min(divisions)

    return divide(0, stages)[1]


def _neighbours(ends: StageEnds) -> Iterator[StageEnds]:
    """The divisions that move one cut by one piece, and leave no stage empty."""
    for stage in range(len(ends) - 1):
        for shift in (-1, 1):
            moved = (*ends[:stage], ends[stage] + shift, *ends[stage + 1 :])
            if all(first < end for first, end in itertools.pairwise((0, *moved))):
                yield moved
