"""Where a pipeline cuts the model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from colo.errors import ColoError
from colo.pipeline.timetable import Timetable
from colo.planner.segments import Segment


def cut_points(segments: Sequence[Segment]) -> dict[str, int]:
    """The modules that can start a stage after the first, and the segment where each does."""
    firsts: dict[str, int] = {}
    for number, segment in enumerate(segments):
        if segment.has_weights:
            firsts.setdefault(segment.name, number)
    return {name: number for name, number in list(firsts.items())[1:] if name}


def stages_from(segments: Sequence[Segment], cuts: Sequence[str]) -> list[int]:
    """Each segment's stage. A cut may also name a module that contains a cut point."""
    points = cut_points(segments)
    starts = [next((n for name, n in points.items() if f"{name}.".startswith(f"{cut}.")), None) for cut in cuts]
    found = [start for start in starts if start is not None]
    if len(found) < len(cuts) or found != sorted(set(found)):
        raise ColoError(
            f"pipeline.cuts={list(cuts)} must name different modules, in the order that they run, "
            f"from these: {', '.join(points)}."
        )
    return [sum(start <= number for start in found) for number in range(len(segments))]


def balance(segments: Sequence[Segment], times: Sequence[tuple[float, float]], timetable: Timetable) -> list[str]:
    """The cuts that make a step shortest, given each segment's forward and backward time."""
    points, count = cut_points(segments), timetable.stages
    if len(points) + 1 < count:
        raise ColoError(
            f"The pipeline has {count} stages, but this model can be cut into at most {len(points) + 1}. Use a mesh "
            f"whose first axis, times pipeline.stages_per_rank where there is one, is at most {len(points) + 1}."
        )
    bounds = [0, *points.values(), len(segments)]
    forward, backward = (list(itertools.accumulate((t[side] for t in times), initial=0.0)) for side in (0, 1))

    def spent(totals: list[float], first: int, end: int) -> float:
        return totals[bounds[end]] - totals[bounds[first]]

    @functools.cache
    def evenest(first: int, parts: int) -> tuple[float, tuple[int, ...]]:
        ends = range(first + 1, len(bounds) - parts + 1) if parts > 1 else [len(bounds) - 1]
        rests = ((end, evenest(end, parts - 1) if parts > 1 else (0.0, ())) for end in ends)
        return min(
            ((spent(forward, first, e) + spent(backward, first, e)) ** 2 + cost, (e, *rest))
            for e, (cost, rest) in rests
        )

    def duration(ends: Sequence[int]) -> float:
        spans = list(itertools.pairwise((0, *ends)))
        return timetable.duration(*([spent(totals, *span) for span in spans] for totals in (forward, backward)))

    # Even stages are a good start, but a rank may hold several, so nudge the cuts while the whole step gains.
    best = evenest(0, count)[1]
    while True:
        nudged = ((*best[:at], best[at] + by, *best[at + 1 :]) for at in range(count - 1) for by in (-1, 1))
        better = min(
            [best, *(ends for ends in nudged if all(a < b for a, b in itertools.pairwise((0, *ends))))], key=duration
        )
        if better == best:
            return [list(points)[end - 1] for end in best[:-1]]
        best = better
