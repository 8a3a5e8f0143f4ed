"""Take a nest of containers apart into its leaves, and build it again around others."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from colo import compat

Rebuild = Callable[[Sequence[Any]], Any]


class _Container(NamedTuple):
    keys: Sequence[Any]
    children: Sequence[Any]
    rebuild: Rebuild  # from new children. It keeps none of the old ones alive


def flatten(tree: Any) -> tuple[list[Any], list[str], Rebuild]:
    """Return the leaves, their dotted paths, and a function that builds the same nest around other leaves."""
    leaves: list[Any] = []
    paths: list[str] = []
    build = _collect(tree, "", leaves, paths)
    return leaves, paths, lambda new_leaves: build(iter(new_leaves))


def map_tensors(tree: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    leaves, _, rebuild = flatten(tree)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaves[index] = function(leaf)
    return rebuild(leaves)


def is_column(node: Any) -> bool:
    """Whether this is what collating plain values gives, and so one leaf with an entry for each row.

    A tuple of numbers is more likely a size, so it is not.
    """
    if type(node) is list:
        return all(item is None or isinstance(item, str | bytes | int | float) for item in node)
    return type(node) is tuple and all(isinstance(item, str | bytes) for item in node)


def _collect(node: Any, path: str, leaves: list[Any], paths: list[str]) -> Callable[[Iterator[Any]], Any]:
    """Append the node's leaves and their paths. Returns what builds the node from an iterator over new leaves."""
    container = _open(node)
    if container is None:
        leaves.append(node)
        paths.append(path)
        return next
    builders = []
    for key, child in zip(container.keys, container.children, strict=True):
        child_path = f"{path}.{key}" if path else str(key)
        builders.append(_collect(child, child_path, leaves, paths))
    rebuild = container.rebuild  # the result must not hold `container`, and with it the old leaves
    return lambda new_leaves: rebuild([build(new_leaves) for build in builders])


def _open(node: Any) -> _Container | None:
    """One level of the nest, or None for a leaf."""
    if isinstance(node, torch.Tensor | type) or is_column(node):
        return None
    kind: Any = type(node)
    if kind is dict:
        return _open_mapping(node, dict)
    if dataclasses.is_dataclass(node):
        if isinstance(node, Mapping):  # Hugging Face's ModelOutput, whose constructor keeps items and fields in step
            return _open_mapping(node, lambda items: kind(**items))
        return _open_dataclass(node)
    if (registered := compat.pytree_node(node)) is not None:
        return _open_registered(node, registered)
    if isinstance(node, Mapping):
        return _open_mapping(node, kind)
    return None


def _open_mapping(node: Mapping[Any, Any], construct: Callable[[dict[Any, Any]], Any]) -> _Container:
    keys = list(node)
    return _Container(keys, list(node.values()), lambda values: construct(dict(zip(keys, values, strict=True))))


def _open_dataclass(node: Any) -> _Container:
    kind = type(node)
    names = [field.name for field in dataclasses.fields(kind) if hasattr(node, field.name)]

    def rebuild(values: Sequence[Any]) -> Any:
        # The constructor would run __post_init__ on values that have been through it already.
        instance = object.__new__(kind)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(instance, name, value)
        return instance

    return _Container(names, [getattr(node, name) for name in names], rebuild)


def _open_registered(node: Any, registered: Any) -> _Container:
    """One level from torch's registry, because its tree_flatten leaves a reference cycle that keeps tensors alive."""
    children, context = registered.flatten_fn(node)
    keys: Sequence[Any]
    if isinstance(node, Mapping) and len(node) == len(children):
        keys = list(node)
    else:
        keys = getattr(node, "_fields", range(len(children)))  # a named tuple's names, or positions
    return _Container(keys, children, lambda values: registered.unflatten_fn(values, context))
