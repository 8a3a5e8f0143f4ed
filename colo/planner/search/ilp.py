"""The integer linear program, solved by HiGHS.

    minimise    sum of time[n, o] x[n, o]  +  sum of time[e, s, t] u[e, s, t]
    subject to  sum over o of x[n, o] = 1                           each node n takes one option o; x is 0 or 1
                sum over t of y[e, r, s, t] = x[source of e gives s]
                sum over s of y[e, r, s, t] = x[reader r wants t]   for each edge e and each of its readers r
                u[e, s, t] >= y[e, r, s, t]                         readers share a conversion
                w[k] >= sum over o of workspace[n, o] x[n, o]       for each node n of a set k
                sum of bytes[n, o] x[n, o] + sum of bytes[e, s, t] u[e, s, t] + sum of w[k] <= budget
                                                                    at each peak of each device

y, u and w are continuous. Tying y to both ends by its row and column sums keeps the relaxation nearly integral.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import highspy
import numpy

from colo.planner.search.accounts import Accounts, Choices
from colo.planner.search.space import Choice, Edge, Node
from colo.tensor.spec import Layout

Options = Mapping[Node, Sequence[Choice]]
_INFINITY = highspy.kHighsInf
GAP = 1e-4  # a plan within this share of the best counts as the best


class _Model:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self._rows: list[tuple[float, float]] = []
        self._starts, self._columns, self._values = [0], [], []  # type: ignore[var-annotated]

    def variable(self, cost: float = 0.0) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def require(self, low: float, terms: Mapping[int, float], high: float) -> None:
        self._rows.append((low, high))
        self._columns += terms.keys()
        self._values += terms.values()
        self._starts.append(len(self._columns))

    def solve(self, integers: int, start: Sequence[int], seconds: float, gap: float) -> tuple[Any, bool]:
        """The first ``integers`` variables are integer; ``start`` lists those that are 1 in a known solution."""
        lp, count = highspy.HighsLp(), len(self.costs)
        lp.num_col_, lp.num_row_, lp.col_cost_ = count, len(self._rows), numpy.array(self.costs)
        lp.col_lower_, lp.col_upper_ = numpy.zeros(count), numpy.full(count, _INFINITY)
        lp.row_lower_, lp.row_upper_ = numpy.array(self._rows).T.copy()
        lp.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
        lp.a_matrix_.start_, lp.a_matrix_.index_, lp.a_matrix_.value_ = self._starts, self._columns, self._values
        kinds = highspy.HighsVarType
        lp.integrality_ = [kinds.kInteger] * integers + [kinds.kContinuous] * (count - integers)
        highs = highspy.Highs()
        for option, value in {"output_flag": False, "threads": 1, "time_limit": seconds, "mip_rel_gap": gap}.items():
            highs.setOptionValue(option, value)  # type: ignore[call-overload]
        highs.passModel(lp)
        known = numpy.zeros(integers)
        known[list(start)] = 1
        highs.setSolution(integers, numpy.arange(integers, dtype=numpy.int32), known)
        highs.run()
        solution = highs.getSolution()
        found = highs.getInfo().primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
        return (solution.col_value if found else None), highs.getModelStatus() == highspy.HighsModelStatus.kOptimal


def solve(
    accounts: Accounts,
    options: Options,
    start: Choices,
    budget: float | None,
    seconds: float,
    least_memory: bool = False,
) -> tuple[Choices, bool]:
    """The best of ``options``, which include ``start``, and whether HiGHS proved it so. ``start`` must fit."""
    model = _Model()
    # HiGHS's tolerances are absolute, so both units are scaled to the known solution.
    time_scale = 0.0 if least_memory else 1000 / accounts.total_seconds(start)
    picks = {
        node: {choice: model.variable(time_scale * accounts.node_seconds(node, choice)) for choice in choices}
        for node, choices in options.items()
    }
    integers = len(model.costs)
    for variables in picks.values():
        model.require(1, dict.fromkeys(variables.values(), 1), 1)
    edges = (edge for edge in accounts.space.edges if edge.is_weight or not least_memory)
    copies = {edge: _add_edge(model, accounts, edge, picks, time_scale) for edge in edges}
    if least_memory:
        _add_memory(model, accounts, picks, copies, 1000 / accounts.peak_bytes(start), model.variable(1.0), 0.0)
    elif budget is not None:
        _add_memory(model, accounts, picks, copies, 1000 / budget, None, 1000 * (1 - 1e-8))
    # The last tenth of a percent of a knapsack takes most of its time.
    gap = GAP if budget is None or integers < 200 else 20 * GAP
    values, proven = model.solve(
        integers, [picks[node][choice] for node, choice in start.items()], max(seconds, 0.01), gap
    )
    if values is None:
        return start, False
    return {node: max(found, key=lambda choice: values[found[choice]]) for node, found in picks.items()}, proven


def size_of(accounts: Accounts, options: Options) -> int:
    """About how many variables the program has."""

    def count(end: Any) -> int:
        return len(options[end[0]]) if isinstance(end[0], Node) else 1

    return sum(count(edge.source) * count(reader) for edge in accounts.space.edges for reader in edge.readers)


def _by_layout(end: Any, picks: Mapping[Node, Mapping[Choice, int]], reading: bool) -> dict[Layout, list[int]]:
    if not isinstance(end[0], Node):
        return {end: []}
    (node, index), groups = end, defaultdict(list)
    for choice, variable in picks[node].items():
        groups[node.option(choice).inputs[index] if reading else node.output(choice, index)].append(variable)
    return groups


def _add_edge(
    model: _Model, accounts: Accounts, edge: Edge, picks: Mapping[Node, Mapping[Choice, int]], scale: float
) -> dict[int, float]:
    """Returns the bytes that each of the edge's variables copies."""
    copied = {}
    sources, shared = _by_layout(edge.source, picks, reading=False), len(edge.readers) > 1
    paid: dict[tuple[Layout, Layout], int] = {}
    for reader in edge.readers:
        targets, flows = _by_layout(reader, picks, reading=True), {}
        for pair in ((source, target) for source in sources for target in targets):
            resharding = accounts.space.pricing.resharding(edge.value, *pair)
            cost = scale * accounts.seconds(resharding, edge.segments)
            flows[pair] = model.variable(0.0 if shared else cost)
            if shared and (cost or resharding.copy_bytes):
                paid[pair] = paid[pair] if pair in paid else model.variable(cost)
                model.require(0, {paid[pair]: 1, flows[pair]: -1}, _INFINITY)
            if resharding.copy_bytes:
                copied[paid.get(pair, flows[pair])] = resharding.copy_bytes
        for side, groups in enumerate((sources, targets)):
            for layout, variables in groups.items():
                terms = {flow: 1 for pair, flow in flows.items() if pair[side] == layout} | dict.fromkeys(variables, -1)
                model.require(int(not variables), terms, int(not variables))
    return copied


def _add_memory(
    model: _Model,
    accounts: Accounts,
    picks: Mapping[Node, Mapping[Choice, int]],
    copies: Mapping[Edge, Mapping[int, float]],
    scale: float,
    slack: int | None,
    limit: float,
) -> None:
    for peak in accounts.peaks:
        terms = {
            variable: scale * size
            for node, variables in picks.items()
            for choice, variable in variables.items()
            if (size := sum(accounts.node_bytes(node, choice, peak).values()))
        }
        for edge, sizes in copies.items():
            if count := accounts.edge_copies(edge, peak):
                terms |= {variable: scale * count * size for variable, size in sizes.items()}
        for nodes, need in accounts.workspaces(peak):
            largest = model.variable()
            terms[largest] = 1
            for node in nodes:
                needs = {variable: -scale * need(node.option(choice)) for choice, variable in picks[node].items()}
                model.require(0, {largest: 1, **needs}, _INFINITY)
        model.require(-_INFINITY, terms | ({} if slack is None else {slack: -1}), limit)
