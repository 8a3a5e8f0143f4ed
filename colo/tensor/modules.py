"""Find, replace and wrap the parts of a module tree, by their dotted paths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from colo import compat


def owner(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that holds the attribute at this path, and the attribute's name."""
    prefix, _, attribute = path.rpartition(".")
    return model.get_submodule(prefix), attribute


def slot_of(model: nn.Module, path: str) -> tuple[dict, str]:
    """The dict in which a module keeps this parameter or buffer, and its key there."""
    module, attribute = owner(model, path)
    return compat.tensor_table(module, attribute), attribute


def tensor_at(model: nn.Module, path: str) -> Tensor:
    """The parameter or buffer as it is stored, with no property called."""
    table, attribute = slot_of(model, path)
    return table[attribute]


def put(model: nn.Module, path: str, tensor: Tensor) -> None:
    """Replace a parameter or buffer. Unlike ``setattr``, this lets a plain tensor stand for a parameter."""
    table, attribute = slot_of(model, path)
    table[attribute] = tensor


@contextmanager
def swapped(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Let the model see other tensors at these paths for a while."""
    # Two paths may lead to one slot, so all the originals are read before the first is replaced.
    slots = [slot_of(model, path) for path in tensors]
    originals = [table[attribute] for table, attribute in slots]
    for (table, attribute), tensor in zip(slots, tensors.values(), strict=True):
        table[attribute] = tensor
    try:
        yield
    finally:
        for (table, attribute), original in zip(slots, originals, strict=True):
            table[attribute] = original


def find_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The model's blocks, by path. In most models these are its layers.

    A block is an outermost member of a module list that has weights. Blocks are the units of compilation, recomputation
    and FSDP.
    """
    blocks: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if name == "parametrizations":
            # torch keeps a weight's parametrizations in a module list, but they are no layers.
            continue
        if _is_block(child, parent=model):
            blocks[prefix + name] = child
        else:
            blocks.update(find_blocks(child, f"{prefix}{name}."))
    return blocks


def _is_block(module: nn.Module, parent: nn.Module) -> bool:
    if not isinstance(parent, nn.ModuleList | nn.Sequential):
        return False
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False  # it has no forward of its own
    return next(module.parameters(), None) is not None


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make ``module.forward(...)`` call ``wrapper(forward, ...)``, inside the module's hooks."""
    wrapped = functools.partial(wrapper, module.forward)
    # Callers may inspect the forward's signature, as transformers does.
    module.forward = functools.update_wrapper(wrapped, module.forward)
