"""Find tensors that share a trained weight's memory. Each gets memory of its own when the model is sharded."""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations

import torch
from torch import Tensor, nn

from colo import compat


def shared_memory(model: nn.Module) -> list[str]:
    """A warning for each pair. One parameter under two names is a tie, which colo keeps, and not such a pair."""
    by_storage: dict[int, dict[int, tuple[str, Tensor]]] = defaultdict(dict)
    for name, tensor in _tensors_of(model):
        if tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta:
            by_storage[compat.storage_id(tensor)].setdefault(id(tensor), (name, tensor))
    warnings = []
    for tensors in by_storage.values():
        for (name, tensor), (other_name, other) in combinations(tensors.values(), 2):
            is_trained = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or other.requires_grad)
            if is_trained and (count := _elements_in_common(tensor, other)):
                warnings.append(
                    f"This run differs from one device: {name} and {other_name} share {count} elements of memory, and "
                    f"colo keeps them apart. Keep only {name}, and derive the other from it in forward, as with .t()."
                )
    return warnings


def _tensors_of(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Weights first."""
    found: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    for path, module in model.named_modules():
        # The hooks of torch's older weight and spectral norms make their attribute anew for each pass.
        if not compat.has_forward_pre_hooks(module):
            for key, value in vars(module).items():
                if isinstance(value, Tensor) and not value.requires_grad:
                    found.append((f"{path}.{key}" if path else key, value))
    return found


def _elements_in_common(one: Tensor, other: Tensor) -> int:
    """Of two tensors on one storage. A recurrent layer's weights lie side by side in one, and share none."""
    if one.element_size() != other.element_size():
        return 0
    marks = torch.zeros(one.untyped_storage().nbytes() // one.element_size(), dtype=torch.bool)
    marks.as_strided(one.shape, one.stride(), one.storage_offset()).fill_(True)
    return int(marks.as_strided(other.shape, other.stride(), other.storage_offset()).sum())
