"""Find the fastest choices that fit, with one program where it is small and otherwise a mesh axis at a time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from colo.pipeline.timetable import Timetable
from colo.planner.search import ilp
from colo.planner.search.accounts import Accounts, Choices
from colo.planner.search.space import Space, WeightNode
from colo.tensor import PARTIAL_GRAD

# The options of a node multiply with each axis. Past this many edge variables, the axes are solved in turn.
# A budget makes the program a knapsack, which is far slower at the same size.
_JOINT_LIMIT = 20_000


@dataclass(frozen=True)
class Solution:
    accounts: Accounts
    choices: Choices
    doubt: str | None = None  # why it is not proven best
    constrained: bool = False  # whether the budget ruled out a faster one

    @property
    def peak_bytes(self) -> float:
        return self.accounts.peak_bytes(self.choices)

    @property
    def seconds(self) -> float:
        return self.accounts.total_seconds(self.choices)


def data_parallel(space: Space, rest: str = "whole") -> Choices:
    """Rows split on every axis, as far as the candidates allow, with weights resting this way."""
    operators = {node: node.preferring(node.data_parallel_rank) for node in space.operators}
    weights = {
        node: node.preferring(lambda mode: (mode[1] != rest, mode[0] is not PARTIAL_GRAD)) for node in space.weights
    }
    return {**operators, **weights}  # type: ignore[dict-item]


class Search:
    def __init__(self, space: Space, timetable: Timetable, stages: Sequence[int], deadline: float) -> None:
        self._space, self._timetable, self._stages, self._deadline = space, timetable, stages, deadline
        self.blocks = [number for number, segment in enumerate(space.segments) if segment.is_block]

    def accounts(self, recomputed: Sequence[int]) -> Accounts:
        return Accounts(self._space, self._timetable, self._stages, frozenset(recomputed))

    def best(self, budget: float, recomputed: Sequence[int] | None) -> Solution:
        """The fastest solution that fits, or else the smallest. With ``recomputed`` unset, blocks are chosen too."""
        accounts = self.accounts(recomputed or ())
        fastest = self._improve(accounts, data_parallel(self._space), None)
        if fastest.peak_bytes <= budget:
            return fastest
        found = [self._within(accounts, budget)]
        if recomputed is None and self.blocks:
            everything = self.accounts(self.blocks)
            starts = [Solution(everything, solution.choices) for solution in (fastest, found[0])]
            for solution in (*starts, self._within(everything, budget)):
                if solution.peak_bytes <= budget:
                    solution = self._recompute_less(solution, budget)
                found.append(solution)
        fitting = [solution for solution in found if solution.peak_bytes <= budget]
        if not fitting:
            return min(found, key=lambda solution: solution.peak_bytes)
        best = min(fitting, key=lambda solution: solution.seconds)
        doubt = "layouts and recomputation were chosen in turn" if len(found) > 1 else None
        return Solution(best.accounts, best.choices, best.doubt or doubt, constrained=True)

    def _within(self, accounts: Accounts, budget: float) -> Solution:
        start = Solution(accounts, data_parallel(self._space, "streamed"))
        if start.peak_bytes > budget:
            start = self._improve(accounts, start.choices, None, least_memory=True)
        return self._improve(accounts, start.choices, budget) if start.peak_bytes <= budget else start

    def _recompute_less(self, solution: Solution, budget: float) -> Solution:
        """Spare each block, the last first, whose activations there is room for."""
        recomputed = list(self.blocks)
        for block in reversed(self.blocks):
            fewer = [other for other in recomputed if other != block]
            if self.accounts(fewer).peak_bytes(solution.choices) <= budget:
                recomputed = fewer
        return Solution(self.accounts(recomputed), solution.choices, solution.doubt)

    def _improve(
        self, accounts: Accounts, choices: Choices, budget: float | None, least_memory: bool = False
    ) -> Solution:
        nodes, axes = self._space.nodes, self._space.pricing.mesh.active_axes
        counts = {node: range(math.prod(map(len, node.candidates))) for node in nodes}
        if all(len(count) == 1 for count in counts.values()):
            return Solution(accounts, choices)
        limit = _JOINT_LIMIT if budget is None else _JOINT_LIMIT // 10
        joint = len(axes) == 1 or ilp.size_of(accounts, counts) <= limit  # type: ignore[arg-type]
        rounds = [axes] if joint else [(axis,) for axis in reversed(axes)]
        measure: Callable[[Choices], float] = accounts.peak_bytes if least_memory else accounts.total_seconds
        best, settled, doubt = measure(choices), 0, None if joint else "the mesh's axes were solved in turn"
        for free in itertools.cycle(rounds):
            # How a weight rests on one axis limits how it can be split on another, so weights stay free on all.
            options = {n: n.choices(choices[n], axes if isinstance(n, WeightNode) else free) for n in nodes}
            # What is refused as too large must not depend on the clock, and that program is a small one.
            seconds = 60.0 if least_memory else self._deadline - time.monotonic()
            found, proven = ilp.solve(accounts, options, choices, budget, seconds, least_memory)
            score = measure(found) if budget is None or accounts.peak_bytes(found) <= budget else math.inf
            settled = 1 if score < best * (1 - 10 * ilp.GAP) else settled + 1
            if score < best:
                best, choices = score, found
            if not proven and time.monotonic() >= self._deadline:
                return Solution(accounts, choices, "the solver reached parallel.time_limit_s")
            if settled >= len(rounds):
                break
        return Solution(accounts, choices, doubt)
