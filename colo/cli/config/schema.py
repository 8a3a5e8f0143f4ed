"""The schema is read off the components' signatures: an argument is a key, and its annotation is the key's type."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import json
import os
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hydra.utils import get_object

from colo.errors import ColoError

REQUIRED = "???"  # OmegaConf's mark for a value that the user must give
_HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_SEQUENCES = (list, tuple, abc.Sequence, abc.Iterable, abc.Collection)


@dataclass(frozen=True)
class Key:
    hint: Any = Any
    default: Any = REQUIRED


@dataclass(frozen=True)
class Schema:
    keys: dict[str, Key]
    takes_others: bool = False

    @classmethod
    def of(cls, target: Callable[..., Any]) -> Schema:
        try:
            parameters = inspect.signature(target).parameters.values()
        except (TypeError, ValueError):
            return cls({}, takes_others=True)
        fields = dataclasses.fields(target) if dataclasses.is_dataclass(target) else ()
        made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
        keys = {
            each.name: Key(
                _evaluate(each.annotation, target),
                made.get(each.name, REQUIRED if each.default is each.empty else each.default),
            )
            for each in parameters
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        return cls(keys, any(each.kind is each.VAR_KEYWORD for each in parameters))

    def defaults(self) -> dict[str, Any]:
        """The defaults that a config can spell."""
        return {name: key.default for name, key in self.keys.items() if _is_plain(key.default)}

    def check(self, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """`values` in their declared types. Refuses an unknown key, a missing one and a value of another type."""
        checked = {}
        for name, value in values.items():
            if name not in self.keys and name not in _HYDRA_KEYS and not self.takes_others:
                raise unknown_key(name, self.keys, prefix)
            checked[name] = _check_value(f"{prefix}{name}", value, self.keys.get(name, Key()))
        if not values.get("_partial_") and "_args_" not in values:
            for name, key in self.keys.items():
                if key.default is REQUIRED and name not in values:
                    raise missing_key(f"{prefix}{name}")
        return checked


def locate(target: Any, section: str) -> Callable[..., Any]:
    """Imports what a section's `_target_` names."""
    try:
        found = get_object(str(target))
    except (ImportError, ValueError) as error:
        raise ColoError(
            f"Cannot import {section}._target_={target}: {error.__cause__ or str(error).splitlines()[0]}. "
            "Give a dotted path such as my_file.MyClass, in the current folder or an installed package."
        ) from None
    if not callable(found):
        raise ColoError(f"{section}._target_={target} cannot be called. Name a class or a function.")
    return found


def unknown_key(name: str, known: Iterable[str], prefix: str = "") -> ColoError:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    guess = f" Did you mean {prefix}{close[0]}?" if close else ""
    place = f"{prefix[:-1]} takes" if prefix else "The top level takes"
    return ColoError(f"{prefix}{name} is not a known key.{guess} {place} {', '.join(known) or 'no keys'}.")


def missing_key(key: str) -> ColoError:
    return ColoError(f"{key} has no value. Add {key}=... to the command.")


def _check_value(name: str, value: Any, key: Key) -> Any:
    if isinstance(value, dict) and "_target_" in value:
        return Schema.of(locate(value["_target_"], name)).check(value, f"{name}.")
    try:
        return _convert(value, key.hint)
    except TypeError:
        # Users' own annotations are often loose, as in `dropout: int = 0.1`.
        if key.default is not REQUIRED and type(value) is type(key.default) and not isinstance(value, list | dict):
            return value
        shown = value if isinstance(value, str) and value else json.dumps(value, default=str)
        raise ColoError(f"{name}={shown} has the wrong type. It must be {_describe(key.hint)}.") from None


def _convert(value: Any, hint: Any, exact: bool = False) -> Any:
    """`value` as a `hint`, or a TypeError. Unless `exact`, 1e3 is a whole number and 2024 is text."""
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for strictly in (True,) if exact else (True, False):
            for part in parts:
                try:
                    return _convert(value, part, strictly)
                except TypeError:
                    continue
    elif origin is typing.Literal:
        if value in parts:
            return value
    elif origin in _SEQUENCES:
        fixed = origin is tuple and parts and parts[-1] is not ...
        if isinstance(value, list | tuple) and (not fixed or len(parts) == len(value)):
            hints = parts if fixed else [parts[0] if parts else Any] * len(value)
            return [_convert(item, part, exact) for item, part in zip(value, hints, strict=True)]
    elif origin in (dict, abc.Mapping):
        if isinstance(value, dict):
            return {name: _convert(item, parts[1] if parts else Any, exact) for name, item in value.items()}
    elif origin in _NAMES or _is_path(origin):
        return _convert_scalar(value, str if _is_path(origin) else origin, exact)
    else:
        return value
    raise TypeError


def _convert_scalar(value: Any, kind: type, exact: bool) -> Any:
    if kind is type(None) and value == "None" and not exact:
        return None  # as `wandb agent` spells it
    if type(value) is kind:
        return value
    loose_number = type(value) in (int, float) and not exact
    if loose_number and (kind in (float, str) or (kind is int and float(value).is_integer())):
        return kind(value)
    raise TypeError


def _describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_describe, parts)))
    if origin is typing.Literal:
        return f"one of {', '.join(map(str, parts))}"
    if origin in _SEQUENCES:
        length = f" of {len(parts)}" if origin is tuple and parts and parts[-1] is not ... else ""
        return f"a list{length} like [a,b]" + (f", each {_describe(parts[0])}" if parts else "")
    if origin in (dict, abc.Mapping):
        return "a mapping like {key:value}"
    return "a path" if _is_path(origin) else _NAMES.get(origin, getattr(origin, "__name__", str(origin)))


def _evaluate(annotation: Any, target: Callable[..., Any]) -> Any:
    """One annotation at a time, so that a name imported only for type checkers costs one key its check, not all."""
    if not isinstance(annotation, str):
        return Any if annotation is inspect.Parameter.empty else annotation
    for owner in getattr(target, "__mro__", [target]):
        try:
            return eval(annotation, vars(sys.modules[owner.__module__]))
        except (NameError, AttributeError, KeyError, SyntaxError, TypeError):
            continue
    return Any


def _is_path(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, os.PathLike)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    return type(value) in _NAMES
