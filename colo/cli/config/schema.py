"""The schema is read off the components' signatures: an argument is a key, and its annotation is the key's type.

So no key is declared twice, and a user's own class is checked as colo's are.
"""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hydra.utils import get_object

from colo.cli.config.hints import convert, describe, is_plain
from colo.errors import ColoError

REQUIRED = "???"  # OmegaConf's mark for a value that the user must give
# What `hydra.utils.instantiate` reads for itself, and does not pass to the target.
_HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


@dataclass(frozen=True)
class ConfigKey:
    """One key's type annotation and default."""

    hint: Any = Any
    default: Any = REQUIRED


@dataclass(frozen=True)
class Schema:
    """The keys that a section may have."""

    keys: dict[str, ConfigKey]
    takes_other_keys: bool = False  # the target has **kwargs, or no signature to read

    @classmethod
    def of(cls, target: Callable[..., Any]) -> Schema:
        """The schema of a call of this class or function."""
        try:
            parameters = inspect.signature(target).parameters.values()
        except (TypeError, ValueError):
            return cls({}, takes_other_keys=True)
        factory_defaults = _factory_defaults(target)
        keys = {}
        takes_other_keys = False
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_other_keys = True
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                continue
            if parameter.name in factory_defaults:
                default = factory_defaults[parameter.name]
            elif parameter.default is parameter.empty:
                default = REQUIRED
            else:
                default = parameter.default
            keys[parameter.name] = ConfigKey(_evaluate_annotation(parameter.annotation, target), default)
        return cls(keys, takes_other_keys)

    def defaults(self) -> dict[str, Any]:
        """The defaults that can be written in YAML."""
        return {name: key.default for name, key in self.keys.items() if is_plain(key.default)}

    def check(self, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """`values` in their declared types. Refuses an unknown key, a missing one and a value of another type.

        `prefix` is the section's place in the config, such as "optim.", for messages.
        """
        checked = {}
        for name, value in values.items():
            is_known = name in self.keys or name in _HYDRA_KEYS
            if not is_known and not self.takes_other_keys:
                raise unknown_key(name, self.keys, prefix)
            checked[name] = _check_value(f"{prefix}{name}", value, self.keys.get(name, ConfigKey()))

        # A partial call gets its other arguments later, and `_args_` gives some by position.
        names_every_argument = not values.get("_partial_") and "_args_" not in values
        if names_every_argument:
            for name, key in self.keys.items():
                if key.default is REQUIRED and name not in values:
                    raise missing_key(f"{prefix}{name}")
        return checked


def locate(target: Any, section: str) -> Callable[..., Any]:
    """Import what a section's `_target_` names."""
    try:
        found = get_object(str(target))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or str(error).splitlines()[0]
        raise ColoError(
            f"Cannot import {section}._target_={target}: {cause}. "
            "Give a dotted path such as my_file.MyClass, in the current folder or an installed package."
        ) from None
    if not callable(found):
        raise ColoError(f"{section}._target_={target} cannot be called. Name a class or a function.")
    return found


def unknown_key(name: str, known: Iterable[str], prefix: str = "") -> ColoError:
    """The refusal of a key that its section does not take, with the nearest key that it does."""
    known = list(known)
    message = f"{prefix}{name} is not a known key."
    nearest = difflib.get_close_matches(str(name), known, n=1)
    if nearest:
        message += f" Did you mean {prefix}{nearest[0]}?"
    section = prefix.removesuffix(".") or "The top level"
    return ColoError(f"{message} {section} takes {', '.join(known) or 'no keys'}.")


def missing_key(key: str) -> ColoError:
    return ColoError(f"{key} has no value. Add {key}=... to the command.")


def _check_value(name: str, value: Any, key: ConfigKey) -> Any:
    is_nested_call = isinstance(value, dict) and "_target_" in value
    if is_nested_call:
        return Schema.of(locate(value["_target_"], name)).check(value, prefix=f"{name}.")
    try:
        return convert(value, key.hint)
    except TypeError:
        # Users' own annotations are often loose, as in `dropout: int = 0.1`. The default then shows the real type.
        is_like_default = key.default is not REQUIRED and type(value) is type(key.default)
        if is_like_default and not isinstance(value, list | dict):
            return value
        raise ColoError(f"{name}={_as_typed(value)} has the wrong type. It must be {describe(key.hint)}.") from None


def _as_typed(value: Any) -> str:
    """A value as it is written on the command line: `true` and `null`, and text without quotes."""
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, default=str)


def _factory_defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """The defaults that a dataclass makes with `default_factory`, for which its signature shows only a placeholder."""
    defaults = {}
    if dataclasses.is_dataclass(target):
        for field in dataclasses.fields(target):
            if callable(field.default_factory):
                defaults[field.name] = field.default_factory()
    return defaults


def _evaluate_annotation(annotation: Any, target: Callable[..., Any]) -> Any:
    """The type that an annotation stands for, or `Any` if that cannot be told.

    `typing.get_type_hints` evaluates all of them or none. Here a name that is imported only for type checkers costs
    just one key its check.
    """
    if annotation is inspect.Parameter.empty:
        return Any
    if not isinstance(annotation, str):
        return annotation
    # An inherited argument was annotated in the module of a base class.
    owners = target.__mro__ if isinstance(target, type) else [target]
    for owner in owners:
        try:
            return eval(annotation, vars(sys.modules[owner.__module__]))
        except (NameError, AttributeError, KeyError, SyntaxError, TypeError):
            continue
    return Any
