"""Find tensors that share a trained weight's memory. Each gets memory of its own when the model is sharded."""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations

import torch
from torch import Tensor, nn

from colo import compat


def shared_memory(model: nn.Module) -> list[str]:
    """A warning for each pair of tensors that overlap, where training would change both on one device.

    One parameter under two names is a tie, which colo keeps, and not such a pair.
    """
    warnings = []
    for neighbours in _grouped_by_storage(model):
        for (name, tensor), (other_name, other) in combinations(neighbours, 2):
            # Weights are listed first, so if either is one, the first is.
            is_trained = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or other.requires_grad)
            if is_trained and (count := _elements_in_common(tensor, other)):
                warnings.append(
                    f"This run differs from one device: {name} and {other_name} share {count} elements of memory, and "
                    f"colo keeps them apart. Keep only {name}, and derive the other from it in forward, as with .t()."
                )
    return warnings


def _grouped_by_storage(model: nn.Module) -> list[list[tuple[str, Tensor]]]:
    """The tensors on each storage, each under the first of its names."""
    groups = defaultdict(list)
    seen = set()
    for name, tensor in _tensors_of(model):
        has_memory = tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta
        if has_memory and id(tensor) not in seen:
            seen.add(id(tensor))
            groups[compat.storage_id(tensor)].append((name, tensor))
    return list(groups.values())


def _tensors_of(model: nn.Module) -> list[tuple[str, Tensor]]:
    """The weights, then the buffers, then the tensors that are plain attributes."""
    found: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    for path, module in model.named_modules():
        # The hooks of torch's older weight and spectral norms make their attribute anew for each pass.
        if compat.has_forward_pre_hooks(module):
            continue
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not value.requires_grad:
                found.append((f"{path}.{name}".removeprefix("."), value))
    return found


def _elements_in_common(one: Tensor, other: Tensor) -> int:
    """How many elements two tensors on one storage share.

    It may be none: a recurrent layer's weights lie side by side in one storage.
    """
    if one.element_size() != other.element_size():
        return 0
    # One flag for each element of the storage.
    belongs_to_one = torch.zeros(one.untyped_storage().nbytes() // one.element_size(), dtype=torch.bool)
    belongs_to_one.as_strided(one.shape, one.stride(), one.storage_offset()).fill_(True)
    return int(belongs_to_one.as_strided(other.shape, other.stride(), other.storage_offset()).sum())
