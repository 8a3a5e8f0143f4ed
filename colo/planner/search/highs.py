"""A mixed-integer linear program, built a variable and a row at a time, and solved by HiGHS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import highspy
import numpy

INFINITY = highspy.kHighsInf


class HighsResult(NamedTuple):
    values: Sequence[float] | None  # of each variable, or None if no solution was found in time
    proven: bool  # whether it is within the allowed gap of the best


class LinearProgram:
    """Minimises the variables' total cost. No variable is negative, and each is known by its index."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._integers = 0
        self._bounds: list[tuple[float, float]] = []  # of each row
        # The constraint matrix, in compressed sparse rows.
        self._row_starts = [0]
        self._columns: list[int] = []
        self._coefficients: list[float] = []

    @property
    def integers(self) -> int:
        """How many variables are integer. They have the lowest indices."""
        return self._integers

    def integer(self, cost: float) -> int:
        assert self._integers == len(self._costs), "integer variables come before continuous ones"
        self._integers += 1
        return self.continuous(cost)

    def continuous(self, cost: float = 0.0) -> int:
        self._costs.append(cost)
        return len(self._costs) - 1

    def require(self, low: float, terms: Mapping[int, float], high: float) -> None:
        """Add the row ``low <= sum of coefficient * variable <= high``. ``terms`` has each variable's coefficient."""
        self._bounds.append((low, high))
        self._columns += terms.keys()
        self._coefficients += terms.values()
        self._row_starts.append(len(self._columns))

    def solve(self, start: Sequence[int], seconds: float, gap: float) -> HighsResult:
        """``start`` lists the integer variables that are 1 in a known solution, in which the others are 0."""
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("time_limit", seconds)
        highs.setOptionValue("mip_rel_gap", gap)
        highs.passModel(self._as_highs_model())

        known = numpy.zeros(self._integers)
        known[list(start)] = 1
        highs.setSolution(self._integers, numpy.arange(self._integers, dtype=numpy.int32), known)
        highs.run()

        proven = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
        if highs.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return HighsResult(None, proven)
        return HighsResult(highs.getSolution().col_value, proven)

    def _as_highs_model(self) -> highspy.HighsLp:
        count = len(self._costs)
        model = highspy.HighsLp()
        model.num_col_ = count
        model.col_cost_ = numpy.array(self._costs)
        model.col_lower_ = numpy.zeros(count)
        model.col_upper_ = numpy.full(count, INFINITY)
        kinds = highspy.HighsVarType
        model.integrality_ = [kinds.kInteger] * self._integers + [kinds.kContinuous] * (count - self._integers)

        model.num_row_ = len(self._bounds)
        model.row_lower_, model.row_upper_ = numpy.array(self._bounds).T.copy()
        model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
        model.a_matrix_.start_ = self._row_starts
        model.a_matrix_.index_ = self._columns
        model.a_matrix_.value_ = self._coefficients
        return model
