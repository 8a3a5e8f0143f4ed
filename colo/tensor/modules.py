"""Find, replace and wrap the parts of a module tree, by their dotted paths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def owner(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    prefix, _, attribute = path.rpartition(".")
    return model.get_submodule(prefix), attribute


def slot_of(model: nn.Module, path: str) -> tuple[dict, str]:
    module, attribute = owner(model, path)
    return (module._parameters if attribute in module._parameters else module._buffers), attribute


def tensor_at(model: nn.Module, path: str) -> Tensor:
    table, attribute = slot_of(model, path)
    return table[attribute]


def put(model: nn.Module, path: str, tensor: Tensor) -> None:
    table, attribute = slot_of(model, path)
    table[attribute] = tensor


@contextmanager
def swapped(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Let the model see other tensors at these paths for a while."""
    slots = [(*slot_of(model, path), tensor) for path, tensor in tensors.items()]
    originals = [table[attribute] for table, attribute, _ in slots]
    for table, attribute, tensor in slots:
        table[attribute] = tensor
    try:
        yield
    finally:
        for (table, attribute, _), original in zip(slots, originals, strict=True):
            table[attribute] = original


def find_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost members of the model's module lists that have weights: its layers, in most models."""
    blocks: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if name == "parametrizations":
            continue
        listed = isinstance(model, nn.ModuleList | nn.Sequential) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict
        )
        if listed and next(child.parameters(), None) is not None:
            blocks[prefix + name] = child
        else:
            blocks.update(find_blocks(child, f"{prefix}{name}."))
    return blocks


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make ``module.forward(...)`` call ``wrapper(forward, ...)``, inside the module's hooks."""
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)
