"""Let autograd forget a tensor that can be made again, such as a gathered, widened or derived weight."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from colo import compat

# Keyed by storage, because what autograd saves is often a view.
_recipes: weakref.WeakKeyDictionary[Any, tuple[Callable[[], Tensor], int]] = weakref.WeakKeyDictionary()
_listening: list[None] = []


def rebuildable(tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """Declare that ``make()`` gives ``tensor`` again, with the same strides, at any time before the next update."""
    if not torch.compiler.is_compiling() and _listening and type(tensor) is Tensor:
        device = tensor.device.type
        dtype, autocasts = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def again() -> Tensor:
            same = not (autocasts or torch.is_autocast_enabled(device))
            with torch.no_grad(), nullcontext() if same else torch.autocast(device, dtype, autocasts):
                return make()

        _recipes.setdefault(tensor.untyped_storage(), (again, compat.version_of(tensor)))
    return tensor


@contextmanager
def rebuild_for_backward() -> Iterator[None]:
    """Run a forward pass that saves recipes in place of rebuildable tensors."""
    _listening.append(None)
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, lambda restore: restore()):
            yield
    finally:
        _listening.pop()


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    version = compat.version_of(tensor)
    if tensor.layout is torch.strided and type(tensor) is Tensor:
        make, declared = _recipes.get(tensor.untyped_storage(), (None, None))
        if make is not None and version == declared:
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: make().as_strided(*view)
    kept = tensor.detach()

    def restore() -> Tensor:
        # Saved-tensor hooks switch off autograd's own check.
        if compat.version_of(kept) != version:
            raise RuntimeError(f"a tensor of shape {tuple(kept.shape)} that backward needs was changed in place")
        if (
            kept.layout is torch.strided
            and type(kept) is Tensor
            and kept.numel()
            and not kept.untyped_storage().nbytes()
        ):
            # FSDP2 frees a gathered weight by shrinking its storage, and reading that would crash the process.
            raise RuntimeError("backward reaches a block by another way than its result, so its weights are not there")
        return kept

    return restore
