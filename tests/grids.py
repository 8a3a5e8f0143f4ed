"""Keep `make test` short without losing cases: those marked exhaustive run only in `make test-all`."""

import pytest


def exhaustive(*values):
    """One slow case of a parametrized test, whose features quicker tests also have."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def pairs(firsts, seconds):
    """Every pair. All are exhaustive but a diagonal, on which each first and each second occurs."""
    firsts, seconds = list(firsts), list(seconds)
    diagonal = {(at % len(firsts), at % len(seconds)) for at in range(max(len(firsts), len(seconds)))}
    cases = []
    for row, first in enumerate(firsts):
        for column, second in enumerate(seconds):
            cases.append((first, second) if (row, column) in diagonal else exhaustive(first, second))
    return cases
