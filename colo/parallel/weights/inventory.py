"""A model's weights and buffers, each once, under the names that users and checkpoints know."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from colo import compat
from colo.errors import ColoError
from colo.planner.entry import Entry
from colo.precision.casters import is_matrix
from colo.reparam import derived_weights
from colo.tensor.frozen import frozen_prefixes
from colo.tensor.modules import owner, put


class _DerivedPart(NamedTuple):
    """One of the tensors that a reparameterized weight is computed from."""

    name: str  # the derived weight's name, then the part's
    is_main: bool  # whether it stands for the weight itself, as LoRA's base does


class Inventory:
    """Lists each tensor once, however many modules hold it.

    A tensor is named by its first path in the model, and a part of a reparameterized weight after that weight.
    """

    def __init__(self, model: nn.Module) -> None:
        self.derived = derived_weights(model)
        self.weights: dict[str, Entry] = {}
        self.buffers: dict[str, Entry] = {}
        self.saved_buffers: list[str] = []  # the names of those that belong in a state dict
        self.aliases: dict[str, str] = {}  # from each further path of a tied tensor to its name
        self._frozen_prefixes = frozen_prefixes(model)
        self._parts: dict[str, _DerivedPart] = {}  # by path

        for name, derived in self.derived.items():
            for part, path in derived.parts.items():
                self._parts[path] = _DerivedPart(f"{name}.{part}", part == derived.main)
            for alias in derived.aliases:
                if alias != name:
                    self.aliases[alias] = name
        for tensor, paths in _by_identity(model.named_parameters(remove_duplicate=False)):
            self._add_weight(model, tensor, paths)
        for tensor, paths in _by_identity(model.named_buffers(remove_duplicate=False)):
            self._add_buffer(model, tensor, paths)

    @property
    def saved_weights(self) -> list[str]:
        """The names of those that belong in a state dict: all but a frozen model's."""
        return [name for name, entry in self.weights.items() if not entry.in_frozen_model]

    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.weights.items() if entry.trainable}

    def names(self) -> dict[str, tuple[str, ...]]:
        """Each weight's names, its own first. A tie gives it several, as it does each part of a tied derived weight."""
        others = defaultdict(list)
        for alias, name in self.aliases.items():
            others[name].append(alias)
            if name in self.derived:
                for part in self.derived[name].parts:
                    others[f"{name}.{part}"].append(f"{alias}.{part}")
        return {name: (name, *others[name]) for name in self.saved_weights}

    def _add_weight(self, model: nn.Module, tensor: Tensor, paths: tuple[str, ...]) -> None:
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ColoError(f"{paths[0]} is {tensor.dtype}, and colo trains fp32 weights. Call model.float() first.")
        if compat.has_gradient_hooks(tensor):
            raise ColoError(f"{paths[0]} has a gradient hook, which colo would lose when it replaces the weight.")
        module, _ = owner(model, paths[0])
        matrix = is_matrix(module, tensor.shape)
        in_frozen_model = paths[0].startswith(self._frozen_prefixes)
        if part := self._part_at(paths):
            name = part.name
            matrix = matrix and part.is_main
        else:
            name = paths[0]
            if not in_frozen_model:
                self.aliases.update(dict.fromkeys(paths[1:], name))
        self.weights[name] = Entry(name, paths, tuple(tensor.shape), tensor.requires_grad, matrix, in_frozen_model)

    def _add_buffer(self, model: nn.Module, tensor: Tensor, paths: tuple[str, ...]) -> None:
        part = self._part_at(paths)
        name = part.name if part else paths[0]
        self.buffers[name] = Entry(name, paths, tuple(tensor.shape))
        if compat.buffer_is_saved(*owner(model, paths[0])) and not name.startswith(self._frozen_prefixes):
            self.saved_buffers.append(name)
            if name == paths[0]:
                self.aliases.update(dict.fromkeys(paths[1:], name))

    def _part_at(self, paths: tuple[str, ...]) -> _DerivedPart | None:
        for path in paths:
            if path in self._parts:
                return self._parts[path]
        return None


def install(model: nn.Module, entry: Entry, tensor: Tensor) -> None:
    """Put one tensor in all of an entry's places, so that ties hold."""
    for path in entry.paths:
        put(model, path, tensor)


def _by_identity(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
    """Each tensor once, with all of its paths."""
    tensors = {}
    paths = defaultdict(list)
    for path, tensor in named:
        tensors[id(tensor)] = tensor
        paths[id(tensor)].append(path)
    for key, tensor in tensors.items():
        yield tensor, tuple(paths[key])
