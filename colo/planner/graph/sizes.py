"""Symbolic sizes, which let one graph serve batches of any number of rows and any length."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import sympy

from colo.planner.graph.operators import Size, Value

ROWS = sympy.Symbol("rows", integer=True, positive=True)  # how many rows the micro-batch has, over all ranks


def rows_in(size: Size) -> Size | None:
    """How long one row of the batch is along a dim of this size, or None if the dim does not count rows.

    It is 1 for ``rows``, and ``length`` for the ``rows * length`` of a flattened batch.
    """
    if isinstance(size, int) or ROWS not in size.free_symbols:
        return None
    return _per_row(size)


def is_length(size: Size) -> bool:
    """Whether a dim of this size runs along a sequence: it varies with the inputs' lengths, and not with their rows."""
    return not isinstance(size, int) and bool(size.free_symbols) and ROWS not in size.free_symbols


@functools.cache
def _per_row(size: Size) -> Size | None:
    if not size.is_polynomial(ROWS):
        return None
    unit = sympy.cancel(size / ROWS)
    if ROWS in unit.free_symbols:  # as for `rows + 1` or `rows ** 2`
        return None
    return unit


class Sizes:
    """The number that each symbol stands for in one batch. Call it on a size to get that size's number."""

    def __init__(self, bindings: Mapping[Any, int]) -> None:
        self.bindings = dict(bindings)
        self.key = tuple(self.bindings.values())  # tells one graph's sizes apart in a cache
        self._evaluated: dict[Any, Any] = {}  # sympy is slow

    def __call__(self, size: Any) -> Any:
        """The number for a symbolic size, or the truth of a guard. Anything else is returned as it is."""
        if not isinstance(size, sympy.Basic):
            return size
        if size not in self._evaluated:
            self._evaluated[size] = self._evaluate(size)
        return self._evaluated[size]

    def _evaluate(self, expression: Any) -> bool | int | float:
        numbers = {symbol: sympy.Integer(number) for symbol, number in self.bindings.items()}
        result = expression.xreplace(numbers)
        if isinstance(result, bool | sympy.logic.boolalg.BooleanAtom):
            return bool(result)
        if result.is_integer:
            return int(result)
        return float(result)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self, value.shape))

    def units(self, value: Value) -> tuple[int, ...]:
        """For each dim, how many elements in a run must stay on one rank.

        A dim that counts rows is cut only between rows, so that it lines up with the batch however it is flattened.
        """
        return tuple(max(1, self(rows_in(size) or 1)) for size in value.shape)

    def with_rows(self, rows: int) -> Sizes:
        bindings = dict(self.bindings)
        if ROWS in bindings:
            bindings[ROWS] = rows
        return Sizes(bindings)
