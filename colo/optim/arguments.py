"""Checks of the numbers that optimizers and schedules are given. `key` is the config key, for the message."""

import math

from colo.errors import ColoError


def require_number(key: str, value: object) -> None:
    """Refuse anything but a finite number that is 0 or more."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ColoError(f"{key}={value} must be a number, 0 or more.")


def require_whole_number(key: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ColoError(f"{key}={value} must be a whole number, 0 or more.")
