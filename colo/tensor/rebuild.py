"""Let autograd forget a tensor that can be made again, such as a gathered, widened or derived weight.

Autograd keeps the operands of an operator until backward, so dropping a gathered weight would free nothing. Inside
`rebuild_for_backward`, it keeps a recipe in place of each tensor that was declared `rebuildable`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colo import compat


class _Declaration(NamedTuple):
    make: Callable[[], Tensor]
    version: int  # of the tensor when it was declared. After a change in place, `make` no longer gives its values.


# Keyed by storage, because what autograd saves is often a view.
_recipes: weakref.WeakKeyDictionary[Any, _Declaration] = weakref.WeakKeyDictionary()
_open_contexts = 0  # of `rebuild_for_backward`, which may nest


def rebuildable(tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """Declare that ``make()`` gives ``tensor`` again, with the same strides, at any time before the next update."""
    if torch.compiler.is_compiling() or not _open_contexts or type(tensor) is not Tensor:
        return tensor
    recipe = _Declaration(_under_present_autocast(make, tensor.device.type), compat.version_of(tensor))
    _recipes.setdefault(tensor.untyped_storage(), recipe)
    return tensor


@contextmanager
def rebuild_for_backward() -> Iterator[None]:
    """Run a forward pass that saves recipes in place of rebuildable tensors."""
    global _open_contexts
    _open_contexts += 1
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        _open_contexts -= 1


def _under_present_autocast(make: Callable[[], Tensor], device_type: str) -> Callable[[], Tensor]:
    """``make``, outside autograd and with autocast as it is now, whatever it will be during backward."""
    dtype = torch.get_autocast_dtype(device_type)
    was_enabled = torch.is_autocast_enabled(device_type)

    def make_again() -> Tensor:
        with torch.no_grad():
            if not was_enabled and not torch.is_autocast_enabled(device_type):
                return make()
            with torch.autocast(device_type, dtype, was_enabled):
                return make()

    return make_again


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    """What autograd saves for a tensor: a function that gives it back."""
    if _has_own_storage(tensor):
        recipe = _recipes.get(tensor.untyped_storage())
        if recipe is not None and recipe.version == compat.version_of(tensor):
            return _rebuilder(tensor, recipe)
    return _keeper(tensor)


def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    return restore()


def _rebuilder(view: Tensor, recipe: _Declaration) -> Callable[[], Tensor]:
    # The function must not refer to the view, or it would keep the memory alive.
    shape = view.shape
    stride = view.stride()
    offset = view.storage_offset()
    return lambda: recipe.make().as_strided(shape, stride, offset)


def _keeper(tensor: Tensor) -> Callable[[], Tensor]:
    version = compat.version_of(tensor)
    # Detaching breaks the cycle between an output and its own node. A buffer stays itself, as it does in plain
    # autograd, where backward sees what was later assigned to its `.data`.
    is_constant = type(tensor) is Tensor and not tensor.requires_grad
    kept = tensor if is_constant else tensor.detach()

    def restore() -> Tensor:
        # Saved-tensor hooks switch off autograd's own check.
        if compat.version_of(kept) != version:
            raise RuntimeError(f"a tensor of shape {tuple(kept.shape)} that backward needs was changed in place")
        # FSDP2 frees a gathered weight by shrinking its storage, and reading that would crash the process.
        if _has_own_storage(kept) and kept.numel() > 0 and kept.untyped_storage().nbytes() == 0:
            raise RuntimeError("backward reaches a block by another way than its result, so its weights are not there")
        return kept

    return restore


def _has_own_storage(tensor: Tensor) -> bool:
    """A sparse tensor has none, and a subclass may only wrap other tensors."""
    return tensor.layout is torch.strided and type(tensor) is Tensor
