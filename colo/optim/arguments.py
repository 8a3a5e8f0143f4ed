"""Checks of the numbers that optimizers and schedules are given. `key` is the config key, for the message."""

import math
from collections.abc import Iterable

from colo.errors import ColoError


def require_number(key: str, value: object) -> None:
    """Refuse anything but a finite number that is 0 or more."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ColoError(f"{key}={value} must be a number, 0 or more.")


def require_whole_number(key: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ColoError(f"{key}={value} must be a whole number, 0 or more.")


def as_betas(value: object) -> tuple[float, float]:
    """`optim.betas` as torch takes it. A config gives a list, and torch refuses a beta that is an int."""
    betas = tuple(value) if isinstance(value, Iterable) else ()
    if len(betas) != 2 or not all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in betas):
        raise ColoError(f"optim.betas={value} must be two numbers from 0 to below 1, such as [0.9,0.99].")
    return float(betas[0]), float(betas[1])
