"""Look up the function that an operator's target names.

A target is a string, so that a graph pickles. It is either an overload in ``torch.ops``, such as "aten.add.Tensor", or
"colo." and a name in `colo.kernels.operators`, such as "colo.linear".
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from colo import compat
from colo.kernels import operators as kernels


@functools.cache
def resolve(target: str) -> Any:
    """The function to call."""
    namespace, *names = target.split(".")
    found: Any = kernels if namespace == "colo" else getattr(torch.ops, namespace)
    for name in names:
        found = getattr(found, name)
    return found


@functools.cache
def signature(target: str) -> dict[str, Any]:
    """The name and the default of each argument, in order."""
    function = resolve(target)
    if compat.is_operator_overload(function):
        return {argument.name: argument.default_value for argument in compat.declared_arguments(function)}
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def tags_of(target: str) -> Sequence[torch.Tag]:
    """What torch knows about an operator, such as that it is pointwise or random. colo's own have no tags."""
    function = resolve(target)
    if compat.is_operator_overload(function):
        return function.tags
    return ()


def as_call(function: Any, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Turn arguments by name into ``args`` and ``kwargs``.

    An overload gets its leading arguments by position, since Python cannot pass it one that is named ``self``.
    """
    args = []
    kwargs = dict(arguments)
    if compat.is_operator_overload(function):
        for argument in compat.declared_arguments(function):
            if argument.kwarg_only or argument.name not in kwargs:
                break
            args.append(kwargs.pop(argument.name))
    return args, kwargs
