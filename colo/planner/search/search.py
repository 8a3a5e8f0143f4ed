"""Find the fastest choices that fit, for one schedule and one set of stages.

`ilp` solves the problem exactly, but knows nothing of recomputation and is too slow for a large mesh. This module calls
it as often as it takes: with and without recomputation, and for one mesh axis at a time.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from colo.pipeline.timetable import Timetable
from colo.planner.search import ilp
from colo.planner.search.accounts import Accounts
from colo.planner.search.nodes import Choice, Choices, Gathering, Node, WeightMode, WeightNode
from colo.planner.search.recomputing import recomputing_enough
from colo.planner.search.space import Space
from colo.planner.search.timing import step_time
from colo.tensor import PARTIAL_GRAD

# The options of a node multiply with each axis. Past this many edge variables, the axes are solved in turn.
_JOINT_LIMIT = 20_000
# A budget makes the program a knapsack, which is far slower at the same size.
_JOINT_LIMIT_WITH_BUDGET = 2_000
# What is refused as too large must not depend on the user's time limit, and that program is a small one.
_SMALLEST_TIME_LIMIT_S = 60.0
_REAL_GAIN = 10 * ilp.GAP  # a round that gains a smaller share than this does not call for another


@dataclass(frozen=True)
class Solution:
    """A choice for every node. Its ``accounts`` know which segments are recomputed."""

    accounts: Accounts
    choices: Choices
    doubt: str | None = None  # why it is not proven best

    @functools.cached_property
    def peak_bytes(self) -> float:
        return self.accounts.peak_bytes(self.choices)

    @functools.cached_property
    def seconds(self) -> float:
        return step_time(self.accounts, self.choices).step_s


def data_parallel(space: Space, gathering: Gathering = Gathering.NEVER) -> Choices:
    """The choices nearest to DDP, or with ``Gathering.PER_USE`` to ZeRO-3. Every search starts from one of the two."""

    def mismatches(mode: WeightMode) -> tuple[bool, bool]:
        return mode.gathering is not gathering, mode.used is not PARTIAL_GRAD

    choices: dict[Node, Choice] = {}
    for node in space.operators:
        choices[node] = node.preferring(node.data_parallel_fit)
    for weight in space.weights:
        choices[weight] = weight.preferring(mismatches)
    return choices


class Search:
    """``stages`` has each segment's stage. ``deadline`` is a reading of `time.monotonic`, and budgets are in bytes."""

    def __init__(self, space: Space, timetable: Timetable, stages: Sequence[int], deadline: float) -> None:
        self._space = space
        self._timetable = timetable
        self._stages = stages
        self._deadline = deadline
        # The segments that can be recomputed.
        self.blocks = [number for number, segment in enumerate(space.segments) if segment.may_be_recomputed]

    def accounts(self, recomputed: Iterable[int]) -> Accounts:
        return Accounts(self._space, self._timetable, self._stages, frozenset(recomputed))

    def best(self, budget: float, recomputed: Sequence[int] | None) -> Solution:
        """The fastest solution that fits, or else the smallest. With ``recomputed=None``, it picks those blocks too."""
        # Most models fit as they are, and the problem is far easier without a budget.
        unlimited = self.fastest(self.accounts(recomputed or ()), data_parallel(self._space), budget=None)
        if unlimited.peak_bytes <= budget:
            return unlimited
        smallest = self.small_enough(budget, recomputed)
        if smallest.peak_bytes > budget:
            return smallest
        return self.better_than(smallest, budget, picks_blocks=recomputed is None)

    def small_enough(self, budget: float, recomputed: Sequence[int] | None) -> Solution:
        """Any solution that fits, or else the smallest. ZeRO-3 often does."""
        accounts = self.accounts(self.blocks if recomputed is None else recomputed)
        start = Solution(accounts, data_parallel(self._space, Gathering.PER_USE))
        return start if start.peak_bytes <= budget else self._smallest(accounts, start.choices)

    def better_than(self, start: Solution, budget: float, picks_blocks: bool) -> Solution:
        """The fastest that it finds from a start that fits. Layouts and recomputation take turns to use the room."""
        if not picks_blocks or not start.accounts.recomputed:
            return self.fastest(start.accounts, start.choices, budget)
        solution = self.fastest(self._recomputing_less(start, budget), start.choices, budget)
        solution = Solution(self._recomputing_less(solution, budget), solution.choices, solution.doubt)
        return dataclasses.replace(solution, doubt=solution.doubt or "layouts and recomputation were chosen in turn")

    def _recomputing_less(self, solution: Solution, budget: float) -> Accounts:
        accounts = recomputing_enough(self.accounts(()), solution.choices, budget)
        return accounts if accounts.peak_bytes(solution.choices) <= budget else solution.accounts

    def fastest(self, accounts: Accounts, start: Choices, budget: float | None) -> Solution:
        """With the recomputation of ``accounts``. It is never slower than ``start``, which must fit."""

        def solve(allowed: ilp.Allowed, current: Choices) -> tuple[Choices, bool]:
            now = step_time(accounts, current)
            accounts.host_weight, accounts.traffic_weight = now.host_weight, now.traffic_weight
            return ilp.fastest(accounts, allowed, current, budget, seconds=self._deadline - time.monotonic())

        def seconds(choices: Choices) -> float:
            # HiGHS keeps to the budget only within its tolerance.
            if budget is not None and accounts.peak_bytes(choices) > budget:
                return math.inf
            return step_time(accounts, choices).step_s

        joint_limit = _JOINT_LIMIT if budget is None else _JOINT_LIMIT_WITH_BUDGET
        return self._improve(accounts, start, solve, seconds, joint_limit)

    def _smallest(self, accounts: Accounts, start: Choices) -> Solution:
        def solve(allowed: ilp.Allowed, current: Choices) -> tuple[Choices, bool]:
            return ilp.smallest(accounts, allowed, current, _SMALLEST_TIME_LIMIT_S)

        return self._improve(accounts, start, solve, accounts.peak_bytes, _JOINT_LIMIT)

    def _improve(
        self,
        accounts: Accounts,
        choices: Choices,
        solve: Callable[[ilp.Allowed, Choices], tuple[Choices, bool]],
        score_of: Callable[[Choices], float],
        joint_limit: int,
    ) -> Solution:
        """Lower the score by coordinate descent over the mesh's axes. A small problem takes one round, for all axes."""
        if all(node.combinations == 1 for node in self._space.nodes):
            return Solution(accounts, choices)

        axes = self._space.pricing.mesh.active_axes
        if len(axes) == 1 or ilp.joint_size(self._space) <= joint_limit:
            rounds = [axes]
            doubt = None
        else:
            rounds = [(axis,) for axis in reversed(axes)]
            doubt = "the mesh's axes were solved in turn"

        best_score = score_of(choices)
        settled = 0  # how many rounds in a row are known to have nothing more to gain
        for free_axes in itertools.cycle(rounds):
            found, proven = solve(self._allowed(choices, free_axes), choices)
            score = score_of(found)
            if score < best_score * (1 - _REAL_GAIN):
                settled = 0
            settled += 1
            if score < best_score:
                best_score = score
                choices = found
            if not proven and time.monotonic() >= self._deadline:
                return Solution(accounts, choices, "the solver reached parallel.time_limit_s")
            if settled >= len(rounds):
                break
        return Solution(accounts, choices, doubt)

    def _allowed(self, current: Choices, free_axes: Sequence[int]) -> ilp.Allowed:
        """The choices of one round, in which operators may change only on ``free_axes``."""
        allowed: dict[Node, list[Choice]] = {}
        for node in self._space.nodes:
            if isinstance(node, WeightNode):
                # How a weight is stored on one axis limits how it can be split on another, so it stays free on all.
                allowed[node] = node.choices(current[node], self._space.pricing.mesh.active_axes)
            else:
                allowed[node] = node.choices(current[node], free_axes)
        return allowed
