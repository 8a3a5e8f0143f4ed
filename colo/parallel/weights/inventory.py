"""A model's weights and buffers, each once, under the names that users and checkpoints know."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from colo import compat
from colo.errors import ColoError
from colo.planner.entry import Entry
from colo.precision.casters import is_matrix
from colo.reparam import derived_weights
from colo.tensor.modules import owner, put


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.derived = derived_weights(model)
        parts = {path: (name, part) for name, weight in self.derived.items() for part, path in weight.parts.items()}
        self.weights: dict[str, Entry] = {}
        self.buffers: dict[str, Entry] = {}
        self.aliases = {other: name for name, d in self.derived.items() for other in d.aliases if other != name}
        for tensor, paths in _by_identity(model.named_parameters(remove_duplicate=False)):
            if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise ColoError(
                    f"{paths[0]} is {tensor.dtype}, and colo trains fp32 weights. Call model.float() first."
                )
            if compat.has_gradient_hooks(tensor):
                raise ColoError(f"{paths[0]} has a gradient hook, which colo would lose when it replaces the weight.")
            name, matrix = paths[0], is_matrix(owner(model, paths[0])[0], tensor.shape)
            if found := next((parts[path] for path in paths if path in parts), None):
                name, matrix = ".".join(found), matrix and found[1] == self.derived[found[0]].main
            else:
                self.aliases.update(dict.fromkeys(paths[1:], name))
            self.weights[name] = Entry(name, paths, tuple(tensor.shape), tensor.requires_grad, matrix)
        for tensor, paths in _by_identity(model.named_buffers(remove_duplicate=False)):
            name = next((".".join(parts[path]) for path in paths if path in parts), paths[0])
            self.buffers[name] = Entry(name, paths, tuple(tensor.shape))
        self.saved_buffers = [name for name, entry in self.buffers.items() if _is_persistent(model, entry.paths[0])]
        for name in self.saved_buffers:
            if name == self.buffers[name].paths[0]:
                self.aliases.update(dict.fromkeys(self.buffers[name].paths[1:], name))

    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.weights.items() if entry.trainable}


def _by_identity(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
    tensors, paths = {}, defaultdict(list)
    for path, tensor in named:
        tensors[id(tensor)] = tensor
        paths[id(tensor)].append(path)
    return ((tensor, tuple(paths[key])) for key, tensor in tensors.items())


def _is_persistent(model: nn.Module, path: str) -> bool:
    module, attribute = owner(model, path)
    return attribute not in module._non_persistent_buffers_set


def install(model: nn.Module, entry: Entry, tensor: Tensor) -> None:
    """Put one tensor in all of an entry's places, so that ties hold."""
    for path in entry.paths:
        put(model, path, tensor)
