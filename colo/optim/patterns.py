"""Glob patterns on the names of weights, as `train.freeze` and `optim.groups` take them."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from colo.errors import ColoError


def as_patterns(key: str, value: Any) -> tuple[str, ...]:
    """The value of the config key `key`, which is one pattern or a list of them, as a tuple."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    patterns: tuple[Any, ...] = tuple(value) if is_list else (value,)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ColoError(f"{key} is {value!r}. Give a name, a pattern such as '*.bias', or a list of them.")
    return patterns


def weights_matching(key: str, pattern: str, names: Mapping[str, Sequence[str]]) -> list[str]:
    """The weights that fit `pattern`, or lie in a module that does. `names` has all the names of each weight.

    A pattern that fits nothing from the start of a name is tried as an ending. One that still fits nothing is refused.
    """
    for glob in (pattern, f"*.{pattern}"):
        found = []
        for weight, aliases in names.items():
            if any(fnmatchcase(alias, glob) or fnmatchcase(alias, f"{glob}.*") for alias in aliases):
                found.append(weight)
        if found:
            return found
    raise ColoError(f"{key} has the pattern '{pattern}', which matches no weight. {_advice(pattern, list(names))}")


def _advice(pattern: str, names: list[str]) -> str:
    if not names:
        return "The model has none."
    components = sorted({component for name in names for component in name.split(".")})
    examples = dict.fromkeys([names[0], names[len(names) // 2], names[-1]])
    advice = f"The model's weights have names such as {', '.join(examples)}."
    if close := difflib.get_close_matches(pattern.strip("*."), components + names, n=1):
        return f"Did you mean '{close[0]}'? {advice}"
    return advice
