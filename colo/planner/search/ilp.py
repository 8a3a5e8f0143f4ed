"""The planner's optimisation problem, as an integer linear program.

Each node n, an operator or a weight, takes one option o. Each edge e, a tensor, is made in some layout s, and each of
its readers r wants it in some layout t. Find the options that make a step shortest within the memory budget.

    x[n, o]        1 if node n takes option o, else 0. These are the only integer variables
    y[e, r, s, t]  1 if edge e is made in layout s and its reader r wants layout t
    u[e, s, t]     1 if edge e is converted from s to t, for one reader or more
    w[k]           the size of workspace k, which the nodes of a set use one at a time

    minimise    sum of time[n, o] x[n, o]  +  sum of time[e, s, t] u[e, s, t]

    subject to  sum over o of x[n, o] = 1                                  (1) for each node n
                sum over t of y[e, r, s, t] = x[source of e gives s]       (2) for each edge e and reader r
                sum over s of y[e, r, s, t] = x[reader r wants t]          (3) likewise
                u[e, s, t] >= y[e, r, s, t]                                (4) readers share a conversion
                w[k] >= sum over o of workspace[n, o] x[n, o]              (5) for each node n of set k
                sum of bytes[n, o] x[n, o] + sum of bytes[e, s, t] u[e, s, t] + sum of w[k] <= budget
                                                                           (6) at each peak of each device

Tying y to both ends by its row and column sums keeps the relaxation nearly integral, so HiGHS seldom has to branch.
To find the least memory that any plan needs, the budget becomes a variable and is minimised in place of the time.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from colo.planner.search.accounts import Accounts, MemoryPeak
from colo.planner.search.edges import Edge, End, Port
from colo.planner.search.highs import INFINITY, LinearProgram
from colo.planner.search.nodes import Choice, Choices, Node
from colo.planner.search.space import Space
from colo.tensor.spec import Layout

Allowed = Mapping[Node, Sequence[Choice]]  # the choices that each node may take

GAP = 1e-4  # a plan within this share of the best counts as the best
# A budget makes the problem a knapsack, whose last tenth of a percent takes most of the solver's time.
_KNAPSACK_GAP = 20 * GAP
_LARGE_KNAPSACK = 200  # integer variables
# HiGHS's tolerances are absolute, so seconds and bytes are scaled to make a known solution or the budget this large.
_SCALE = 1000


def fastest(
    accounts: Accounts, allowed: Allowed, start: Choices, budget: float | None, seconds: float
) -> tuple[Choices, bool]:
    """The fastest choices within ``budget`` bytes, and whether HiGHS proved them so before ``seconds`` were up.

    ``start`` must be among the allowed choices, and must fit.
    """
    problem = _Formulation(accounts, allowed, time_scale=_SCALE / accounts.total_seconds(start))
    for edge in accounts.space.edges:
        problem.add_edge(edge)
    gap = GAP
    if budget is not None:
        problem.limit_memory(budget)
        if problem.program.integers >= _LARGE_KNAPSACK:
            gap = _KNAPSACK_GAP
    return problem.solve(start, seconds, gap)


def smallest(accounts: Accounts, allowed: Allowed, start: Choices, seconds: float) -> tuple[Choices, bool]:
    """The choices that need the least memory, however slow, and whether HiGHS proved them so."""
    problem = _Formulation(accounts, allowed, time_scale=0.0)
    for edge in accounts.space.edges:
        if edge.is_weight:  # no other conversion leaves a copy behind
            problem.add_edge(edge)
    problem.minimise_memory(known_bytes=accounts.peak_bytes(start))
    return problem.solve(start, seconds, GAP)


def joint_size(space: Space) -> int:
    """About how many variables y there would be, if all axes were solved at once."""
    size = 0
    for edge in space.edges:
        for reader in edge.readers:
            size += _combinations(edge.source) * _combinations(reader)
    return size


def _combinations(end: End) -> int:
    return end.node.combinations if isinstance(end, Port) else 1


class _Formulation:
    """The program above, under construction. Numbers in brackets are those of its constraints."""

    def __init__(self, accounts: Accounts, allowed: Allowed, time_scale: float) -> None:
        self.program = LinearProgram()
        self._accounts = accounts
        self._time_scale = time_scale
        self._x: dict[Node, dict[Choice, int]] = {}
        self._copy_bytes: dict[Edge, dict[int, float]] = {}  # bytes[e, s, t], by the variable u[e, s, t]

        for node, choices in allowed.items():
            self._x[node] = {}
            for choice in choices:
                self._x[node][choice] = self.program.integer(time_scale * accounts.node_seconds(node, choice))
            self.program.require(1, dict.fromkeys(self._x[node].values(), 1), 1)  # (1)

    def add_edge(self, edge: Edge) -> None:
        """The variables y and u of one edge, with constraints (2) to (4). With one reader, y serves as u."""
        program = self.program
        copy_bytes = self._copy_bytes.setdefault(edge, {})
        sources = self._x_by_layout(edge.source)
        u: dict[tuple[Layout, Layout], int] = {}
        for reader in edge.readers:
            targets = self._x_by_layout(reader)
            y_from: dict[Layout, list[int]] = defaultdict(list)
            y_to: dict[Layout, list[int]] = defaultdict(list)
            for source, target in itertools.product(sources, targets):
                resharding = self._accounts.space.pricing.resharding(edge.value, source, target)
                cost = self._time_scale * self._accounts.seconds(resharding, edge.segments)
                if len(edge.readers) == 1:
                    y = u[source, target] = program.continuous(cost)
                else:
                    y = program.continuous()
                    if cost or resharding.copy_bytes:
                        if (source, target) not in u:
                            u[source, target] = program.continuous(cost)
                        program.require(0, {u[source, target]: 1, y: -1}, INFINITY)  # (4)
                if resharding.copy_bytes:
                    copy_bytes[u[source, target]] = resharding.copy_bytes
                y_from[source].append(y)
                y_to[target].append(y)
            for source, xs in sources.items():
                self._tie(y_from[source], xs)  # (2)
            for target, xs in targets.items():
                self._tie(y_to[target], xs)  # (3)

    def limit_memory(self, budget: float) -> None:
        for peak in self._accounts.peaks:
            terms = self._memory_terms(peak, _SCALE / budget)
            # A hair under, so that rounding does not let a solution past the budget.
            self.program.require(-INFINITY, terms, _SCALE * (1 - 1e-8))  # (6)

    def minimise_memory(self, known_bytes: float) -> None:
        budget = self.program.continuous(cost=1.0)
        for peak in self._accounts.peaks:
            terms = self._memory_terms(peak, _SCALE / known_bytes)
            self.program.require(-INFINITY, {**terms, budget: -1}, 0.0)  # (6)

    def solve(self, start: Choices, seconds: float, gap: float) -> tuple[Choices, bool]:
        known = [self._x[node][choice] for node, choice in start.items()]
        values, proven = self.program.solve(known, max(seconds, 0.01), gap)
        if values is None:
            return start, False
        found = {}
        for node, xs in self._x.items():
            # Integers come back only within a tolerance of 0 or 1.
            found[node] = max(xs, key=lambda choice: values[xs[choice]])
        return found, proven

    def _x_by_layout(self, end: End) -> dict[Layout, list[int]]:
        """Each layout that one end of an edge can have, and the variables x that give it. A fixed end has none."""
        if not isinstance(end, Port):
            return {end: []}
        by_layout = defaultdict(list)
        for choice, x in self._x[end.node].items():
            by_layout[end.layout(choice)].append(x)
        return by_layout

    def _tie(self, ys: list[int], xs: list[int]) -> None:
        """Make ``ys`` add up to what ``xs`` do, or to 1 at a fixed end."""
        total = 0 if xs else 1
        self.program.require(total, dict.fromkeys(ys, 1) | dict.fromkeys(xs, -1), total)

    def _memory_terms(self, peak: MemoryPeak, scale: float) -> dict[int, float]:
        """The left side of (6). Adds the variables w of this peak, with their constraints (5)."""
        accounts = self._accounts
        terms: dict[int, float] = {}
        for node, xs in self._x.items():
            for choice, x in xs.items():
                if size := sum(accounts.node_bytes(node, choice, peak).values()):
                    terms[x] = scale * size
        for edge, copy_bytes in self._copy_bytes.items():
            if copies := accounts.edge_copies(edge, peak):
                for u, size in copy_bytes.items():
                    terms[u] = scale * copies * size
        for workspace in accounts.workspaces(peak):
            w = self.program.continuous()
            terms[w] = 1
            for node in workspace.nodes:
                row = {w: 1.0}
                for choice, x in self._x[node].items():
                    row[x] = -scale * workspace.bytes_of(node.option(choice))
                self.program.require(0, row, INFINITY)  # (5)
        return terms
