"""Config values against type hints: converting a value to its hint, and describing a hint in a message."""

from __future__ import annotations

import os
import types
import typing
from collections import abc
from typing import Any

_SCALAR_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_UNIONS = (typing.Union, types.UnionType)
_SEQUENCES = (list, tuple, abc.Sequence, abc.Iterable, abc.Collection)
_MAPPINGS = (dict, abc.Mapping)


def convert(value: Any, hint: Any, exact: bool = False) -> Any:
    """`value` as a `hint`, or a TypeError. Unless `exact`, 1e3 is a whole number and 2024 is text.

    A hint that YAML cannot express, such as a user's class, lets any value through.
    """
    origin = typing.get_origin(hint) or hint  # `list`, of `list[int]`
    arguments = typing.get_args(hint)  # `(int,)`
    if origin in _UNIONS:
        return _convert_union(value, arguments, exact)
    if origin is typing.Literal:
        if value not in arguments:
            raise TypeError
        return value
    if origin in _SEQUENCES:
        return _convert_sequence(value, hint, exact)
    if origin in _MAPPINGS:
        if not isinstance(value, dict):
            raise TypeError
        item_hint = arguments[1] if arguments else Any
        return {name: convert(item, item_hint, exact) for name, item in value.items()}
    if _is_path(origin):
        return _convert_scalar(value, str, exact)
    if origin in _SCALAR_NAMES:
        return _convert_scalar(value, origin, exact)
    return value


def describe(hint: Any) -> str:
    """A hint in words, to follow "It must be"."""
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin in _UNIONS:
        without_repeats = dict.fromkeys(map(describe, arguments))
        return " or ".join(without_repeats)
    if origin is typing.Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin in _SEQUENCES:
        description = "a list"
        if _has_fixed_length(hint):
            description += f" of {len(arguments)}"
        description += " like [a,b]"
        if arguments:
            description += f", each {describe(arguments[0])}"
        return description
    if origin in _MAPPINGS:
        return "a mapping like {key:value}"
    if _is_path(origin):
        return "a path"
    if origin in _SCALAR_NAMES:
        return _SCALAR_NAMES[origin]
    return getattr(origin, "__name__", str(origin))  # a user's annotation may be any object


def is_plain(value: Any) -> bool:
    """Whether YAML can hold the value: a scalar, or lists and mappings of scalars."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(map(is_plain, [*value.keys(), *value.values()]))
    return type(value) in _SCALAR_NAMES


def _convert_union(value: Any, members: tuple[Any, ...], exact: bool) -> Any:
    # An exact match comes first, so that 3 stays a number under `str | int`.
    attempts = [True] if exact else [True, False]
    for exactly in attempts:
        for member in members:
            try:
                return convert(value, member, exactly)
            except TypeError:
                continue
    raise TypeError


def _convert_sequence(value: Any, hint: Any, exact: bool) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError
    arguments = typing.get_args(hint)
    if _has_fixed_length(hint):
        if len(value) != len(arguments):
            raise TypeError
        item_hints = list(arguments)
    elif arguments:
        item_hints = [arguments[0]] * len(value)
    else:
        item_hints = [Any] * len(value)
    return [convert(item, item_hint, exact) for item, item_hint in zip(value, item_hints, strict=True)]


def _convert_scalar(value: Any, kind: type, exact: bool) -> Any:
    # `type`, because `isinstance` would take `true` for a whole number.
    if type(value) is kind:
        return value
    if exact:
        raise TypeError
    if kind is type(None) and value == "None":
        return None  # as `wandb agent` spells it
    if type(value) in (int, float):
        if kind in (float, str):
            return kind(value)
        if kind is int and float(value).is_integer():
            return int(value)
    raise TypeError


def _has_fixed_length(hint: Any) -> bool:
    """True of `tuple[float, float]`, and false of `tuple[float, ...]` and `list[float]`."""
    arguments = typing.get_args(hint)
    return typing.get_origin(hint) is tuple and len(arguments) > 0 and arguments[-1] is not ...


def _is_path(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, os.PathLike)
